"""Which caches each family of attention kernels says that it can read."""

import pytest

from cute_topk.kernels.attention import config as dispatch
from cute_topk.kernels.attention.arguments import Shape
from cute_topk.kernels.contract import LIMITS
from cute_topk.kernels.formats import FORMATS, Field, Format, Segment, Storage


def plain(dtype, separate_values=False, kv_heads=1):
    return Storage("plain", dtype, separate_values, kv_heads)


def packed(format):
    return Storage(format, "uint8", separate_values=False, kv_heads=1)


@pytest.mark.parametrize(
    ("storage", "wide"),
    [
        (plain("bfloat16"), True),
        (plain("bfloat16", separate_values=True), False),
        (plain("bfloat16", kv_heads=2), False),
        (plain("int8"), False),
        (plain("float8_e4m3fn"), False),
        (packed("deepseek_v4"), False),
    ],
)
def test_only_the_wide_kernel_needs_16_bit_latents(storage, wide):
    shape = Shape("bfloat16", heads=64, dim=512, value_dim=512, sources=(storage,))
    assert dispatch.decode.supports(storage) and dispatch.general.supports(storage)
    assert dispatch.wide.supports(storage) == wide
    assert bool(dispatch.wide.variants(shape, LIMITS["sm_90a"])) == wide


def test_a_format_that_no_kernel_reads_is_refused(monkeypatch):
    sixteen_to_a_scale = Segment(Field("e4m3", 512, at=0), scales=Field("e8m0", 32, at=512))
    monkeypatch.setitem(FORMATS, "fine_scales", Format(planes=(544,), value_dim=512, segments=(sixteen_to_a_scale,)))
    shape = Shape("bfloat16", heads=64, dim=512, value_dim=512, sources=(packed("fine_scales"),))
    with pytest.raises(ValueError, match="cannot read format 'fine_scales'"):
        dispatch.variants(shape, LIMITS["sm_90a"])
