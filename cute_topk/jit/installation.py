"""Notices an upgrade of the package under a running process, whose host code may not fit the kernels of the new sources.

Every source file is read at import, those of modules that are imported later or only by workers included. Contents are compared, not
times, so installing the same version again changes nothing.
"""

import hashlib
from pathlib import Path

_PACKAGE = Path(__file__).absolute().parents[1]  # links are not resolved: an upgrade may point one elsewhere


def _digest(path: Path) -> bytes | None:
    try:
        return hashlib.sha256(path.read_bytes()).digest()
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None


_at_import = {path: _digest(path) for path in _PACKAGE.rglob("*.py") if path.stem.isidentifier()}  # not an editor's lock files
_changed: Path | None = None


def check_unchanged() -> None:
    """Raise if the package's files are not those that were imported. Putting them back does not help: the new ones may have been read."""
    global _changed
    _changed = _changed or next((path for path, digest in _at_import.items() if _digest(path) != digest), None)
    if _changed is not None:
        raise RuntimeError(f"{_changed} has changed since this process imported cute_topk: restart the process")
