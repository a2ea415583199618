"""What every kernel tells the host about itself. Imports no compiler.

A kernel takes scalars only, tensors being addresses and strides. So one compile serves every shape, stride and
integer width, and an optional tensor is an address of zero.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, TypeAlias, get_type_hints

if TYPE_CHECKING:  # the same record holds Python numbers on the host and traced values in a kernel
    I32: TypeAlias = Any
    I64: TypeAlias = Any
    F32: TypeAlias = Any
    Address: TypeAlias = Any
else:
    I32, I64, F32 = Annotated[int, "Int32"], Annotated[int, "Int64"], Annotated[float, "Float32"]
    Address = I64

KIB = 1 << 10
PARAMETER_BYTES = {"Int32": 4, "Int64": 8, "Float32": 4}


class PerRow(NamedTuple):
    """One integer per row, int32 or int64, at any stride."""

    address: Address  # 0: the caller gave none
    step: I64  # bytes between rows, plus 1 if the integers are int64


@dataclass(frozen=True)
class Limits:
    """What every GPU of one architecture has. These decide which kernels are built for it."""

    arch: str
    block_smem_bytes: int
    sm_smem_bytes: int
    clusters: bool  # and with them st.async, bulk copies and programmatic launches
    wgmma: bool = False
    fp8: bool = True

    def smem_bytes(self, blocks_per_sm: int) -> int:
        """The most that a block may take if this many are to share an SM. The driver keeps 1 KiB of each block's."""
        return min(self.block_smem_bytes, self.sm_smem_bytes // blocks_per_sm - KIB)


LIMITS = {
    limits.arch: limits
    for limits in (
        Limits("sm_80", 163 * KIB, 164 * KIB, clusters=False, fp8=False),
        Limits("sm_86", 99 * KIB, 100 * KIB, clusters=False, fp8=False),
        Limits("sm_89", 99 * KIB, 100 * KIB, clusters=False),
        Limits("sm_90a", 227 * KIB, 228 * KIB, clusters=True, wgmma=True),
        Limits("sm_100a", 227 * KIB, 228 * KIB, clusters=True),
        Limits("sm_103a", 227 * KIB, 228 * KIB, clusters=True),
        Limits("sm_120", 99 * KIB, 100 * KIB, clusters=True),
    )
}


@dataclass(frozen=True)
class Device:
    """One GPU, as the driver describes it."""

    index: int
    name: str
    arch: str  # what its kernels are compiled for
    limits: Limits  # what they may use: its own architecture's, or a smaller one's under `jit.pretend`
    sm_count: int
    waves: tuple[tuple[int, int], ...]  # (cluster size, how many run at once with one block per SM), largest first, down to size 1

    def __hash__(self) -> int:
        return self.index  # every call looks its plan up by device, and hashing all the fields would cost a microsecond


@dataclass(frozen=True)
class KernelConfig:
    """All that is fixed when one kernel is compiled. Subclasses hold only numbers, strings, tuples and such dataclasses."""

    program: ClassVar[str]  # "module:function"; the function takes (config, arguments) and is the kernel's body
    arguments: ClassVar[type]  # a NamedTuple of I32, I64, F32, Address and other such records

    @property
    def threads(self) -> int:
        raise NotImplementedError

    @property
    def smem_bytes(self) -> int:
        return 0

    @property
    def blocks_per_sm(self) -> int:
        """How many blocks the registers must leave room for."""
        return 1

    @property
    def clustered(self) -> bool:
        """Whether it is launched in clusters. Their size is chosen at each launch, and may be 1."""
        return False

    @property
    def use_pdl(self) -> bool:
        """Whether it may start before the previous kernel ends. Its body must then wait before it touches global memory."""
        return False


@functools.cache
def fields(record: type) -> dict[str, Any]:
    """A record's field types: another record, or an annotated scalar."""
    return get_type_hints(record, include_extras=True)


def is_record(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple)


def scalar_types(record: type) -> Iterator[str]:
    """The DSL's name for each scalar of a record, depth first: the order of a launch's arguments."""
    for kind in fields(record).values():
        if is_record(kind):
            yield from scalar_types(kind)
        else:
            yield kind.__metadata__[0]


def flatten(record: tuple[Any, ...]) -> list[Any]:
    """A record's scalars, depth first."""
    return [scalar for value in record for scalar in (flatten(value) if isinstance(value, tuple) else (value,))]


class Matrix(NamedTuple):
    """A tensor `[rows, columns]` whose columns are contiguous."""

    address: Address  # 0: the caller gave none
    pitch: I64  # bytes between rows


class HeadTensor(NamedTuple):
    """A tensor `[tokens, heads, ...]`. Strides are in bytes; queries and outputs are aligned to 16."""

    address: Address
    token_stride: I64
    head_stride: I64


class PagedTensor(NamedTuple):
    """A tensor `[pages, page_size, kv_heads, channels]`. Strides are in bytes; rows are aligned to 8 elements, packed ones to 16 bytes."""

    address: Address
    page_stride: I64
    row_stride: I64
    head_stride: I64


class Scales(NamedTuple):
    """The float32 factors of an int8 or float8 cache."""

    address: Address  # 0: all ones
    head_stride: I32  # in bytes; both strides are 0 for a single factor
    channel_stride: I32  # 4 or 0
