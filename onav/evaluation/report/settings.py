"""What tells a report's rows apart."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from onav.evaluation.report.recipe_columns import (
    AS_PACKED,
    recipe_of,
    sections_named,
    unrecorded_defaults,
)
from onav.formats.evaluation import Summary
from onav.spec.protocol import shipped_name_of
from onav.spec.written import is_within, leaves
from onav.support.fingerprints import differences
from onav.support.sharing import shareable
from onav.tasks.recognition import task_name

_DIGEST = re.compile(r"[0-9a-f]{16}")
_MODULE_OF_CLASS = re.compile(r"^(\w+\.)+(?=[A-Z])")
_FURTHER_HEURISTICS = ("odometry_tolerance", "compress_frames")


def heuristics_of(summary: Summary) -> str:
    """Say how actions were chosen, such as "sampled at 0.5, masked"."""
    used = summary.heuristics
    if summary.waypoints_followed_by:
        return f"waypoints by {summary.waypoints_followed_by}"
    if used is None:
        return "velocities" if summary.protocol.velocity_control else "-"
    text = "sampled" if used.sample else "greedy"
    if used.temperature != 1:
        text += f" at {used.temperature:g}"
    if used.mask_blocked:
        text += ", masked"
    if summary.protocol.velocity_control:
        text += ", by velocities"
    return text


def simulator_of(summary: Summary) -> str:
    text = f"{summary.simulator.name} {summary.simulator.version}"
    if summary.simulator.no_sliding_workaround:
        text += " (no-sliding workaround)"
    if not summary.simulator.tested:
        text += " (untested)"
    return text


def protocol_name_of(summary: Summary) -> str | None:
    """Return the name that onav ships the protocol under, for the episodes' benchmark if any."""
    return summary.benchmark_protocol or shipped_name_of(summary.protocol)


def protocol_label_of(summary: Summary) -> str:
    """Return the protocol's name, or else the first digits of its fingerprint."""
    return protocol_name_of(summary) or f"custom {summary.fingerprints['protocol'][:4]}"


def setting_of(summary: Summary, others: Sequence[Summary]) -> str:
    """Name the simulator, two digests, and each condition that another row has otherwise."""
    differing: dict[str, object] = {}
    for other in others:
        differing |= _conditions_unlike(summary, other)
    digests = f"{summary.fingerprints['episodes'][:4]}/{summary.fingerprints['protocol'][:4]}"
    conditions = [f"{name} {value}" for name, value in differing.items()]
    return ", ".join([simulator_of(summary), digests, *conditions])


def follows_instructions(summary: Summary) -> bool:
    """Return True for the task whose papers differ so much that tables name its protocol."""
    return task_name(summary.protocol) == "vln"


def are_told_apart_by_name(summaries: Sequence[Summary]) -> bool:
    """Return True if a table shows these protocols' names, and they say all that differs."""
    if not all(map(follows_instructions, summaries)):
        return False
    names = set(map(protocol_name_of, summaries))
    digests = {summary.fingerprints["protocol"] for summary in summaries}
    return None not in names and len(names) >= len(digests)


def _conditions_unlike(summary: Summary, other: Summary) -> dict[str, object]:
    found = {}
    if not are_told_apart_by_name([summary, other]):
        changes = differences(_protocol_of(summary), _protocol_of(other))
        found = {name: own for name, own, _ in changes}
    if summary.heuristics and other.heuristics:
        for name, own, _ in differences(summary.heuristics, other.heuristics):
            if name in _FURTHER_HEURISTICS:
                found[name] = own
    if summary.fingerprints["episodes"] == other.fingerprints["episodes"]:
        is_same_family = summary.policy.family == other.policy.family
        for name, own, theirs in differences(summary.conditions or {}, other.conditions or {}):
            if own and theirs and (is_same_family or name in ("scenes", "goals")):
                found[name] = own
                if _DIGEST.fullmatch(own):
                    found[name] = own[:4]
    return found


def _protocol_of(summary: Summary) -> Any:
    """Return the protocol's settings, also those that are at their defaults."""
    protocol = msgspec.structs.asdict(summary.protocol)
    protocol["camera"] = msgspec.structs.asdict(summary.protocol.camera)
    if control := summary.protocol.velocity_control:
        speeds = f"{control.linear_range[1]:g} m/s and {control.angular_range[1]:.3g} rad/s"
        protocol["velocity_control"] = f"{speeds} for {control.time_step:g} s"
    return shareable(protocol)


def settings_by_name(summaries: Sequence[Summary]) -> dict[str, list[str | None]]:
    """Return each setting's value in every summary, or None where it has no such setting."""
    recipes = list(map(recipe_of, summaries))
    streams = list(dict.fromkeys(stream for each in recipes for stream in each["encoders"]))
    of_rows = [_settings_of(summary, streams) for summary in summaries]

    defaults = unrecorded_defaults()
    trained = {name for recipe in recipes for name in _flattened(recipe)}
    for summary, settings in zip(summaries, of_rows, strict=True):
        for name in sorted({*trained, *defaults}):
            if summary.training and not is_within(name, "policy", *AS_PACKED):
                settings.setdefault(name, as_text(defaults.get(name)))

    names = dict.fromkeys(name for settings in of_rows for name in settings)
    return {name: _with_letters([settings.get(name) for settings in of_rows]) for name in names}


def _settings_of(summary: Summary, streams: Sequence[str]) -> dict[str, str]:
    settings: dict[str, Any] = {
        "simulator": simulator_of(summary),
        "episode_set": summary.fingerprints["episodes"],
    }
    if summary.conditions and "scenes" in summary.conditions:
        settings["scene_set"] = summary.conditions["scenes"]
    settings["protocol"] = _protocol_of(summary)
    if summary.heuristics or summary.waypoints_followed_by:
        settings["actions"] = heuristics_of(summary)
    if summary.heuristics:
        settings["agent_options"] = summary.heuristics.agent_options
        for name in _FURTHER_HEURISTICS:
            settings[name] = getattr(summary.heuristics, name)
    flat = _flattened(settings) | sections_named(summary, streams) | _flattened(recipe_of(summary))
    if "policy.action_head.class_path" in flat:  # Other rows name their head as linear or mlp.
        flat["policy.action_head"] = flat.pop("policy.action_head.class_path")
    return {name: as_text(value) for name, value in flat.items()}


def _flattened(settings: dict[str, Any]) -> dict[str, Any]:
    """Return nested settings under dotted names, without what is private."""
    return {name: value for name, value in leaves(shareable(settings)) if value != {}}


def as_text(value: Any) -> str:
    """Return a setting's value as a table shows it."""
    if isinstance(value, list | tuple):
        return ", ".join(map(as_text, value)) or "none"
    if isinstance(value, dict):
        return " ".join(map(as_text, value.values()))
    if value is None or isinstance(value, bool):
        return {None: "none", True: "yes", False: "no"}[value]
    if isinstance(value, float):
        return f"{value:g}"
    return _MODULE_OF_CLASS.sub("", str(value))


def _with_letters(values: list[str | None]) -> list[str | None]:
    """Replace the different digests among a column's values with A, B and so on."""
    letters: dict[str, str] = {}

    def letter_of(digest: re.Match[str]) -> str:
        lap, place = divmod(len(letters), 26)
        return letters.setdefault(digest[0], chr(ord("A") + place) + str(lap or ""))

    return [value and _DIGEST.sub(letter_of, value) for value in values]
