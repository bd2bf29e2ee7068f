"""Packing a round as the run's other data is packed, whatever encoders the recipe names."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec

from onav.encoders.perception import Perception
from onav.formats.inputs import Inputs
from onav.ingest.packer import Packer
from onav.ingest.recording import RENDERED, Packing
from onav.ingest.rules import rules_as_begun
from onav.spec.recipe import PackingRules, Recipe


def packing_of_round(
    recipe: Recipe,
    inputs: Inputs,
    encoders: Path,
    categories: Sequence[str],
    recording: Path,
    keeps_failures: bool = False,
) -> Packing:
    """Return how to pack a `recording`. `encoders` is the folder that holds their weights."""
    rules = PackingRules(
        failed="keep" if keeps_failures else "auto",
        blocked_steps="drop" if inputs.blocked_steps_removed else "keep",
        inserted_objects="keep",
    )
    recipe = msgspec.structs.replace(recipe, packing=rules)
    rules = rules_as_begun(rules, recording)
    perception = Perception.stored(inputs, encoders)
    out = recording / RENDERED
    packer = Packer(recipe, rules, perception, inputs, categories, out)
    return packer, partial(perception.save_weights, out)
