"""An option of `eval` or `report` has an effect, or is refused before any work."""

import json
import shutil

import pytest

import onav
from tests.helpers import DATA, FLAT_EPISODES, HERE, SCENES

PLAYED = ["--episodes", FLAT_EPISODES, "--scenes", SCENES, "--sim=builtin", "--workers=0"]
A_CLASS = "tests.agents_for_tests.Saboteur"
FINISHED = DATA / "release_2" / "finished"


@pytest.mark.parametrize(
    ("policy", "options", "said"),
    [
        ("random", "--lanes 8", "--lanes applies only to a policy"),
        ("random", "--insist", "--insist applies only"),
        ("random", "--sample false", "--sample applies only"),
        ("random", "--wandb", "--wandb applies only"),
        ("random", "--cuda_graphs", "--cuda_graphs applies only"),
        ("random", "--model_devices cpu", "--model_devices applies only"),
        ("random", "--agent_options {}", "--agent_options applies only"),
        ("random", "--render_devices cpu", "no effect with --sim builtin"),
        ("random", "--habitat_python python", "no effect with --sim builtin"),
        ("random", "--objects . --limit 1", "--objects has no effect"),
        ("random", "--spread", "Give a --limit"),
        ("random", "--protocol houses-vln", "the protocol is for vln"),
        (A_CLASS, "--protocol hm3d-small --lanes 2", "--lanes applies only"),
        ("./furnished", "", "There is no policy at ./furnished"),
        ("random replay", "--lanes 2", "--lanes applies only"),
        ("RUN", "--temperature 1", "add --sample"),
        ("RUN", "--mask_blocked false --odometry_tolerance 1e-4", "only for --mask_blocked"),
        ("RUN", "--compress_frames false", "no lossy codec"),
        ("RUN", "--snapshots --patience 3600", "Add --follow"),
        ("RUN", "--lanes 100000000", "the limit is 1,024"),
        ("absent", "--snapshots --follow --lanes 100000000", "the limit is 1,024"),
        ("random", "--workers 100000000", "the limit is 1,024"),
        ("random", "--part 0/100000000", "the limit is 1,024"),
        ("random", "--videos 100000000", "the limit is 100,000"),
    ],
)
def test_eval_refuses(policy, options, said, request, tmp_path, cli):
    policies = [request.getfixturevalue("run")] if policy == "RUN" else policy.split()
    out = tmp_path / "out"
    status, _, err = cli("eval", *PLAYED, "--out", out, *options.split(), "--policy", *policies)
    assert status == 1 and said in err and not out.exists()


def test_each_of_several_policies_gets_the_options_that_it_takes(run, tmp_path, cli):
    options = ["--limit=1", "--sample", "--lanes=1", "--model_devices", "cpu", "--out", tmp_path]
    assert cli("eval", *PLAYED, *options, "--policy", run, "random")[0] == 0
    jobs = [json.loads((tmp_path / name / "job.json").read_text()) for name in (run.name, "random")]
    assert jobs[0]["heuristics"]["sample"] and jobs[1]["heuristics"] is None


def test_the_codec_can_be_skipped_where_there_is_one(frames, tmp_path):
    onav.train("tiny-finetune", frames, tmp_path / "run", steps=1, devices=1)
    (tmp_path / "short.yaml").write_text("base: hm3d-small\nmax_steps: 2")
    where = (tmp_path / "run", FLAT_EPISODES, SCENES, tmp_path / "out")
    options = {"protocol": tmp_path / "short.yaml", "limit": 1, "insist": True, "runtime": HERE}
    assert not onav.evaluate(*where, compress_frames=False, **options)["heuristics"][
        "compress_frames"
    ]
    with pytest.raises(onav.OnavError, match="compress_frames: False there, True now"):
        onav.evaluate(*where, **options)


@pytest.mark.parametrize("name", ["frontier", "furnished"])
def test_a_run_that_is_named_like_one_of_onavs_agents_is_an_ambiguity(
    name, run, tmp_path, monkeypatch, cli
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run / "policy", tmp_path / name / "policy")
    command = ["eval", *PLAYED, "--limit=1", "--out", "out", "--policy"]
    for policies in ([name], ["random", name]):
        status, _, err = cli(*command, *policies)
        assert status == 1 and f"Write ./{name} for yours" in err
    if name == "furnished":
        with pytest.raises(onav.OnavError, match="Write ./furnished for yours"):
            onav.record(FLAT_EPISODES, SCENES, "demos", policy=name, runtime=HERE)
    assert cli(*command, f"./{name}", "--sample", "--lanes=1")[0] == 0
    assert json.loads((tmp_path / "out" / "summary.json").read_text())["policy"]["step"] == 50


def test_an_agents_own_results_are_no_rival_to_it(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert cli("eval", *PLAYED, "--limit=1", "--policy", "random", "--out", "random")[0] == 0


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"columns": ["success", "success"]}, "names success twice"),
        ({"columns": ["unseen_success"]}, "No row has unseen_success"),
        ({"names": {"eval-trail": "A", "eval-trail/": "B"}}, "one row twice"),
        ({"baseline": ""}, "There is no row"),
    ],
)
def test_report_refuses(options, said):
    with pytest.raises(onav.OnavError, match=said):
        onav.report([FINISHED / "eval-trail", FINISHED / "eval-own-agent"], **options)
