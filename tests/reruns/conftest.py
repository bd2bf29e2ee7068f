import shutil
import sys

import pytest

from onav.cli.main import main
from tests.reruns.commands import COMMANDS, arguments, forget_users_code, write_inputs


@pytest.fixture
def enter(monkeypatch):
    def change_to(folder):
        monkeypatch.chdir(folder)
        monkeypatch.syspath_prepend(folder)
        forget_users_code()

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield change_to
    forget_users_code()


@pytest.fixture
def workplace(once, enter, tmp_path):
    """The current folder, with every input, and under done/ each command's finished output."""

    def make(folder):
        folder.mkdir()
        enter(folder)
        write_inputs()
        for command in COMMANDS:
            assert main(arguments(command, f"done/{command}")) == 0

    enter(shutil.copytree(once("workplace", make), tmp_path / "workplace"))
