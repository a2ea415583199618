"""What the vLLM and SGLang plugins share: the switch, the hooks and the log."""

from .hooks import PluginError
from .stages import Plugin, Stage, first_reason

__all__ = ["Plugin", "PluginError", "Stage", "first_reason"]
