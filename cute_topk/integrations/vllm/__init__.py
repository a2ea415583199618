"""The plugin for vLLM, which finds `register` through the entry point `vllm.general_plugins`."""

from ..plugin import Plugin

PLUGIN = Plugin("vLLM", release="0.35", builds_model=("vllm.model_executor.model_loader.utils", "initialize_model"))


def register() -> None:
    """Hook the stages that `CUTE_TOPK_PLUGIN` names. vLLM calls this in each of its processes, and stops if it raises."""
    PLUGIN.install(_load_hooks)


def _load_hooks() -> None:
    from . import attention, attention_v4, indexer, topk  # noqa: F401
