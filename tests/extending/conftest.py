import sys

import pytest


@pytest.fixture
def here(houses, demos, tmp_path, monkeypatch):
    """A working folder with houses and demos, whose modules are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "houses").symlink_to(houses)
    (tmp_path / "demos").symlink_to(demos)
    yield tmp_path
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)
