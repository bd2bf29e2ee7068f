"""Every way of asking for GPUs, on a cluster whose GPUs are stand-ins."""

import pytest

from onav.spec.recipe import load_recipe
from tests.helpers import ROOT, wait_until
from tests.slurm.cluster import MISSING, private_cluster

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.xdist_group("waiting"),
    pytest.mark.skipif(bool(MISSING), reason=f"Slurm is absent: no {', '.join(MISSING)}"),
]
WAYS = ("--gres=gpu:2", "--gpus=2", "--gpus-per-task=1", "--gpus-per-node=2")
SCRIPTS = sorted(path.stem for path in ROOT.glob("slurm/*.sbatch"))


@pytest.fixture(scope="module")
def slurm():
    with private_cluster(cpus=16, gpus=4) as command:
        yield command


def sbatch(slurm, script, *flags, folder):
    path = ROOT / "slurm" / f"{script}.sbatch"
    return slurm("env", "SBATCH_GRES=none", "sbatch", "--parsable", *flags, path, cwd=folder)


@pytest.mark.parametrize("script", SCRIPTS)
def test_each_way_is_what_the_job_asks_for(script, slurm, tmp_path):
    asked = []
    for way in WAYS:
        job = sbatch(slurm, script, "--hold", "-N1", "--ntasks-per-node=2", way, folder=tmp_path)
        words = slurm("scontrol", "show", "job", job).split()
        asked += [w.replace("gres:", "").replace("gres/", "") for w in words if "TresPer" in w]
        slurm("scancel", job)
    assert asked == ["TresPerNode=gpu:2", "TresPerJob=gpu:2", "TresPerTask=gpu:1", asked[0]]


@pytest.mark.parametrize("script", [name for name in SCRIPTS if "train" in name])
def test_a_rank_gets_a_core_for_each_thread_of_any_shipped_recipe(script, slurm, tmp_path):
    workers = max(load_recipe(path).loader_workers for path in ROOT.glob("configs/recipes/*.yaml"))
    job = sbatch(slurm, script, "--hold", "-N1", "--ntasks-per-node=1", folder=tmp_path)
    words = slurm("scontrol", "show", "job", job).split()
    slurm("scancel", job)
    # One more thread collates, and one trains.
    assert f"CPUs/Task={workers + 2}" in words


@pytest.mark.parametrize("script", [name for name in SCRIPTS if "train" in name])
def test_each_rank_sees_both_gpus_under_per_task_binding(script, slurm, tmp_path):
    stand_in = tmp_path / "onav"
    stand_in.write_text('#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES" > "rank-$SLURM_PROCID"\n')
    stand_in.chmod(0o755)
    path = f"--export=ALL,PATH={tmp_path}:{slurm('printenv', 'PATH')}"
    flags = (path, "-N1", "--ntasks-per-node=2", "--gpus-per-task=1")
    job = sbatch(slurm, script, *flags, folder=tmp_path)
    wait_until(lambda: not slurm("squeue", "-h", "-j", job))
    first, second = (each.read_text().split(",") for each in tmp_path.glob("rank-*"))
    assert first == second and len(first) == 2
