"""DeepSeek V3.2 in Hugging Face transformers, stock and after `accelerate(model)`: time and peak memory.

The model has random weights, one layer and a tiny MLP. On a GPU its attention has the real sizes, and the stock model needs about 60 GiB
for the default prompt. On a CPU it has fewer heads and shorter prompts, and the operations are PyTorch references and not kernels.
"""

import argparse
import copy
import functools
import gc
import itertools
import math
import os
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, DeepseekV32Config, DynamicCache  # type: ignore[import-not-found]

from cute_topk.integrations.transformers import accelerate

SMALL = {"num_hidden_layers": 1, "vocab_size": 1024, "intermediate_size": 256}
NARROW = {"hidden_size": 256, "q_lora_rank": 64, "num_attention_heads": 4, "num_key_value_heads": 4, "index_n_heads": 16, "index_topk": 32}
COMPARED_TOKENS = 64
TOLERANCE = 0.05  # of the median token's logits, in the 2-norm
DECODE_STEPS = 5


class Sizes(NamedTuple):
    """In tokens."""

    prompt: int
    context: int
    chunk: int
    stock_chunk: int  # with 4096, the stock indexer's scores for a prompt of 32K do not fit in an H100


DEFAULTS = {
    "cuda": Sizes(prompt=32768, context=131072, chunk=8192, stock_chunk=2048),
    "cpu": Sizes(prompt=128, context=256, chunk=256, stock_chunk=64),
}


def prefill(model: Any, tokens: Tensor, chunk: int) -> tuple[Tensor, Any]:
    """The last tokens' logits, and the cache."""
    cache = DynamicCache(config=model.config)
    for part in tokens.split(chunk, dim=1):
        logits = model(part, cache=cache, logits_to_keep=COMPARED_TOKENS).logits
    return logits[0].float(), cache


def wall_ms(call: Callable[[], Any], device: torch.device) -> float:
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return (time.perf_counter() - start) * 1e3


def profiled_events(call: Callable[[], Any], activity: ProfilerActivity) -> list[Any]:
    session: Any = profile(activities=[activity], profile_memory=activity == ProfilerActivity.CPU)
    with session:
        call()
        if activity == ProfilerActivity.CUDA:
            torch.cuda.synchronize()
    return sorted(session.profiler.kineto_results.events(), key=lambda event: event.start_ns())


def busy_ms(call: Callable[[], Any], device: torch.device) -> float:
    """The time in which a GPU runs any kernel or copy. A single step from Python leaves it idle in between."""
    if device.type != "cuda":
        return wall_ms(call, device)
    busy, until = 0, 0
    for event in profiled_events(call, ProfilerActivity.CUDA):
        if event.device_type() == torch.autograd.DeviceType.CUDA and event.end_ns() > until:
            busy += event.end_ns() - max(event.start_ns(), until)
            until = event.end_ns()
    return busy / 1e6


def peak_gib(call: Callable[[], Any], model: Any) -> float:
    """With the weights. It is infinite if the call runs out of memory."""
    if model.device.type != "cuda":
        changes = [event.nbytes() for event in profiled_events(call, ProfilerActivity.CPU) if event.name() == "[memory]"]
        return (model.get_memory_footprint() + max(itertools.accumulate(changes))) / 2**30
    gc.collect()  # whatever an earlier run that failed still holds
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        call()
    except torch.OutOfMemoryError:
        return math.inf
    return torch.cuda.max_memory_allocated() / 2**30


def measure_prefill(model: Any, tokens: Tensor, chunk: int) -> tuple[float, float]:
    """Milliseconds and peak GiB. The run that finds the peak also warms up."""
    call = functools.partial(prefill, model, tokens, chunk)
    if math.isinf(peak := peak_gib(call, model)):
        raise SystemExit(f"{tokens.shape[1]} tokens in chunks of {chunk} do not fit in this GPU: lower --prompt or --stock-chunk.")
    return min(wall_ms(call, model.device) for _ in range(2)), peak


def measure_decode(model: Any, token: Tensor, cache: Any) -> float:
    """Each step has the same length, since PyTorch plans the stock model's attention anew for each one."""

    def steps(count: int) -> None:
        for _ in range(count):
            model(token, cache=cache)
            cache.crop(-1)

    steps(1)
    return busy_ms(lambda: steps(DECODE_STEPS), model.device) / DECODE_STEPS


def print_row(name: str, stock: float, ours: float) -> None:
    figures = ["out of memory" if math.isinf(figure) else f"{figure:.2f}" for figure in (stock, ours)]
    ratio = f"{stock / ours:.1f}x" if math.isfinite(stock + ours) and ours > 0 else ""
    print(f"{name:<44}{figures[0]:>14}{figures[1]:>14}{ratio:>8}", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(DEFAULTS), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--prompt", type=int, help="tokens in the prefill that is timed")
    parser.add_argument("--context", type=int, help="tokens in the long prefill, and before the decode step")
    parser.add_argument("--chunk", type=int, help="tokens in each call of the accelerated model")
    parser.add_argument("--stock-chunk", type=int, help="tokens in each call of the stock model")
    given = vars(parser.parse_args())
    device = torch.device(given.pop("device"))
    sizes = DEFAULTS[device.type]._replace(**{name: size for name, size in given.items() if size is not None})
    if min(sizes) < 1 or sizes.prompt > sizes.context:
        parser.error("sizes must be positive, and --prompt at most --context")

    warnings.filterwarnings("ignore", module="torch.profiler")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler of PyTorch 2.14 logs each start and stop
    torch.manual_seed(0)
    fields: Any = SMALL if device.type == "cuda" else SMALL | NARROW
    with device:
        stock = AutoModelForCausalLM.from_config(DeepseekV32Config(**fields), dtype=torch.bfloat16).eval()
        tokens = torch.randint(stock.config.vocab_size, (1, sizes.context))
    ours = accelerate(copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()}))  # the two share their weights

    where = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    print(f"One DeepSeek V3.2 layer with {stock.config.num_attention_heads} heads in bfloat16, on {where}.")
    print(f"Prompts go to the stock model in chunks of {sizes.stock_chunk} tokens, and to the accelerated one in chunks of {sizes.chunk}.")
    if device.type != "cuda":
        print("Without a GPU, slow float64 references stand in for the kernels: this shows that the models agree, and no gain.")
    print(f"{'':<44}{'stock':>14}{'accelerated':>14}")

    prompt, runs = tokens[:, : sizes.prompt], ((stock, sizes.stock_chunk), (ours, sizes.chunk))
    times, peaks = zip(*(measure_prefill(model, prompt, chunk) for model, chunk in runs), strict=True)
    print_row(f"prefill of {sizes.prompt} tokens, ms", *times)
    print_row("  its peak memory, GiB", *peaks)
    expected, logits = (prefill(model, prompt, chunk)[0] for model, chunk in runs)

    _, cache = prefill(ours, tokens, sizes.chunk)  # either model can continue from it
    times = tuple(measure_decode(model, tokens[:, :1], cache) for model, _ in runs)
    print_row(f"decode step after {sizes.context} tokens, {'GPU ms' if device.type == 'cuda' else 'ms'}", *times)
    del cache

    peaks = tuple(peak_gib(functools.partial(prefill, model, tokens, chunk), model) for model, chunk in runs)
    print_row(f"prefill of {sizes.context} tokens, peak GiB", *peaks)

    count = min(len(expected), len(logits))
    error = float(((logits[-count:] - expected[-count:]).norm(dim=1) / expected[-count:].norm(dim=1)).median())
    print(f"The logits of the prompt's last {count} tokens differ by {error:.2%} at the median.")
    if not error < TOLERANCE:
        raise SystemExit(f"That is more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
