"""A policy in a few figures: its size, its inputs, its task and where it came from."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from onav.formats.inputs import weights_path
from onav.formats.policy import POLICY_FORMAT, POLICY_VERSION, PolicyCard
from onav.spec.protocol import shipped_name_of
from onav.support.components import Component
from onav.support.errors import OnavError, reason_of
from onav.support.files import refuse_lfs_pointer
from onav.support.json_files import read_versioned
from onav.tasks.recognition import task_name

_MOST_GOALS = 40
_DERIVED = {
    "goal": "the goal's category",
    "previous_action": "the action before this step",
    "gps": "the position",
    "compass": "the heading",
    "trail": "the path so far, around the agent",
}


def overview_of_policy(path: Path) -> dict[str, Any]:
    """Describe a policy's folder, or the policy in a checkpoint."""
    if path.is_dir():
        card = read_versioned(path / "config.json", PolicyCard, POLICY_FORMAT, POLICY_VERSION)
        shapes = _shapes_in(path / "model.safetensors")
        holder = path
    else:
        from onav.formats.checkpoint import outline_of_checkpoint  # It imports torch.

        card, shapes = outline_of_checkpoint(path)
        holder = path.resolve().parents[1]
    files = {weights_path(holder, each) for each in card.inputs.encoders.values() if each.weights}
    frozen = [shape for file in files for shape in _shapes_in(file)]
    training = card.training
    base_model = card.policy.get("model") if card.policy.get("digest") else None
    return {
        "kind": "policy",
        "policy": card.policy["class_path"],
        "base_model": base_model,
        "head": _name_of(card.policy.get("action_head")),
        "weights": _count(shapes),
        "not_counted": "the base model's frozen weights" if base_model else None,
        "weights_of_encoders": _count(frozen) or None,
        "inputs": _inputs_of(card),
        **_task_of(card),
        "step": training.step,
        "seed": training.seed,
        "precision": training.precision,
        "training_scenes": len(training.scenes),
        "data_fingerprints": training.settings.get("data") or None,
        "started_from": training.settings.get("init"),
        "rounds": len(training.rounds or ()) or None,
        "chosen_by": training.chosen.by if training.chosen else None,
    }


def _shapes_in(path: Path) -> list[Sequence[int]]:
    refuse_lfs_pointer(path)
    try:
        with safe_open(path, framework="numpy") as file:
            return [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118
    except (SafetensorError, FileNotFoundError) as error:
        raise OnavError(f"{path} is missing or damaged ({reason_of(error)}).") from None


def _count(shapes: Sequence[Sequence[int]]) -> int:
    return sum(map(math.prod, shapes))


def _name_of(option: Any) -> Any:
    """Return an option that is a word, or else the class that it names."""
    return option["class_path"] if isinstance(option, dict) else option


def _inputs_of(card: PolicyCard) -> dict[str, str]:
    """Say what each input is. Of a policy that lists none, these are all its data's streams."""
    listed = card.policy.get("inputs")
    if not isinstance(listed, list | tuple):
        listed = list(card.inputs.streams)
    inputs = {}
    for each in listed:
        if not isinstance(each, dict):
            inputs[str(each)] = _origin_of(str(each), card)
            continue
        for stream in each.get("streams") or ():
            inputs[stream] = f"{_origin_of(stream, card)}, read by {each.get('class_path')}"
    if card.policy.get("digest"):  # A vision-language model always reads its goal.
        inputs["goal"] = "text in the prompt"
    return inputs


def _origin_of(name: str, card: PolicyCard) -> str:
    """Say what a stream holds, and what makes it."""
    stream = card.inputs.streams.get(name)
    if stream is None:
        return _DERIVED.get(name, "made by a transform")
    text = f"{stream.dtype} {list(stream.shape)}"
    if card.backbones and name in card.backbones:
        mode = card.training.settings.get("backbone", {}).get("mode", "frozen")
        return f"{text}, through {_encoder_named(card.backbones[name])}, {mode} in the policy"
    if name in card.inputs.encoders:
        return f"{text}, from {_encoder_named(card.inputs.encoders[name].options)}"
    if name in card.inputs.sensors:
        return f"{text}, from {card.inputs.sensors[name]['class_path']}"
    return text


def _encoder_named(options: Component) -> str:
    model = options.get("name") or options.get("model")
    return f"{options['class_path']} ({model})" if model else str(options["class_path"])


def _task_of(card: PolicyCard) -> dict[str, Any]:
    protocols = card.inputs.protocols
    camera = card.inputs.protocol.camera
    tasks = [task_name(each) or (each.task or {})["class_path"] for each in protocols]
    goals = sorted(card.trained_goals)
    if len(goals) > _MOST_GOALS:
        goals[_MOST_GOALS:] = [f"and {len(goals) - _MOST_GOALS:,} more"]
    return {
        "task": " and ".join(tasks),
        "protocol": " and ".join(shipped_name_of(each) or "its own" for each in protocols),
        "camera": f"{camera.width} by {camera.height}, {camera.hfov_degrees:g}° wide",
        "goals": goals,
        "kept_to_actions": list(card.actions or ()) or None,
    }
