"""Every name, argument and flag of each release is still there."""

from pathlib import Path

import pytest

import cute_topk

from .surface import public_objects, required, surface

RELEASES = sorted(Path(__file__).parent.glob("*.txt"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)


@each_release
def test_nothing_has_gone_or_moved(release):
    assert sorted(set(release.read_text().splitlines()) - set(surface())) == []


@each_release
def test_no_new_argument_is_required(release):
    lines = release.read_text().splitlines()
    old = [(name, value) for name, value in public_objects() if f"{name} exists" in lines and callable(value)]
    needed = [(name, parameter) for name, value in old for parameter in required(value)]
    assert needed
    assert [(name, own) for name, own in needed if not any(line.startswith(f"{name} takes {own} ") for line in lines)] == []


def test_the_changelog_has_this_version():
    assert f"## {cute_topk.__version__}\n" in (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
