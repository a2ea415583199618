"""The disk cache under faults, with the real compiler in real workers."""

import errno
import fcntl
import logging
import os
import pwd
import stat

import pytest

import cute_topk
from cute_topk.jit import cache
from cute_topk.jit.key import kernel_key

from .tiny.config import Add, AddConfig

pytestmark = pytest.mark.compiles

ARCH = "sm_90a"


def warm(*factors):
    report = cute_topk.warmup(Add(factors), arch=ARCH)
    return report.compiled, report.loaded


def key_of(factor):
    return kernel_key(AddConfig(factor, in_clusters=True), ARCH)


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def failing(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


def flip_a_bit(entry):
    middle = len(entry) // 2
    return entry[:middle] + bytes([entry[middle] ^ 1]) + entry[middle + 1 :]


def test_damaged_entries_are_rebuilt(cache_folder):
    factors = range(1, 7)
    assert warm(*factors) == (6, 0)
    paths = [cache_folder / f"{key_of(factor)}.kernel" for factor in factors]
    assert sorted(cache_folder.iterdir()) == sorted(paths)
    empty, cut, flipped, swapped, unprotected, _ = paths
    good = [path.read_bytes() for path in paths]
    empty.write_bytes(b"")
    cut.write_bytes(good[1][:-100])
    flipped.write_bytes(flip_a_bit(good[2]))
    swapped.write_bytes(good[5])
    unprotected.chmod(0o666)
    assert warm(*factors) == (5, 1)
    assert [path.read_bytes() for path in paths] == good
    assert warm(*factors) == (0, 6)


def test_a_kernel_that_signatures_share_is_compiled_once(cache_folder):
    assert cute_topk.warmup(Add((1, 2)), Add((2, 1)), Add((2,)), arch=ARCH).compiled == 2


def test_only_the_owner_may_write_whatever_the_umask(cache_folder):
    umask = os.umask(0)
    try:
        warm(1)
    finally:
        os.umask(umask)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache_folder, *cache_folder.iterdir())] == [0o755, 0o644]


def test_a_folder_that_others_may_write_is_neither_read_nor_written(cache_folder, caplog):
    cache.Cache().write(key_of(1), b"not a kernel")
    cache_folder.chmod(0o777)
    assert warm(1, 2) == (2, 0)
    assert len(list(cache_folder.iterdir())) == 1
    (warning,) = warnings_in(caplog)
    assert "chmod go-w" in warning


def test_a_file_system_without_locks(cache_folder, monkeypatch, caplog):
    monkeypatch.setattr(fcntl, "lockf", failing(errno.ENOLCK))
    assert warm(1) == (1, 0)
    assert warm(1) == (0, 1)
    assert not warnings_in(caplog)


def test_a_read_only_cache_is_read_and_warns_once_about_the_rest(cache_folder, monkeypatch, caplog):
    warm(1)
    real_open = os.open  # permissions would not stop root, so the file system's answer is given here

    def open_read_only(path, flags, *rest, **options):
        refused = str(path).startswith(str(cache_folder)) and flags & (os.O_CREAT | os.O_WRONLY | os.O_RDWR)
        return (failing(errno.EROFS) if refused else real_open)(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", open_read_only)
    assert warm(1) == (0, 1)
    assert not warnings_in(caplog)
    assert warm(1, 2, 3) == (2, 1)
    (warning,) = warnings_in(caplog)
    assert str(cache_folder) in warning and "Read-only" in warning


def test_a_full_disk_warns_once_and_leaves_nothing(cache_folder, monkeypatch, caplog):
    monkeypatch.setattr(os, "replace", failing(errno.ENOSPC))
    assert warm(1, 2) == (2, 0)
    (warning,) = warnings_in(caplog)
    assert "No space left" in warning and not list(cache_folder.iterdir())


@pytest.mark.parametrize("home", ["/proc/self/unwritable", None])
def test_an_unwritable_home_or_none(home, monkeypatch, caplog):
    for name in ("CUTE_TOPK_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(cache, "_warned", set())
    if home is None:
        monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    else:
        monkeypatch.setenv("HOME", home)
    assert warm(1) == (1, 0)
    (warning,) = warnings_in(caplog)
    assert "CUTE_TOPK_CACHE_DIR" in warning


@pytest.mark.parametrize(
    ("chosen", "xdg", "expected"),
    [("/a", "/b", "/a"), ("~/a", "", "/home/me/a"), ("", "/b", "/b/cute_topk"), ("", "relative", "/home/me/.cache/cute_topk")],
)
def test_where_the_cache_is(chosen, xdg, expected, monkeypatch):
    for name, value in {"CUTE_TOPK_CACHE_DIR": chosen, "XDG_CACHE_HOME": xdg, "HOME": "/home/me"}.items():
        monkeypatch.setenv(name, value)
    assert str(cache.location()) == expected


def test_an_entry_holds_the_kernel_and_no_path(cache_folder):
    warm(1)
    code = cache.Cache().read(key_of(1))
    assert b"cute_topk_add" in code and os.path.dirname(cute_topk.__file__).encode() not in code
