"""Caches as the engines lay them out, and oracles that share no code with the package. All that no token may read holds NaN."""

import torch

K = 96
INDEX_HEADS, HEADS = 32, 16
E4M3 = torch.float8_e4m3fn


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def ints(values, device):
    return torch.as_tensor(values, dtype=torch.int32).to(device)


def halves(*shape, device):
    return torch.randn(shape).bfloat16().to(device)


def padded(lists, width, device):
    return ints([[*each, *[-1] * (width - len(each))] for each in lists], device)


class Batch:
    """Requests, each a (length, number of new tokens), and their tokens in order."""

    def __init__(self, *requests):
        torch.manual_seed(0)
        self.lengths = [length for length, _ in requests]
        self.new = [new for _, new in requests]
        self.starts = [sum(self.new[:number]) for number in range(len(requests) + 1)]
        self.requests = [number for number, new in enumerate(self.new) for _ in range(new)]
        self.seen = [max(length - new + 1 + token, 0) for length, new in requests for token in range(new)]  # the token's own included

    def __len__(self):
        return len(self.requests)


class Pages:
    """Shuffled pages for requests of some lengths. Unused entries of the table are 0, the page that the engines keep empty."""

    def __init__(self, lengths, size=64):
        needed = [-(-length // size) for length in lengths]
        free = (torch.randperm(sum(needed)) + 1).tolist()
        self.size, self.count = size, sum(needed) + 1
        self.table = torch.tensor(
            [[free.pop() if page < own else 0 for page in range(max(needed) + 2)] for own in needed], dtype=torch.int32
        )
        self.slots = [(self.table[number, :, None] * size + torch.arange(size)).flatten()[:length] for number, length in enumerate(lengths)]

    def store(self, *planes, stride=None):
        """Bytes `[pages, stride]`: within a page, each plane's rows in turn. A plane has a row for each slot."""
        used = torch.zeros(self.count * self.size, 1, dtype=torch.bool)
        used[torch.cat(self.slots)] = True
        pages = torch.cat([as_bytes(plane).masked_fill(~used, 255).view(self.count, -1) for plane in planes], 1)
        return torch.nn.functional.pad(pages, (0, (stride or pages.shape[1]) - pages.shape[1]), value=255)


class Scoring:
    """Index keys, one for every `ratio` tokens, and a query for each token. They are small integers, so every score is exact."""

    def __init__(self, batch, device, pages=None, ratio=1, padding=0, stride=None):
        self.pages = pages or Pages([length // ratio for length in batch.lengths])
        self.lens = [seen // ratio for seen in batch.seen]
        slots = self.pages.count * self.pages.size
        self.keys = torch.randint(-2, 3, (slots, 128)).double()
        self.scales = 2.0 ** torch.randint(-1, 2, (slots, 1))
        q = torch.randint(-2, 3, (len(batch) + padding, INDEX_HEADS, 128)).double()
        weights = torch.randint(-3, 4, q.shape[:2]).double()
        self.slots = [self.pages.slots[request][:length] for request, length in zip(batch.requests, self.lens, strict=True)]
        self.scores = [weights[t] @ (q[t] @ self.keys[own].T).relu() * self.scales[own, 0] for t, own in enumerate(self.slots)]
        self.q, self.weights = q.to(E4M3).to(device), weights.float().to(device)
        self.cache = self.pages.store(self.keys.to(E4M3), self.scales, stride=stride).to(device)

    def check(self, selected, as_slots=False):
        check_selection(selected, self.scores, self.slots if as_slots else None)


def check_selection(selected, scores, names=None, k=K):
    """Row r must name k of the best of `scores[r]`, each once and ahead of any -1: by position, or by its entry in `names[r]`."""
    assert selected.dtype == torch.int32 and selected.shape == (len(scores), k), (selected.dtype, selected.shape)
    for number, (row, own) in enumerate(zip(selected.tolist(), scores, strict=True)):
        count = min(k, len(own))
        score_of = dict(zip(range(len(own)) if names is None else names[number].tolist(), own.tolist(), strict=True))
        assert row[count:] == [-1] * (k - count) and len(set(row[:count]) & score_of.keys()) == count, f"row {number}: {row}"
        assert sorted(score_of[name] for name in row[:count]) == own.sort().values[len(own) - count :].tolist(), f"row {number}: {row}"


def windows(lens, device, starts=None):
    """Scores for rows of some lengths, and a matrix that has them from their starts, amid NaN."""
    torch.manual_seed(0)
    starts = starts or [0] * len(lens)
    scores = [torch.randn(length) for length in lens]
    logits = torch.full((len(lens), 1024), torch.nan)
    for row, start, own in zip(logits, starts, scores, strict=True):
        row[start : start + len(own)] = own
    return scores, logits.to(device)[:, :1000]


class Rows:
    """A KV cache of 1152 (bfloat16), 656 or 584 bytes a row: `values` for each slot, and `bytes` for each page."""

    def __init__(self, pages, row_bytes, device, stride=None):
        slots = pages.count * pages.size
        rope = torch.randn(slots, 64).bfloat16()
        if row_bytes == 1152:
            latent = torch.randn(slots, 512).bfloat16()
            planes = [torch.cat([latent, rope], 1)]
        elif row_bytes == 656:
            codes, scales = torch.randn(slots, 512).to(E4M3), torch.rand(slots, 4) + 0.5
            latent = codes.double() * scales.repeat_interleave(128, 1)
            planes = [torch.cat([as_bytes(codes), as_bytes(scales), as_bytes(rope)], 1)]
        else:
            codes, exponents = torch.randn(slots, 448).to(E4M3), torch.randint(-1, 1, (slots, 8))
            latent = codes.double() * 2.0 ** exponents[:, :7].repeat_interleave(64, 1)
            planes = [torch.cat([as_bytes(codes), as_bytes(rope)], 1), (exponents + 127).to(torch.uint8)]
        self.values = torch.cat([latent.double(), rope.double()], 1)
        self.bytes = pages.store(*planes, stride=stride).to(device)


def check_attention(out, q, rows, scale, sink=None, softcap=0.0):
    """Token t's result must be that of attending to `rows[t]`, whose first 512 channels are the values."""
    assert out.shape == (len(rows), HEADS, 512), out.shape
    for token, (result, query, own) in enumerate(zip(out.cpu().double(), q.cpu().double(), rows, strict=True)):
        scores = scale * query @ own.T
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        total = scores.exp().sum(1) + (0 if sink is None else sink.cpu().double().exp())
        expected = scores.exp() @ own[:, :512] / total[:, None] if len(own) else torch.zeros_like(result)
        error = (result - expected).norm()
        assert error <= 0.015 * expected.norm(), f"token {token}: an error of {error:.3g} in {expected.norm():.3g}"


def replayed(step, *lengths):
    """The result of `step()`. On a GPU it is that of a graph's replay, captured while the tensors `lengths` held ones."""
    if not lengths[0].is_cuda:
        return step()
    real = [tensor.clone() for tensor in lengths]
    for tensor in lengths:
        tensor.fill_(1)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    for tensor, values in zip(lengths, real, strict=True):
        tensor.copy_(values)
    graph.replay()
    torch.cuda.synchronize()
    return result
