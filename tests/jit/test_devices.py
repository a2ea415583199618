"""Which GPUs are served, and how a smaller one is described. PyTorch's and the driver's answers are given by the tests."""

import pytest
import torch

import cute_topk
from cute_topk import jit
from cute_topk.jit import devices, driver
from cute_topk.jit.architectures import target_named
from cute_topk.kernels.contract import LIMITS, Device

from .tiny.config import Add

H100 = Device(0, "H100", "sm_90a", LIMITS["sm_90a"], 132, ((16, 7), (8, 15), (4, 30), (3, 39), (2, 66), (1, 132)))


@pytest.mark.parametrize(
    ("name", "arch", "family"),
    [
        *((arch, arch, arch) for arch in LIMITS),
        ("sm_90", "sm_90a", "sm_90a"),
        ("9.0", "sm_90a", "sm_90a"),
        ("10.3", "sm_103a", "sm_103a"),
        ("sm_87", "sm_87", "sm_80"),
        ("sm_107", "sm_100f", "sm_100a"),
        ("sm_110", "sm_110a", "sm_100a"),
        ("sm_121a", "sm_120", "sm_120"),
    ],
)
def test_targets(name, arch, family):
    assert target_named(name) == (arch, LIMITS[family])


@pytest.mark.parametrize("capability", [(7, 5), (13, 0)])
def test_a_gpu_without_kernels_gets_a_clear_error(capability, install_gpu):
    install_gpu(capability)
    assert not cute_topk.is_available()
    with pytest.raises(RuntimeError, match=r"cuda:0 \(Some GPU\) is sm_{}{}; there are kernels for sm_80".format(*capability)):
        cute_topk.warmup()


def test_an_old_driver_gets_a_clear_error(install_gpu, monkeypatch):
    install_gpu((8, 0))
    monkeypatch.setattr(devices.driver, "version", lambda: 12020)
    assert not cute_topk.is_available()
    with pytest.raises(RuntimeError, match=r"the driver is for CUDA 12\.2, and one for 12\.4 or later"):
        cute_topk.warmup()


def test_a_gpu_that_is_not_there(install_gpu):
    install_gpu((8, 0))
    assert cute_topk.is_available() and cute_topk.is_available("cuda:0") and not cute_topk.is_available(1)
    with pytest.raises(RuntimeError, match="there is no cuda:1"):
        cute_topk.warmup(device="cuda:1")


def test_the_cpu_needs_no_kernels():
    assert not cute_topk.is_available("cpu")
    assert jit.device_of(torch.empty(1)) is None


@pytest.mark.parametrize(
    ("pretence", "family", "waves"),
    [
        ({}, "sm_90a", H100.waves),
        ({"largest_cluster": 3}, "sm_90a", ((3, 39), (2, 66), (1, 132))),
        ({"sm_count": 14}, "sm_90a", ((8, 1), (4, 3), (3, 4), (2, 7), (1, 14))),
        ({"family": "sm_89", "sm_count": 58}, "sm_89", ((1, 58),)),
        ({"family": "sm_120", "largest_cluster": 2, "sm_count": 170}, "sm_120", ((2, 66), (1, 132))),
    ],
)
def test_pretending(pretence, family, waves, install_gpu):
    install_gpu((9, 0))
    devices._real[0] = H100
    with jit.pretend(**pretence):
        assert devices.device_at(0) == Device(0, "H100", "sm_90a", LIMITS[family], waves[-1][1], waves)
    assert devices.device_at(0) == H100


def test_a_gpu_cannot_pretend_to_be_larger(install_gpu):
    install_gpu((8, 9))
    with jit.pretend(family="sm_90a"), pytest.raises(ValueError, match="family must have nothing that Some GPU lacks"):
        devices.device_at(0)


@pytest.mark.compiles
@pytest.mark.parametrize("parameters", [[(0, 8)], [(0, 8), (8, 8)], [(0, 8), (8, 4), (12, 4)]], ids=["fewer", "wider", "more"])
def test_a_kernel_with_other_parameters_than_are_packed_is_refused(install_gpu, monkeypatch, parameters):
    install_gpu((8, 9))
    monkeypatch.setattr(driver, "load_kernel", lambda *_: (None, parameters))
    with pytest.raises(RuntimeError, match=f"{len(parameters)} parameters .* where it is passed 2 of 12"):
        jit.kernels(Add(), devices.device_at(0))
