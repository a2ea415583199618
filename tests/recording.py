"""An H100 that takes CPU tensors and records its launches, so that plans are tested without a GPU or a compiler.

All of the package's own code runs. Only the driver is replaced.
"""

import ctypes
import struct
from types import SimpleNamespace

import torch
from cuda.bindings import driver as cuda

from cute_topk import jit
from cute_topk.jit import devices, driver
from cute_topk.kernels.contract import LIMITS, PARAMETER_BYTES, Device, parameters
from cute_topk.ops import plans, workspace

WAVES = {16: 7, 12: 7, 10: 7, 9: 9, 8: 15, 7: 15, 6: 17, 5: 22, 4: 30, 3: 39, 2: 66, 1: 132}
H100 = Device(0, "H100", "sm_90a", LIMITS["sm_90a"], 132, tuple(WAVES.items()))
CODES = {"Int32": "i", "Int64": "q", "Float32": "f", "TensorMap": "128s"}


class Recorder:
    """`launches` has each one's `config`, `grid`, `cluster`, `stream` and `arguments`, the last by paths such as "out.address"."""

    def __init__(self, patch):
        self.launches, self.plans_made, self.green_context, self.stream = [], 0, None, 0
        patch.setattr(devices, "_real", {0: H100})
        patch.setattr(devices, "_described", {})
        patch.setattr(jit, "device_of", lambda tensor: devices.device_at(0) if tensor.is_cpu else None)
        patch.setattr(jit, "kernels", self._kernels)
        patch.setattr(driver, "green_context", lambda *_: self.green_context)
        patch.setattr(driver, "load_kernel", self._load)
        patch.setattr(driver, "encode_tensor_map", lambda _, tensor: struct.pack("q120x", tensor.address))
        patch.setattr(cuda, "cuLaunchKernelEx", self._launch)
        patch.setattr(cuda, "cuCtxGetCurrent", lambda: (0, self.green_context.id if self.green_context else 1))
        patch.setattr(workspace, "acquire", lambda *_: workspace.Workspace(8, 16, ()))
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: self.stream, raising=False)
        patch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
        plans.cache.clear()

    def _kernels(self, signature, device):
        self.plans_made += 1
        return {config: jit.Kernel(config, config, device.index) for config in signature._variants(device.limits)}

    def _load(self, index, config, *_):
        """The configuration stands in for the machine code, and for its handle."""
        placed, offset = [], 0
        for kind in parameters(config.arguments).values():
            offset += -offset % min(PARAMETER_BYTES[kind], 64)
            placed.append((offset, PARAMETER_BYTES[kind]))
            offset += PARAMETER_BYTES[kind]
        return (config, placed), placed

    def _launch(self, shape, handle, _, extra):
        (config, placed), buffer = handle, (ctypes.c_void_p * 2).from_address(extra)[1]
        kinds = zip(parameters(config.arguments).items(), placed, strict=True)
        arguments = {path: struct.unpack(CODES[kind], ctypes.string_at(buffer + at, size))[0] for (path, kind), (at, size) in kinds}
        cluster = shape.attrs[0].value.clusterDim.x if config.clustered else 1
        grid, stream = (shape.gridDimX, shape.gridDimY), int(shape.hStream)
        self.launches.append(SimpleNamespace(config=config, grid=grid, cluster=cluster, stream=stream, arguments=arguments))
        return (cuda.CUresult.CUDA_SUCCESS,)

    def addresses(self):
        """Those of the latest launch that are not absent."""
        return {path.removesuffix(".address"): at for path, at in self.launches[-1].arguments.items() if at and path.endswith(".address")}
