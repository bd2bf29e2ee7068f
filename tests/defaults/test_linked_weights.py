"""A run's policies share its encoders' files, and so share any damage to them."""

import shutil

import pytest

import onav
from tests.helpers import DATA, HERE

RELEASE = DATA / "release_2"


@pytest.mark.parametrize("damage", ["overwritten", "deleted"])
def test_a_rerun_mends_the_encoders_of_every_policy(damage, tmp_path, monkeypatch):
    for name in ("recipes", "models", "datasets/names"):
        shutil.copytree(RELEASE / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    overrides = {"checkpoints.snapshot_every_steps": 1, "validation.demonstrations": 1}
    options = {"steps": 2, "overrides": overrides, "devices": 1}
    onav.train("recipes/names.yaml", "datasets/names", "run", **options)
    files = sorted(tmp_path.glob("run/**/encoders/*"))
    assert {file.parents[1].name for file in files} >= {"run", "policy", "best", "step-00000001"}
    sound = files[0].read_bytes()
    if damage == "overwritten":
        files[0].write_bytes(bytes(len(sound)))
        assert files[-1].read_bytes() != sound
    else:
        files[-1].unlink()

    onav.train("recipes/names.yaml", "datasets/names", "run", **options)
    assert all(file.read_bytes() == sound and file.samefile(files[0]) for file in files)


def test_a_rerun_of_a_finished_dagger_run_mends_them_too(tmp_path, monkeypatch):
    for name in ("recipes", "models", "datasets/names", "houses"):
        shutil.copytree(RELEASE / name, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    where = ("recipes/names.yaml", "datasets/names", "houses/train", "houses/scenes", "run")
    overrides = {"schedule.steps": 1, "dagger.episodes": 1}
    options = {"rounds": 1, "overrides": overrides, "devices": 1, "runtime": HERE}
    (file,) = onav.run_dagger(*where, **options)["policy"].glob("encoders/*")
    sound = file.read_bytes()
    file.write_bytes(bytes(len(sound)))
    onav.run_dagger(*where, **options)
    assert file.read_bytes() == sound
