"""`onav validate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch

from onav.acting.known_goals import KnownGoals, with_rows
from onav.data.corpus import Corpus
from onav.data.examples import Examples
from onav.data.hindsight import give_goals
from onav.data.loader import Loader
from onav.encoders.devices import device_of
from onav.formats.hub import local_policy
from onav.formats.inputs import require_same_inputs
from onav.formats.policy import PolicyCard
from onav.policies.building import learning_pipeline, whole_pipeline
from onav.policies.saved import load_policy
from onav.spec.goal_names import NO_GOAL
from onav.spec.recipe import Hindsight
from onav.support.errors import OnavError
from onav.support.process_state import public_function
from onav.support.storage import places_of
from onav.support.trust import honours_trust_code
from onav.training.checking import require_labels, window_for
from onav.training.objective import Objective
from onav.training.validation_scores import ValidationScores

_BATCH = 32
_BUDGET = 4096


def score(objective: Objective, loader: Loader, device: torch.device) -> dict[str, Any]:
    validation = ValidationScores(objective.eval(), device)
    for batch in loader:
        validation.add(batch)
    return validation.scores()


def _hindsight_of(card: PolicyCard, corpus: Corpus) -> Hindsight | None:
    """Return how a policy's goals were drawn, unless the data has its own of that task."""
    settings = card.training.settings.get("hindsight")
    has_own = corpus.inputs.protocol.task == card.inputs.protocol.task
    if settings is None or (has_own and NO_GOAL not in corpus.goals):
        return None
    return msgspec.convert(settings, Hindsight).never_hidden()


@public_function
@honours_trust_code
def validate(
    policy: str | Path,
    data: str | Path | Sequence[str | Path],
    *,
    insist: bool = False,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Score a policy on packed demonstrations.

    Returns its cloning loss, weighted as in its training. A policy of discrete actions also gets
    its `accuracy`, each action's `recall`, and a `confusion` matrix, which counts steps by label
    and then by the policy's likeliest action. A policy of waypoints gets their error in metres and
    their agreement in direction, beside those of going straight on.

    Args:
        policy: A policy folder, a run or a checkpoint.
        data: One or more packed datasets, or their URLs.
        insist: Also score the demonstrations of goals that the policy never learned.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
    """
    folders = places_of(data)
    saved = load_policy(local_policy(policy))
    corpus = Corpus(folders)
    hindsight = _hindsight_of(saved.card, corpus)
    if hindsight:
        give_goals(corpus, hindsight)
    known = KnownGoals(saved.card, saved.new_vectors())
    model, _ = with_rows(saved, known.without_rows(corpus.goals), known.vectors)
    card = msgspec.structs.replace(saved.card, goals=model.spec.goals)
    pipeline = learning_pipeline(whole_pipeline(card), model)

    read = pipeline.needs
    require_same_inputs(card.inputs.only(read), corpus.inputs.only(read), (policy, folders[0]))
    unknown = [goal for goal in corpus.goals if known.objection_to(goal)]
    if unknown and not insist:
        raise OnavError(
            f"{policy} was not trained to find {', '.join(unknown)}. Fine-tune it with --init, "
            "or add --insist."
        )
    require_labels(model, corpus)
    if model.reads_pose or pipeline.reads_pose:
        corpus.require_poses(str(policy), "Name a dataset that has them.")

    examples = Examples(
        goals=card.goals,
        pipeline=pipeline,
        inflection_weight=card.training.inflection_weight,
        stop_weight=card.training.stop_weight,
        policy=model,
        hindsight=hindsight,
    )
    budget = max(_BUDGET, model.spec.max_steps)
    window = window_for(model, card.training.settings.get("window"), corpus.demonstrations, budget)
    device = device_of(0)
    loader = Loader(
        demonstrations=corpus.demonstrations,
        examples=examples,
        batch_size=_BATCH,
        seed=0,
        window=window,
        max_steps=model.spec.max_steps,
        budget=budget,
        recurrent=model.recurrent,
        workers=1,
        device=device,
    )
    return score(Objective(model.to(device), budget), loader, device)
