import os
import time

from cutlass import Int32, cute

from cute_topk.kernels.primitives.memory import load, store

from .config import THREADS


def _misbehave(fault):
    if fault == "raises":
        raise ValueError("this kernel is out of order")
    if fault == "crashes":
        os.write(2, b"the compiler's last words\n")
        os._exit(3)
    if fault == "hangs":
        time.sleep(600)


def add(config, arguments):
    _misbehave(config.fault)
    address = arguments.out + (cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]) * 4
    store(address, load(address, Int32) + arguments.value * config.factor)
