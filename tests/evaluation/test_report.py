import csv
import html
import json
import os
import re
import shutil
import subprocess
from itertools import product

import imageio_ffmpeg
import numpy as np
import pytest
from torch import nn

import onav
from onav.policies import BasePolicy, Losses, Proposal
from tests.helpers import FLAT_DEMOS, HERE, SCENES, json_lines, read_gz, write_gz

NASTY = "=cmd|<img src=x onerror=alert(1)>$a_b$ & 50% {x}\\y #1"


@pytest.fixture(scope="module")
def evaluations(once, houses, packed, run):
    def make(out):
        def evaluate(name, policy, **options):
            options = {"limit": 12, "runtime": HERE} | options
            onav.evaluate(policy, houses / "val", houses / "scenes", out / name, **options)

        overrides = {"validation": {"scenes": 1}, "seed": 1}
        other_seed = onav.train(
            "tiny-transformer", packed, out / "run", overrides=overrides, devices=1
        )
        evaluate("seed0", run, sample=True, videos=1)
        evaluate("seed1", other_seed, sample=True)
        evaluate("unmasked", run, sample=True, mask_blocked=False)
        evaluate("fewer", run, sample=True, limit=3)
        evaluate("frontier", "frontier")

    return once("evaluations", make)


@pytest.fixture(scope="module")
def nasty(tmp_path_factory):
    """An evaluation whose folder, scene and one category have a hostile name."""
    root = tmp_path_factory.mktemp("nasty")
    scene = NASTY.replace("\\", "")
    for path in SCENES.glob("houses/val/00000-flat/*"):
        shutil.copy(path, root / path.name.replace("flat", scene))
    content = read_gz(FLAT_DEMOS)
    goals = content["goals_by_category"]
    content["goals_by_category"] = {
        k.replace("flat", scene).replace("bed", "</script>" + NASTY): v for k, v in goals.items()
    }
    for episode in content["episodes"]:
        episode.update(scene_id=f"{scene}.basis.glb", scene_dataset_config=None)
        episode["object_category"] = episode["object_category"].replace("bed", "</script>" + NASTY)
    onav.evaluate("replay", write_gz(root / "d.json.gz", content), root, root / NASTY, runtime=HERE)
    return root / NASTY


def test_only_seeds_are_pooled_and_only_the_same_episodes_are_paired(evaluations, tmp_path, caplog):
    names = ["seed0", "seed1", "seed1", "unmasked", "fewer", "frontier"]
    onav.report([evaluations / name for name in names], tmp_path / "r.csv", baseline="seed0")
    assert "counted once" in caplog.text
    rows = list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))
    assert [(r["evaluation"], r["seeds"], bool(r["spl_difference"])) for r in rows] == [
        ("seed*", "2", False), ("unmasked", "1", True),
        ("fewer", "1", False), ("frontier", "1", True),
    ]  # fmt: skip
    pairs = onav.report([evaluations / name for name in names]).partition("Minus")[2]
    assert [line.split()[:2] for line in pairs.splitlines()[2:]] == [
        ["unmasked", "seed*"], ["frontier", "seed*"], ["frontier", "unmasked"],
    ]  # fmt: skip
    means = {
        n: np.mean([r["soft_spl"] for r in json_lines(evaluations / n / "episodes.jsonl")])
        for n in names
    }
    seeds = [means["seed0"], means["seed1"]]
    assert [float(rows[0][k]) for k in ("soft_spl", "soft_spl_seed_sd")] == pytest.approx(
        [np.mean(seeds), np.std(seeds, ddof=1)]
    )
    difference = [float(rows[3][f"soft_spl_difference{end}"]) for end in ("_low", "", "_high")]
    assert difference == sorted(difference) and difference[1] == pytest.approx(
        means["frontier"] - np.mean(seeds)
    )


def test_names_stay_text_in_every_format(nasty, tmp_path):
    assert NASTY in onav.report(nasty, tmp_path / "r.csv")
    assert (
        next(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))["evaluation"]
        == "'" + NASTY
    )
    onav.report(nasty, tmp_path / "r.tex")
    expected = r"=cmd\textbar{}\textless{}img src=x onerror=alert(1)\textgreater{}"
    expected += r"\$a\_b\$ \& 50\% \{x\}\textbackslash{}y \#1 & 1 & 5 &"
    assert expected in (tmp_path / "r.tex").read_text()
    onav.report(nasty, tmp_path / "r.md")
    assert (
        r"| =cmd\|\<img src=x onerror=alert(1)\>\$a\_b\$ \& 50% {x}\\y #1 | 1 | 5 |"
        in (tmp_path / "r.md").read_text()
    )


@pytest.fixture(scope="module")
def sweep(evaluations, tmp_path_factory):
    """50 evaluations of 25 learning rates with two seeds, made from two real ones."""
    root = tmp_path_factory.mktemp("sweep")
    for rate, seed in product(range(1, 26), range(2)):
        folder = shutil.copytree(evaluations / f"seed{seed}", root / f"lr{rate}e-4-s{seed}")
        summary = json.loads((folder / "summary.json").read_text())
        summary["policy"].update(family=str(rate), fingerprint=f"{rate}-{seed}")
        summary["training"]["optimizer"]["learning_rate"] = rate / 1e4
        (folder / "summary.json").write_text(json.dumps(summary))
    return [root / f"lr{rate}e-4-s{seed}" for rate in range(1, 26) for seed in range(2)]


def test_a_table_for_a_paper(sweep, evaluations, tmp_path, cli):
    folders, tex = [*sweep[:4], evaluations / "frontier"], tmp_path / "t.tex"
    onav.report(folders, tex)
    header, first, _, expert = (x for x in tex.read_text().splitlines() if x.endswith("\\\\"))
    assert header.startswith("Evaluation & Learning rate & Seeds & Episodes & Success")
    assert "lr1e-4 & 0.0001 & 2 & 12 & " in first and r"\textbf" not in first
    assert expert.count(r"\textbf") == 3 and tex.read_text().count("begin{tabular}") == 1
    choices = ["--columns", "success", "optimizer.learning_rate", "--no_intervals"]
    choices += ["--names", f"{{{sweep[0]}: Ours, {folders[-1]}: Expert}}", "--baseline", "Expert"]
    for name in ("t.tex", "t.md", "t.csv") * 2:
        assert cli("report", *folders, *choices, "--out", tmp_path / name)[0] == 0
    lines = (tmp_path / "t.md").read_text().splitlines()
    assert lines[2] == "| Evaluation | Success | Learning rate | Δ Success | Caution |"
    part = " only 12 of the split's 18 episodes |"
    assert len(lines) == 7 and all(line.endswith(part) for line in lines[4:])
    lines = [line.removesuffix(part) for line in lines]
    assert re.fullmatch(r"\| Ours \| [\d.]+ ± [\d.]+ \| 0.0001 \| -[\d.]+ \|", lines[4])
    assert lines[6] == "| Expert | **100.0** | - | - |"
    assert tex.read_text().partition("\n")[2].isascii()
    assert "Did you mean success?" in cli("report", *folders, "--columns", "succes")[2]
    assert "no row nobody" in cli("report", *folders, "--baseline", "nobody")[2]


def test_a_setting_that_only_one_row_used_gets_a_column(sweep, tmp_path):
    ablation = shutil.copytree(sweep[0], tmp_path / "half")
    summary = json.loads((ablation / "summary.json").read_text())
    summary["policy"].update(family="half", fingerprint="half")
    summary["training"] |= {"subset": {"fraction": 0.5, "seed": 0}, "losses": {"[/x]\x1b": 1}}
    (ablation / "summary.json").write_text(json.dumps(summary))
    header, _, whole, half = onav.report([sweep[0], ablation]).splitlines()[1:5]
    assert "Fraction" in header and r"[/x]\x1b" in header and "Seed " not in header
    assert " none " in whole and " 0.5 " in half


class Spinning(BasePolicy):
    """It has no accuracy and no probabilities, but a second loss and an acting option."""

    reads = ("gps",)
    loss_names = ("action", "size")
    proposes_actions = True

    def __init__(self, spec):
        super().__init__(spec)
        self.guess = nn.Linear(2, 1)

    def compute_loss(self, batch, memory):
        guess = self.guess(batch.steps.gps)[..., 0]
        return Losses({"action": (guess - batch.targets["labels"]).abs(), "size": guess**2})

    def choose_actions(self, steps, memory, *, side: str = "left"):
        return Proposal(actions=steps.index[:, -1] * 0 + {"left": 2, "right": 3}[side])


def test_a_policy_with_its_own_losses_and_options_is_reported(packed, houses, tmp_path):
    overrides = {"policy": {"class_path": f"{__name__}.Spinning"}, "validation.scenes": 1}
    onav.train("tiny-gru", packed, tmp_path / "run", overrides=overrides, steps=2, devices=1)
    (tmp_path / "short.yaml").write_text("base: hm3d-small\nmax_steps: 3")
    where = (tmp_path / "run", houses / "val", houses / "scenes")
    options = {"protocol": tmp_path / "short.yaml", "limit": 1, "insist": True, "runtime": HERE}
    folders = [tmp_path / "a", tmp_path / "b"]
    onav.evaluate(*where, folders[0], videos=1, **options)
    onav.evaluate(*where, folders[1], agent_options={"side": "right"}, **options)
    assert imageio_ffmpeg.count_frames_and_secs(folders[0] / "videos" / "00000.mp4")[0] == 3

    lines = json_lines(tmp_path / "run" / "metrics.jsonl")
    assert "size_loss" in lines[0] and "accuracy" not in lines[0]
    assert json.loads((folders[0] / "training_curve.json").read_text()) == {
        "training": [[line["step"], line["action_loss"]] for line in lines],
        "validation": [[2, lines[1]["validation"]["action_loss"]]],
    }
    for ending in ("csv", "md", "tex", "html"):
        header, _, left, right = onav.report(folders, tmp_path / f"r.{ending}").splitlines()[1:5]
        assert " Side " in header and " left " in left and " right " in right
    rows = csv.DictReader((tmp_path / "r.csv").read_text().splitlines())
    assert [row["agent_options.side"] for row in rows] == ["left", "right"]
    page = (tmp_path / "r.html").read_text()
    assert "<dd>side right</dd>" in page and 'id="curve-0-validation"' in page
    assert "Side" not in onav.report(folders[0])


def test_many_evaluations_give_a_line_each_and_not_every_pair(sweep):
    assert len(onav.report(sweep).splitlines()) < 2 * 25 + 10


def in_chromium(page, script, tmp_path):
    """What `script` returns once the page has loaded."""
    browser = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    if browser is None:
        pytest.skip("there is no Chromium on PATH")
    choose = """(id, index) => {
      byId(id).selectedIndex = index;
      byId(id).dispatchEvent(new Event("change", { bubbles: true }));
    }"""
    running = f"document.title = JSON.stringify((pick => {{ {script} }})({choose}))"
    page.write_text(f"{page.read_text()}<script>onload = () => {running}</script>")
    flags = [
        "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
        "--enable-logging=stderr",
    ]  # fmt: skip
    flags += [
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    flags += [
        f"--user-data-dir={tmp_path / 'profile'}",
        f"--log-net-log={tmp_path / 'net.json'}",
        "--dump-dom",
    ]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    done = subprocess.run(
        [browser, *flags, page.as_uri()], capture_output=True, text=True, timeout=200
    )

    # Where errors, and requests that the page's policy blocks, would show.
    assert "CONSOLE" not in done.stderr
    events = json.loads((tmp_path / "net.json").read_text())["events"]
    assert not [e for e in events if e.get("params", {}).get("initiator") in ("null", "file://")]
    return json.loads(html.unescape(re.search("<title>(.*)</title>", done.stdout)[1]))


EXERCISE = """
const inside = (a, b) =>
  a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
const opened = {
  name: byId("evaluation").value,
  charts: all(".chart").map((chart) => chart.querySelectorAll(".bar").length),
  bars: all(".chart:first-child .bar").map((bar) => bar.offsetWidth / bar.parentNode.offsetWidth),
  curves: all("#curves .chosen").length,
  shortest: all(".shortest").filter((line) => line.getTotalLength() > 0).length,
  scales: all("figure text").filter((text) => /^\\d+ m$/.test(text.textContent)).length,
  clipped: all("figure svg > *").filter(
    (x) => !inside(x.getBoundingClientRect(), x.parentNode.getBoundingClientRect())).length,
  videos: all("figure a").map((link) => link.href),
};
const seen = [["evaluation", 2], ["goal", 1], ["goal", 0], ["outcome", 2]].map((choice) => {
  pick(...choice);
  return [all(".path").length, all("figcaption")[0].textContent];
});
return { opened, seen, images: all("img").length };
"""


def test_the_page_in_chromium(evaluations, nasty, houses, tmp_path):
    page, trained = tmp_path / "page.html", tmp_path / "my #1 run?"
    shutil.copytree(evaluations / "seed0", trained)
    options = {"limit": 1, "height": 240, "runtime": HERE}
    videos = [trained / "videos" / "00000.mp4"]
    videos += onav.film(trained, houses / "val", houses / "scenes", **options)
    onav.report([evaluations / "frontier", trained, nasty], page)
    found = in_chromium(page, EXERCISE, tmp_path)
    opened, summary = found["opened"], json.loads((trained / "summary.json").read_text())
    assert opened["name"].endswith(trained.name) and opened["curves"] == 2
    endings = summary["endings"].keys() - {"success"}
    charted = (summary["by_goal"], summary["by_start_distance"], endings)
    assert opened["charts"] == list(map(len, charted))
    by_goal = [group["metrics"]["success"]["mean"] for group in summary["by_goal"].values()]
    assert opened["bars"] == pytest.approx(by_goal, abs=0.02)
    assert (opened["shortest"], opened["scales"], opened["clipped"]) == (12, 12, 0)
    assert sorted(opened["videos"]) == [video.as_uri() for video in videos]
    successes = sum(r["success"] for r in json_lines(nasty / "episodes.jsonl"))
    *counts, successful = (count for count, _ in found["seen"])
    assert counts == [5, 1, 5] and 0 < successful <= successes
    assert found["seen"][1][1].startswith(f"</script>{NASTY}: success") and found["images"] == 0


def test_the_page_with_50_evaluations(sweep, tmp_path):
    onav.report(sweep, tmp_path / "page.html")
    script = """
    all("#scores th").find((heading) => heading.textContent === "Learning rate").click();
    all("#scores td")[0].click();
    return [byId("evaluation").value, all(".chart").length, all("#curves .chosen").length,
            byId("episodes").offsetTop];
    """
    name, charts, curves, top = in_chromium(tmp_path / "page.html", script, tmp_path)
    assert (name, charts, curves) == ("lr25e-4-s0", 3, 2) and top < 2000
