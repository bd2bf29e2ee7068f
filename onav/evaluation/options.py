"""Which of `onav eval`'s options an agent takes. One that would have no effect is refused."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from onav.evaluation.agents import looks_like_class_path
from onav.sim.experts.baselines import SCRIPTS
from onav.sim.jobs.runtime import Runtime
from onav.support.errors import OnavError
from onav.support.limits import LANES, VIDEOS

if TYPE_CHECKING:
    from onav.acting.acting_policy import ActingPolicy

Kind = Literal["scripted", "class", "trained"]

HEURISTICS = ("sample", "temperature", "mask_blocked", "odometry_tolerance", "compress_frames")
_SWITCHES = ("insist", "wandb", "cuda_graphs", "model_devices")
"""These count as given only if they are true or hold something. The others do unless None."""
_OF_RUNTIME = ("cuda_graphs", "model_devices")
_TAKEN_BY: dict[str, tuple[Kind, ...]] = {
    **dict.fromkeys((*HEURISTICS, "lanes", "goal_vectors"), ("trained",)),
    **dict.fromkeys(("insist", "wandb", "cuda_graphs"), ("trained",)),
    "agent_options": ("trained", "class"),
    "model_devices": ("trained", "class"),
}
_DESCRIPTIONS = {
    "trained": "a policy trained with onav",
    "class": "an agent given by its class path",
}


def kind_of(policy: object) -> Kind:
    """Only a text can name a scripted agent or a class."""
    if not isinstance(policy, str):
        return "trained"
    if policy in SCRIPTS:
        return "scripted"
    return "class" if looks_like_class_path(policy) else "trained"


def check_options(options: Mapping[str, Any], *kinds: Kind) -> None:
    """Refuse an option of `evaluate` that is out of range, or that none of these kinds takes."""
    lanes = options.get("lanes")
    videos = options.get("videos", 0)
    if (lanes is not None and lanes < 1) or videos < 0:
        raise OnavError("--lanes must be at least 1, and --videos cannot be negative.")
    LANES.check(lanes or 0, "--lanes")
    VIDEOS.check(videos, "--videos")
    given = _given(options)
    for name in given:
        if not set(kinds) & set(_TAKEN_BY[name]):
            takers = " or ".join(_DESCRIPTIONS[kind] for kind in _TAKEN_BY[name])
            raise OnavError(f"--{name} applies only to {takers}.")
    if "temperature" in given and not options.get("sample"):
        raise OnavError("A temperature applies to sampled actions only: add --sample.")


def options_for(kind: Kind, options: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out the options that are meant for other kinds of agent."""
    foreign = [name for name in _given(options) if kind not in _TAKEN_BY[name]]
    own = {name: value for name, value in options.items() if name not in foreign}
    if "runtime" in own:
        defaults = {name: getattr(Runtime, name) for name in _OF_RUNTIME if name in foreign}
        own["runtime"] = replace(own["runtime"], **defaults)
    return own


def _given(options: Mapping[str, Any]) -> list[str]:
    runtime = options.get("runtime", Runtime())
    values = {**options, **{name: getattr(runtime, name) for name in _OF_RUNTIME}}
    given = [name for name in _TAKEN_BY if values.get(name) is not None]
    return [name for name in given if values[name] or name not in _SWITCHES]


def refuse_idle_heuristics(policy: "ActingPolicy", asked: Mapping[str, Any]) -> None:
    """Refuse those of `asked` that this policy, as it now acts, would never read."""
    if "odometry_tolerance" in asked and not policy.heuristics.mask_blocked:
        raise OnavError("--odometry_tolerance tells blocked steps only for --mask_blocked. Add it.")
    formats = policy.card.inputs.frames.values()
    if "compress_frames" in asked and all(each.lossless for each in formats):
        raise OnavError("--compress_frames has no effect: the training data had no lossy codec.")
