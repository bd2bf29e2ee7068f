"""From a recipe and datasets to everything that a run needs, checked before any rank waits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
from torch import nn

from onav.data.corpus import Corpus, Stored
from onav.data.examples import Examples
from onav.data.loader import Loader
from onav.data.plan import PlanStart, Quota
from onav.data.selection import select
from onav.formats.policy import PolicyCard
from onav.policies.base import BasePolicy
from onav.policies.building import learning_pipeline, pipeline_of, whole_pipeline
from onav.policies.losses.chosen import build_losses, chosen_losses
from onav.policies.options import spelt_out, streams_read, with_goal_streams
from onav.policies.policy import WITHOUT_POSE, Policy
from onav.policies.saved import load_policy
from onav.spec.data_spec import DataSpec
from onav.spec.effects import idle_in_training, refuse_idle
from onav.spec.goal_names import GoalNames
from onav.spec.recipe import Recipe
from onav.spec.streams import goal_streams
from onav.support.errors import OnavError, log
from onav.training.augmenting import training_pipeline
from onav.training.backbones import (
    load_pretrained,
    require_uncropped,
)
from onav.training.checking import (
    idle_in_schedule,
    idle_with_policy,
    require_agreement,
    require_backbones_of,
    require_no_null_input,
    require_same_weights,
    require_scorers_inputs,
)
from onav.training.checkpoints import earlier_card
from onav.training.objective import Objective
from onav.training.optimizer import rated_groups
from onav.training.request import Request
from onav.training.starting_policy import start_policy
from onav.training.targets import require_targets


class Setup:
    def __init__(self, request: Request) -> None:
        self.request = request
        options = spelt_out(request.recipe.policy)
        corpus = self.corpus = Corpus(request.data, request.recipe.cache)
        initial = self.initial = None if request.init is None else load_policy(request.init)
        if initial and not request.takes_parts and _reads_goal_streams(initial.card):
            corpus.inputs = corpus.inputs.joined(initial.card.inputs.of_other_tasks(corpus.inputs))
        recipe = self.recipe = msgspec.structs.replace(
            request.recipe, policy=with_goal_streams(options, corpus.inputs.streams)
        )
        resumed = earlier_card(request.out, request.resume)
        self._is_from_earlier_release = bool(resumed and not resumed.training.begun_by)
        if self._is_from_earlier_release:
            recipe = self.recipe = _as_in_earlier_releases(recipe, request)
        with self._refusing_new_runs():
            require_agreement(recipe, request.written, corpus)
        require_scorers_inputs(recipe)
        selection = select(corpus, recipe, corrects=not self._is_from_earlier_release)
        rounds = request.rounds
        self.training, self.validation = selection.training, selection.validation
        self.held_out, self._quotas = selection.held_out, selection.quotas
        self._corrections = selection.corrections
        self.schedule_steps = rounds.last_step if rounds else recipe.steps_for(len(self.training))
        self.last_step = self.schedule_steps if request.steps is None else request.steps
        if self.last_step > self.schedule_steps and recipe.schedule.decay != "none":
            raise OnavError(
                f"--steps {self.last_step} is past the schedule's end at step "
                f"{self.schedule_steps}, where the learning rate reaches 0. --steps only says "
                "where to stop. For a longer schedule, start a new run with --schedule.steps or "
                "--schedule.epochs, and with --init to keep an earlier one's weights."
            )
        self.card, policy, self.spare_vectors, self._parts = start_policy(
            replace(request, recipe=recipe), corpus, selection, initial, resumed
        )
        if rounds and rounds.datasets:
            self._add_rounds(rounds.datasets)
        self._configure_backbones(policy)
        rated_groups(policy, recipe)  # It refuses a name that is no group.
        if recipe.auxiliary.categories:
            require_uncropped(policy.backbones)
        inputs = corpus.inputs
        losses = build_losses(
            recipe, DataSpec(inputs.protocol, inputs.streams, tuple(corpus.categories))
        )
        for name, loss in losses.items():
            if not isinstance(policy, Policy):
                raise OnavError(
                    f"The {name} loss reads the features of an onav.policies.Policy, and "
                    f"{type(policy).__name__} is none. Set its weight to 0, or compute it in "
                    "`compute_loss`."
                )
            # A checkpoint notices by itself what has changed since its run began.
            require_targets(recipe, name, loss, corpus, request.allows_edits or bool(resumed))
            loss.build(policy)
        weights = {name: weight for name, (_, weight) in chosen_losses(recipe).items()}
        self._policy = policy
        self._losses = {name: (loss, weights[name]) for name, loss in losses.items()}
        self.window = window_for(policy, recipe.window, corpus.demonstrations, recipe.step_budget)

        plain = learning_pipeline(whole_pipeline(self.card), policy)
        if policy.reads_pose or plain.reads_pose:
            corpus.require_poses("The policy", WITHOUT_POSE)
        require_no_null_input(recipe, plain.needs, corpus)
        self._plain_examples = Examples(
            goals=self.card.goals,
            pipeline=plain,
            inflection_weight=self.card.training.inflection_weight,
            stop_weight=recipe.stop_weight,
            policy=policy,
            losses=tuple(losses.values()),
        )
        augmented = training_pipeline(recipe, self.card, policy, losses.values())
        self._examples = replace(self._plain_examples, pipeline=augmented)
        self._try_transforms()
        self.idle = [
            *idle_in_training(recipe),
            *idle_in_schedule(recipe, self.schedule_steps),
            *idle_with_policy(recipe, policy, augmented, corpus),
        ]
        with self._refusing_new_runs():
            refuse_idle(request.written, self.idle)

    @contextmanager
    def _refusing_new_runs(self) -> Iterator[None]:
        """A refusal would strand a run that an earlier release began, and mend nothing in it."""
        try:
            yield
        except OnavError as fault:
            if not self._is_from_earlier_release:
                raise
            log.warning(f"This run goes on as it began, but a new one would be refused: {fault}")

    def _add_rounds(self, folders: Sequence[Path]) -> None:
        """DAgger's demonstrations each come once an epoch, whatever the subset and the weights."""
        added, origin = self.corpus.add_rounds(folders), self.card.training
        self.training = [*self.training, *added]
        if self._quotas:
            self._quotas = [*self._quotas, Quota(len(added), len(added))]
        names = GoalNames(self.card.goals)
        collected = {names.spelling(stored.entry.goal) for stored in added}
        untrained = set(origin.held_out_goals or ()) - collected
        origin = msgspec.structs.replace(
            origin,
            scenes=sorted({*origin.scenes, *(stored.entry.scene for stored in added)}),
            held_out_goals=sorted(untrained) or msgspec.UNSET,
            rounds=[d.manifest.fingerprint for d in self.corpus.datasets[-len(folders) :]],
        )
        self.card = msgspec.structs.replace(self.card, training=origin)
        if self.card.height and any(stored.entry.changes_floor for stored in added):
            self.card = msgspec.structs.replace(self.card, height="required")

    def _configure_backbones(self, policy: BasePolicy) -> None:
        settings = self.recipe.backbone
        if backbones := policy.backbones:
            backbones.frames_at_once = min(settings.frames_at_once, self.recipe.step_budget)
            if settings.mode == "tuned":
                backbones.unfreeze(settings.keep_frozen)

    @cached_property
    def objective(self) -> Objective:
        objective = Objective(self._policy, self.recipe.step_budget, self._losses)
        _warn_of_batch_norm(objective)
        return objective

    def load_pretrained(self) -> None:
        """Only a run that starts afresh needs the network."""
        policy = self._policy
        require_same_weights(self.recipe, self.request.written, self.corpus)
        if self.initial and not self._parts:
            require_backbones_of(self.initial, self.recipe, self.request.written)
        else:
            policy.load_pretrained()
            if policy.backbones:
                load_pretrained(policy.backbones)
                self._configure_backbones(policy)
        if self._parts:
            self._parts.load()
        if twins := self._corrections.get("held_out_twins"):
            log.info(f"{twins:,} demonstration(s) of held-out episodes are left out of training.")
        if self._corrections.get("failed_stops") == "dropped":
            log.info("The STOPs of failed demonstrations are left out of training.")

    def _try_transforms(self) -> None:
        """On one demonstration, so that a fault shows now and on every rank."""
        first, plain = self.training[0], self._plain_examples
        example = self._examples.make(first, np.random.default_rng(0))
        if self.recipe.transforms or self.recipe.augmentation.mirror:
            for array in example.inputs.values():
                np.asarray(array[:2])  # Reads what was deferred.
        if self.card.transforms:
            arrays = plain.before_transforms(first, first.dataset.read(first.entry))
            pipeline_of(self.card, self._policy).require_same_when_acting(arrays)

    def loader(self, first_step: int, rank: int = 0, ranks: int = 1, pin: bool = False) -> Loader:
        return Loader(
            demonstrations=self.training,
            examples=self._examples,
            batch_size=self.recipe.batch_size,
            seed=self.recipe.seed,
            window=self.window,
            max_steps=self.corpus.inputs.max_steps,
            budget=self.recipe.step_budget,
            recurrent=self._policy.recurrent,
            quotas=self._quotas,
            start=self.request.rounds.start if self.request.rounds else PlanStart(),
            rank=rank,
            ranks=ranks,
            workers=self.recipe.loader_workers,
            pin=pin,
            steps=range(first_step, self.last_step),
        )

    def validation_loader(self, like: Loader) -> Loader:
        return replace(
            like,
            demonstrations=self.validation,
            examples=self._plain_examples,
            seed=0,
            quotas=(),
            start=PlanStart(),
            steps=None,
        )


def _reads_goal_streams(card: PolicyCard) -> bool:
    shown = goal_streams(card.inputs.streams)
    return not streams_read(card.policy, shown).isdisjoint(shown)


def _as_in_earlier_releases(recipe: Recipe, request: Request) -> Recipe:
    if request.written.is_own("learn_failed_stops") and not recipe.learn_failed_stops:
        raise OnavError(
            f"{request.out} began with learn_failed_stops true, which its release took for "
            "granted. Restore that, or choose another --out."
        )
    return msgspec.structs.replace(recipe, learn_failed_stops=True)


def _warn_of_batch_norm(objective: nn.Module) -> None:
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    for name, layer in objective.named_modules():
        if isinstance(layer, kinds) and layer.training:
            log.warning(
                f"{name} is a BatchNorm, so what is learned depends on the number of ranks and on "
                "step_budget, and later steps leak into earlier ones. Use GroupNorm or LayerNorm, "
                "or keep it in eval mode."
            )
            return


def window_for(
    policy: BasePolicy, asked: int | None, demonstrations: Sequence[Stored], budget: int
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
