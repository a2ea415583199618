"""Reads what the compiler made. `python -m tests.jit.machine_code [ARCH ...]` prints a line for each kernel of the representatives.

Names and comments do not reach the `.text` section, so a change that leaves this listing as it was needs no GPU to be trusted.
"""

import hashlib
import io
import struct
import sys
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

import cute_topk
from cute_topk.jit.cache import Cache
from cute_topk.jit.key import kernel_key
from cute_topk.kernels.contract import LIMITS

from .representatives import served_by

SIZED_ATTRIBUTE = 4  # in `.nv.info`, the form of an attribute whose length follows; the others take four bytes
EIATTR_KPARAM_INFO, EIATTR_REGCOUNT, EIATTR_KPARAM_INFO_V2 = 0x17, 0x2F, 0x45
TARGET_AT, ARCH_SPECIFIC = 44, 1 << 20  # in the container's header, the GPU's number and, 12 bytes on, flags


class MachineCode(NamedTuple):
    registers: int
    parameters: list[tuple[int, int]]  # the offset and size of each
    text: str  # a hash of the instructions


def cubin(config, arch):
    code = Cache().read(kernel_key(config, arch))
    return code[code.index(b"\x7fELF") :]  # it follows the container's header


def target(config, arch):
    """The architecture that a cached kernel's container names to the driver."""
    number, flags = struct.unpack_from("<I8xQ", Cache().read(kernel_key(config, arch)), TARGET_AT)
    return f"sm_{number}{'a' if flags & ARCH_SPECIFIC else ''}"


def attributes(section):
    data, at = section.data(), 0
    while at < len(data):
        form, name, size = struct.unpack_from("<BBH", data, at)
        size *= form == SIZED_ATTRIBUTE
        yield name, data[at + 4 : at + 4 + size]
        at += 4 + size


def read(config, arch):
    """Of a kernel that is in the cache."""
    sections = list(ELFFile(io.BytesIO(cubin(config, arch))).iter_sections())
    found = [attribute for section in sections if section.name.startswith(".nv.info") for attribute in attributes(section)]
    [registers] = [struct.unpack("<II", value)[1] for name, value in found if name == EIATTR_REGCOUNT]
    parameters = {}
    for name, value in found:
        if name in (EIATTR_KPARAM_INFO, EIATTR_KPARAM_INFO_V2):
            _, ordinal, offset, flags = struct.unpack("<IHHI", value)
            parameters[ordinal] = (offset, flags >> 18 if name == EIATTR_KPARAM_INFO else flags & 0xFFFF)
    [text] = [section.data() for section in sections if section.name.startswith(".text.")]
    return MachineCode(registers, [parameters[ordinal] for ordinal in sorted(parameters)], hashlib.sha256(text).hexdigest()[:16])


if __name__ == "__main__":
    for arch in sys.argv[1:] or ["sm_90a"]:
        served = served_by(LIMITS[arch])
        cute_topk.warmup(*served, arch=arch)
        for number, signature in enumerate(served):
            for variant, config in enumerate(signature._variants(LIMITS[arch])):
                registers, parameters, text = read(config, arch)
                print(arch, type(signature).__name__, f"{number}.{variant}", registers, text, *(offset for offset, _ in parameters))
