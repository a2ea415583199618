import pytest


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty cache, for this process and those that it starts."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("CUTE_TOPK_CACHE_DIR", str(folder))
    monkeypatch.delenv("CUTE_TOPK_ON_COMPILE", raising=False)
    return folder
