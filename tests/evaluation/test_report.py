import csv
import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import onav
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
        evaluate("seed0", run, sample=True)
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
    onav.report([evaluations / name for name in names], tmp_path / "r.csv")
    assert "counted once" in caplog.text
    rows = list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))
    assert [(r["evaluation"], r["seeds"] or r["minus"]) for r in rows] == [
        ("seed*", "2"), ("unmasked", "1"), ("fewer", "1"), ("frontier", "1"),
        ("unmasked", "seed*"), ("frontier", "seed*"), ("frontier", "unmasked"),
    ]  # fmt: skip
    means = {
        n: np.mean([r["soft_spl"] for r in json_lines(evaluations / n / "episodes.jsonl")])
        for n in names
    }
    seeds = [means["seed0"], means["seed1"]]
    assert [float(rows[0][k]) for k in ("soft_spl", "soft_spl_seed_sd")] == pytest.approx(
        [np.mean(seeds), np.std(seeds, ddof=1)]
    )
    difference = [float(rows[5][f"soft_spl{end}"]) for end in ("_low", "", "_high")]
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


EXERCISE = """<script>
const seen = [];
const all = (selector) => document.querySelectorAll(selector);
const choices = [["evaluation", 0], ["evaluation", 1], ["goal", 1], ["goal", 0], ["outcome", 2]];
for (const [id, index] of choices) {
  const select = document.getElementById(id);
  select.selectedIndex = index;
  select.dispatchEvent(new Event("change", { bubbles: true }));
  seen.push([all("figure polyline").length, all("figcaption")[0].textContent]);
}
const images = all("img");
document.title = JSON.stringify({ seen, images: images.length, curves: images[0].naturalWidth });
</script>"""


def test_the_page_in_chromium(evaluations, nasty, tmp_path):
    browser = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    if browser is None:
        pytest.skip("there is no Chromium on PATH")
    page = tmp_path / "page.html"
    onav.report([evaluations / "seed0", nasty], page)
    page.write_text(
        page.read_text()
        + EXERCISE.replace("<script>", "<script>onload = () => {").replace(
            "</script>", "}</script>"
        )
    )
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
    found = json.loads(html.unescape(re.search("<title>(.*)</title>", done.stdout)[1]))
    successes = sum(r["success"] for r in json_lines(nasty / "episodes.jsonl"))
    *counts, successful = (count for count, _ in found["seen"])
    assert counts == [12, 5, 1, 5] and 0 < successful <= successes
    assert found["seen"][2][1].startswith(f"</script>{NASTY}: success")
    assert found["images"] == 1 and found["curves"] > 0
