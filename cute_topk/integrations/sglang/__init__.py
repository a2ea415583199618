"""The plugin for SGLang, which finds `register` through the entry point `sglang.srt.plugins`."""

from ..plugin import Plugin

PLUGIN = Plugin("SGLang", release="1.0.1", builds_model=("sglang.srt.model_executor.model_runner", "ModelRunner.init_attention_backends"))


def register() -> None:
    """Hook the stages that `CUTE_TOPK_PLUGIN` names. SGLang would log an `Exception` and go on, so a failure is a `SystemExit`."""
    try:
        PLUGIN.install(_load_hooks)
    except Exception as error:
        raise SystemExit(f"cute_topk: {error}") from error


def _load_hooks() -> None:
    from . import attention, attention_v4, indexer, indexer_v4, topk  # noqa: F401


def is_deterministic() -> bool:
    """Whether the server was started with --enable-deterministic-inference."""
    from sglang.srt.runtime_context import get_context, get_exec

    return get_context().is_config_namespace_published("exec") and bool(get_exec().deterministic.enable_deterministic_inference)
