import inspect
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import docstring_parser
import msgspec
import pytest
import yaml

import onav
from docs.site import reference
from onav.cli.main import main
from onav.cli.parser import Parser
from onav.spec.protocol import load_protocol
from onav.spec.recipe import Recipe, load_recipe
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
GENERATED_PAGES = ("commands.md", "reference.md")
"""These have headings only in the site, so `make docs` checks the anchors in them."""


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


QUICKLY = {
    "houses": ["--train=2", "--val=1", "--episodes_per_house=6"],
    "episodes": ["--workers=0", "--episodes_per_scene=2"],
    "record": ["--workers=0"],
    "pack": ["--workers=0"],
    "encode": ["--workers=0"],
    "import": ["--workers=0"],
    "train": ["--steps=1", "--devices=1"],
    "dagger": ["--workers=0", "--devices=1", "--schedule.steps=1", "--dagger.episodes=2"],
    "reinforce": ["--workers=0", "--devices=1", "--reinforce.episodes=2", "--reinforce.rollouts=4"],
    "eval": ["--workers=0", "--limit=2"],
    "film": ["--workers=0", "--height=240"],
}


def run_commands(text, cli):
    for line in text.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        status, _, err = cli(*arguments, *QUICKLY.get(arguments[0], []))
        assert (program, status) == ("onav", 0), err


def first_steps():
    return [text for _, text in blocks("first-run.md") if text.startswith("onav ")]


def test_the_first_runs_steps_run_and_the_guides_that_build_on_them(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_commands("".join(first_steps()), cli)
    assert (tmp_path / "report.html").exists()
    monkeypatch.syspath_prepend(tmp_path)
    for page in ("evaluation", "failures", "reports", "deploy", "scenes", "reinforce"):
        for language, text in blocks(f"{page}.md"):
            if language == "sh":
                run_commands(text, cli)
            elif module := re.match(r"# (\w+\.py)", text):
                (tmp_path / module[1]).write_text(text)
            elif language == "python":
                exec(text, {})
    assert load_recipe("tiny-gru", yaml.safe_load(blocks("evaluation.md")[2][1])).scoring.limit
    assert len(list(tmp_path.glob("results/*/videos/*.mp4"))) == 5
    assert "Transformer &" in (tmp_path / "table.tex").read_text()
    assert "| first |" in (tmp_path / "run" / "policy" / "README.md").read_text()


@pytest.mark.parametrize("page", ["your-own.md", "formats.md", "packing.md", "dagger.md"])
def test_the_examples_run(page, packed, houses, demos, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "shards").symlink_to(packed)
    (tmp_path / "houses").symlink_to(houses)
    (tmp_path / "demos").symlink_to(demos)
    assert blocks(page)
    for language, text in blocks(page):
        if language == "sh":
            run_commands(text, cli)
        elif module := re.match(r"# (\w+\.py)", text):
            (tmp_path / module[1]).write_text(text)
        else:
            exec(text, {})
    if page == "dagger.md":
        _, tally, _ = cli(*shlex.split(blocks(page)[-1][1].replace("\\\n", ""))[1:], "--workers=0")
        assert "successes: 6" in tally


def test_the_backbone_examples_run(houses, demos, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "houses").symlink_to(houses)
    (tmp_path / "demos").symlink_to(demos)
    (_, commands), (_, recipe) = blocks("backbones.md")
    (tmp_path / "dino.yaml").write_text(recipe)
    small = "--batch_size 1 --encoders.rgb.size [28,42]"
    run_commands(commands + f"onav train --config dino.yaml --data frames --out dino {small}", cli)


def test_the_sweep_examples_are_sound(houses, demos, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "houses").symlink_to(houses)
    (tmp_path / "demos").symlink_to(demos)
    (_, file), (_, commands), _, (_, flags), _ = blocks("sweeps.md")
    (tmp_path / "backbones.yaml").write_text(file + flags)
    monkeypatch.setitem(QUICKLY, "pack", ["--workers=0", "--limit=12"])
    monkeypatch.setitem(QUICKLY, "sweep", ["--dry_run"])
    run_commands(commands.partition("--dry_run")[0], cli)


def test_the_vision_language_examples_run(houses, demos, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "houses").symlink_to(houses)
    (tmp_path / "demos").symlink_to(demos)
    monkeypatch.setitem(QUICKLY, "pack", ["--workers=0", "--limit=2"])
    monkeypatch.setitem(QUICKLY, "eval", ["--workers=0", "--limit=1", "--sample", "--lanes=1"])
    for language, text in blocks("vlm.md"):
        if language == "python":
            exec(text, {})
        elif "r2r-vlm" not in text:
            run_commands(text, cli)


def test_the_waypoint_examples_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_commands("".join(first_steps()[:3]), cli)
    for language, text in blocks("waypoints.md"):
        if language == "sh":
            run_commands(text, cli)
        elif language == "python":
            exec(text, {})
        else:
            (tmp_path / "lab.yaml").write_text(text)
            assert load_protocol("lab.yaml").velocity_control.time_step == 1


def test_the_guide_from_a_bag_to_an_exported_policy(cli, tmp_path, monkeypatch):
    (tmp_path / "data_tools").symlink_to(ROOT / "data_tools")
    monkeypatch.chdir(tmp_path)
    for language, text in blocks("ros.md"):
        if language == "yaml":
            (tmp_path / "robot.yaml").write_text(text)
        elif language == "python":
            linear, angular = eval(subprocess.check_output([sys.executable, "-c", text], text=True))
        elif text.startswith("python"):
            subprocess.run([sys.executable, *text.split()[1:], "--seconds=5"], check=True)
        elif language == "sh":
            run_commands(text, cli)
    assert 0 <= linear < 1 and abs(angular) < 1 and onav.inspect("drives")["steps"] == 12 * 20


def test_the_shipped_policies_examples_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _, (_, scoring), (_, training), *_ = blocks("furnished.md")
    run_commands(scoring + training, cli)
    assert len(list(tmp_path.glob("results/furnished/videos/*.mp4"))) == 2
    assert (tmp_path / "runs" / "boxes" / "policy" / "model.safetensors").exists()


def test_the_task_examples_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (_, both), (_, recipe), (_, episodes) = blocks("tasks.md")
    run_commands(both + episodes, cli)
    (tmp_path / "text.yaml").write_text(recipe)
    assert load_recipe("text.yaml").encoders["goal_text"]["prompt"] == "a photo of a {}"


@pytest.mark.parametrize("page", ["habitat-web.md", "onav-rim.md", "clusters.md", "vlm.md"])
def test_commands_that_need_outside_data_name_real_options_and_recipes(page, monkeypatch):
    class Parsed(Exception):
        pass

    def parse_only(parser, *arguments, **options):
        raise Parsed(parse(parser, *arguments, **options))

    parse = Parser.parse
    monkeypatch.setattr(Parser, "parse", parse_only)
    monkeypatch.chdir(ROOT)
    text = "".join(text for _, text in blocks(page)).replace("\\\n", "")
    text = text.replace("$recipe", "mp3d-rim").replace("$seed", "0")
    text = re.sub(r'dagger.sh --train ".*?" --collect ".*?"', "dagger.sbatch", text)
    text = text.replace("score.sbatch", "eval.sbatch --snapshots --follow")
    commands = re.findall(
        r"(?:^onav |slurm/)([a-z-]+)(?:\w*\.sbatch)?([^)\n]*)", text, re.MULTILINE
    )
    assert commands
    for command, arguments in commands:
        with pytest.raises(Parsed) as parsed:
            main([command, *shlex.split(arguments)])
        (options,) = parsed.value.args
        if "config" in options:
            load_recipe(options["config"], options["overrides"])


def test_the_example_recipe_loads_and_every_setting_is_described(tmp_path):
    (tmp_path / "r.yaml").write_text(blocks("recipes.md")[0][1])
    recipe = load_recipe(tmp_path / "r.yaml")
    assert (recipe.policy["grid"], recipe.policy["class_path"], recipe.window) == (
        5,
        "onav.policies.RIM",
        50,
    )
    (tmp_path / "p.yaml").write_text(blocks("recipes.md")[1][1])
    assert load_protocol(tmp_path / "p.yaml") == load_protocol("hm3d-small")
    text = "".join(
        (ROOT / "docs" / f"{page}.md").read_text()
        for page in ("recipes", "packing", "backbones", "dagger", "reinforce")
    )
    for field in msgspec.structs.fields(Recipe):
        for name in (field.name, *getattr(field.type, "__struct_fields__", ())):
            assert re.search(rf"[`.]{name}[`.]", text), name


def test_the_recipe_among_the_concepts_loads(tmp_path):
    (tmp_path / "r.yaml").write_text(blocks("concepts.md")[1][1])
    assert load_recipe(tmp_path / "r.yaml").policy["layers"] == 4


def public_names_and_members():
    for module in reference.MODULES:
        for name, value in reference.public_names(module):
            yield name, value
            for member, function in reference.public_members(value):
                yield f"{name}.{member}", function


def arguments_of(value):
    if inspect.isclass(value) and issubclass(value, Exception):
        return []
    return [name for name in inspect.signature(value).parameters if name != "self"]


def test_every_public_name_has_a_docstring_with_its_arguments():
    for name, value in public_names_and_members():
        text = inspect.cleandoc(value.__doc__ or "")
        docstring = docstring_parser.parse(text, docstring_parser.Style.GOOGLE)
        assert docstring.short_description, name
        assert [each.arg_name.lstrip("*") for each in docstring.params] == arguments_of(value), name


@pytest.mark.parametrize(
    ("link", "fault"),
    [("guide.md#a-step", None), ("gone.md", "gone"), ("guide.md#no-such-step", "no-such-step")],
)
def test_a_broken_link_or_anchor_fails_the_sites_build(link, fault, tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    shutil.copytree(ROOT / "docs" / "site", tmp_path / "docs" / "site")
    (tmp_path / "docs" / "index.md").write_text("# Manual\n\n## Start\n\n- [Guide](guide.md)\n")
    (tmp_path / "docs" / "guide.md").write_text(f"# Guide\n\n## A step\n\n[See this]({link}).\n")
    command = ["make", "docs", "--old-file=.venv/installed", f"BIN={Path(sys.executable).parent}"]
    build = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    if fault:
        assert build.returncode != 0 and fault in build.stderr
    else:
        assert build.returncode == 0, build.stderr
        assert (tmp_path / "build" / "manual" / "docs" / "guide.html").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), target
        if anchor and target.name not in GENERATED_PAGES:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
