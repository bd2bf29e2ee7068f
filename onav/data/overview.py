"""What a dataset or a split holds, in a few figures."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from onav.formats.dataset import Dataset
from onav.formats.manifest import Entry
from onav.spec.actions import Action
from onav.spec.goal_names import GoalNames, distinct_goals
from onav.spec.protocol import load_protocol, shipped_name_of
from onav.tasks.recognition import task_name
from onav.tasks.split import read_split


def inflection_weight(entries: Sequence[Entry]) -> float:
    """Return the number of steps for each change of action."""
    entries = [entry for entry in entries if entry.has_actions]
    changes = sum(entry.inflections for entry in entries)
    return sum(entry.steps for entry in entries) / changes if changes else 1.0


def _lengths(steps: list[int]) -> dict[str, Any]:
    if not steps:
        return {}
    return {
        "steps": sum(steps),
        "lengths": {
            "min": min(steps),
            "median": float(np.median(steps)),
            "mean": round(float(np.mean(steps)), 1),
            "max": max(steps),
        },
    }


def _goal_shares(goals: list[str]) -> dict[str, float]:
    names = GoalNames(distinct_goals(sorted(goals)))
    counts = Counter(map(names.spelling, goals))
    return {name: round(count / len(goals), 4) for name, count in counts.most_common()}


def overview_of_dataset(dataset: Dataset) -> dict[str, Any]:
    entries = dataset.entries
    manifest = dataset.manifest
    protocol = manifest.inputs.protocol
    labels = np.sum([entry.label_counts for entry in entries], axis=0)
    shares = None
    if labels.any():
        shares = {each.name: round(float(labels[each] / labels.sum()), 4) for each in Action}
    return {
        "kind": "dataset",
        "task": task_name(protocol) or (protocol.task or {})["class_path"],
        "imported_from": manifest.made_by.get("imported", {}).get("format"),
        "protocol": shipped_name_of(protocol),
        "episodes": len(entries),
        "scenes": len({entry.scene for entry in entries}),
        **_lengths([entry.steps for entry in entries]),
        "failed_replays": sum(entry.success is False for entry in entries),
        "without_poses": sum(not entry.has_poses for entry in entries) or None,
        "without_discrete_actions": sum(not entry.has_actions for entry in entries) or None,
        "changing_floor": sum(entry.changes_floor for entry in entries),
        "action_shares": shares,
        "goal_shares": _goal_shares([entry.goal for entry in entries]),
        "inflection_weight": inflection_weight(entries),
        "streams": msgspec.to_builtins(manifest.arrays),
        "encoders": {name: card.chosen for name, card in manifest.inputs.encoders.items()},
        "frames": msgspec.to_builtins(manifest.inputs.frames) or None,
        "encoders_and_protocol_assumed": manifest.inputs.assumed,
        "blocked_steps_removed": manifest.inputs.blocked_steps_removed,
        "shards": len(manifest.shards),
        "bytes": sum(card.size for card in manifest.shards.values()),
        "fingerprint": manifest.fingerprint,
    }


def overview_of_split(path: Path, protocol: str | Path | None) -> dict[str, Any]:
    protocols = [] if protocol is None else [load_protocol(protocol)]
    split = read_split(path, source="reference_replay", protocols=protocols)
    task = " or ".join(split.tasks)  # The files alone may fit several.
    if protocol is not None:
        task = task_name(split.protocol) or task
    steps = [e.demonstration_steps for e in split.episodes if e.demonstration_steps is not None]
    languages = Counter(episode.language for episode in split.episodes if episode.language)
    return {
        "kind": "demonstrations" if steps else "episodes",
        "task": task or (split.protocol.task or {})["class_path"],
        "benchmark": " or ".join(split.benchmarks) or None,
        "episodes": len(split.episodes),
        "scenes": len({episode.scene_id for episode in split.episodes}),
        **({"languages": dict(sorted(languages.items()))} if languages else {}),
        "demonstrations": len(steps),
        "with_inserted_objects": sum(e.object_templates is not None for e in split.episodes),
        "without_goals": sum(not episode.is_scored for episode in split.episodes),
        "unusable": len(split.unusable),
        **_lengths(steps),
        "goal_shares": _goal_shares([episode.category for episode in split.episodes]),
        "fingerprint": split.fingerprint,
    }
