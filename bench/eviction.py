"""Two kernels that run between timed calls, to leave the caches as the rest of a decode step would.

They are PTX that the driver compiles, so that timing needs no CUDA toolkit, and the timer knows them by their names.
"""

import ctypes
import functools
from typing import Any

import torch
from cuda.bindings import driver

from cute_topk.jit.driver import call

L2_KERNEL, CODE_KERNEL = "evict_l2", "evict_code"

BLOCKS, THREADS, LOADS = 1024, 512, 8  # enough 16-byte loads in flight to read at the memory's full rate
ROUND_BYTES = BLOCKS * THREADS * LOADS * 16
L2_MULTIPLE = 3.5  # L2 does not replace its oldest line first, so its own size would leave some behind: 192 MiB on an H100
CODE_INSTRUCTIONS = 16384  # of 16 bytes each: twice the 128 KiB instruction cache
CODE_BLOCKS_PER_SM, CODE_THREADS = 4, 128  # so that every scheduler of every SM runs it

HEADER = ".version 7.0\n.target sm_80\n.address_size 64\n"


def l2_source() -> str:
    """Evicts by reading, so that no dirty line is left for the timed kernel to write back."""
    stride = ROUND_BYTES // LOADS
    loads = "".join(f"ld.global.nc.v2.b64 {{%v{2 * i}, %v{2 * i + 1}}}, [%at+{i * stride}];\n" for i in range(LOADS))
    folds = "".join(f"xor.b64 %seen, %seen, %v{i};\n" for i in range(2 * LOADS))
    return f"""{HEADER}
.visible .entry {L2_KERNEL}(.param .u64 first, .param .u64 end, .param .u64 sink) {{
.reg .b64 %at, %end, %sink, %seen, %v<{2 * LOADS}>;
.reg .b32 %block, %thread;
.reg .pred %more;
ld.param.u64 %at, [first];
ld.param.u64 %end, [end];
ld.param.u64 %sink, [sink];
mov.u32 %block, %ctaid.x;
mov.u32 %thread, %tid.x;
mad.wide.u32 %sink, %thread, 8, %sink;
mad.lo.u32 %thread, %block, {THREADS}, %thread;
mad.wide.u32 %at, %thread, 16, %at;
mov.b64 %seen, 0;
round:
{loads}{folds}add.u64 %at, %at, {ROUND_BYTES};
setp.lt.u64 %more, %at, %end;
@%more bra round;
st.global.b64 [%sink], %seen;
ret;
}}
"""


def code_source() -> str:
    """Straight-line code, each instruction waiting for the one before so that none can be dropped."""
    chain = "mad.lo.s32 %x, %x, %x, %y;\n" * CODE_INSTRUCTIONS
    return f"""{HEADER}
.visible .entry {CODE_KERNEL}(.param .u64 sink) {{
.reg .b64 %sink;
.reg .b32 %x, %y;
ld.param.u64 %sink, [sink];
mov.u32 %x, %tid.x;
ld.global.b32 %y, [%sink];
{chain}st.global.b32 [%sink+4], %x;
ret;
}}
"""


@functools.cache
def _load(name: str, source: str) -> Any:
    return call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, source.encode() + b"\0"), name.encode())


def _launch(kernel: Any, blocks: int, threads: int, *addresses: int) -> None:
    parameters = (addresses, (ctypes.c_void_p,) * len(addresses))
    call(driver.cuLaunchKernel, kernel, blocks, 1, 1, threads, 1, 1, 0, torch.cuda.current_stream().cuda_stream, parameters, 0)


class Evictor:
    """Launches the kernels on the current stream of the current GPU."""

    def __init__(self) -> None:
        properties = torch.cuda.get_device_properties(torch.cuda.current_device())
        rounds = -(-int(properties.L2_cache_size * L2_MULTIPLE) // ROUND_BYTES)
        self._ballast = torch.ones(rounds * ROUND_BYTES, dtype=torch.uint8, device="cuda")
        self._sink = torch.zeros(THREADS, dtype=torch.int64, device="cuda")
        self._code_blocks = CODE_BLOCKS_PER_SM * properties.multi_processor_count
        self._read = _load(L2_KERNEL, l2_source())

    @functools.cached_property
    def _long_code(self) -> Any:
        return _load(CODE_KERNEL, code_source())

    def read(self, data: torch.Tensor) -> None:
        """Read a tensor whose size is a multiple of `ROUND_BYTES`."""
        _launch(self._read, BLOCKS, THREADS, data.data_ptr(), data.data_ptr() + data.nbytes, self._sink.data_ptr())

    def evict(self, code: bool) -> None:
        if code:
            _launch(self._long_code, self._code_blocks, CODE_THREADS, self._sink.data_ptr())
        self.read(self._ballast)
