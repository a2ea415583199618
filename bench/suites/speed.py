"""The suites that set cute_topk beside PyTorch and the peers."""

from ..attention import AttentionCell
from ..topk import MAIN, K, M, TopkCell
from .suite import Suite, group_table

OTHER = (("bfloat16", 2048), ("float32", 512))
HARD = ("narrow", "plateau", "ascending", "constant", "periodic")
LONG = (128 * K, M)

TOPK_CELLS = [
    *(TopkCell("long", *kind, rows, length, M) for kind in MAIN + OTHER for length in LONG for rows in (1, 8, 32, 66)),
    *(TopkCell("long", *kind, rows, length, M) for kind in MAIN for length in LONG for rows in (16, 40)),
    *(TopkCell("short", *kind, rows, length, 160 * K) for kind in MAIN for length in (8 * K, 32 * K) for rows in (1, 32, 256)),
    *(TopkCell("short", "bfloat16", 512, rows, 16 * K, 16 * K) for rows in (1, 32, 256)),
    *(TopkCell("mixed", *kind, rows, M, M, "mixed") for kind in MAIN for rows in (32, 67, 128)),
    *(TopkCell("wide", *kind, rows, 128 * K, 128 * K) for kind in MAIN for rows in (256, 1024)),
    *(TopkCell("wide", *kind, 4096, 32 * K, 32 * K, "causal") for kind in MAIN),
    *(TopkCell("hard", *kind, 8, 128 * K, M, data=data) for kind in MAIN for data in HARD),
    *(TopkCell("hard", *kind, rows, M, M, data=data) for kind in MAIN for rows in (1, 32) for data in ("periodic", "runs")),
]

LENGTH_CELLS = [TopkCell(f"rows={rows}", *kind, rows, K << power, M) for rows in (1, 32) for kind in MAIN for power in range(2, 11)]

ATTENTION_CELLS = [
    *(AttentionCell("few", "mla_fp8", heads, tokens) for heads in (8, 16) for tokens in (1, 8, 32, 128)),
    *(AttentionCell("few", "v4_fp8", 16, tokens) for tokens in (1, 32, 128)),
    *(AttentionCell("many", "mla_fp8", heads, tokens) for heads in (64, 128) for tokens in (1, 8, 32, 128)),
    *(AttentionCell("many", "v4_fp8", 64, tokens) for tokens in (1, 32, 128)),
    *(AttentionCell("bf16", "mla_bf16", heads, tokens) for heads in (16, 128) for tokens in (1, 32, 128)),
    *(AttentionCell("gqa", model, 24, tokens) for model in ("gqa_bf16", "gqa_fp8") for tokens in (1, 8, 32, 128)),
    AttentionCell("prefill", "mla_bf16", 128, 2048),
]

BETWEEN = (3, 20, 56, 80)
TOKEN_CELLS = [
    *(AttentionCell("few", "mla_fp8", 16, tokens) for tokens in BETWEEN),
    *(AttentionCell("many", "mla_fp8", heads, tokens) for heads in (64, 128) for tokens in BETWEEN),
    *(AttentionCell("gqa", "gqa_bf16", 24, tokens) for tokens in BETWEEN),
    *(AttentionCell(f"heads={heads}", "mla_fp8", heads, tokens) for heads in (12, 32) for tokens in BETWEEN),
]

TOPK = Suite("top-k beside torch.topk, the peers and the floor", TOPK_CELLS, group_table, has_groups=True)
LENGTHS = Suite("top-k latency against the length of a row", LENGTH_CELLS, group_table, has_groups=True)
ATTENTION = Suite("attention beside plain PyTorch, the peers and the floor", ATTENTION_CELLS, group_table, has_groups=True)
TOKENS = Suite("attention at token and head counts between those of `attention`", TOKEN_CELLS, group_table, has_groups=True)
