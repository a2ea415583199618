"""Every operation compiles for every supported GPU, within what that GPU has."""

import pytest

import cute_topk
from cute_topk import signatures
from cute_topk.jit.launching import check_parameters
from cute_topk.kernels.contract import LIMITS

from .representatives import REPRESENTATIVES, served_by

COMPILED_FOR = ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_103a", "sm_120"]


def test_every_operation_has_a_representative():
    operations = {name for name in signatures.__all__ if hasattr(getattr(signatures, name), "_variants")}
    assert operations <= {type(signature).__name__ for signature in REPRESENTATIVES}


@pytest.mark.parametrize("arch", LIMITS)
def test_kernels_ask_only_for_what_the_gpu_has(arch):
    limits = LIMITS[arch]
    for signature in served_by(limits):
        configs = signature._variants(limits)
        assert configs and len(set(configs)) == len(configs), signature
        for config in configs:
            assert config.smem_bytes <= limits.smem_bytes(config.blocks_per_sm), config
            assert config.threads <= 1024, config
            assert limits.clusters or not (config.clustered or config.use_pdl), config


@pytest.mark.compiles
@pytest.mark.parametrize("arch", COMPILED_FOR)
def test_kernels_compile(arch):
    machine_code = pytest.importorskip("tests.jit.machine_code", reason="needs the package pyelftools")
    served = served_by(LIMITS[arch])
    configs = {config for signature in served for config in signature._variants(LIMITS[arch])}
    report = cute_topk.warmup(*served, arch=arch)
    assert report.compiled + report.loaded == len(configs)
    for config in configs:
        assert machine_code.target(config, arch) == arch
        check_parameters(config, machine_code.read(config, arch).parameters)
