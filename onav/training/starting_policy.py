"""The policy that a run starts with, and the card that describes it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from onav.data.corpus import Corpus, Stored
from onav.data.overview import inflection_weight
from onav.data.pipeline import acting_transforms
from onav.data.selection import Selection
from onav.encoders.encoder import without_source
from onav.formats.dataset import Dataset
from onav.formats.policy import PolicyCard, Training
from onav.formats.spare_vectors import SpareVectors
from onav.policies.base import BasePolicy
from onav.policies.building import backbones_of, new_policy
from onav.policies.family import family_of
from onav.policies.inputs.goals import GOAL_VECTORS, GoalVectors
from onav.policies.losses.chosen import recorded_losses
from onav.policies.options import as_stored, components_of
from onav.policies.saved import SavedPolicy
from onav.spec.goal_names import NO_GOAL, GoalNames, distinct_goals
from onav.spec.learned import what_is_learned
from onav.support.components import Component, code_of
from onav.support.errors import OnavError
from onav.support.fingerprints import fingerprint
from onav.support.version import __version__
from onav.training.backbones import identity_of, require_fitting_data
from onav.training.init import start_from
from onav.training.parts import FittingParts
from onav.training.request import Request


class StartingPolicy(NamedTuple):
    """A policy whose pretrained weights are not yet loaded."""

    card: PolicyCard
    policy: BasePolicy
    spare_vectors: SpareVectors
    parts: FittingParts | None
    """With --init_parts, this is what must still be copied into the policy."""


def start_policy(
    request: Request,
    corpus: Corpus,
    selection: Selection,
    initial: SavedPolicy | None,
    resumed: PolicyCard | None,
) -> StartingPolicy:
    """`initial` is what --init names, and `resumed` is the card of any checkpoint of the run."""
    earlier = initial.card if initial else None
    continued = resumed or earlier
    options = as_stored(request.recipe.policy, continued.policy if continued else {})
    recipe = replace(request.recipe, policy=options)
    request = dataclasses.replace(request, recipe=recipe)
    goals = _goals(request, selection, earlier, resumed)
    vectors, spare_vectors = _goal_vectors(recipe.goal_vectors, goals)
    sources = backbones_of(recipe, continued)
    stored_backbones = {name: without_source(each) for name, each in sources.items()}
    if initial and not request.takes_parts:
        sources = stored_backbones  # Their weights come from --init.
    require_fitting_data(recipe, corpus, sources)

    settings = _settings(request, corpus, selection, initial, vectors, sources)
    card = PolicyCard(
        policy=recipe.policy,
        goals=goals,
        goal_vector_size=None if vectors is None else vectors.shape[1],
        spare_vectors=spare_vectors.digest or msgspec.UNSET,
        inputs=corpus.inputs,
        transforms=acting_transforms(recipe.transforms) or msgspec.UNSET,
        backbones=stored_backbones or msgspec.UNSET,
        training=_training(request, settings, goals, selection.training, initial, resumed),
    )
    torch.manual_seed(recipe.seed)
    policy = new_policy(card, sources)
    if "trail" in policy.reads:
        card = replace(card, height=_need_of_height(selection.training, earlier, resumed))

    parts = None
    if initial and request.takes_parts:
        parts = FittingParts(initial, policy, card)
        settings["init_parts"] = parts.taken
    elif initial:
        start_from(initial, request, policy, card)
    if vectors is not None:
        if GOAL_VECTORS not in policy.goal_weights:
            raise OnavError("goal_vectors needs `goal` among policy.inputs, and no text encoder.")
        policy.load_state_dict({GOAL_VECTORS: vectors}, strict=False)
    return StartingPolicy(card, policy, spare_vectors, parts)


def with_rounds(card: PolicyCard, added: Sequence[Stored], rounds: Sequence[Dataset]) -> PolicyCard:
    """Return the card of a policy that also learns from what its rounds have collected."""
    names = GoalNames(card.goals)
    collected = {names.spelling(stored.entry.goal) for stored in added}
    untrained = set(card.training.held_out_goals or ()) - collected
    training = replace(
        card.training,
        scenes=sorted({*card.training.scenes, *(stored.entry.scene for stored in added)}),
        held_out_goals=sorted(untrained) or msgspec.UNSET,
        rounds=[dataset.manifest.fingerprint for dataset in rounds],
    )
    if card.height and any(stored.entry.changes_floor for stored in added):
        card = replace(card, height="required")
    return replace(card, training=training)


def _goals(
    request: Request, selection: Selection, earlier: PolicyCard | None, resumed: PolicyCard | None
) -> tuple[str, ...]:
    """Return the goals that the policy has rows for. Those of --init keep their places."""
    inherited = earlier.goals if earlier else ()
    collected = request.rounds.goals if request.rounds else ()
    goals = (*inherited, *distinct_goals((*selection.goals, *collected), known=inherited))
    if resumed and distinct_goals(resumed.goals) == distinct_goals(goals):
        return resumed.goals  # A checkpoint may have a row for each spelling of a goal.
    return goals


def _goal_vectors(file: str | None, goals: Sequence[str]) -> tuple[Tensor | None, SpareVectors]:
    """Return the vectors of the policy's goals, and those of the file's other goals."""
    if not file:
        return None, SpareVectors({})
    table = GoalVectors(Path(file))
    vectors = table.of(goals)
    names = GoalNames(goals)
    others = table.of_size(vectors.shape[1])
    return vectors, SpareVectors({name: others[name] for name in others if name not in names})


def _training(
    request: Request,
    settings: dict[str, Any],
    goals: Sequence[str],
    demonstrations: Sequence[Stored],
    initial: SavedPolicy | None,
    resumed: PolicyCard | None,
) -> Training:
    """Return the record of where the policy comes from."""
    recipe = request.recipe
    entries = [stored.entry for stored in demonstrations]
    names = GoalNames(goals)
    scenes = {entry.scene for entry in entries}
    trained_goals = {names.spelling(entry.goal) for entry in entries}
    if recipe.hindsight and recipe.hindsight.hidden:
        trained_goals.add(NO_GOAL)
    if initial:
        scenes.update(initial.card.training.scenes)
    if initial and not request.takes_parts:
        trained_goals |= initial.card.trained_goals
    weight = recipe.inflection_weight
    return Training(
        step=0,
        seed=recipe.seed,
        settings=settings,
        scenes=sorted(scenes),
        inflection_weight=inflection_weight(entries) if weight == "auto" else weight,
        stop_weight=recipe.stop_weight,
        held_out_goals=sorted(set(goals) - trained_goals) or msgspec.UNSET,
        begun_by=resumed.training.begun_by if resumed else __version__,
        init_family=family_of(initial) if initial else msgspec.UNSET,
    )


def _need_of_height(
    demonstrations: Sequence[Stored], earlier: PolicyCard | None, resumed: PolicyCard | None
) -> Literal["optional", "required"] | msgspec.UnsetType:
    """Return whether an agent must be told its height, for a policy that reads the trail."""
    if resumed and not resumed.height:
        return msgspec.UNSET  # A run that began with a trail that knows no floors keeps it.
    changes_floor = any(stored.entry.changes_floor for stored in demonstrations)
    if changes_floor or (earlier and earlier.height == "required"):
        return "required"
    return "optional"


def _settings(
    request: Request,
    corpus: Corpus,
    selection: Selection,
    initial: SavedPolicy | None,
    vectors: Tensor | None,
    backbones: dict[str, Component],
) -> dict[str, Any]:
    """Return all that decides the weights, but for the seed."""
    recipe = request.recipe
    settings: dict[str, Any] = what_is_learned(recipe) | {
        "data": corpus.fingerprints,
        "init": initial.fingerprint if initial else None,
        "goal_vectors": None if vectors is None else fingerprint(vectors.tolist()),
    }
    del settings["seed"]
    if selection.corrections:
        settings["corrections"] = selection.corrections
    if backbones:
        settings["backbones"] = identity_of(backbones)

    _, code_of_losses = recorded_losses(recipe)
    components = [*components_of(recipe.policy), *recipe.transforms, *backbones.values()]
    code = code_of(components) | code_of_losses
    if code:
        settings["code"] = code
    # Callbacks may change what is learned, so reports pool only runs that have the same.
    callbacks = [*recipe.callbacks, *request.callbacks]
    if callbacks:
        settings["callbacks"] = [
            each if isinstance(each, dict) else type(each).__name__ for each in callbacks
        ]
    if request.rounds:
        settings[request.command] = request.rounds.collection
        settings["all_rounds"] = {"goals": fingerprint(request.rounds.goals)}
        if recipe.schedule.decay != "none":  # Or else later rounds change nothing before them.
            settings["all_rounds"]["steps"] = request.rounds.last_step
    return settings
