"""One sparse-attention layer's decode loop at DeepSeek V3.2's sizes, with random weights.

A step appends each request's new token to two FP8 caches, scores the context with the indexer, keeps the top 2048 tokens
and attends to them. On a GPU the step is one CUDA graph, replayed over mixed and growing lengths. The script checks it against
the reference and times it beside plain PyTorch. `--soak 100000` also replays it that often beside a busy stream.
"""

import argparse
import math
import time
from collections.abc import Callable

import torch

import cute_topk
from cute_topk import IndexCache, KVCache, Selected, reference
from cute_topk.signatures import AppendIndex, AppendKV, Attention, Indexer

HEADS, LATENT, ROPE, SCALE = 128, 512, 64, 192**-0.5
INDEXER_HEADS, INDEXER_DIM, K = 64, 128, 2048
DIM, PAGE_SIZE, ROW_BYTES, GROUP = LATENT + ROPE, 64, 656, 128
KEY_BYTES = INDEXER_DIM + 4  # e4m3 channels and a float32 scale
HIDDEN = 128  # the input of the random projections, which stand for the rest of the model
SHORTEST = 100  # a request that fills the context gives way to one of this length
BF16, FP8, BYTE = torch.bfloat16, torch.float8_e4m3fn, torch.uint8
TOLERANCE = 1e-2  # of each head's output, in the 2-norm
SCORE_TOLERANCE = 2e-3  # of a row's largest score: the tensor cores round, so near ties may fall either way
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
            self.rows = torch.zeros(pages, PAGE_SIZE, 1, ROW_BYTES, dtype=BYTE)
            self.keys = torch.zeros(pages, PAGE_SIZE, 1, KEY_BYTES, dtype=BYTE)
            self.indices = torch.zeros(batch, K, dtype=torch.int32)
            self.out = torch.zeros(batch, HEADS, LATENT, dtype=BF16)
            prompt_rows = torch.randn(batch * context, 1, DIM, dtype=BF16)
            prompt_keys, slots = torch.randn(batch * context, INDEXER_DIM, dtype=BF16), torch.arange(batch * context)
        self.cache, self.index_cache = KVCache(self.rows, format="deepseek_v32"), IndexCache(self.keys)
        q, row, index_q, self.new_key, self.weights = self.projected.split(self.widths, dim=1)
        self.q, self.new_row = q.view(batch, HEADS, DIM), row[:, None]
        self.index_q = index_q.view(batch, INDEXER_HEADS, INDEXER_DIM)

        cute_topk.warmup(
            AppendKV(dtype=BF16, cache=self.cache),
            AppendIndex(dtype=BF16, cache=self.index_cache),
            Indexer(dtype=BF16, heads=INDEXER_HEADS, cache=self.index_cache, k=K),
            Attention(dtype=BF16, heads=HEADS, caches=[self.cache]),
        )
        cute_topk.append_kv(self.cache, prompt_rows, None, slots)
        cute_topk.append_index(self.index_cache, prompt_keys, slots)

    def step(self) -> None:
        slots = self._next_token()
        cute_topk.append_kv(self.cache, self.new_row, None, slots)
        cute_topk.append_index(self.index_cache, self.new_key, slots)
        cute_topk.indexer_select(self.index_q, self.weights, self.index_cache, self.lens, K, page_table=self.table, out=self.indices)
        cute_topk.sparse_attention(self.q, Selected(self.cache, self.indices, page_table=self.table), scale=SCALE, out=self.out)

    def step_in_pytorch(self) -> None:
        slots, rows, (data, scales) = self._next_token(), self.rows.view(-1, ROW_BYTES).view(torch.int64), split_pages(self.keys)
        rows[slots] = pack_rows(self.new_row[:, 0]).view(torch.int64)
        (key, key_scale), place = quantise(self.new_key), (slots // PAGE_SIZE, slots % PAGE_SIZE)
        data[place], scales[place] = key.view(BYTE), key_scale

        index_q, head_scales = quantise(self.index_q)
        matches = (index_q.to(BF16) @ data[self.table].flatten(1, 2).view(FP8).to(BF16).mT).relu_()
        logits = ((self.weights * head_scales).to(BF16)[:, None] @ matches)[:, 0] * scales[self.table].flatten(1)
        positions = logits.masked_fill_(self.columns >= self.lens[:, None], -math.inf).topk(K, sorted=False).indices

        keys = unpack_rows(rows[self._slots(positions)].view(BYTE))
        scores = (self.q @ keys.mT).float().mul_(SCALE).masked_fill_((positions >= self.lens[:, None])[:, None], -math.inf)
        torch.bmm(scores.softmax(-1).to(BF16), keys[..., :LATENT], out=self.out)

    def check(self) -> None:
        """Hold the last step's cache writes, selection and output to the reference."""
        slots = self._slots(self.lens[:, None].long() - 1)[:, 0]
        expected_rows = self.rows.new_zeros(1, len(slots), 1, ROW_BYTES)
        reference.append_kv(KVCache(expected_rows, format="deepseek_v32"), self.new_row, None, self.requests)
        assert torch.equal(self.rows.view(-1, ROW_BYTES)[slots], expected_rows.view(-1, ROW_BYTES)), "append_kv wrote other bytes"

        keys = self.keys.cpu()
        expected_keys = IndexCache(keys.clone())
        reference.append_index(expected_keys, self.new_key.cpu(), slots.cpu())
        assert torch.equal(keys, expected_keys.keys), "append_index wrote other bytes"

        inputs = self.index_q.cpu(), self.weights.cpu(), expected_keys, self.lens.cpu()
        logits = reference.indexer_logits(*inputs, page_table=self.table.cpu())
        for scores, length, indices in zip(logits, self.lens.tolist(), self.indices.cpu(), strict=True):
            scores, taken = scores[:length], indices[:length]
            assert len(taken.unique()) == len(taken) and taken.min() >= 0 and taken.max() < length, "indexer_select gave other positions"
            assert (indices[length:] == -1).all(), "indexer_select left an empty slot unmarked"
            shortfall = scores.topk(len(taken)).values - scores[taken].sort(descending=True).values
            assert shortfall.max() <= SCORE_TOLERANCE * scores.abs().max(), "indexer_select selected other scores"

        expected = reference.sparse_attention(self.q, Selected(self.cache, self.indices, page_table=self.table), scale=SCALE).float()
        assert ((self.out - expected).norm(dim=-1) < TOLERANCE * expected.norm(dim=-1)).all(), "sparse_attention gave another output"

    def _next_token(self) -> torch.Tensor:
        """The model's part: project a new token for each request. Returns the tokens' slots."""
        torch.mm(self.hidden.normal_(), self.projection, out=self.projected)
        positions = self.lens.masked_fill_(self.lens == self.context, SHORTEST).long()
        self.lens += 1
        return self._slots(positions[:, None])[:, 0]

    def _slots(self, positions: torch.Tensor) -> torch.Tensor:
        return self.table.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE


def quantise(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3 values, and a power-of-two scale for each group along the last dimension."""
    scales = (groups.float().abs().amax(-1).clamp_min(1e-4) / 448).log2().ceil().exp2()
    return (groups / scales[..., None]).to(FP8), scales


def split_pages(keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of an index cache's e4m3 bytes `[pages, page_size, dim]` and of its scales `[pages, page_size]`."""
    data, scales = keys.flatten(1).split([PAGE_SIZE * INDEXER_DIM, PAGE_SIZE * 4], dim=1)
    return data.unflatten(1, (PAGE_SIZE, INDEXER_DIM)), scales.view(torch.float32)


def pack_rows(rows: torch.Tensor) -> torch.Tensor:
    data, scales = quantise(rows[:, :LATENT].unflatten(1, (-1, GROUP)))
    return torch.cat([data.flatten(1).view(BYTE), scales.view(BYTE), rows[:, LATENT:].view(BYTE)], 1)


def unpack_rows(rows: torch.Tensor) -> torch.Tensor:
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
        print(f"lengths {layer.lens.tolist()}: caches, selection and output agree with the reference")

    ours, plain = (microseconds(run, options.steps, device) for run in (step, graphed(layer.step_in_pytorch, device)))
    print(f"{ours:.0f} microseconds a step with cute_topk, {plain:.0f} in plain PyTorch; both include the projections")
    if options.soak:
        soak(layer, step, options.soak, device)


if __name__ == "__main__":
    main()
