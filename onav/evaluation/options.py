"""The options of `onav eval` that each kind of agent takes. One without effect is refused."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from onav.evaluation.agents import Kind
from onav.sim.jobs.runtime import Runtime
from onav.support.errors import OnavError
from onav.support.limits import LANES, VIDEOS

HEURISTICS = ("sample", "temperature", "mask_blocked", "odometry_tolerance", "compress_frames")
_OF_POLICIES = (*HEURISTICS, "lanes", "goal_vectors", "insist", "wandb", "cuda_graphs")
_TAKEN_BY: dict[str, tuple[Kind, ...]] = {
    **dict.fromkeys(_OF_POLICIES, ("trained",)),
    "agent_options": ("trained", "class"),
    "model_devices": ("trained", "class"),
}
_OF_RUNTIME = ("cuda_graphs", "model_devices")
_SWITCHES = ("insist", "wandb", *_OF_RUNTIME)
"""These count as given only if they are true or hold something. The others do unless None."""
_DESCRIPTIONS = {
    "trained": "a policy trained with onav",
    "class": "an agent given by its class path",
}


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
