"""What tells a report's rows apart."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from onav.evaluation.report.comparison import Row
from onav.formats.evaluation import Summary
from onav.spec.recipe import Recipe
from onav.support.fingerprints import differences
from onav.support.sharing import shareable

_DIGEST = re.compile(r"[0-9a-f]{16}")


def heuristics_of(summary: Summary) -> str:
    used = summary.heuristics
    if used is None:
        return "-"
    sampled = "sampled" + f" at {used.temperature:g}" * (used.temperature != 1)
    return (sampled if used.sample else "greedy") + ", masked" * used.mask_blocked


def simulator_of(summary: Summary) -> str:
    card = summary.simulator
    workaround = " (no-sliding workaround)" if card.no_sliding_workaround else ""
    return f"{card.name} {card.version}{workaround}{'' if card.tested else ' (untested)'}"


def setting_of(summary: Summary, others: Sequence[Summary]) -> str:
    """The simulator and digests, then each of its settings that another row has otherwise."""
    digests = (summary.fingerprints[part][:4] for part in ("episodes", "protocol"))
    differing: dict[str, object] = {}
    for other in others:
        protocols = (
            msgspec.structs.asdict(each.protocol)
            | {"camera": msgspec.structs.asdict(each.protocol.camera)}
            for each in (summary, other)
        )
        differing |= {name: own for name, own, _ in differences(*map(shareable, protocols))}
        if summary.heuristics and other.heuristics:
            heuristics = differences(summary.heuristics, other.heuristics)
            differing |= {
                name: own
                for name, own, _ in heuristics
                if name in ("odometry_tolerance", "compress_frames")
            }
        if summary.fingerprints["episodes"] == other.fingerprints["episodes"]:
            is_kin = summary.policy.family == other.policy.family
            for name, own, theirs in differences(summary.conditions or {}, other.conditions or {}):
                if own and theirs and (is_kin or name in ("scenes", "goals")):
                    differing[name] = re.sub(r"^([0-9a-f]{4})[0-9a-f]{12}$", r"\1", own)
    named = (f"{name} {value}" for name, value in differing.items())
    return ", ".join([simulator_of(summary), "/".join(digests), *named])


def _flat(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flat(f"{name}.{key}".lstrip("."), item)
    else:
        yield name, value


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_shown, value)) or "none"
    if isinstance(value, dict):
        return " ".join(map(_shown, value.values()))
    if value is None or isinstance(value, bool):
        return {None: "none", True: "yes", False: "no"}[value]
    if isinstance(value, float):
        return f"{value:g}"
    return re.sub(r"^(\w+\.)+(?=[A-Z])", "", str(value))  # A class goes without its module.


def _training_of(summary: Summary) -> dict[str, Any]:
    """Release 2 stored private settings in its summaries too."""
    return dict(shareable(summary.training or {}))


def _settings_of(summary: Summary) -> dict[str, str]:
    conditions = summary.conditions or {}
    acting = summary.heuristics and {
        **{f"agent_options.{k}": v for k, v in summary.heuristics.agent_options.items()},
        "odometry_tolerance": summary.heuristics.odometry_tolerance,
        "compress_frames": summary.heuristics.compress_frames,
    }
    protocol = msgspec.structs.asdict(summary.protocol)
    protocol["camera"] = msgspec.structs.asdict(summary.protocol.camera)
    stored = {
        "simulator": simulator_of(summary),
        "episode_set": summary.fingerprints["episodes"],
        **({"scene_set": conditions["scenes"]} if "scenes" in conditions else {}),
        "protocol": msgspec.json.decode(msgspec.json.encode(protocol)),
        **({"actions": heuristics_of(summary), **acting} if acting else {}),
        **_training_of(summary),
    }
    return {name: _shown(value) for name, value in _flat("", shareable(stored))}


def settings_by_name(rows: Sequence[Row]) -> dict[str, list[str | None]]:
    """Each row's value, or None if it has no such setting. Digests become A, B and so on."""
    own, columns = [_settings_of(row.summary) for row in rows], {}
    trained = {name for row in rows for name, _ in _flat("", _training_of(row.summary))}
    defaults = dict(_flat("", msgspec.to_builtins(Recipe(protocol="", encoders={}, policy={}))))
    for row, each in zip(
        rows, own, strict=True
    ):  # Training records no setting that it left unused.
        for name in sorted(trained - each.keys()) if row.summary.training else ():
            if not name.startswith("policy."):
                each[name] = _shown(defaults.get(name))
    for name in dict.fromkeys(name for each in own for name in each):
        values = [each.get(name) for each in own]
        digests = list(dict.fromkeys(_DIGEST.findall(" ".join(filter(None, values)))))
        for number, digest in enumerate(digests):
            letter = chr(ord("A") + number % 26) + str(number // 26 or "")
            values = [value and value.replace(digest, letter) for value in values]
        columns[name] = values
    return columns
