"""One sparse-attention layer's decode loop at DeepSeek V3.2's sizes, with random weights.

A step appends each request's new token to an FP8 cache, scores the context with the indexer (in PyTorch), keeps the top 2048
and attends to them. On a GPU the step is one CUDA graph, replayed over mixed and growing lengths. The script checks it against
the reference and times it beside plain PyTorch. `--soak 100000` also replays it that often beside a busy stream.
"""

import argparse
import math
import time
from collections.abc import Callable

import torch

import cute_topk
from cute_topk import KVCache, Selected, reference
from cute_topk.signatures import AppendKV, Attention, TopK

HEADS, LATENT, ROPE, SCALE = 128, 512, 64, 192**-0.5
INDEXER_HEADS, INDEXER_DIM, K = 64, 128, 2048
DIM, PAGE_SIZE, ROW_BYTES, GROUP = LATENT + ROPE, 64, 656, 128
HIDDEN = 128  # the input of the random projections, which stand for the rest of the model
SHORTEST = 100  # a request that fills the context gives way to one of this length
BF16, FP8, BYTE = torch.bfloat16, torch.float8_e4m3fn, torch.uint8
TOLERANCE = 1e-2  # of each head's output, in the 2-norm
SOAK_CHECKS = 10
LAZY_CODE_BYTES = 4 << 20  # the driver loads a kernel at its first use, which for the checks' own may come late

Step = Callable[[], None]


class Layer:
    """A batch's caches, and the buffers that each step fills."""

    def __init__(self, batch: int, context: int, device: torch.device) -> None:
        self.context, pages = context, batch * context // PAGE_SIZE
        self.widths = [HEADS * DIM, DIM, INDEXER_HEADS * INDEXER_DIM, INDEXER_DIM, INDEXER_HEADS]
        with device:
            self.projection = torch.randn(HIDDEN, sum(self.widths), dtype=BF16) / HIDDEN**0.5
            self.hidden, self.projected = torch.zeros(batch, HIDDEN, dtype=BF16), torch.zeros(batch, sum(self.widths), dtype=BF16)
            self.lens = torch.linspace(SHORTEST, context - 1, batch).int()
            self.requests, self.columns = torch.arange(batch), torch.arange(context)
            self.table = torch.randperm(pages, dtype=torch.int32).view(batch, -1)
            self.cache = KVCache(torch.zeros(pages, PAGE_SIZE, 1, ROW_BYTES, dtype=BYTE), format="deepseek_v32")
            self.indexer_keys = torch.randn(batch, context, INDEXER_DIM, dtype=BF16)
            self.logits = torch.zeros(batch, context)
            self.indices = torch.zeros(batch, K, dtype=torch.int32)
            self.out = torch.zeros(batch, HEADS, LATENT, dtype=BF16)
            prompts, slots = torch.randn(batch * context, 1, DIM, dtype=BF16), torch.arange(batch * context)
        q, row, *self.indexer_inputs = self.projected.split(self.widths, dim=1)
        self.q, self.new_row = q.view(batch, HEADS, DIM), row[:, None]

        cute_topk.warmup(
            AppendKV(dtype=BF16, cache=self.cache), TopK(dtype=torch.float32, k=K), Attention(dtype=BF16, heads=HEADS, caches=[self.cache])
        )
        cute_topk.append_kv(self.cache, prompts, None, slots)

    def step(self) -> None:
        cute_topk.append_kv(self.cache, self.new_row, None, self._next_token())
        cute_topk.indexer_topk(self.logits, self.lens, K, out=self.indices)
        cute_topk.sparse_attention(self.q, Selected(self.cache, self.indices, page_table=self.table), scale=SCALE, out=self.out)

    def step_in_pytorch(self) -> None:
        rows = self.cache.key.view(-1, ROW_BYTES).view(torch.int64)
        slots = self._next_token()
        rows[slots] = quantise(self.new_row[:, 0]).view(torch.int64)
        positions = self._visible_logits().topk(K, sorted=False).indices
        keys = dequantise(rows[self._slots(positions)].view(BYTE))
        scores = (self.q @ keys.mT).float().mul_(SCALE).masked_fill_((positions >= self.lens[:, None])[:, None], -math.inf)
        torch.bmm(scores.softmax(-1).to(BF16), keys[..., :LATENT], out=self.out)

    def check(self) -> None:
        """Hold the last step's cache write, selection and output to the reference."""
        expected_row = KVCache(self.cache.key.new_zeros(1, len(self.lens), 1, ROW_BYTES), format="deepseek_v32")
        reference.append_kv(expected_row, self.new_row, None, self.requests)
        written = self.cache.key.view(-1, ROW_BYTES)[self._slots(self.lens[:, None].long() - 1)[:, 0]]
        assert torch.equal(written, expected_row.key.view(-1, ROW_BYTES)), "append_kv wrote other bytes"

        indices, visible = self.indices.long().sort().values, self._visible_logits()
        picked = visible.gather(1, indices.clamp(min=0)).masked_fill(indices < 0, -math.inf)
        assert torch.equal(picked.sort(descending=True).values, visible.topk(K).values), "indexer_topk selected other scores"
        assert ((indices.diff() > 0) | (indices[:, 1:] < 0)).all(), "indexer_topk selected a token twice"

        expected = reference.sparse_attention(self.q, Selected(self.cache, self.indices, page_table=self.table), scale=SCALE).float()
        assert ((self.out - expected).norm(dim=-1) < TOLERANCE * expected.norm(dim=-1)).all(), "sparse_attention gave another output"

    def _next_token(self) -> torch.Tensor:
        """The model's part: project a new token for each request and score its context. Returns the tokens' slots."""
        torch.mm(self.hidden.normal_(), self.projection, out=self.projected)
        positions = self.lens.masked_fill_(self.lens == self.context, SHORTEST).long()
        self.lens += 1
        queries, key, weights = self.indexer_inputs
        self.indexer_keys[self.requests, positions] = key
        matches = (queries.unflatten(1, (INDEXER_HEADS, INDEXER_DIM)) @ self.indexer_keys.mT).relu_()
        self.logits.copy_((weights[:, None] @ matches)[:, 0])
        return self._slots(positions[:, None])[:, 0]

    def _slots(self, positions: torch.Tensor) -> torch.Tensor:
        return self.table.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE

    def _visible_logits(self) -> torch.Tensor:
        return self.logits.masked_fill(self.columns >= self.lens[:, None], -math.inf)


def quantise(rows: torch.Tensor) -> torch.Tensor:
    groups = rows[:, :LATENT].float().unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(-1).clamp_min(1e-4) / 448).log2().ceil().exp2()
    return torch.cat([(groups / scales[..., None]).to(FP8).flatten(1).view(BYTE), scales.view(BYTE), rows[:, LATENT:].view(BYTE)], 1)


def dequantise(rows: torch.Tensor) -> torch.Tensor:
    data, scales, rope = rows.split([LATENT, 4 * LATENT // GROUP, 2 * ROPE], dim=-1)
    latent = data.view(FP8).to(BF16).unflatten(-1, (-1, GROUP)) * scales.view(torch.float32).to(BF16)[..., None]
    return torch.cat([latent.flatten(-2), rope.view(BF16)], -1)


def graphed(step: Step, device: torch.device) -> Step:
    if device.type != "cuda":
        return step
    step()  # cuBLAS sets itself up in its first call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def microseconds(step: Step, steps: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    step()
    synchronize()
    began = time.perf_counter()
    for _ in range(steps):
        step()
    synchronize()
    return (time.perf_counter() - began) / steps * 1e6


def soak(layer: Layer, step: Step, replays: int, device: torch.device) -> None:
    """Replay beside a stream of matrix products that takes about as long, and check results and memory on the way."""
    busy, matrix = torch.cuda.Stream(), torch.randn(1024, 1024, dtype=BF16, device=device)
    product, graph = matrix @ matrix, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=busy):  # on a stream of its own, so that it has its own cuBLAS workspace
        for _ in range(10):
            torch.mm(matrix, matrix, out=product)

    began, done, first_memory = time.perf_counter(), 0, None
    for interval in range(1, SOAK_CHECKS + 1):
        while done < math.ceil(replays * interval / SOAK_CHECKS):
            with torch.cuda.stream(busy):
                graph.replay()
            step()
            done += 1
        layer.check()
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        memory = torch.cuda.memory_allocated(), total - free - torch.cuda.memory_reserved()
        first_memory = first_memory or memory
        print(
            f"{done} replays in {time.perf_counter() - began:.1f} s: right at lengths {layer.lens.tolist()}; "
            f"{memory[0] / 2**20:.1f} MiB in tensors, {memory[1] / 2**20:.1f} MiB outside PyTorch",
            flush=True,
        )
        assert memory[0] <= first_memory[0], "the tensors' memory grew"
        assert memory[1] <= first_memory[1] + LAZY_CODE_BYTES, "memory outside PyTorch grew, in this process or in another on the same GPU"


def main() -> None:
    on_gpu = cute_topk.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=4 if on_gpu else 2, help="requests")
    parser.add_argument("--context", type=int, default=8192 if on_gpu else 2560, help="the most tokens of a request")
    parser.add_argument("--steps", type=int, default=500 if on_gpu else 2, help="how many steps to time")
    parser.add_argument("--soak", type=int, default=0, metavar="REPLAYS", help="replay this often beside a busy stream")
    options = parser.parse_args()
    if options.batch < 1 or options.steps < 1 or options.soak < 0:
        parser.error("--batch and --steps must be positive, and --soak not negative")
    if options.context < K or options.context % PAGE_SIZE:
        parser.error(f"--context must be a multiple of {PAGE_SIZE} from {K} up, got {options.context}")
    if options.soak and not on_gpu:
        parser.error("--soak needs a GPU")

    device = torch.device("cuda" if on_gpu else "cpu")
    print(f"One CUDA graph on {torch.cuda.get_device_name()}" if on_gpu else "No supported GPU: running the PyTorch path on the CPU")
    torch.manual_seed(0)
    layer = Layer(options.batch, options.context, device)
    step = graphed(layer.step, device)
    for _ in range(3):
        step()
        layer.check()
        print(f"lengths {layer.lens.tolist()}: cache, selection and output agree with the reference")

    ours, plain = (microseconds(run, options.steps, device) for run in (step, graphed(layer.step_in_pytorch, device)))
    print(f"{ours:.0f} microseconds a step with cute_topk, {plain:.0f} in plain PyTorch; both include the projections and the indexer")
    if options.soak:
        soak(layer, step, options.soak, device)


if __name__ == "__main__":
    main()
