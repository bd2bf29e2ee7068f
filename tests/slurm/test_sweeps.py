"""A sweep under the real sbatch."""

import json
import re

import pytest

from tests.helpers import ONAV, ROOT, wait_until
from tests.slurm.cluster import MISSING, private_cluster
from tests.sweeps.grids import rows_of, write_sweep

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.xdist_group("waiting"),
    pytest.mark.skipif(bool(MISSING), reason=f"Slurm is absent: no {', '.join(MISSING)}"),
]


def test_arrays_wait_for_what_they_need_and_a_failure_stops_no_other(
    frames, houses, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    policy = {"class_path": "tests.sweeps.grids.Fragile", "width": 16, "layers": 1}
    file = write_sweep(
        tmp_path,
        frames,
        houses,
        train={"policy": policy, "encoders.rgb.width": 8},
        grid={"policy.fragile": [True, False]},
        slurm={"all": "--gres=none --cpus-per-task=1", "encode": "--array=0-1 --hold"},
    )
    out = tmp_path / "a 100% sweep"
    with private_cluster() as slurm:

        def submit():
            slurm(*ONAV, "sweep", file, "--out", out, "--slurm", cwd=tmp_path)
            return json.loads((out / "sweep.json").read_text())["submitted"]

        def wait_for_all():
            wait_until(lambda: not slurm("squeue", "-h"), seconds=600)
            return (out / "logs" / "sweep.table.log").read_text()

        first = submit()
        assert submit() == first  # Nothing that is in the queue is submitted again.
        slurm("scontrol", "release", next(iter(first.values())))
        ending = wait_for_all()
        assert re.search(r"1 of the 2 run.*\n +fragile=true_seed=0: ValueError: a fault", ending)
        assert [row["Evaluation"] for row in rows_of(out)] == ["fragile=false_seed=0"]

        (tmp_path / "mended").touch()
        again = {name for name, job in submit().items() if job != first[name]}
        assert again == {"train fragile=true_seed=0", "eval fragile=true_seed=0", "table"}
        wait_for_all()
    assert [row["Fragile"] for row in rows_of(out)] == ["yes", "no"]
