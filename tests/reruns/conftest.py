import shutil
import sys
from pathlib import Path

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
def workplace(once, enter, tmp_path, request):
    """The current folder, with every input, and under done/ each command's finished output.

    A test of one command gets only that command's.
    """

    def make(folder):
        folder.mkdir()
        enter(folder)
        write_inputs()
        for command in COMMANDS:
            assert main(arguments(command, f"done/{command}")) == 0

    made, others = once("workplace", make), set()
    if (
        "command" in request.fixturenames
        and (own := request.getfixturevalue("command")) in COMMANDS
    ):
        others = COMMANDS.keys() - {own}

    def unused(folder, _):
        return others if Path(folder) == made / "done" else ()

    enter(shutil.copytree(made, tmp_path / "workplace", ignore=unused))
