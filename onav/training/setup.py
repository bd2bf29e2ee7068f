"""From a recipe and datasets to everything that a run needs, checked before any rank waits."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch

from onav.data.corpus import Corpus, Stored, hold_out
from onav.data.inputs import require_same_inputs
from onav.data.loader import Examples, Loader
from onav.data.overview import inflection_weight
from onav.data.targets import array_of
from onav.encoders.foreign_weights import load_weights
from onav.inference.card import PolicyCard, Training
from onav.inference.folder import SavedPolicy, load_policy
from onav.policies.inputs.goals import GOAL_VECTORS, read_goal_vectors, with_goals
from onav.policies.losses.loss import CategoriesTask, MapTask, SegmentationTask, Task, ViewTask
from onav.policies.policy import WITHOUT_POSE, Policy
from onav.spec.episode import warn_of_lookalike_goals
from onav.spec.recipe import Augmentation, what_is_learned
from onav.support.components import code_of, with_defaults
from onav.support.errors import OnavError, log
from onav.support.fingerprints import fingerprint, list_differences
from onav.training.objective import Objective
from onav.training.request import Request


class Setup:
    def __init__(self, request: Request) -> None:
        self.request = request
        recipe = self.recipe = msgspec.structs.replace(
            request.recipe, policy=with_defaults(request.recipe.policy, Policy)
        )
        corpus = self.corpus = Corpus(request.data)
        self.training, self.validation = hold_out(corpus.demonstrations, recipe.validation)
        self.schedule_steps = recipe.schedule.steps or math.ceil(
            recipe.schedule.epochs * math.ceil(len(self.training) / recipe.batch_size)
        )
        self.last_step = self.schedule_steps if request.steps is None else request.steps
        if self.last_step > self.schedule_steps and recipe.schedule.decay != "none":
            raise OnavError(
                f"--steps {self.last_step} is past the schedule's end at step "
                f"{self.schedule_steps}, where the learning rate reaches 0. --steps only says "
                "where to stop. For a longer schedule, start a new run with --schedule.steps or "
                "--schedule.epochs, and with --init to keep an earlier one's weights."
            )
        self._streams = corpus.datasets[0].manifest.arrays
        self.card, policy = self._start_policy()
        tasks = {name: (self._task(name, policy), w) for name, w in recipe.auxiliary.active.items()}
        if policy.reads_pose:
            corpus.require_poses("The policy", WITHOUT_POSE)
        if "view" in tasks:
            corpus.require_poses("The view task", "Set auxiliary.view to 0.")
        self.objective = Objective(policy, recipe.step_budget, tasks)
        self.window = window_for(policy, recipe.window, corpus.demonstrations, recipe.step_budget)
        streams = policy.tokens.stream_names
        for sensor in (s for s, encoder in recipe.encoders.items() if not encoder and s in streams):
            raise OnavError(
                f"The recipe's encoders.{sensor} is null. Take it out of policy.inputs."
            )
        flipped = [*streams, *(["rgb"] if "view" in tasks else [])]
        if recipe.augmentation.mirror and not all(self._streams[s].is_frames for s in flipped):
            raise OnavError("Frozen features cannot be mirrored. Set augmentation.mirror to false.")
        self._examples = Examples(
            goals=self.card.goals,
            streams=streams,
            trail=policy.tokens.uses_trail,
            inflection_weight=self.card.training.inflection_weight,
            stop_weight=recipe.stop_weight,
            tasks=tuple(tasks),
            categories=tuple(corpus.categories),
            augmentation=recipe.augmentation,
        )

    def _start_policy(self) -> tuple[PolicyCard, Policy]:
        recipe, corpus, request = self.recipe, self.corpus, self.request
        initial = None if request.init is None else load_policy(request.init)
        inherited = initial.card.goals if initial else ()
        goals = (*inherited, *(goal for goal in corpus.goals if goal not in inherited))
        vectors = (
            read_goal_vectors(Path(recipe.goal_vectors), goals) if recipe.goal_vectors else None
        )
        settings: dict[str, Any] = what_is_learned(recipe) | {
            "data": corpus.fingerprints,
            "init": initial and initial.fingerprint,
            "goal_vectors": None if vectors is None else fingerprint(vectors.tolist()),
        }
        if code := code_of([recipe.policy]):
            settings["code"] = code
        warn_of_lookalike_goals(goals, ", ".join(map(str, request.data)))
        weight = recipe.inflection_weight
        scenes = {stored.entry.scene for stored in self.training}
        card = PolicyCard(
            policy=recipe.policy,
            goals=goals,
            goal_vector_size=None if vectors is None else vectors.shape[1],
            inputs=corpus.inputs,
            training=Training(
                step=0,
                seed=settings.pop("seed"),
                settings=settings,
                scenes=sorted(scenes.union(initial.card.training.scenes if initial else ())),
                inflection_weight=(
                    inflection_weight([s.entry for s in self.training])
                    if weight == "auto"
                    else weight
                ),
                stop_weight=recipe.stop_weight,
            ),
        )
        torch.manual_seed(recipe.seed)
        policy = card.new_policy()
        if initial:
            require_same_inputs(initial.card.inputs, corpus.inputs, (request.init, request.data[0]))
            start_from(initial, policy, card)
        if vectors is not None:
            policy.load_state_dict({GOAL_VECTORS: vectors}, strict=False)
        return card, policy

    def _task(self, name: str, policy: Policy) -> Task:
        array = array_of(name, self.corpus.inputs)
        for dataset in self.corpus.datasets:
            if array.startswith("target_") and array not in dataset.manifest.targets:
                raise OnavError(
                    f"{dataset.folder} has no targets for the {name} task. Set auxiliary.{name} "
                    "to 0, or if it came from `onav pack`, pack it again with this recipe."
                )
        if name == "view":
            return ViewTask(policy, self._streams[array].shape)
        if name == "map":
            return MapTask(policy)
        if name == "segmentation":
            return SegmentationTask(policy)
        return CategoriesTask(policy, len(self.corpus.categories))

    def loader(self, first_step: int, rank: int = 0, ranks: int = 1, pin: bool = False) -> Loader:
        return Loader(
            demonstrations=self.training,
            examples=self._examples,
            batch_size=self.recipe.batch_size,
            seed=self.recipe.seed,
            window=self.window,
            max_steps=self.corpus.inputs.protocol.max_steps,
            budget=self.recipe.step_budget,
            recurrent=self.objective.policy.recurrent,
            rank=rank,
            ranks=ranks,
            workers=self.recipe.loader_workers,
            pin=pin,
            steps=range(first_step, self.last_step),
        )

    def validation_loader(self, like: Loader) -> Loader:
        plain = replace(self._examples, augmentation=Augmentation())
        return replace(like, demonstrations=self.validation, examples=plain, seed=0, steps=None)


def window_for(
    policy: Policy, asked: int | None, demonstrations: Sequence[Stored], budget: int
) -> int | None:
    if policy.recurrent:
        return asked
    window = asked or policy.spec.max_steps
    if window > policy.spec.max_steps:
        raise OnavError(
            f"The window of {window} steps is longer than the protocol's step limit of "
            f"{policy.spec.max_steps}, which is all that this policy can attend to. Lower window."
        )
    longest = min(window, max(stored.entry.steps for stored in demonstrations))
    if longest > budget:
        raise OnavError(
            f"With a window of {window} steps, {type(policy).__name__} must hold {longest} steps "
            f"at once, but step_budget is {budget}. Raise step_budget or lower window."
        )
    return window


def _structure(card: PolicyCard) -> dict[str, Any]:
    options = with_defaults(card.policy, Policy)
    return {"policy": options | {"dropout": None, "inputs": sorted(options.get("inputs", ()))}}


def start_from(initial: SavedPolicy, policy: Policy, card: PolicyCard) -> None:
    """Load `initial` into `policy`, which `card` describes."""
    changes = list_differences(_structure(initial.card), _structure(card), "there", "now")
    complaint = f"The recipe's policy is not built like the one in {initial.folder}"
    refusal = OnavError(f"{complaint}. Set these as they are there:{changes}")
    # The weights fit any number of heads, and mean something else with each.
    if initial.card.policy.get("heads") != card.policy.get("heads"):
        raise refusal
    try:
        load_weights(policy, with_goals(initial.weights, initial.card.goals, card.goals), complaint)
    except OnavError as misfit:
        raise (refusal if changes else misfit) from None
    if changes:
        log.warning(f"The weights of {initial.folder} were trained with other options:{changes}")
