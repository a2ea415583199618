"""Watches what a plugin logs and warms, inside the engine's process."""

import contextlib
import importlib
import logging
from types import SimpleNamespace
from unittest import mock

from cute_topk.integrations.plugin import stages


def stage_of(engine, name):
    return getattr(importlib.import_module(f"cute_topk.integrations.{engine}").PLUGIN, name)


@contextlib.contextmanager
def watching(engine):
    """Gives `lines` and `signatures`, as if nothing had been logged before. Meanwhile no kernel is built."""
    seen = SimpleNamespace(lines=[], signatures=set())
    handler = logging.Handler()
    handler.emit = lambda record: seen.lines.append(record.getMessage())
    logger = logging.getLogger(f"{engine}.cute_topk")
    logger.setLevel(logging.INFO)
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(logger, "handlers", [handler]))
        stack.enter_context(mock.patch.object(stages, "warmup", lambda *signatures: seen.signatures.update(signatures)))
        for name in stages.STAGES:
            stack.enter_context(mock.patch.object(stage_of(engine, name), "_said", set()))
        yield seen


def switched_off(engine, name):
    """As if CUTE_TOPK_PLUGIN had not named a stage."""
    return mock.patch.object(stage_of(engine, name), "is_on", False)
