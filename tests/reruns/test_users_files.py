"""onav overwrites and deletes only what it wrote."""

import shutil
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

import onav
from tests.reruns.commands import COMMANDS, arguments, contents, results, writing_commands

FOLDER_COMMANDS = {
    **{command: arguments(command, "")[:-2] for command in COMMANDS},
    "demo": ["demo", "--quick"],
    "sweep": ["sweep", "sweep.yaml"],
    "slurm": ["slurm"],
}
FILE_COMMANDS = {
    **{f"report.{end}": ["report", "done/eval"] for end in ("html", "md", "tex", "csv")},
    "inspect.png": ["inspect", "shards", "--draw", "0"],
}
OTHER_NAMES = {
    "demo": ["report.html", "eval/summary.json"],
    "sweep": ["table.md", "report.html", "sweep.json", "logs/a.log", "runs/seed=0/config.yaml"],
    "slurm": ["pack.sbatch"],
}
STRANGERS = ["notes.txt", "old/.notes.0123abcd.unfinished", "old/.work/000000.json", ".lock"]


def write_users_files(folder, names):
    for name in names:
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(f"The user's {name}")


def everything(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_every_command_that_writes_is_here():
    listed = [*FOLDER_COMMANDS.values(), *FILE_COMMANDS.values()]
    assert {command[0] for command in listed} == writing_commands()


@pytest.mark.parametrize("command", FOLDER_COMMANDS)
def test_each_name_that_a_command_writes_is_refused_if_the_user_has_it(command, workplace, cli):
    for number, name in enumerate(OTHER_NAMES.get(command) or contents(f"done/{command}")):
        out = f"mine{number}"
        write_users_files(out, [name, *STRANGERS])
        before = everything(out)
        status, _, err = cli(*FOLDER_COMMANDS[command], "--out", out)
        assert status == 1 and everything(out) == before, name
        is_a_run = name.endswith(".ckpt") and "already holds the output of `train`" in err
        assert f"{out}/{name.split('/')[0]}" in err or "is not empty" in err or is_a_run


@pytest.mark.parametrize("command", COMMANDS)
def test_the_users_other_files_stay_as_they_are(command, workplace, cli):
    write_users_files("mine", STRANGERS)
    before = everything("mine")
    status, _, err = cli(*arguments(command, "mine"))
    assert before.items() <= everything("mine").items()
    if "is not empty" not in err:
        assert status == 0 and results(f"done/{command}").items() <= results("mine").items()


@pytest.mark.parametrize("name", FILE_COMMANDS)
def test_a_single_file_replaces_only_one_that_onav_wrote(name, workplace, cli):
    write_users_files(".", [name])
    status, _, err = cli(*FILE_COMMANDS[name], "--out", name)
    assert status == 1 and name in err and Path(name).read_text() == f"The user's {name}"
    Path(name).unlink()
    assert [cli(*FILE_COMMANDS[name], "--out", name)[0] for _ in range(2)] == [0, 0]


def test_a_table_that_the_user_has_added_to_is_theirs(workplace, cli):
    for name in ("table.md", "table.tex"):
        onav.report("done/eval", name)
        Path(name).write_text(Path(name).read_text() + "\nWe conclude much.\n")
        assert cli("report", "done/eval", "--out", name)[0] == 1


def test_no_command_takes_the_output_of_another(workplace, cli):
    before = everything("done")
    for command, owner in permutations([c for c in COMMANDS if c != "eval of a class"], 2):
        status, _, err = cli(*arguments(command, f"done/{owner}"))
        is_same_command = command.split()[0] == owner.split()[0] != "import-rim"
        is_same_command &= "eval of snapshots" not in (command, owner)
        refusal = "was made with other settings" if is_same_command else "already holds"
        assert status == 1 and f"done/{owner} {refusal}" in err
        assert len(err) < (800 if is_same_command else 400)
    for part in ("train/policy", "train/checkpoints/new", "pack/shards", "record/content"):
        assert "is part of the output of" in cli(*arguments("eval", f"done/{part}"))[2]
    assert everything("done") == before


@pytest.mark.parametrize(
    ("command", "out"),
    [
        ("record", "scenes"),
        ("pack", "scenes"),
        ("import-rim features", "store"),
        ("train", "shards"),
        ("train", "first"),
        ("eval", "first"),
    ],
)
def test_an_input_is_refused_even_through_a_link(command, out, workplace, cli):
    Path("link").symlink_to(out)
    for name in (out, "link"):
        status, _, err = cli(*arguments(command, name))
        assert status == 1 and f"{name} is one of this command's inputs" in err


def test_a_recording_is_not_recorded_over(workplace, cli):
    before = everything("done")
    for episodes in ("done/record", "done/record/demos.json.gz"):
        assert cli(*arguments("record", "done/record"), "--episodes", episodes)[0] == 1
    assert everything("done") == before


@pytest.mark.parametrize("command", [*FOLDER_COMMANDS, *FILE_COMMANDS])
def test_a_url_is_not_taken_for_a_folder(command, workplace, cli):
    before = set(Path().iterdir())
    line = {**FOLDER_COMMANDS, **FILE_COMMANDS}[command]
    status, _, err = cli(*line, "--out", f"s3://bucket/{command}")
    assert status == 1 and "is a URL" in err and set(Path().iterdir()) == before


def test_files_that_the_user_put_in_a_run_outlast_more_training(workplace, cli):
    write_users_files("done/train", ["policy/README.md", "checkpoints/step-best.ckpt"])
    assert cli(*arguments("train", "done/train"), "--steps", 4, "--checkpoints.keep", 1)[0] == 0
    assert {"policy/README.md", "checkpoints/step-best.ckpt"} <= contents("done/train").keys()


def test_a_copy_of_a_runs_config_does_not_make_a_folder_a_run(workplace, cli):
    Path("new").mkdir()
    shutil.copy("done/train/config.yaml", "new")
    assert "new/config.yaml" in cli(*arguments("train", "new"))[2]


def test_the_writer_refuses_the_users_files_too(workplace):
    write_users_files("mine", ["manifest.json"])
    with pytest.raises(onav.OnavError, match="mine/manifest.json"):
        onav.DemonstrationWriter("mine", like="plain.yaml")
    write_users_files("other", STRANGERS)
    before = everything("other")
    with onav.DemonstrationWriter("other", like="plain.yaml") as writer:
        writer.add(goal="bed", actions=["STOP"], poses=np.zeros((1, 3)))
    assert before.items() <= everything("other").items()
