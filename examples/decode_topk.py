"""A short decode loop: at each step, every request keeps its 2048 best tokens.

On a GPU the call is captured once in a CUDA graph and replayed as the lengths grow. Without one it takes the PyTorch path.
"""

import torch

import cute_topk

K, WIDTH, STEPS = 2048, 1 << 17, 5

on_gpu = cute_topk.is_available()
device = "cuda" if on_gpu else "cpu"
print(
    f"Running the CuTe DSL kernel on {torch.cuda.get_device_name()}" if on_gpu else "No supported GPU: running the PyTorch path on the CPU"
)
cute_topk.warmup(dtype=torch.float32, k=K)  # at model load; compiles only the first time

lens = torch.tensor([500, 9_000, 60_000, 130_000], dtype=torch.int32, device=device)
logits = torch.zeros(len(lens), WIDTH, device=device)
indices = torch.empty(len(lens), K, dtype=torch.int32, device=device)


def select() -> None:
    cute_topk.indexer_topk(logits, lens, K, out=indices)


if on_gpu:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        select()

for step in range(STEPS):
    lens += 1
    logits.normal_()  # stands for the model's indexer
    if on_gpu:
        graph.replay()
    else:
        select()

    for scores, length, chosen in zip(logits, lens.tolist(), indices, strict=True):
        picked = scores[chosen[chosen >= 0]].sort(descending=True).values  # a row shorter than K ends in -1
        assert torch.equal(picked, scores[:length].topk(min(K, length)).values)
    print(f"step {step}: lengths {lens.tolist()}, selection equal to torch.topk's")
