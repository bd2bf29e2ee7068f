"""Release 2's folders open, continue and give the same results."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import onav
from onav.acting.export import onav_agent
from tests.helpers import DATA, HERE
from tests.releases import uses_2 as uses
from tests.releases.comparing import assert_holds, untouched

RELEASE = DATA / "release_2"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
TOLERANCE = 1e-3
"""Features are float16, so another CPU's last bit can move one by a thousandth."""


@pytest.fixture(scope="module", autouse=True)
def copy(tmp_path_factory):
    """The tests work in one copy, whose files have new times as those of a clone do."""
    folder = tmp_path_factory.mktemp("release_2") / "copy"
    shutil.copytree(RELEASE, folder, copy_function=shutil.copy)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield
    sys.modules.pop("my_classes", None)


def assert_as_then(now, *keys):
    then = EXPECTED
    for key in keys:
        then = then[key]
    assert_holds(now, then, ".".join(keys), TOLERANCE)


def finished_work(folder):
    """The receipts of a job's pieces, and the files that the pieces wrote."""
    names = (".work/*", "shards/*", "content/*", "scenes/houses/train/*/*", "furniture/*.npy")
    files = [file for name in names for file in Path(folder).rglob(name)]
    assert files
    return files


@pytest.mark.parametrize("name", uses.RUNS)
def test_a_run_acts_validates_and_resumes_as_it_did(name):
    assert_as_then(uses.use_run(name), "runs", name)


@pytest.mark.parametrize("name", uses.POLICIES)
def test_a_policy_acts_validates_and_is_fine_tuned_as_it_was(name):
    assert_as_then(uses.use_policy(name), "policies", name)


def test_the_stored_map_target_teaches_the_same():
    assert_as_then(uses.learn_the_map(), "map")


def test_datasets_hold_the_same():
    datasets = Path("datasets").iterdir()
    assert_as_then({folder.name: uses.read_dataset(folder) for folder in datasets}, "datasets")


def test_fingerprints_are_the_same():
    found = {path: onav.inspect(path)["fingerprint"] for path in EXPECTED["fingerprints"]}
    assert_as_then(found, "fingerprints")


@pytest.mark.parametrize("name", uses.JOBS)
@pytest.mark.parametrize("state", ["half-finished", "finished"])
def test_a_job_ends_with_the_same_results(name, state):
    out = f"{state}/{name}"
    with untouched(finished_work(out)):
        assert_as_then(uses.JOBS[name](out), "jobs", name)


@pytest.mark.parametrize(
    ("lost", "has_receipts"),
    [("index.jsonl", True), ("index.jsonl", False), ("manifest.json", True)],
)
def test_a_mended_dataset_keeps_its_version_and_so_its_fingerprint(lost, has_receipts, tmp_path):
    out = shutil.copytree(Path("finished/map-target"), tmp_path / "mended")
    if not has_receipts:
        shutil.rmtree(out / ".work")
    manifest = (out / "manifest.json").read_bytes()
    (out / lost).unlink()
    uses.JOBS["map-target"](out)
    assert (out / "manifest.json").read_bytes() == manifest


def test_a_dataset_that_is_completed_now_has_the_current_version():
    out = shutil.copytree(RELEASE / "half-finished/map-target", Path("completed"))
    assert uses.JOBS["map-target"](out)["version"] == 3


def test_a_run_that_goes_on_writes_the_current_version():
    run = shutil.copytree(Path("runs/trail"), Path("upgraded"))
    uses.train("trail", run, steps=3)
    assert json.loads((run / "policy/config.json").read_text())["version"] == 3
    assert torch.load(run / "checkpoints/step-00000003.ckpt")["version"] == 3


@pytest.mark.parametrize("out", ["half-finished/houses", "houses"])
def test_houses_end_the_same(out):
    with untouched(finished_work(out)):
        assert_as_then(uses.make_houses(out), "houses")


def test_homes_are_built_from_the_furniture_that_was_baked():
    with untouched(finished_work("half-finished/homes")):
        assert_as_then(uses.make_homes("half-finished/homes"), "homes")


def test_episodes_that_were_made_for_scenes_stay_and_score_the_same():
    with untouched(finished_work("finished/episodes")):
        uses.make_episodes("finished/episodes")
    assert_as_then(uses.score_episodes("finished/episodes"), "episodes")


def test_half_made_episodes_are_completed():
    """The second scene's are not pinned, since a later release may choose better places."""
    with untouched(finished_work("half-finished/episodes")):
        uses.make_episodes("half-finished/episodes")
    scores = uses.score_episodes("half-finished/episodes")
    assert_holds(scores[:2], EXPECTED["episodes"][:2], tolerance=TOLERANCE)
    assert [episode["success"] for episode in scores[2:]] == [1, 1]


def test_a_killed_writer_of_a_robots_recordings_is_continued():
    assert_as_then(uses.write_drives("half-finished/robot"), "robot")


def test_dagger_goes_on_from_the_middle_of_a_round():
    with untouched(finished_work("runs/dagger/rounds")):
        assert_as_then(uses.finish_dagger(), "dagger")


def test_scored_snapshots_stay_and_a_later_one_joins_them():
    run = shutil.copytree(Path("runs/trail"), Path("with-snapshots"))
    with untouched(finished_work(run / "scores")):
        assert_as_then(uses.use_snapshots(run), "snapshots")


@pytest.mark.parametrize(
    "runner", ["exported/onav_agent.py", onav_agent.__file__], ids=["old", "new"]
)
def test_an_export_acts_the_same_with_either_runner(runner):
    assert_as_then(uses.act_exported(runner), "export")


def test_an_export_still_answers_for_its_policy():
    with untouched([Path("exported/policy.onnx"), Path("exported/agent.json")]):
        uses.export()


def test_reports_are_written_over_the_old_ones_with_the_same_scores_and_floors():
    assert_as_then(uses.report(), "report")
    page = Path("reports/report.html").read_text()
    plans = json.loads(Path("finished/eval-trail/paths.json").read_text())["plans"]
    assert len(plans) == 2
    for plan in plans.values():
        assert plan["png"] in page


def test_a_new_evaluation_is_recognised_as_a_repeat_of_the_old_one(caplog):
    uses.JOBS["eval-trail"]("finished/again")
    onav.report(["finished/eval-trail", "finished/again"])
    assert "counted once" in caplog.text


def test_an_evaluation_is_filmed_along_its_stored_path():
    where = ("finished/eval-images", "episodes/imagenav", uses.SCENES)
    (video,) = onav.film(*where, limit=1, height=240, runtime=HERE)
    assert b"ftyp" in video.read_bytes()[:12]


def scores_in(card):
    headings, _, cells = [line for line in card.read_text().splitlines() if line.startswith("|")]
    return dict(zip(headings.split("|"), cells.split("|"), strict=True))


def test_a_model_card_takes_the_same_scores():
    policy = shutil.copytree(Path("runs/trail/policy"), Path("with-card"))
    card = policy / "README.md"
    stored = scores_in(card)
    card.unlink()
    onav.write_model_card(policy, ["finished/eval-trail"])
    assert scores_in(card) == stored
