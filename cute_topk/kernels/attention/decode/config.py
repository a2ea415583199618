"""Which decode kernels are built for a shape, and how long each would take. Imports no compiler."""

from collections.abc import Iterator

from ...contract import Device, Limits
from ..arguments import Shape
from ..plans import AttentionConfig, Plan, Work


def variants(shape: Shape, limits: Limits) -> tuple[AttentionConfig, ...]:
    return ()


def plans(shape: Shape, device: Device, work: Work) -> Iterator[Plan]:
    yield from ()
