"""Scoring a policy on demonstrations, each counted once on any number of ranks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from onav.data.corpus import Corpus
from onav.data.inputs import require_same_inputs
from onav.data.loader import Examples, Loader
from onav.encoders.devices import device_of, tf32
from onav.inference.folder import load_policy
from onav.spec.actions import Action
from onav.support.errors import OnavError
from onav.support.files import as_paths
from onav.training.launch.watchdog import Activity, mark
from onav.training.objective import Objective
from onav.training.setup import window_for

_BATCH, _BUDGET = 32, 4096


@torch.no_grad()
@tf32(False)
def score(objective: Objective, loader: Loader, device: torch.device) -> dict[str, Any]:
    was_training = objective.training
    objective.eval()
    loss_count = len(objective.loss_weights)
    sums = torch.zeros(loss_count + len(Action) ** 2, dtype=torch.float64, device=device)
    for share in loader:
        for batch in share.micro_batches:
            mark(Activity.VALIDATING)
            losses, counts = objective(batch.to(device))
            sums += torch.cat([losses, counts.flatten()])
    objective.train(was_training)
    if loader.ranks > 1:
        mark(Activity.EXCHANGING_VALIDATION_SCORES)
        dist.all_reduce(sums)
    losses, counts = (
        sums[:loss_count] / len(loader.demonstrations),
        sums[loss_count:].view(len(Action), -1),
    )
    right, total = counts.diag().tolist(), counts.sum(1).tolist()
    return {
        "loss": objective.weighted(losses).item(),
        **dict(zip(objective.loss_weights, losses.tolist(), strict=True)),
        "accuracy": sum(right) / sum(total),
        "recall": {a.name: right[a] / total[a] if total[a] else None for a in Action},
        "demonstrations": len(loader.demonstrations),
        "steps": int(sum(total)),
    }


def validate(policy: str | Path, data: str | Path | Sequence[str | Path]) -> dict[str, Any]:
    """A policy's cloning loss, weighted as in its training, with accuracy and per-action recall."""
    folders = as_paths(data)
    saved, corpus = load_policy(Path(policy)), Corpus(folders)
    card = saved.card
    require_same_inputs(card.inputs, corpus.inputs, (policy, folders[0]))
    if unknown := [goal for goal in corpus.goals if goal not in card.goals]:
        raise OnavError(
            f"{policy} was not trained to find {', '.join(unknown)}. Fine-tune it with --init."
        )
    device = device_of(0)
    model = saved.build().to(device)
    if model.reads_pose:
        corpus.require_poses(str(policy), "Name a dataset that has them.")
    budget = max(_BUDGET, model.spec.max_steps)
    loader = Loader(
        demonstrations=corpus.demonstrations,
        examples=Examples(
            goals=card.goals,
            streams=model.tokens.stream_names,
            trail=model.tokens.uses_trail,
            inflection_weight=card.training.inflection_weight,
            stop_weight=card.training.stop_weight,
        ),
        batch_size=_BATCH,
        seed=0,
        window=window_for(
            model, card.training.settings.get("window"), corpus.demonstrations, budget
        ),
        max_steps=model.spec.max_steps,
        budget=budget,
        recurrent=model.recurrent,
        workers=1,
    )
    return score(Objective(model, budget), loader, device)
