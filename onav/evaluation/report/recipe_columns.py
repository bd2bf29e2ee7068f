"""What an evaluation recorded of training, under the keys that a recipe has for it."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import msgspec

from onav.formats.evaluation import Summary
from onav.spec.learned import blank_recipe, learned_by_default
from onav.spec.recipe import BackboneSettings, Subset
from onav.spec.written import is_within, leaves

AS_PACKED = ("encoders", "frames", "sensors")
"""Releases 1 and 2 did not record these sections."""

Values = Mapping[str, Sequence[str | None]]
"""It has each setting's value in every row, or None where a row has no such setting."""


def recipe_of(summary: Summary) -> dict[str, Any]:
    """Return the settings of training. A backbone is among the encoders, as in a recipe."""
    settings = dict(summary.training or {})
    encoders = settings.get("encoders", {}) | settings.pop("backbones", {})
    settings["encoders"] = {
        stream: {name: value for name, value in options.items() if name != "architecture"}
        for stream, options in encoders.items()
    }
    return settings


def sections_named(summary: Summary, streams: Sequence[str]) -> dict[str, str | None]:
    """Return the model or the class that stands for the policy, and for each stream's encoder."""
    recipe = recipe_of(summary)
    names = {}
    if "policy" in recipe:
        names["policy"] = recipe["policy"]["class_path"]
    for stream in streams:
        options = recipe["encoders"].get(stream)
        if options:
            model = options.get("name") or options.get("model") or options["class_path"]
            names[f"encoders.{stream}"] = str(model).rpartition("/")[2]
        elif "encoders" in (summary.training or {}):
            names[f"encoders.{stream}"] = None
    return names


def unrecorded_defaults() -> dict[str, Any]:
    """Return the defaults of the settings that decide what is learned, by their dotted names.

    Training records no section that it left unused, so these stand in.
    """
    backbone = msgspec.to_builtins(BackboneSettings())
    del backbone["frames_at_once"]
    unused = {
        "backbone": backbone,
        "subset": msgspec.to_builtins(Subset()),
        "actions": "demonstrated",
        "dataset_weights": (),
        "transforms": (),
    }
    defaults = learned_by_default() | unused
    del defaults["seed"], defaults["policy"]
    return dict(leaves(defaults))


def is_unrecorded(key: str) -> bool:
    """Return True for a recipe's setting that is spelt rightly, given that no row has it."""
    return key in dict(leaves(msgspec.to_builtins(blank_recipe())))


def telling_apart(values: Values, summaries: Sequence[Summary]) -> list[str]:
    """Return the settings in which rows differ, without those that follow from a model's name."""
    differing = [name for name in values if len(set(values[name]) - {None}) > 1]
    needed = [name for name in differing if not _follows_from_a_name(name, values)]
    if "data" in needed and _differ_as_packed(values["data"], summaries):
        needed.remove("data")
    return [name for name in needed if name != "policy"]  # It repeats policy.class_path.


def _follows_from_a_name(setting: str, values: Values) -> bool:
    """Return True for a model's option if rows that name the same model all agree in it."""
    if setting in ("policy.commit", "policy.digest"):
        naming = "policy.model"
    elif is_within(setting, "encoders") and setting.count(".") > 1:
        naming = ".".join(setting.split(".")[:2])
    else:
        return False
    pairs = set(zip(values.get(naming, ()), values[setting], strict=False))
    return len(pairs) == len({name for name, _ in pairs}) > 0


def _differ_as_packed(data: Sequence[str | None], summaries: Sequence[Summary]) -> bool:
    """Return True if the datasets had to differ, since other columns show other encoders."""
    trained = [
        (fingerprints, [summary.training.get(section) for section in AS_PACKED])
        for fingerprints, summary in zip(data, summaries, strict=True)
        if summary.training
    ]
    if any(None in packed for _, packed in trained):
        return False
    return all(
        first_packed != second_packed
        for (first, first_packed), (second, second_packed) in combinations(trained, 2)
        if first != second
    )
