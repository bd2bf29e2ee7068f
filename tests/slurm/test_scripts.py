"""The shipped scripts under the real sbatch."""

import json
import shutil
import time

import pytest

import onav
from benchmarks.sources.bags import write_bags
from benchmarks.sources.drives import made_up
from onav.formats.run import scores_in
from onav.support.files import locked
from tests.helpers import HERE, ROOT, json_lines, same_weights, steps_logged, wait_until
from tests.importing.helpers import arc, imported
from tests.slurm.cluster import MISSING, private_cluster
from tests.vlm.models import small_vlm

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.xdist_group("waiting"),
    pytest.mark.skipif(bool(MISSING), reason=f"Slurm is absent: no {', '.join(MISSING)}"),
]
STEPS = 60


@pytest.fixture(scope="module")
def slurm():
    with private_cluster() as command:
        yield command


@pytest.fixture
def submit(slurm, tmp_path):
    def call(script, site, *arguments):
        flags = ["--parsable", "--gres=none", "--cpus-per-task=1", *site]
        return slurm(
            "sbatch", *flags, ROOT / "slurm" / f"{script}.sbatch", *arguments, cwd=tmp_path
        )

    return call


def state_of(slurm, job):
    time.sleep(0.5)
    return set(slurm("squeue", "-h", "--states=all", "-j", job, "-o", "%T").split())


def wait_for(slurm, job, wanted, folder):
    wait_until(
        lambda: (now := state_of(slurm, job)) == {wanted} or now & {"FAILED", "CANCELLED"},
        seconds=600,
    )
    assert state_of(slurm, job) == {wanted}, [log.read_text() for log in folder.glob("slurm-*.out")]


def restart(slurm, job):
    """Skip a requeued job's two minutes of waiting."""
    time.sleep(1.1)  # Slurm fails a job that starts in the second that its credential was revoked.
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")


def test_a_sharded_vlm_on_two_nodes_saves_and_requeues(slurm, submit, models, frames, tmp_path):
    run = tmp_path / "run"
    settings = small_vlm(models / "qwen3_vl", tune="all") | {"batch_size": 2}
    options = [f"--{name}={json.dumps(value)}" for name, value in settings.items()]
    training = ["--config", "tiny-vlm", "--data", frames, "--steps", 20, "--out", run, *options]
    job = submit("train_multi_node", ["--ntasks-per-node=1"], *training, "--strategy", "fsdp")
    wait_for(slurm, job, "RUNNING", tmp_path)
    wait_until(lambda: steps_logged(run) >= 2)
    slurm("scancel", "--signal=USR1", job)
    wait_for(slurm, job, "PENDING", tmp_path)
    assert 2 <= steps_logged(run) < 20 and len(list(run.glob("checkpoints/*.shards/*"))) == 2
    restart(slurm, job)
    wait_for(slurm, job, "COMPLETED", tmp_path)

    assert "Resuming VLM" in (tmp_path / f"slurm-{job}.out").read_text()
    calm = {"overrides": settings, "steps": 20, "devices": 2, "strategy": "fsdp"}
    assert same_weights(run, onav.train("tiny-vlm", frames, tmp_path / "calm", **calm))


def test_importing_as_an_array(slurm, submit, tmp_path):
    source = write_bags(
        tmp_path / "bags", [made_up(arc(8), seed=seed) for seed in range(3)], "mcap"
    )
    job = submit("import", ["--array=0-1"], "rosbag", source, "--out", tmp_path / "data")
    wait_for(slurm, job, "COMPLETED", tmp_path)
    _, here = imported("rosbag", source, tmp_path / "here")
    assert onav.inspect(tmp_path / "data")["fingerprint"] == here.manifest.fingerprint


def test_pack_train_and_eval_as_a_chain_with_a_requeue(slurm, submit, houses, demos, tmp_path):
    shards, run, scenes = tmp_path / "shards", tmp_path / "run", houses / "scenes"
    simulate = ["--scenes", scenes, "--sim", "builtin", "--workers", 0, "--limit", 12]
    training = [
        "--config", "tiny-transformer", "--data", shards, "--steps", STEPS, "--batch_size", 2,
    ]  # fmt: skip
    pack = submit("pack", ["--array=0-1"], "--demos", demos, "--out", shards, *simulate)
    train = submit(
        "train_multi_node",
        ["--ntasks-per-node=1", f"--dependency=afterok:{pack}"],
        *training,
        "--out",
        run,
    )
    played = ["--policy", run, "--episodes", houses / "val", "--out", tmp_path / "eval", "--sample"]
    evaluate = submit("eval", ["--array=0-1", f"--dependency=afterok:{train}"], *played, *simulate)

    wait_for(slurm, pack, "COMPLETED", tmp_path)
    wait_for(slurm, train, "RUNNING", tmp_path)
    wait_until(lambda: steps_logged(run) >= 2)
    slurm("scancel", "--signal=USR1", train)
    wait_for(slurm, train, "PENDING", tmp_path)
    assert 2 <= steps_logged(run) < STEPS
    restart(slurm, train)
    wait_for(slurm, train, "COMPLETED", tmp_path)
    wait_for(slurm, evaluate, "COMPLETED", tmp_path)

    log = (tmp_path / f"slurm-{train}.out").read_text()
    assert (
        "on SIGUSR1" in log
        and "Resuming" in log
        and f"train {STEPS}/{STEPS}" in log
        and "ETA" in log
    )
    assert log.splitlines().count(str(run / "policy")) == 1
    assert [line["step"] for line in json_lines(run / "metrics.jsonl")] == list(range(1, STEPS + 1))
    onav.pack(demos, scenes, tmp_path / "at once", limit=12, runtime=HERE)
    assert onav.inspect(shards)["fingerprint"] == onav.inspect(tmp_path / "at once")["fingerprint"]
    onav.train(
        "tiny-transformer",
        shards,
        tmp_path / "calm",
        steps=STEPS,
        overrides={"batch_size": 2},
        devices=2,
    )
    assert same_weights(run, tmp_path / "calm")
    onav.evaluate(
        run, houses / "val", scenes, tmp_path / "whole", limit=12, sample=True, runtime=HERE
    )
    assert json_lines(tmp_path / "eval" / "episodes.jsonl") == json_lines(
        tmp_path / "whole" / "episodes.jsonl"
    )


def test_a_command_that_contradicts_the_allocation_fails_at_once(slurm, submit, packed, tmp_path):
    options = ["--config", "tiny-gru", "--data", packed, "--out", tmp_path / "run", "--devices", 4]
    job = submit("train_one_node", ["--ntasks-per-node=2"], *options)
    wait_for(slurm, job, "FAILED", tmp_path)
    assert (
        "srun started 2 processes on 1 node(s), which contradicts --devices 4"
        in (tmp_path / f"slurm-{job}.out").read_text()
    )


def test_a_cancelled_job_saves_and_is_not_requeued(slurm, submit, packed, tmp_path):
    job = submit(
        "train_one_gpu", [], "--config", "tiny-gru", "--data", packed, "--out", tmp_path / "run",
        "--steps", 10**6,
    )  # fmt: skip
    wait_for(slurm, job, "RUNNING", tmp_path)
    wait_until(lambda: steps_logged(tmp_path / "run"))
    slurm("scancel", job)
    wait_for(slurm, job, "CANCELLED", tmp_path)
    assert [p.name for p in tmp_path.glob("run/checkpoints/*")] == [
        f"step-{steps_logged(tmp_path / 'run'):08d}.ckpt"
    ]


@pytest.mark.parametrize("script", ["pack", "encode", "eval"])
def test_an_array_task_requeues_on_the_time_limits_warning(
    script, slurm, submit, houses, demos, frames, tmp_path
):
    assert "#SBATCH --signal=B:USR1@" in (ROOT / "slurm" / f"{script}.sbatch").read_text()
    played = ["--scenes", houses / "scenes", "--sim", "builtin"]
    options = {
        "pack": ["--demos", demos, *played],
        "encode": ["--data", frames, "--config", "tiny-gru"],
        "eval": ["--policy", "frontier", "--episodes", demos, *played],
    }[script]
    out = tmp_path / "out"
    with locked(out / ".lock"):  # So that it cannot finish before the signal comes.
        job = submit(script, ["--array=0-0"], *options, "--workers", 1, "--out", out)
        wait_until(lambda: any(out.glob(".work/*.json")))
        slurm("scancel", "--batch", "--signal=USR1", job)
        wait_for(slurm, job, "PENDING", tmp_path)
    restart(slurm, job)
    wait_for(slurm, job, "COMPLETED", tmp_path)
    assert "Stopped on SIGUSR1" in (tmp_path / f"slurm-{job}_0.out").read_text()
    assert (out / ("summary.json" if script == "eval" else "manifest.json")).exists()


def test_dagger_as_a_chain_with_a_requeue(slurm, packed, houses, tmp_path):
    run, where = tmp_path / "my run", (houses / "train", houses / "scenes")
    settings = {"schedule.steps": 30, "batch_size": 2, "dagger.episodes": 4, "dagger.decay": 1}
    site = "--gres=none --cpus-per-task=1"
    command = [
        *("bash", ROOT / "slurm" / "dagger.sh", "--collect", f"{site} --array=0-1"),
        *("--train", f"{site} --nodes=2", "--config", "tiny-gru", "--data", packed),
        *("--episodes", where[0], "--scenes", where[1], "--out", run, "--rounds", 1),
        *("--sim", "builtin", "--workers", 0, *(f"--{k}={v}" for k, v in settings.items())),
    ]
    jobs = [line.split() for line in slurm(*command, cwd=tmp_path).splitlines()]
    assert [job[1:] for job in jobs] == [["train", "0"], ["collect", "1"], ["train", "1"]]
    first, *_ = (job[0] for job in jobs)
    wait_for(slurm, first, "RUNNING", tmp_path)
    wait_until(lambda: steps_logged(run) >= 2)
    slurm("scancel", "--signal=USR1", first)
    wait_for(slurm, first, "PENDING", tmp_path)
    restart(slurm, first)
    for job, *_ in jobs:
        wait_for(slurm, job, "COMPLETED", tmp_path)
    log = (tmp_path / f"slurm-{first}.out").read_text()
    assert log.count("Requeueing job") == 1 and "2 cpu rank(s)" in log
    assert log.count("stages left:") == 1
    assert slurm(*command, cwd=tmp_path) == ""
    options = {"rounds": 1, "overrides": settings, "devices": 2, "runtime": HERE}
    onav.run_dagger("tiny-gru", packed, *where, tmp_path / "calm", **options)
    assert same_weights(run, tmp_path / "calm")


def test_reinforce_runs_in_the_same_chain(slurm, run, houses, tmp_path):
    out, where = tmp_path / "my run", (houses / "train", houses / "scenes")
    recipe = run / "config.yaml"
    settings = {"reinforce.episodes": 2, "reinforce.rollouts": 3, "reinforce.reward.steps": 1}
    site = "--gres=none --cpus-per-task=1"
    command = [
        *("bash", ROOT / "slurm" / "dagger.sh", "reinforce", "--collect", f"{site} --array=0-1"),
        *("--train", site, "--config", recipe, "--init", run),
        *("--episodes", where[0], "--scenes", where[1], "--out", out, "--rounds", 1),
        *("--sim", "builtin", "--workers", 0, *(f"--{k}={v}" for k, v in settings.items())),
    ]
    jobs = [line.split() for line in slurm(*command, cwd=tmp_path).splitlines()]
    assert [job[1:] for job in jobs] == [["collect", "1"], ["train", "1"]]
    for job, *_ in jobs:
        wait_for(slurm, job, "COMPLETED", tmp_path)
    options = {"rounds": 1, "overrides": settings, "devices": 1, "runtime": HERE}
    onav.reinforce(recipe, run, *where, tmp_path / "calm", **options)
    assert same_weights(out, tmp_path / "calm")


def test_a_scoring_job_follows_a_live_training_job(slurm, submit, packed, houses, tmp_path):
    run = tmp_path / "run"
    shutil.copy(ROOT / "tests" / "training" / "callbacks.py", tmp_path)
    train = submit(
        "train_one_gpu", [], "--config", "tiny-gru", "--data", packed, "--out", run, "--steps", 5,
        "--checkpoints.snapshot_every_steps", 2,
        "--callbacks", "[{class_path: callbacks.WaitForScores, step: 3}]",
    )  # fmt: skip
    score = submit(
        "score", [f"--dependency=after:{train}"], "--policy", run, "--out", run / "scores",
        "--episodes", houses / "val", "--scenes", houses / "scenes", "--limit", 2, "--sample",
        "--sim", "builtin", "--workers", 0,
    )  # fmt: skip
    for job in (train, score):
        wait_for(slurm, job, "COMPLETED", tmp_path)
    assert [line.step for line in scores_in(run / "scores")] == [2, 4, 5]
    assert (run / "scores" / "best" / "config.json").exists()
