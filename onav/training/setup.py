"""From a recipe and datasets to everything that a run needs, checked before any rank waits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from onav.data.corpus import Corpus, Stored
from onav.data.examples import Examples
from onav.data.hindsight import give_goals
from onav.data.loader import Loader
from onav.data.plan import PlanStart, Quota, favouring_newest
from onav.data.selection import Selection, select
from onav.formats.migrate import recipe_of_earlier_run, sparing_earlier_run
from onav.policies.building import learning_pipeline, pipeline_of, whole_pipeline
from onav.policies.options import inputs_for, spelt_out, with_goal_streams
from onav.policies.policy import WITHOUT_POSE
from onav.policies.saved import load_policy
from onav.spec.effects import refuse_idle
from onav.spec.streams import Arrays
from onav.support.errors import OnavError, log
from onav.training import backbones, checking
from onav.training.augmenting import training_pipeline
from onav.training.auxiliary import auxiliary_losses
from onav.training.checkpoints import earlier_card
from onav.training.demonstrated import demonstrated_actions
from onav.training.hindsight import hindsight_for, require_telling_hidden_goals
from onav.training.idle import idle_settings
from onav.training.init import inputs_with_init
from onav.training.objective import Objective
from onav.training.optimizer import rated_groups
from onav.training.request import Request
from onav.training.starting_policy import start_policy, with_rounds

_DEMONSTRATIONS_MEASURED = 256


class Setup:
    """The data, the policy and the objective of a run. Every rank builds the same."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self._resumed = earlier_card(request.out, request.resume)
        self._is_earlier_run = bool(self._resumed and not self._resumed.training.begun_by)
        self._open_data()
        self._select_demonstrations()
        self._build_objective()
        self._prepare_examples()
        self._keep_to_demonstrated_actions()
        self.idle = idle_settings(
            self.recipe, self.policy, self._examples.pipeline, self.corpus, self.schedule_steps
        )
        with sparing_earlier_run(self._is_earlier_run):
            refuse_idle(request.written, self.idle)

    def _open_data(self) -> None:
        """Open the datasets and any --init, and complete the recipe by what they hold."""
        request = self.request
        options = spelt_out(request.recipe.policy)
        self.corpus = self._new_corpus()
        self.hindsight = hindsight_for(request.recipe, self.corpus)
        if self.hindsight and request.rounds:
            raise OnavError("DAgger plays episodes with goals of their own. Set hindsight to null.")
        if self.hindsight:
            give_goals(self.corpus, self.hindsight)
        self.initial = load_policy(request.init) if request.init else None
        if self.initial and not request.takes_parts:
            self.corpus.inputs = inputs_with_init(self.corpus.inputs, self.initial.card)

        self.corpus.inputs = inputs_for(options, self.corpus.inputs)
        options = with_goal_streams(options, self.corpus.inputs.streams)
        self.recipe = msgspec.structs.replace(request.recipe, policy=options)
        if self._is_earlier_run:
            self.recipe = recipe_of_earlier_run(self.recipe, request.written, request.out)
        with sparing_earlier_run(self._is_earlier_run):
            checking.require_agreement(self.recipe, request.written, self.corpus)
        checking.require_scorers_inputs(self.recipe)

    def _new_corpus(self) -> Corpus:
        return Corpus(self.request.data, self.request.recipe.cache)

    def _select_demonstrations(self) -> None:
        """Decide what is trained on and what is held out, and for how many steps."""
        self._selection = self._select()
        self.training = self._selection.training
        self.validation = self._selection.validation
        self.held_out = self._selection.held_out
        self._quotas = self._selection.quotas

        if self.request.rounds:
            self.schedule_steps = self.request.rounds.last_step
        else:
            self.schedule_steps = self.recipe.steps_for(len(self.training))
        self.last_step = self.schedule_steps if self.request.steps is None else self.request.steps
        if self.last_step > self.schedule_steps and self.recipe.schedule.decay != "none":
            raise OnavError(
                f"--steps {self.last_step} is past the schedule's end at step "
                f"{self.schedule_steps}, where the learning rate reaches 0. --steps only says "
                "where to stop. For a longer schedule, start a new run with --schedule.steps or "
                "--schedule.epochs, and with --init to keep an earlier one's weights."
            )

    def _select(self) -> Selection:
        return select(self.corpus, self.recipe, corrects=not self._is_earlier_run)

    def _build_objective(self) -> None:
        recipe = msgspec.structs.replace(self.recipe, hindsight=self.hindsight)
        request = replace(self.request, recipe=recipe)
        started = start_policy(request, self.corpus, self._selection, self.initial, self._resumed)
        self.card, self.policy, self.spare_vectors, self._parts = started
        if request.rounds and request.rounds.datasets:
            self._add_rounds(request.rounds.datasets)
        backbones.configure(self.policy, self.recipe)
        rated_groups(self.policy, self.recipe)  # It refuses a name that is no group.
        self.objective = self._new_objective()

    def _new_objective(self) -> Objective:
        # A checkpoint notices by itself what has changed since its run began.
        allows_edits = self.request.allows_edits or bool(self._resumed)
        losses = auxiliary_losses(self.recipe, self.policy, self.corpus, allows_edits)
        return Objective(self.policy, self.recipe.step_budget, losses)

    def _add_rounds(self, folders: Sequence[Path]) -> None:
        """Add DAgger's demonstrations, to which the subset and `dataset_weights` do not apply."""
        added = self.corpus.add_rounds(folders)
        newest = len(self.corpus.datasets[-1].entries)
        weight = self.recipe.dagger.newest_weight
        if weight != 1:
            of_data = self._quotas or [Quota(len(self.training), len(self.training))]
            self._quotas = favouring_newest(of_data, len(added) - newest, newest, weight)
        elif self._quotas:
            self._quotas = [*self._quotas, Quota(len(added), len(added))]
        self.training = [*self.training, *added]
        self.card = with_rounds(self.card, added, self.corpus.datasets[-len(folders) :])

    def _prepare_examples(self) -> None:
        """Build what validation and training read, and try it on one demonstration."""
        recipe = self.recipe
        self.window = checking.window_for(
            self.policy, recipe.window, self.corpus.demonstrations, recipe.step_budget
        )
        plain = learning_pipeline(whole_pipeline(self.card), self.policy)
        checking.require_labels(self.policy, self.corpus)
        require_telling_hidden_goals(self.policy, self.hindsight)
        if self.policy.reads_pose or plain.reads_pose:
            self.corpus.require_poses("The policy", WITHOUT_POSE)
        checking.require_no_null_input(recipe, plain.needs, self.corpus)
        shared: dict[str, Any] = {
            "goals": self.card.goals,
            "inflection_weight": self.card.training.inflection_weight,
            "stop_weight": recipe.stop_weight,
            "policy": self.policy,
            "losses": self.objective.auxiliary,
        }
        unhidden = self.hindsight and self.hindsight.never_hidden()
        self._plain_examples = Examples(**shared, pipeline=plain, hindsight=unhidden)
        augmented = training_pipeline(recipe, self.card, self.policy, self.objective.auxiliary)
        self._examples = self._new_examples(
            **shared, pipeline=augmented, hindsight=self.hindsight, varies_gaps=True
        )
        if self.training:
            self._try_on(self.training[0])

    def _new_examples(self, **fields: Any) -> Examples:
        return Examples(**fields)

    def _try_on(self, first: Stored) -> None:
        recipe = self.recipe
        example = self._examples.make(first, np.random.default_rng(0))
        if recipe.transforms or recipe.augmentation.mirror:
            for array in example.inputs.values():
                np.asarray(array[:2])  # This reads what was deferred.
        if self.card.transforms:
            arrays = self._plain_examples.before_transforms(first, first.dataset.read(first.entry))
            pipeline_of(self.card, self.policy).require_same_when_acting(arrays)

    def _keep_to_demonstrated_actions(self) -> None:
        """A sampled policy would try the others now and then, and not know how to go on."""
        if self.recipe.actions == "all" or self._is_earlier_run:
            return
        initial = self.initial.card if self.initial and not self._parts else None
        shown = demonstrated_actions(self.training, self._examples.pipeline, self.policy, initial)
        self.card = self.card.kept_to(shown)

    def load_pretrained(self) -> None:
        """Do what only a run's first start does, such as fetching weights that it then holds."""
        checking.require_readable_texts(self.policy, [*self.training, *self.validation])
        checking.require_same_weights(self.recipe, self.request.written, self.corpus)
        self.fetch_pretrained()
        if self._parts or not self.initial:
            self.policy.measure_targets(self._sample_of_targets())
        if self._parts:
            self._parts.load()

        if self.hindsight:
            log.info(f"Each goal is a later {self.hindsight.goal} of its demonstration.")
        corrections = self._selection.corrections
        if twins := corrections.get("held_out_twins"):
            log.info(f"{twins:,} demonstration(s) of held-out episodes are left out of training.")
        if corrections.get("failed_stops") == "dropped":
            log.info("The STOPs of failed demonstrations are left out of training.")

    def fetch_pretrained(self) -> None:
        """Load the pretrained weights of the policy and its backbones, unless --init has them."""
        if self.initial and not self._parts:
            backbones.require_those_of(self.initial, self.recipe, self.request.written)
        else:
            self.policy.load_pretrained()
            backbones.load_pretrained(self.policy, self.recipe)

    def _sample_of_targets(self) -> Iterator[Arrays]:
        every = math.ceil(len(self.training) / _DEMONSTRATIONS_MEASURED)
        for stored in self.training[::every]:
            yield self._plain_examples.make(stored, np.random.default_rng(0)).targets

    def loader(
        self, first_step: int, rank: int = 0, ranks: int = 1, device: torch.device | str = "cpu"
    ) -> Loader:
        return Loader(
            demonstrations=self.training,
            examples=self._examples,
            batch_size=self.recipe.batch_size,
            seed=self.recipe.seed,
            window=self.window,
            max_steps=self.corpus.inputs.max_steps,
            budget=self.recipe.step_budget,
            recurrent=self.policy.recurrent,
            quotas=self._quotas,
            start=self.request.rounds.start if self.request.rounds else PlanStart(),
            rank=rank,
            ranks=ranks,
            in_step=self.request.strategy == "fsdp",
            workers=self.recipe.loader_workers,
            device=torch.device(device),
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
