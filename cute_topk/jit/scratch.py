"""The DSL exports to a path and loads from one. This gives it a path that needs no writable disk."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def scratch_file() -> Iterator[Path]:
    """An empty private file, in memory where the system allows."""
    if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
        with open(os.memfd_create("cute_topk"), "rb") as in_memory:
            yield Path(f"/proc/self/fd/{in_memory.fileno()}")
    else:
        with tempfile.NamedTemporaryFile(prefix="cute_topk-") as on_disk:
            yield Path(on_disk.name)
