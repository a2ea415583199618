"""DeepSeek V3.2: 512 e4m3 channels, a float32 scale for each 128 of them, and 64 bfloat16 RoPE channels that only the keys use."""

from ....formats import Storage
from .row import Row, Span

LATENT, ROPE = Span("e4m3", range(512), at=0), Span("bf16", range(512, 576), at=528)


def describe(storage: Storage, dim: int, value_dim: int) -> Row:
    return Row(pieces=(656,), keys=(LATENT, ROPE), values=(LATENT,), scale_group=128, scales_at=512, scale_words=4)
