"""A program that follows any release's manual keeps working."""

import json

import pytest

from tests.helpers import DATA
from tests.releases import surface
from tests.releases.comparing import assert_holds

SURFACES = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted(DATA.glob("release_*/surface.json"))
}

NEW_DEFAULTS = {
    "onav.record": dict.fromkeys(
        ("noise", "expert_probability", "temperature", "lanes", "protocol")
    ),
    "onav.export": {"temperature": None},
    "onav.load_agent": {"temperature": None},
    "onav.evaluate": {"lanes": None},
    "onav.evaluate_snapshots": {"patience": None},
    "onav.encoders.Timm": {"preprocessing": "whole"},
    "onav.encoders.Segmenter": {"weights": "furnished"},
    "onav.encoders.Text": {"max_tokens": None},
}
"""Most are now None, so that a value that is given is never taken for none. The changelog has the
upgrade step of each that means something else."""


NEVER_SHOWN = {
    *("answers_queries", "cell_count", "recurrent"),  # Of policies.
    *("needs_pose", "source"),  # Of losses.
    *("episode_type", "goal_name"),  # Of tasks.
}
"""The releases recorded every member without an underscore. No manual showed these."""


def upgrade_recipes(recipes):
    """Apply the changelog to what a release's recipes said."""
    for name, recipe in recipes.items():
        if recipe["packing"]["failed"] == "keep":
            recipe["packing"]["failed"] = "auto"
        recipe |= {"gpu_fused_adamw": True, "cuda_graphs": "auto"}
        if name in ("hm3d-pirlnav", "hm3d-spoc"):
            recipe["loader_workers"] = 6
        if name == "houses-dagger":
            recipe["dagger"] |= {"episodes": 480, "expert_probability": 0.75}
        if name == "r2r":
            recipe["encoders"]["goal_text"].pop("max_tokens")


def each_of(kind):
    return [(release, name) for release, pinned in SURFACES.items() for name in pinned[kind]]


@pytest.fixture(scope="module")
def names():
    return surface.public_names()


@pytest.fixture(scope="module")
def commands():
    return surface.commands()


def assert_accepts_the_same_calls(now, then):
    by_name = {argument["name"]: argument for argument in now}
    for position, argument in enumerate(then):
        kept = by_name.pop(argument["name"])
        assert_holds(kept, argument, argument["name"])
        if argument["kind"].startswith("POSITIONAL"):
            assert now[position] is kept
    assert all("default" in new or new["kind"].startswith("VAR_") for new in by_name.values())


@pytest.mark.parametrize(("release", "name"), each_of("names"))
def test_a_public_name_takes_the_same_arguments(release, name, names):
    now = names[name]
    then = SURFACES[release]["names"][name]
    for argument in then.get("arguments", []):
        if argument["name"] in NEW_DEFAULTS.get(name, ()):
            argument["default"] = NEW_DEFAULTS[name][argument["name"]]
    assert_accepts_the_same_calls(now.get("arguments", []), then.get("arguments", []))
    for member, arguments in then.get("members", {}).items():
        if member not in NEVER_SHOWN:
            assert_accepts_the_same_calls(now["members"][member] or [], arguments or [])


@pytest.mark.parametrize(("release", "command"), each_of("commands"))
def test_a_command_takes_the_same_flags(release, command, commands):
    now = commands[command]
    then = SURFACES[release]["commands"][command]
    assert now["takes_settings"] >= then["takes_settings"]
    has_positional = not all(name.startswith("-") for name in then["flags"])
    for name, flag in then["flags"].items():
        kept = now["flags"][name]
        # Taking several values is no break, unless the flag could swallow a positional argument.
        is_widened = flag["values"] is None and kept["values"] == "+" and not has_positional
        assert kept["values"] == flag["values"] or is_widened, name
        assert kept["required"] <= flag["required"], name
        assert not kept["choices"] or set(kept["choices"]) >= set(flag["choices"] or [None]), name
    for name in now["flags"].keys() - then["flags"].keys():
        assert not now["flags"][name]["required"], name


@pytest.mark.parametrize("release", SURFACES)
@pytest.mark.parametrize("kind", ["recipes", "protocols"])
def test_shipped_settings_mean_the_same(kind, release):
    then = SURFACES[release][kind]
    if kind == "recipes":
        upgrade_recipes(then)
    assert_holds({name: surface.shipped(kind, name) for name in then}, then)
