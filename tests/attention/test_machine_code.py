"""What ptxas makes of the tuned kernels. It spills registers, and serialises wgmma when one role is short of them, without a word."""

import os
import re
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import pytest
import torch

from cute_topk.jit import architectures, cache, library
from cute_topk.jit.key import kernel_key
from cute_topk.kernels.attention.decode import config as decode
from cute_topk.kernels.attention.decode.tuning import Registers
from cute_topk.kernels.contract import LIMITS
from cute_topk.signatures import Attention, CacheLayout

ARCH, BF16, F16, FP8 = "sm_90a", torch.bfloat16, torch.float16, torch.float8_e4m3fn
TOOL_FOLDERS = [*map(str, Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin")), *os.get_exec_path()]
NVDISASM = shutil.which("nvdisasm", path=os.pathsep.join(TOOL_FOLDERS))

pytestmark = [pytest.mark.compiles, pytest.mark.skipif(NVDISASM is None, reason="needs the package nvidia-cuda-nvdisasm")]

V32, V4, V41, FP4 = (CacheLayout(format=f"deepseek_{name}") for name in ("v32", "v4", "v41", "v41_fp4"))
TUNED = {
    "v32": Attention(dtype=BF16, heads=128, caches=[V32]),
    "v4": Attention(dtype=BF16, heads=128, caches=[V4, V4]),
    "mla": Attention(dtype=BF16, heads=128, caches=[CacheLayout(dim=576, value_dim=512)]),
    "mla_pair": Attention(dtype=BF16, heads=128, caches=[CacheLayout(dim=576, value_dim=512, key_split=512)]),
    "v41": Attention(dtype=BF16, heads=128, caches=[V41]),
    "v41_and_fp4": Attention(dtype=BF16, heads=128, caches=[V41, FP4]),
    "gqa": Attention(dtype=BF16, heads=24, caches=[CacheLayout(kv_heads=2, dim=256, separate_values=True)]),
    "gqa_fp8": Attention(dtype=BF16, heads=24, caches=[CacheLayout(dtype=FP8, kv_heads=2, dim=256, separate_values=True)]),
    "gqa_int8_f16": Attention(dtype=F16, heads=8, caches=[CacheLayout(dtype=torch.int8, kv_heads=2, dim=128, separate_values=True)]),
}


@dataclass(frozen=True)
class Kernels:
    """A signature of just these kernels."""

    configs: tuple

    def _variants(self, limits):
        return self.configs


def listings(configs, folder):
    """Each kernel and its disassembly."""
    library.warm_cache([Kernels(tuple(configs))], architectures.target_named(ARCH, "arch"))
    for config in configs:
        code = cache.Cache().read(kernel_key(config, ARCH))
        (folder / "kernel.cubin").write_bytes(code[code.index(b"\x7fELF") :])  # it follows the container's header
        yield config, subprocess.run([NVDISASM, "-c", folder / "kernel.cubin"], check=True, capture_output=True, text=True).stdout


def faults(configs, folder):
    """For each kernel, what is wrong with its machine code."""
    found = {}
    for config, text in listings(configs, folder):
        assert re.search(r"\bHG?MMA\b", text), "no tensor-core instruction: this is not the kernel"
        found[config] = set()
        if re.search(r"\b(LDL|STL)\b", text):
            found[config].add("spilled")
        if "HGMMA" in text and text.count("WARPGROUP.DEPBAR") >= text.count("HGMMA"):  # a wait after every product
            found[config].add("serialised")
    return found


@pytest.mark.parametrize("model", TUNED)
def test_tuned_kernels_neither_spill_nor_serialise(model, tmp_path):
    configs = [config for config in TUNED[model]._variants(LIMITS[ARCH]) if ".general." not in config.program]
    assert configs
    assert {config: wrong for config, wrong in faults(configs, tmp_path).items() if wrong} == {}


@pytest.mark.parametrize(("model", "heads"), [("v32", 32), ("v32", 64), ("v4", 8), ("v4", 32)])
def test_a_launch_fetches_the_usual_loops(model, heads, tmp_path):
    """It fetches 64 KiB, which the score warps' loop may barely pass. Exact mode comes after their merge, with a copy of that."""
    config = next(config for config in decode.variants(TUNED[model]._shape(), LIMITS[ARCH]) if config.heads == heads)
    [(_, text)] = listings([config], tmp_path)
    found = re.findall(r"/\*([0-9a-f]+)\*/.*(USETMAXREG|MMA|STAS)\b", text)
    names, addresses = zip(*((name, int(next(run)[0], 16)) for name, run in groupby(found, itemgetter(1))), strict=True)
    values_and_scores = ("USETMAXREG", "MMA", "STAS") * 2  # the gather warps, which come first, have no product and no merge
    assert names[:8] == (*values_and_scores, "MMA", "STAS")
    assert addresses[5] < 68 << 10


def test_a_kernel_short_of_registers_is_caught(tmp_path):
    widest = decode.variants(TUNED["v32"]._shape(), LIMITS[ARCH])[-1]
    starved = replace(widest, schedule=replace(widest.schedule, registers=(Registers(gather=88, score=136, value=144),) * 2))
    assert faults([starved], tmp_path) == {starved: {"spilled", "serialised"}}
