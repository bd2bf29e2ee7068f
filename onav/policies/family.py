"""Which policies differ only in their seeds, so that reports may pool their scores."""

from contextlib import suppress
from typing import Any

from onav.formats.policy import PolicyCard
from onav.policies.base import BasePolicy
from onav.policies.saved import SavedPolicy
from onav.spec.learned import learned_by_default
from onav.support.components import with_defaults
from onav.support.errors import OnavError
from onav.support.fingerprints import differences, fingerprint
from onav.support.settings import merge


def chosen_settings(card: PolicyCard) -> dict[str, Any]:
    """Return the settings that are not defaults, so one that a later release adds is no change."""
    defaults = learned_by_default()
    class_path = card.policy["class_path"]
    with suppress(OnavError):  # A user's class may have options without defaults.
        defaults["policy"] = with_defaults({"class_path": class_path}, BasePolicy)
    changes = differences(defaults, merge(defaults, card.training.settings))
    return {"class": class_path} | {name: value for name, _, value in changes}


def family_of(saved: SavedPolicy) -> str:
    """Return a digest of all that made a policy, but for its seed and those of its --init."""
    training = saved.card.training
    settings = chosen_settings(saved.card)
    if training.init_family:
        settings["init"] = training.init_family
    stage: object = training.step
    # Each seed peaks at another step, so the best of several runs are one family.
    if training.chosen:
        stage = training.chosen.by
    elif saved.folder.name == "best":
        stage = True
    return fingerprint((settings, stage))
