"""Each command's own checks, made before the sweep starts and before the command's inputs exist."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from onav.data.corpus import Corpus, Stored
from onav.evaluation.evaluate import EvaluationPlan, plan_evaluation
from onav.evaluation.options import check_options
from onav.evaluation.report.comparison import read_evaluation
from onav.formats.dataset import Dataset, verify_sizes
from onav.formats.inputs import copy_encoder_weights
from onav.ingest.encode import EncodingPlan
from onav.policies.saved import SavedPolicy, load_policy
from onav.sim.habitat import find_interpreter
from onav.support.errors import OnavError
from onav.sweeps.options import as_arguments
from onav.training import checking, checkpoints
from onav.training.extensions import users_callbacks
from onav.training.request import Request
from onav.training.setup import Setup


class Rehearsal(Setup):
    """The set-up of a run that is not started. Its datasets may be previews, which have no data."""

    is_finished = False

    def __init__(self, request: Request, datasets: Sequence[Dataset], is_readable: bool) -> None:
        self._datasets = datasets
        self.is_readable = is_readable
        super().__init__(request)
        users_callbacks(request, bool(self.validation))

    def _new_corpus(self) -> Corpus:
        return Corpus(self._datasets)

    def _try_on(self, first: Stored) -> None:
        if self.is_readable:
            super()._try_on(first)


def encoding(options: Mapping[str, Any], scratch: Path) -> tuple[Dataset, bool]:
    """Check an encoding. Return its dataset and True if that is whole, or else a preview of it."""
    arguments = as_arguments("encode", options)
    plan = EncodingPlan(*(arguments[name] for name in ("data", "out", "config", "overrides")))
    plan.output.require_same(plan.settings, plan.sources)
    plan.perception.save_weights(scratch)
    try:
        dataset = Dataset(plan.output.folder)
        verify_sizes(dataset)
    except OnavError:  # Its job finishes it, or mends it.
        return plan.preview(), False
    return dataset, True


def new_run(request: Request, datasets: Sequence[Dataset], is_readable: bool) -> Rehearsal:
    """Check a run that has no checkpoint. Any pretrained weights of its policy are fetched."""
    folders = tuple(dataset.folder for dataset in datasets)
    setup = Rehearsal(replace(request, data=folders), datasets, is_readable)
    if is_readable:
        checking.require_readable_texts(setup.policy, [*setup.training, *setup.validation])
        checking.require_same_weights(setup.recipe, request.written, setup.corpus)
    setup.fetch_pretrained()
    return setup


def begun_run(request: Request) -> Rehearsal:
    """Check that a run can continue from its checkpoint, and find whether it has to."""
    setup = Rehearsal(request, [Dataset(place) for place in request.data], is_readable=True)
    start = checkpoints.find(request, setup.card)
    assert start is not None
    setup.is_finished = start.stopped_early or start.step >= setup.last_step
    return setup


def future_evaluation(options: Mapping[str, Any], setup: Rehearsal, scratch: Path) -> None:
    """Check an evaluation against the policy as it is before training."""
    if setup.is_readable:  # A preview's weights are in `scratch` already.
        for dataset in setup.corpus.datasets:
            dataset.copy_encoder_weights(scratch)
    if setup.initial and not setup.request.takes_parts:
        copy_encoder_weights(setup.initial.card.inputs, setup.initial.folder, scratch)
    setup.spare_vectors.write(scratch)

    card = setup.card
    if setup.recipe.wandb.mode != "disabled":
        logged = msgspec.structs.replace(card.training, wandb={"mode": setup.recipe.wandb.mode})
        card = msgspec.structs.replace(card, training=logged)
    plan = _evaluation(options, SavedPolicy(card, setup.policy.state_dict(), scratch))
    if not plan.output.is_blank:
        raise OnavError(f"{plan.output.folder} is of a run that is gone or unfinished. Delete it.")


def is_evaluated(options: Mapping[str, Any]) -> bool:
    """Check the evaluation of a finished run, and return True if nothing is left of it."""
    plan = _evaluation(options, load_policy(Path(options["policy"])))
    try:
        summary = read_evaluation(plan.output.folder).summary
    except OnavError:  # Its job finishes it, or mends it.
        return False
    # The simulator is not started here, since a login node may be unable to render.
    asked = as_arguments("eval", options)["runtime"].sim
    simulator = msgspec.structs.replace(summary.simulator, name=asked)
    results = plan.results_in(simulator)
    try:
        plan.output.require_same(results.settings, results.sources)
    except OnavError as refusal:  # Its advice, to choose another --out, would train all again.
        _, _, changes = str(refusal).partition("\n")
        raise OnavError(
            "The run was evaluated with other options or inputs. To evaluate the same runs again, "
            f"move {plan.output.folder.parent} away.\n{changes}"
        ) from None
    return not summary.crashed


def _evaluation(options: Mapping[str, Any], saved: SavedPolicy) -> EvaluationPlan:
    arguments = as_arguments("eval", options)
    check_options(arguments, "trained")
    runtime = arguments["runtime"]
    if runtime.sim == "habitat":
        find_interpreter(runtime.habitat_python)
    plan = plan_evaluation(arguments, saved)
    if plan.job.predictions_file:
        raise OnavError(f"{arguments['episodes']} has no goals, and so gives no table of scores.")
    return plan
