"""Lets an engine's Python code run without its compiled parts, and in the same way on every machine.

What is replaced lies around that code: packages that it imports and the tests never call, and its view of the GPU. An engine that saw
one would load CUDA extensions that the tests do not install. It passes CUDA tensors on all the same.
"""

import importlib.machinery
import importlib.util
import sys
import types

import torch

# Imported as empty packages.
UNUSED_BY_BOTH = "compressed_tensors pybase64 zmq"
UNUSED = {
    "vllm": "cbor2 llguidance uvloop xgrammar vllm.vllm_flash_attn._vllm_fa3_C",
    "sglang": "blake3 dill gguf jsonschema meteorjson openai partial_json_parser referencing sentencepiece tvm_ffi",
}
# Not found, even if installed: with them an engine, or transformers, imports more.
HIDDEN = {"vllm": "triton", "sglang": "vllm"}
OPTIONAL = "accelerate colorama cv2 onnx onnxruntime pandas scipy simplejson sklearn tabulate timm torchaudio xarray xxhash"
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_PLUGINS": "cute_topk",  # vLLM's wheel has two more
    "SGLANG_FP8_PAGED_MQA_LOGITS_TORCH": "1",  # or else V4's indexer imports DeepGEMM, whatever scores its keys
    "HF_HUB_OFFLINE": "1",
}
# What the engines' constructors and imports are told.
ANSWERS = [
    (torch.cuda, "is_available", False),
    (torch.cuda, "is_current_stream_capturing", False),
    (torch.cuda, "get_device_capability", (9, 0)),
    (torch.accelerator, "current_device_index", 0),
    (torch.accelerator, "empty_cache", None),
]


class Anything(type):
    """A class that can stand in an annotation, as a base class or as a constant."""

    def __get_pydantic_core_schema__(cls, source, handler):
        return {"type": "any"}

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Anything(name, (), dict.fromkeys(("__init__", "__init_subclass__"), lambda *args, **kwargs: None))


class EmptyPackages:
    """Imports some packages, and every module in them, as modules that have any attribute."""

    def __init__(self, names):
        self.prefixes = tuple(f"{name}." for name in names)

    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if f"{name}.".startswith(self.prefixes) else None

    def create_module(self, spec):
        return types.ModuleType(spec.name)

    def exec_module(self, module):
        module.__getattr__ = lambda name: getattr(Anything("", (), {}), name)


def hide_from_transformers(*names):
    """transformers looks for each package once, and would use an empty one."""
    sys.modules.update(dict.fromkeys(names))
    import transformers.utils

    for name in names:
        assert not getattr(transformers.utils, f"is_{name}_available")()
        del sys.modules[name]


def answer(engine, owner, name, value):
    """Make a function of PyTorch return `value` to the engine, and the truth to everyone else."""
    truth = getattr(owner, name)

    def answering(*args, **kwargs):
        return value if sys._getframe(1).f_globals.get("__name__", "").startswith(engine) else truth(*args, **kwargs)

    setattr(owner, name, answering)


def prepare(engine):
    for name in (HIDDEN[engine], *OPTIONAL.split()):
        sys.modules.setdefault(name, None)
    missing = [] if importlib.util.find_spec("torchvision") else ["torchvision"]  # PyPI has none for the CPU build of PyTorch
    hide_from_transformers("sentencepiece", *missing)
    sys.meta_path.insert(0, EmptyPackages([*missing, *UNUSED_BY_BOTH.split(), *UNUSED[engine].split()]))
    for owner, name, value in ANSWERS:
        answer(engine, owner, name, value)
