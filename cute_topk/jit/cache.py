"""The disk cache: one file per kernel, which appears whole or not at all, and is believed only with its checksum.

Nothing here raises because of the file system. Locks only save work: without them, every process builds for itself.
"""

import fcntl
import hashlib
import logging
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

log = logging.getLogger("cute_topk")

ENTRY_SUFFIX = ".kernel"
_OUR_FILES = re.compile(r"[a-z0-9]*-sm_\w+-[0-9a-f]{32}\.(kernel|lock|\w+\.partial)")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH

_warned: set[Path | None] = set()


def location() -> Path | None:
    """Where the cache belongs; None for a user with no home."""
    if chosen := os.environ.get("CUTE_TOPK_CACHE_DIR"):
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    for base in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(base):
            return Path(base, "cute_topk")
    return None


def has_failed() -> bool:
    """Whether this process has found that it cannot keep kernels there."""
    return location() in _warned


def files(folder: Path) -> list[Path]:
    """The entries, locks and unfinished entries in a folder, which may hold other things too."""
    try:
        return sorted(path for path in folder.iterdir() if _OUR_FILES.fullmatch(path.name) and not path.is_dir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _checksum(key: str, code: bytes) -> bytes:
    """Covers the key too, so that an entry under another's name counts as damaged."""
    return hashlib.sha256(key.encode() + code).digest()


class Cache:
    """The cache folder as it is now."""

    def __init__(self) -> None:
        self._location = self._folder = location()
        if problem := self._prepare():
            self._folder = None
            self._warn(problem)

    def _prepare(self) -> str | None:
        """Make the folder, and say why it cannot be used, if so."""
        if self._folder is None:
            return "this user has no home folder"
        try:
            self._folder.mkdir(mode=0o755, parents=True, exist_ok=True)  # others may read: an image is built by one user, run by another
            status = self._folder.stat()
        except OSError as error:
            return str(error)
        if status.st_mode & _OTHERS_WRITE:
            return "it holds code, and other users may write to it; `chmod go-w` mends that"
        if status.st_uid not in (0, os.geteuid()) and not os.environ.get("CUTE_TOPK_CACHE_DIR"):
            return "it holds code, and belongs to another user"
        self._owners = (0, os.geteuid(), status.st_uid)
        return None

    def _warn(self, problem: str) -> None:
        if self._location not in _warned:
            _warned.add(self._location)
            log.warning(
                "cannot keep kernels in %s (%s), so each process will compile its own; set CUTE_TOPK_CACHE_DIR to a folder of yours",
                self._location or "a cache",
                problem,
            )

    def read(self, key: str) -> bytes | None:
        """A kernel's object code; None if its entry is missing, damaged, or could have been written by a stranger."""
        if self._folder is None:
            return None
        try:
            with open(self._folder / f"{key}{ENTRY_SUFFIX}", "rb") as file:
                status, entry = os.fstat(file.fileno()), file.read()
        except OSError:
            return None
        code, checksum = entry[:-_CHECKSUM_BYTES], entry[-_CHECKSUM_BYTES:]
        if checksum != _checksum(key, code) or status.st_mode & _OTHERS_WRITE or status.st_uid not in self._owners:
            log.info("ignoring the damaged or unprotected cache entry %s", key)
            return None
        return code

    def write(self, key: str, code: bytes) -> None:
        if self._folder is None:
            return
        partial = None
        try:
            descriptor, partial = tempfile.mkstemp(prefix=f"{key}.", suffix=".partial", dir=self._folder)
            with open(descriptor, "wb") as file:
                file.write(code + _checksum(key, code))
            os.chmod(partial, 0o644)
            os.replace(partial, self._folder / f"{key}{ENTRY_SUFFIX}")
        except OSError as error:
            self._warn(str(error))
            if partial is not None:
                with suppress(OSError):
                    os.unlink(partial)

    @contextmanager
    def claim(self, key: str) -> Iterator[bool]:
        """Try to become this kernel's builder, without waiting: False if another process is. A process's claims die with it."""
        if self._folder is None:
            yield True
            return
        path = self._folder / f"{key}.lock"
        descriptor, ours = None, True
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # a forked child would share a lock taken with `flock`
        except BlockingIOError:
            ours = False
        except OSError as error:
            log.debug("building %s without a lock: %s", key, error)
        try:
            yield ours
        finally:
            if descriptor is not None:
                if ours:  # whoever locks this file after it is gone looks for the entry first
                    with suppress(OSError):
                        path.unlink()
                os.close(descriptor)
