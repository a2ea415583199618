"""What every kernel tells the host about itself. Imports no compiler.

A kernel takes scalars only, tensors being addresses and strides. So one compile serves every shape, stride and
integer width, and an optional tensor is an address of zero.
"""

import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple, TypeAlias, get_type_hints


@dataclass(frozen=True)
class TiledTensor:
    """A tensor that a kernel copies in boxes with the TMA unit. Dimensions are listed innermost first, and that one is contiguous."""

    address: Any  # a multiple of 16 bytes, as the strides are
    element_bytes: int
    sizes: tuple[int, ...]  # what a box has beyond these reads as zeros
    strides: tuple[int, ...]  # in bytes, of all dimensions but the first
    box: tuple[int, ...]
    swizzle: int = 0  # 0, 32, 64 or 128 bytes


if TYPE_CHECKING:  # the same record holds Python numbers on the host and traced values in a kernel
    I32: TypeAlias = Any
    I64: TypeAlias = Any
    F32: TypeAlias = Any
    Address: TypeAlias = Any
    TensorMap: TypeAlias = Any
else:
    I32, I64, F32 = Annotated[int, "Int32"], Annotated[int, "Int64"], Annotated[float, "Float32"]
    Address = I64
    TensorMap = Annotated[TiledTensor, "TensorMap"]  # the host encodes it at each launch, and the kernel gets the descriptor's address

KIB = 1 << 10
PARAMETER_BYTES = {"Int32": 4, "Int64": 8, "Float32": 4, "TensorMap": 128}
FLOAT_DTYPES = ("float32", "bfloat16", "float16")


class PerRow(NamedTuple):
    """One integer per row, int32 or int64, at any stride."""

    address: Address  # 0: the caller gave none
    step: I64  # bytes between rows, plus 1 if the integers are int64


class Divisor(NamedTuple):
    """A run-time divisor, prepared so that `fast_divmod` by it takes five instructions and no branch, power of two or not."""

    value: I32
    inverse: I32  # (2^32 - 1) // value

    @staticmethod
    def of(value: int) -> "Divisor":
        """Prepare it on the host."""
        return Divisor(value, -1 if value == 1 else 0xFFFFFFFF // value)


class Floats(NamedTuple):
    """Floating-point numbers whose type is known only at the launch."""

    address: Address  # 0: the caller gave none
    dtype: I32  # its place in FLOAT_DTYPES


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


class SmemLayout(SimpleNamespace):
    """The byte offsets of the parts of a block's shared memory, which lie end to end in the order of the keywords.

    Each keyword gives a part's size in bytes, or its size and alignment. `end` is the size of the whole.
    """

    def __init__(self, **parts: int | tuple[int, int]) -> None:
        offset = 0
        for name, part in parts.items():
            size, alignment = part if isinstance(part, tuple) else (part, 1)
            offset += -offset % alignment
            setattr(self, name, offset)
            offset += size
        self.end = offset

    def at(self, base: Any) -> Any:
        """The same parts as addresses, for a block whose shared memory begins at `base`."""
        return SimpleNamespace(**{name: base + offset for name, offset in vars(self).items()})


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
    """One GPU, or a green context's share of it, as the driver describes it."""

    index: int
    name: str
    arch: str  # what its kernels are compiled for
    limits: Limits  # what they may use: its own architecture's, or a smaller one's under `jit.pretend`
    sm_count: int
    waves: tuple[tuple[int, int], ...]  # (cluster size, how many run at once with one block per SM), largest first, down to size 1
    context: int = 0  # the id of the green context that has these SMs; 0 for the whole GPU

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


@functools.cache
def parameters(record: type) -> dict[str, str]:
    """A kernel's parameters, which are a record's scalars, depth first. Maps a path such as "bounds.lens.address" to its type."""
    found: dict[str, str] = {}
    for name, kind in fields(record).items():
        found |= {f"{name}.{path}": own for path, own in parameters(kind).items()} if is_record(kind) else {name: kind.__metadata__[0]}
    return found


def flatten(record: tuple[Any, ...]) -> list[Any]:
    """A record's scalars, depth first."""
    return [scalar for value in record for scalar in (flatten(value) if isinstance(value, tuple) else (value,))]


def zeros(record: type) -> Any:
    """A record whose scalars are all zero, for an argument that is absent."""
    return record(*(zeros(kind) if is_record(kind) else 0 for kind in fields(record).values()))
