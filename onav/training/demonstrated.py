"""The actions that a policy is kept to, which are those that it has been shown."""

from collections.abc import Sequence

import numpy as np

from onav.data.corpus import Stored
from onav.data.pipeline import Pipeline
from onav.data.transform_calls import changed_by
from onav.data.transforms import Mirror
from onav.formats.policy import PolicyCard
from onav.policies.base import BasePolicy
from onav.spec.actions import Action


def demonstrated_actions(
    demonstrations: Sequence[Stored],
    pipeline: Pipeline,
    policy: BasePolicy,
    initial: PolicyCard | None,
) -> set[Action]:
    """Return STOP and the actions that training teaches, or all if the labels do not tell.

    `pipeline` is the one that training uses, and `initial` is the card of what --init names.
    """
    if policy.proposes_actions or "labels" not in policy.learns_from or _may_relabel(pipeline):
        return set(Action)
    counts = np.sum([stored.entry.label_counts for stored in demonstrations], axis=0)
    shown = np.flatnonzero(counts)
    if pipeline.applies(Mirror):
        shown = np.union1d(shown, pipeline.action_space.mirrored(shown))
    inherited = initial.allowed_actions() if initial else ()
    return {Action.STOP, *map(Action, shown.tolist()), *inherited}


def _may_relabel(pipeline: Pipeline) -> bool:
    others = (each for each in pipeline.transforms if not isinstance(each, Mirror))
    return any(not each.reads or "labels" in changed_by(each) for each in others)
