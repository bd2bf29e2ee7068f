"""The policy that a run starts with: its card, its goals' vectors, and any weights from --init."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import torch
from torch import Tensor

from onav.data.corpus import Corpus
from onav.data.overview import inflection_weight
from onav.data.pipeline import acting_transforms
from onav.data.selection import Selection
from onav.encoders.encoder import without_source
from onav.encoders.weights import load_weights
from onav.formats.inputs import require_same_inputs
from onav.formats.manifest import Entry
from onav.formats.policy import PolicyCard, Training
from onav.formats.spare_vectors import SpareVectors
from onav.policies.base import BasePolicy
from onav.policies.building import backbones_of, new_policy, pipeline_of, whole_pipeline
from onav.policies.inputs.goals import GOAL_VECTORS, GoalVectors, with_goals
from onav.policies.losses.chosen import recorded_losses
from onav.policies.options import components_of, spelt_out
from onav.policies.saved import SavedPolicy
from onav.spec.goal_names import GoalNames, distinct_goals
from onav.spec.learned import what_is_learned
from onav.spec.streams import goal_streams
from onav.support.components import Component, code_of
from onav.support.errors import OnavError, log
from onav.support.fingerprints import fingerprint, list_differences
from onav.support.version import __version__
from onav.training.backbones import identity_of, require_fitting_data, take_from_ahead
from onav.training.parts import FittingParts
from onav.training.request import Request

_HOW_TO_FIT = "Add --init_parts to take only what fits. Or else set these as they are there:"


class StartingPolicy(NamedTuple):
    card: PolicyCard
    policy: BasePolicy
    spare_vectors: SpareVectors
    parts: FittingParts | None
    """With --init_parts, what is still to be copied into the policy."""


def start_policy(
    request: Request,
    corpus: Corpus,
    selection: Selection,
    initial: SavedPolicy | None,
    resumed: PolicyCard | None,
) -> StartingPolicy:
    """`resumed` is the card of any checkpoint that the run continues from."""
    recipe, earlier = request.recipe, initial.card if initial else None
    collected = request.rounds.goals if request.rounds else ()
    inherited = earlier.goals if earlier else ()
    goals = (*inherited, *distinct_goals((*selection.goals, *collected), known=inherited))
    if resumed and tuple(distinct_goals(resumed.goals)) == tuple(distinct_goals(goals)):
        goals = resumed.goals  # A run of release 1 or 2 may have a row for each spelling.
    names = GoalNames(goals)
    vectors, spare = None, SpareVectors({})
    if recipe.goal_vectors:
        file = GoalVectors(Path(recipe.goal_vectors))
        vectors = file.of(goals)
        others = file.of_size(vectors.shape[1])
        spare = SpareVectors({name: each for name, each in others.items() if name not in names})
    sources = backbones_of(recipe, resumed or earlier)
    is_whole = initial is not None and not request.takes_parts
    if is_whole:
        sources = {name: without_source(each) for name, each in sources.items()}
    require_fitting_data(recipe, corpus, sources)

    entries, weight = [stored.entry for stored in selection.training], recipe.inflection_weight
    scenes = {entry.scene for entry in entries}.union(earlier.training.scenes if earlier else ())
    trained = {names.spelling(entry.goal) for entry in entries}
    if earlier and is_whole:
        trained |= earlier.trained_goals
    card = PolicyCard(
        policy=recipe.policy,
        goals=goals,
        goal_vector_size=None if vectors is None else vectors.shape[1],
        spare_vectors=spare.digest or msgspec.UNSET,
        inputs=corpus.inputs,
        transforms=acting_transforms(recipe.transforms) or msgspec.UNSET,
        backbones={name: without_source(each) for name, each in sources.items()} or msgspec.UNSET,
        training=Training(
            step=0,
            seed=recipe.seed,
            settings=_settings(request, corpus, selection, initial, vectors, sources),
            scenes=sorted(scenes),
            inflection_weight=inflection_weight(entries) if weight == "auto" else weight,
            stop_weight=recipe.stop_weight,
            held_out_goals=sorted(set(goals) - trained) or msgspec.UNSET,
            begun_by=resumed.training.begun_by if resumed else __version__,
        ),
    )
    for transform in whole_pipeline(card).transforms:
        transform.check_for_training()
    torch.manual_seed(recipe.seed)
    policy = new_policy(card, sources)
    if "trail" in policy.reads:
        card = msgspec.structs.replace(card, height=_need_of_height(entries, earlier, resumed))
    parts = None
    if initial and is_whole:
        _start_from(_fitted(initial, request, policy, card, sources), policy, card)
    elif initial:
        parts = FittingParts(initial, policy, card)
        card.training.settings["init_parts"] = parts.taken
    if vectors is not None:
        if GOAL_VECTORS not in policy.goal_weights:
            raise OnavError("goal_vectors needs `goal` among policy.inputs, and no text encoder.")
        policy.load_state_dict({GOAL_VECTORS: vectors}, strict=False)
    return StartingPolicy(card, policy, spare, parts)


def _need_of_height(
    entries: Sequence[Entry], initial: PolicyCard | None, resumed: PolicyCard | None
) -> Literal["optional", "required"] | msgspec.UnsetType:
    """A run that began with a trail that knows no floors keeps that trail."""
    if resumed and not resumed.height:
        return msgspec.UNSET
    if any(entry.changes_floor for entry in entries) or (initial and initial.height == "required"):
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
    """All that decides the weights, but for the seed."""
    recipe = request.recipe
    settings: dict[str, Any] = what_is_learned(recipe) | {
        "data": corpus.fingerprints,
        "init": initial and initial.fingerprint,
        "goal_vectors": None if vectors is None else fingerprint(vectors.tolist()),
    }
    del settings["seed"]
    if selection.corrections:
        settings["corrections"] = selection.corrections
    if backbones:
        settings["backbones"] = identity_of(backbones)
    components = [*components_of(recipe.policy), *recipe.transforms]
    if code := code_of([*components, *backbones.values()]) | recorded_losses(recipe)[1]:
        settings["code"] = code
    if callbacks := [*recipe.callbacks, *request.callbacks]:
        # They may change what is learned, so reports pool only runs that have the same.
        settings["callbacks"] = [c if isinstance(c, dict) else type(c).__name__ for c in callbacks]
    if rounds := request.rounds:
        settings["dagger"] = rounds.collection
        settings["all_rounds"] = {"goals": fingerprint(rounds.goals)}
        if recipe.schedule.decay != "none":  # Or else later rounds change nothing before them.
            settings["all_rounds"]["steps"] = rounds.last_step
    return settings


def _fitted(
    initial: SavedPolicy,
    request: Request,
    policy: BasePolicy,
    card: PolicyCard,
    sources: dict[str, Component],
) -> SavedPolicy:
    """`initial`, if it reads what `policy` does, with any encoders that have moved inside."""
    inputs = initial.card.inputs
    shown = set(goal_streams(policy.spec.streams)).intersection(policy.reads)
    if new := shown - inputs.streams.keys():
        raise OnavError(
            f"{request.init} does not read {min(new)}, and --init cannot add a kind of "
            "goal. Train on the datasets of all the tasks together."
        )
    if (backbones := policy.backbones) and not initial.card.backbones:
        inputs = take_from_ahead(initial, backbones, sources, card.inputs)
        name = next(name for name, module in policy.named_modules() if module is backbones)
        own = backbones.state_dict(prefix=f"{name}.")
        initial = replace(initial, weights=initial.weights | own)
    read, names = pipeline_of(card, policy).needs, (request.init, request.data[0])
    require_same_inputs(inputs.only(read), card.inputs.only(read), names)
    return initial


def _structure(card: PolicyCard) -> dict[str, Any]:
    options = spelt_out(card.policy)
    return {
        "policy": options | {"dropout": None, "inputs": sorted(options.get("inputs", ()), key=str)}
    }


def _require_same_models(then: dict[str, Component], now: dict[str, Component], init: Path) -> None:
    """The weights come from `init`, so another model's name would only mislabel them."""
    names = [
        {stream: each[stream].get("name") for stream in then.keys() & now.keys()}
        for each in (then, now)
    ]
    if changes := list_differences(names[0], names[1], "there", "now"):
        raise OnavError(f"The recipe names another backbone than {init} has.{changes}")


def _start_from(initial: SavedPolicy, policy: BasePolicy, card: PolicyCard) -> None:
    """Load `initial` into `policy`, which `card` describes."""
    then: dict[str, Any] = {"transforms": initial.card.transforms or []}
    now: dict[str, Any] = {"transforms": card.transforms or []}
    if initial.card.backbones:
        then["backbones"], now["backbones"] = initial.card.backbones, card.backbones or {}
        _require_same_models(then["backbones"], now["backbones"], initial.folder)
    if changes := list_differences(then, now, "there", "now"):
        log.warning(f"{initial.folder} was trained with other transforms or backbones:{changes}")
    changes = list_differences(_structure(initial.card), _structure(card), "there", "now")
    complaint = f"The recipe's policy is not built like the one in {initial.folder}"
    refusal = OnavError(f"{complaint}. {_HOW_TO_FIT}{changes}")
    # The weights fit any number of heads, and mean something else with each.
    if initial.card.policy.get("heads") != card.policy.get("heads"):
        raise refusal
    weights = with_goals(initial.weights, policy.goal_weights, initial.card.goals, card.goals)
    try:
        load_weights(policy, weights, complaint)
    except OnavError as misfit:
        raise (refusal if changes else misfit) from None
    if changes:
        log.warning(f"The weights of {initial.folder} were trained with other options:{changes}")
