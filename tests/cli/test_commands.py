import json
import subprocess
import sys

import pytest

import onav
from onav.cli.commands import COMMANDS
from tests.helpers import FLAT_DEMOS, FLAT_EPISODES, ROOT, SCENES

PACK = ["pack", "--demos", FLAT_DEMOS, "--scenes", SCENES, "--out", "out"]
EVAL = ["eval", "--episodes", FLAT_EPISODES, "--scenes", SCENES, "--out", "out", "--sim", "builtin"]
STORED = ROOT / "tests" / "data" / "version_1"
TRAIN = ["train", "--config", "tiny-gru", "--data", STORED / "dataset", "--out=out", "--devices=1"]


def test_help_imports_no_torch():
    program = "import sys; from onav.cli.main import main; main(['--help']); "
    program += "assert 'torch' not in sys.modules"
    assert "import-rim" in subprocess.check_output([sys.executable, "-c", program], text=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, cli, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli(command, "--help")
    assert f"usage: onav {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "There is no command trian. Did you mean train?"),
        ([*PACK, "--demos", "nowhere.json.gz"], "There is no file nowhere.json.gz"),
        ([*PACK, "--scenes", "."], "houses/val/00000-flat/flat.basis.glb"),
        ([*PACK, "--habitat_python", "no/python"], "no interpreter at no/python"),
        ([*PACK, "--wokers", 2], "no option --wokers. Did you mean --workers?"),
        ([*PACK, "--part", "2/2"], "parts count from 0"),
        ([*PACK, "--config", "tiny-gur"], "Did you mean tiny-gru?"),
        ([*PACK, "--sim", "builtin", "--out", FLAT_DEMOS / "x"], "Not a directory"),
        ([*TRAIN, "--bach_size", 2], "Did you mean --batch_size?"),
        ([*TRAIN, "--batch-size", "many"], "batch_size: expected `int`"),
        ([*TRAIN, "--policy.dropuot", 0], "no setting dropuot. Did you mean dropout?"),
        ([*TRAIN, "--policy.dropout", 1.5], "dropout: expected `float` < 1"),
        ([*TRAIN, "--policy.class_path", "os.PathLike"], "must be a subclass of BasePolicy"),
        ([*TRAIN, "--policy.action_head", "flow"], "that it takes are: linear, mlp"),
        ([*TRAIN, "--epochs", 3], "Did you mean --schedule.epochs?"),
        ([*TRAIN, "--policy.class_path", "RIM"], "RIM with its module"),
        ([*TRAIN, "--data", STORED / "evaluation"], "Make one with `onav pack`"),
        ([*TRAIN, "--data", STORED / "dataset" / "shards"], "Name the folder that holds it"),
        ([*TRAIN, "--out", STORED / "dataset"], "is one of this command's inputs"),
        (["inspect", STORED / "evaluation"], "is an evaluation"),
        ([*EVAL, "--policy", "tests.agents_for_tests.Aimless"], "needs the methods reset(goal)"),
        ([*TRAIN, "--seed"], "--seed needs a value"),
        ([*TRAIN, "--strategy", "dp"], "never uses DataParallel"),
        ([*TRAIN, "--data", "nowhere"], "no packed dataset at nowhere"),
        (TRAIN[:3], "required: --data, --out"),
        ([*EVAL, "--policy", "frontiers"], "There is no policy at frontiers"),
        ([*EVAL, "--policy", "replay"], "needs a reference_replay"),
        ([*EVAL, "--policy", "random", "--sample"], "only to a policy trained with onav"),
        ([*EVAL, "--policy", "no.Such"], "Cannot import no.Such"),
        ([*EVAL, "--policy", FLAT_DEMOS], "not a checkpoint"),
        (["houses", "--out", "out", "--min_rooms", 3], "4 to 16 rooms"),
        (["report", "."], "holds no finished evaluation"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_one_message(arguments, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = cli(*arguments)
    assert (status, out, err.count("error:")) == (1, "", 1)
    assert err.startswith("error: ") and message in err


def test_the_folder_above_or_beside_the_right_one_is_explained(houses, run, cli, tmp_path):
    played = ["--scenes", houses / "scenes", "--sim=builtin", "--workers=0", "--limit=1"]
    command = ["eval", *played, "--out", tmp_path, "--policy", "random", "frontier", "--episodes"]
    assert f"Name one of: {houses / 'train'}, {houses / 'val'}." in cli(*command, houses)[2]
    assert cli(*command, houses / "val")[0] == 0
    assert f"as {tmp_path / '*'}" in cli("report", tmp_path)[2]
    assert "output of `onav train`" in cli("report", run)[2]


@pytest.fixture
def python_without_habitat():
    if (
        subprocess.run([sys.executable, "-c", "import habitat_sim"], capture_output=True).returncode
        == 0
    ):
        pytest.skip("this interpreter has habitat-sim")
    return sys.executable


def test_a_missing_habitat_is_never_replaced_unasked(python_without_habitat, cli, tmp_path):
    status, _, err = cli(
        *PACK, "--out", tmp_path / "out", "--habitat_python", python_without_habitat
    )
    assert status == 1 and "habitat-sim does not import" in err and "ONAV_HABITAT_PYTHON" in err
    assert not (tmp_path / "out").exists()


def test_the_doctor_gives_each_failure_its_cure(python_without_habitat, cli):
    status, out, _ = cli(
        "doctor", "--habitat_python", python_without_habitat, "--config", "mp3d-rim",
        "--encoders.rgb", "null",
    )  # fmt: skip
    lines = {line[6:].partition(":")[0]: line for line in out.splitlines()}
    assert status == 1 and lines["DDP"].startswith("ok") and "ranks summed" in lines["DDP"]
    assert lines["test render"].startswith("FAIL") and "conda create" in lines["test render"]
    assert lines["encoders"].startswith("FAIL") and "--encoders.depth.weights" in lines["encoders"]


def test_the_demo_chains_everything(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("onav.demo.usable_cores", lambda: 1)
    monkeypatch.setattr("onav.sim.jobs.workers.worker_count", lambda runtime: 0)
    status, out, _ = cli("demo", "--quick", "--out", tmp_path)
    assert (
        status == 0
        and out.splitlines()[-1] == f"Open {tmp_path / 'report.html'} to see the episodes."
    )
    assert [line.split("  ")[0] for line in out.splitlines()[3:6]] == [
        "random",
        "demonstrator",
        "trained policy",
    ]
    assert (
        json.loads((tmp_path / "eval" / "summary.json").read_text())["scenes_seen_in_training"]
        == []
    )


def test_the_slurm_scripts_can_be_had(cli, tmp_path):
    assert cli("slurm", "--out", tmp_path)[0] == 0
    assert {path.name for path in tmp_path.iterdir()} == {
        path.name for path in (ROOT / "slurm").iterdir()
    }
    (tmp_path / "pack.sbatch").write_text("mine")
    assert "exists and differs" in cli("slurm", "--out", tmp_path)[2]


def test_every_public_name_resolves():
    assert all(getattr(onav, name).__doc__ for name in onav.__all__)


def test_hints_do_not_mislead(cli, tmp_path):
    assert "--subset.demonstrations" in cli("train", "--limit", "5")[2]
    assert "Did you mean --batch_size?" in cli("train", "--batchsize", "5")[2]
    assert "Did you mean" not in cli("eval", "--colour", "5")[2]
    for name, words in (("house.glb", "is a scene"), ("house.bin", "holds binary data")):
        (tmp_path / name).write_bytes(b"glTF\x02\0\0\0\xff\xfe")
        where = ("--episodes", tmp_path / name, "--scenes", tmp_path, "--out", tmp_path / "out")
        said = cli("eval", "--policy=random", *where)[2]
        assert words in said and "UTF-8" not in said
