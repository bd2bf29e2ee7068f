import shlex
import shutil
import signal

import psutil
import pytest

import onav
from onav.sweeps import local
from onav.sweeps.grid import points_of
from onav.sweeps.jobs import Job
from tests.forked import fork_command
from tests.helpers import has_ended, same_weights, steps_logged, wait_until
from tests.reruns.commands import contents
from tests.sweeps.grids import NAMES, rows_of, write_sweep

FRAGILE = {"class_path": "tests.sweeps.grids.Fragile", "width": 16, "layers": 1}


@pytest.fixture
def write(frames, houses, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda **changes: write_sweep(tmp_path, frames, houses, **changes)


@pytest.fixture
def finished(once, frames, houses, tmp_path):
    def make(folder):
        folder.mkdir()
        onav.sweep(write_sweep(folder, frames, houses), folder / "out", jobs=2)

    return shutil.copytree(once("sweep", make) / "out", tmp_path / "out")


def test_a_sweep_encodes_once_for_each_encoder_and_pools_its_seeds(finished, write, cli):
    assert sorted(path.name for path in finished.glob("runs/*")) == sorted(NAMES)
    assert len(list(finished.glob("data/*"))) == 2
    assert [log.read_text().count("$ onav") for log in finished.glob("logs/*")] == [1] * 10
    rows = rows_of(finished)
    assert [(row["Evaluation"], row["Width"], row["Seeds"]) for row in rows] == [
        ("width=8", "8", "2"),
        ("width=16", "16", "2"),
    ]
    assert list(rows[0])[:3] == ["Evaluation", "Width", "Seeds"]

    before = contents(finished)
    status, out, _ = cli("sweep", write(), "--out", finished)
    assert status == 0 and "width=16_seed=*" in out
    assert contents(finished).keys() == before.keys()
    assert all(contents(finished)[name] == before[name] for name in before if "logs/" in name)


def test_the_command_in_a_log_gives_the_same_run(finished, cli, tmp_path):
    first_line = (finished / "logs" / f"{NAMES[3]}.train.log").read_text().splitlines()[0]
    status, _, err = cli(*shlex.split(first_line)[2:], "--out", tmp_path / "by hand")
    assert status == 0, err
    assert same_weights(finished / "runs" / NAMES[3], tmp_path / "by hand")
    assert not same_weights(finished / "runs" / NAMES[2], tmp_path / "by hand")


def test_a_grid_that_gains_a_setting_keeps_the_runs_that_it_had(finished, write, cli):
    shutil.rmtree(next(finished.glob("data/*")))  # Finished runs need neither of these.
    for checkpoints in finished.glob("runs/*/checkpoints"):
        shutil.rmtree(checkpoints)
    grid = {"encoders.rgb.width": [8, 16], "policy": {"layers": [1, 2]}, "seed": [0]}
    _, out, _ = cli("sweep", write(grid=grid), "--out", finished, "--dry_run")
    states = dict(line.split(": ") for line in out.splitlines())
    assert [name for name in states if states[name] == "done"] == NAMES[::2]
    assert states["width=8_layers=2_seed=0"].endswith("train, eval")
    assert out.count("encode") == 1

    before = contents(finished / "runs")
    onav.sweep(write(grid=grid), finished)
    assert before.items() < contents(finished / "runs").items()
    cells = [(row["Width"], row["Layers"], row["Seeds"]) for row in rows_of(finished)]
    assert cells == [("8", "1", "1"), ("8", "2", "1"), ("16", "1", "1"), ("16", "2", "1")]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"train": {"batch_size": 3}}, "batch_size: 2 there, 3 now"),
        ({"train": {"encoders.rgb.height": 8}}, "encoders.rgb.height"),
        ({"eval": {"temperature": 0.5}}, "temperature: 1.0 there, 0.5 now"),
        ({"eval": {"limit": 3}}, "a change of --limit"),
    ],
)
def test_a_finished_sweep_does_not_answer_for_another_file(changes, named, finished, write, cli):
    before = contents(finished)
    status, _, err = cli("sweep", write(**changes), "--out", finished)
    assert status == 1 and named in err and contents(finished) == before


def test_a_setting_that_affects_no_result_may_change(finished, write):
    file = write(train={"step_budget": 999, "optimizer.weight_decay": 0.01})
    assert onav.sweep(file, finished, dry_run=True)["runs"] == dict.fromkeys(NAMES, "done")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"grid": {"policy.dropout": [0, 1.5]}}, "1 of the 2 run(s) would fail"),
        ({"grid": {"policy.dropuot": [0]}}, "Did you mean dropout?"),
        ({"grid": {"sead": [0]}}, "Did you mean seed?"),
        ({"grid": {"seed": 1}}, "must be a list"),
        ({"grid": {"seed": [1, 1]}}, "the same run as seed=1"),
        ({"grid": {"step_budget": [512, 999]}}, "changes no result"),
        ({"grid": {"batch_size": [1]}}, "for every run too"),
        ({"grid": {"seed": [*range(40)], "window": [*range(1, 40)]}}, "the limit is 1,000"),
        ({"grid": {"config": ["tiny-gru"]}}, "for every run too"),
        ({"data": None}, "has no data"),
        ({"train": {"validation.scenes": 99}}, "validation"),
        ({"train": {"backbone.learning_rate": 0.1}}, "has no effect"),
        ({"train": {"devices": "two"}}, "devices: expected `int"),
        ({"eval": {"temprature": 1}}, "Did you mean temperature?"),
        ({"eval": {"scenes": "nowhere"}}, "nowhere"),
        ({"eval": {"agent_options": {"execute": 2}}}, "takes no options"),
        ({"eval": {"protocol": "hm3d-2022", "insist": False}}, "--insist"),
        ({"slurm": {"all": "--comment='open"}}, "quotation"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_in_any_run_is_named_before_one_starts(changes, named, write, cli, tmp_path):
    status, _, err = cli("sweep", write(**changes), "--out", "out")
    assert status == 1 and named in err, err
    assert not (tmp_path / "out").exists()


def test_only_a_backbone_that_runs_ahead_needs_a_dataset_of_its_own(write):
    resnet = {"class_path": "onav.encoders.Timm", "name": "resnet18.a1_in1k", "size": [48, 64]}
    grid = {"backbone.mode": ["ahead", "frozen"], "seed": [0, 1]}
    states = onav.sweep(write(train={"encoders.rgb": resnet}, grid=grid), "out", dry_run=True)
    first, second, *frozen = states["runs"].values()
    assert first == second and first.startswith("encode resnet18.a1_in1k-")
    assert frozen == ["train, eval"] * 2


def test_a_failed_run_is_named_and_stops_no_other(write, cli, tmp_path):
    file = write(train={"policy": FRAGILE}, grid={"policy.fragile": [True, False]})
    status, _, err = cli("sweep", file, "--out", "out", "--jobs", 1)
    failure = "fragile=true_seed=0: ValueError: a fault of the user's. See out/logs/fragile=true"
    assert status == 1 and "1 of the 2 run(s) failed" in err and failure in err
    assert [row["Evaluation"] for row in rows_of(tmp_path / "out")] == ["fragile=false_seed=0"]
    assert not list(tmp_path.glob("out/data/*"))  # This recipe reads the frames as they are.

    (tmp_path / "mended").touch()
    status, _, err = cli("sweep", file, "--out", "out")
    assert status == 0 and "fragile=false" not in err and len(rows_of(tmp_path / "out")) == 2


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_sweep_continues_after_a_signal(number, write, frames, tmp_path):
    settings = {"schedule.steps": 40, "checkpoints.every_steps": 5}
    file = write(train=settings, grid={"seed": [0, 1]}, eval=None)
    out = tmp_path / "out"
    process = fork_command("sweep", file, "--out", out, "--jobs", 2)
    wait_until(lambda: steps_logged(out / "runs" / "seed=1") > 6, process)
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    assert children and process.wait(120) in (-number, 128 + number)
    wait_until(lambda: all(map(has_ended, children)))
    assert not (out / "runs" / "seed=1" / "policy").exists()

    assert onav.sweep(file, out) == {"runs": {"seed=0": "done", "seed=1": "done"}, "table": None}
    assert "Resuming" in (out / "logs" / "seed=1.train.log").read_text()
    settings |= {"seed": 1, "batch_size": 2, "policy.inputs": ["rgb", "goal"]}
    calm = onav.train("tiny-gru", frames, tmp_path / "calm", overrides=settings, devices=1)
    assert same_weights(out / "runs" / "seed=1", calm)


def test_names_are_short_distinct_and_safe():
    def names(**grid):
        return [point.name_with(0) for point in points_of(grid)]

    timm = {"class_path": "onav.encoders.Timm", "name": "timm/resnet18.a1_in1k"}
    assert names(rgb=[timm, {"class_path": "mine.Eye"}, None]) == [
        f"rgb={label}_seed=0" for label in ("resnet18.a1_in1k", "Eye", "none")
    ]
    sizes = names(rgb=[timm | {"size": 64}, timm | {"size": 96}])
    assert sizes[1] == "rgb=resnet18.a1_in1k-size-96_seed=0"
    assert names(init=["/home/me/a/policy", "/home/me/b/policy"])[0] == "init=a-policy_seed=0"
    assert names(**{"a.width": [1], "b.width": [2]}) == ["a.width=1_b.width=2_seed=0"]
    hostile = names(prompt=["$(rm) {goal}; ..", "$[rm] {goal}; ..", "go " * 200])
    assert len(set(hostile)) == 3 and not set("$(); /") & set("".join(hostile))
    assert max(map(len, hostile)) < 80


def test_jobs_share_out_the_gpus_that_are_in_sight(monkeypatch):
    monkeypatch.setattr(local, "visible_gpus", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,6,7")

    def gpus(devices, at_once=None):
        jobs = [Job("train", str(number), {"devices": devices}) for number in range(9)]
        return [place["CUDA_VISIBLE_DEVICES"] for place in local.places_for(jobs, at_once)]

    assert gpus(1) == ["2", "3", "6", "7"] and gpus(2) == ["2,3", "6,7"]
    assert gpus(1, at_once=6) == ["2", "3", "6", "7", "2", "3"]
    with pytest.raises(onav.OnavError, match="only 4 GPU"):
        gpus(8)
