import json
import math
from itertools import pairwise

import imageio_ffmpeg
import pytest

import onav
from tests.helpers import DATA, FLAT_DEMOS, HERE, SCENES, json_lines

BOTH = ["builtin", pytest.param("habitat", marks=pytest.mark.habitat)]


@pytest.mark.parametrize("sim", BOTH)
def test_failures_are_filmed_afterwards_and_maps_get_the_shortest_path(sim, tmp_path):
    runtime, out = onav.Runtime(sim=sim, workers=0), tmp_path / "eval"
    onav.evaluate("replay", FLAT_DEMOS, SCENES, out, runtime=runtime)
    results = json_lines(out / "episodes.jsonl")
    for result, trace in zip(
        results, json.loads((out / "paths.json").read_text())["traces"], strict=True
    ):
        length = sum(math.dist(*pair) for pair in pairwise(trace["shortest"]))
        assert length == pytest.approx(result["start_distance"], abs=0.05)
    line, failure = next(pair for pair in enumerate(results) if not pair[1]["success"])
    options = {"outcome": "failure", "limit": 1, "height": 360, "runtime": onav.Runtime(workers=1)}
    (video,) = onav.film(out, FLAT_DEMOS, SCENES, **options)
    assert video.name == f"episode-{line:05d}-360p.mp4"
    about, *frames = imageio_ffmpeg.read_frames(video)
    assert about["size"] == (640, 360) and len(frames) == failure["steps"]
    written = video.stat().st_mtime_ns
    assert onav.film(out, FLAT_DEMOS, SCENES, **options)[0].stat().st_mtime_ns == written


def test_what_cannot_be_filmed_as_it_happened_is_refused(tmp_path, houses, cli):
    out = tmp_path / "eval"
    onav.evaluate("replay", FLAT_DEMOS, SCENES, out, limit=1, runtime=HERE)

    def error(*options, folder=out, episodes=FLAT_DEMOS):
        where = ("--episodes", episodes, "--scenes", SCENES, "--workers=0", "--height=240")
        status, _, said = cli("film", folder, *where, *options)
        assert status == 1 and not list(out.rglob("*.mp4*"))
        return said

    assert "Did you mean stuck?" in error("--outcome", "stuk")
    assert onav.film(out, FLAT_DEMOS, SCENES, outcome="crashed") == []
    assert "names such as flat/" in error("--only", "7")
    assert "lacks episodes" in error(episodes=houses / "val")
    assert "is a scene" in error(episodes=next(SCENES.rglob("*.glb")))
    assert "earlier release" in error(folder=DATA / "version_1" / "evaluation")
    pictures = json.loads((out / "paths.json").read_text())
    pictures["traces"][0]["path"][-1][0] += 1
    (out / "paths.json").write_text(json.dumps(pictures))
    assert "now lead elsewhere" in error()
