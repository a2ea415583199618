"""Which target a GPU's kernels are compiled for, and which family's limits they keep to."""

import re
from typing import NamedTuple

from ..kernels.contract import LIMITS, Limits


class Target(NamedTuple):
    arch: str
    limits: Limits


# Embedded GPUs, which do not run a relative's binaries: their own target, with the limits of a family that has no more than they do.
# Thor is 10.1 to CUDA 12 and 11.0 to CUDA 13. Given sm_110a, the DSL's CUDA 12 build compiles for sm_101a.
_THOR = Target("sm_110a", LIMITS["sm_100a"])
_RELATIVES = {(8, 7): Target("sm_87", LIMITS["sm_80"]), (10, 1): _THOR, (11, 0): _THOR}

# Any other minor version runs the binaries of these targets, which are compatible within a major version.
_MAJOR_VERSIONS = {8: Target("sm_86", LIMITS["sm_86"]), 10: Target("sm_100f", LIMITS["sm_100a"]), 12: Target("sm_120", LIMITS["sm_120"])}

SUPPORTED = ", ".join(LIMITS)


def target_for(major: int, minor: int) -> Target | None:
    """The target for a compute capability; None if there are no kernels for it."""
    for arch in (f"sm_{major}{minor}", f"sm_{major}{minor}a"):
        if arch in LIMITS:
            return Target(arch, LIMITS[arch])
    return _RELATIVES.get((major, minor)) or _MAJOR_VERSIONS.get(major)


def target_named(name: str, argument: str = "arch") -> Target:
    """The target that a GPU called "sm_90", "sm_90a" or "9.0" takes."""
    if not isinstance(name, str):
        raise TypeError(f"{argument} must be a string such as 'sm_90a', not {name!r}")
    match = re.fullmatch(r"(?:sm_)?(\d{1,2})\.?(\d)[af]?", name)
    target = target_for(int(match[1]), int(match[2])) if match else None
    if target is None:
        raise ValueError(f"{argument} must be one of {SUPPORTED} or a later minor version, not {name!r}")
    return target
