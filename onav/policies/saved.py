"""The policy folder, which holds all that acting needs."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import safetensors.torch
from torch import Tensor

from onav.encoders.weights import as_safetensors, load_weights, weights_to_be_loaded, with_prefix
from onav.formats.checkpoint import read_checkpoint
from onav.formats.inputs import copy_encoder_weights
from onav.formats.model_card import describe_policy
from onav.formats.policy import POLICY_FORMAT, POLICY_VERSION, PolicyCard
from onav.formats.run import checkpoints_of, find_policy, step_reached
from onav.formats.spare_vectors import SpareVectors
from onav.policies.base import BasePolicy
from onav.policies.building import new_policy
from onav.policies.inputs.goals import GoalVectors, with_goals
from onav.support.errors import OnavError
from onav.support.files import (
    atomic_folder,
    local_path,
    refuse_lfs_pointer,
    write_bytes,
    write_json,
)
from onav.support.fingerprints import fingerprint
from onav.support.json_files import read_versioned


@dataclass(frozen=True)
class SavedPolicy:
    """A policy's card and weights, from a folder or from a checkpoint."""

    card: PolicyCard
    weights: dict[str, Tensor]
    folder: Path
    """The folder that holds encoders/."""

    def spare_vectors(self) -> SpareVectors:
        return SpareVectors.read(self.folder, self.card.spare_vectors or None)

    def new_vectors(self, file: str | Path | None = None) -> dict[str, Tensor]:
        """Return the vectors of goals that it has no row for: its spare ones, and a file's."""
        vectors = dict(self.spare_vectors().by_goal)
        if file is not None:
            size = self.card.goal_vector_size
            given = GoalVectors(local_path(file)).of_size(size or 0)
            if not (size and given):
                had = f"vectors of length {size}" if size else "no goal_vectors"
                raise OnavError(f"{file} does not fit {self.folder}, which was trained with {had}.")
            vectors |= given
        known = set(self.card.goals)
        return {goal: vector for goal, vector in vectors.items() if goal not in known}

    def build(
        self, extra_goals: Sequence[str] = (), vectors: Mapping[str, Tensor] = {}
    ) -> BasePolicy:
        """Return the policy, ready to act. An extra goal without a vector is the mean of all."""
        card = self.card
        goals = (*card.goals, *(goal for goal in extra_goals if goal not in card.goals))
        with weights_to_be_loaded():
            policy = new_policy(msgspec.structs.replace(card, goals=goals))
        complaint = f"{self.folder} does not fit {card.policy['class_path']}"
        if goals != card.goals and not policy.goal_weights:
            complaint += " with further goals, unless the class names its `goal_weights`"
        weights = with_goals(self.weights, policy.goal_weights, card.goals, goals, vectors)
        load_weights(policy, weights, complaint)
        return policy.eval()

    @property
    def fingerprint(self) -> str:
        return self._fingerprint(_serialise(self.weights)[1])

    def _fingerprint(self, weights_digest: str) -> str:
        card = self.card
        described = [card.policy, card.goals, card.inputs, *(card.transforms or ())]
        if card.backbones:
            described.append(card.backbones)
        if card.height:
            described.append("trail by floor")
        if card.actions:
            described.append(card.actions)
        return fingerprint((weights_digest, *described))

    def save(self, target: Path) -> None:
        data, digest = _serialise(self.weights)
        with atomic_folder(target) as draft:
            write_bytes(draft / "model.safetensors", data)
            copy_encoder_weights(self.card.inputs, self.folder, draft)
            self.spare_vectors().write(draft)
            card = msgspec.structs.replace(self.card.shared(), weights_sha256=digest)
            write_json(draft / "config.json", card)
            describe_policy(draft, card, self._fingerprint(digest))


def _serialise(weights: dict[str, Tensor]) -> tuple[bytes, str]:
    data = as_safetensors(weights)
    return data, hashlib.sha256(data).hexdigest()


def load_policy(path: Path) -> SavedPolicy:
    """Read a policy folder, a run folder, a checkpoint file or a shipped policy."""
    path = find_policy(local_path(path))
    if path.is_file() and path.name not in ("config.json", "model.safetensors"):
        card, content = read_checkpoint(path)
        run = path.resolve().parents[1]
        return SavedPolicy(card, with_prefix(content["model"], "policy."), run)

    folder = _policy_folder(path)
    card = read_versioned(folder / "config.json", PolicyCard, POLICY_FORMAT, POLICY_VERSION)
    card.require_own_code(folder / "config.json", path if path.is_dir() else folder)
    if folder == path / "policy" and step_reached(path) > (card.training.step or 0):
        step, newest = checkpoints_of(path)[0]
        raise OnavError(
            f"{path} has reached step {step}, and its policy is from step {card.training.step}. "
            f"Finish the run, or name {newest} or {folder}."
        )
    return SavedPolicy(card, _read_weights(folder / "model.safetensors", card), folder)


def _policy_folder(path: Path) -> Path:
    """Return the policy folder that `path` is, that it lies in, or that it holds as a run."""
    candidates = [path.parent] if path.is_file() else [path, path / "policy"]
    for folder in candidates:
        if (folder / "config.json").is_file():
            return folder
    cure = "check the path"
    if (path / "checkpoints").is_dir():
        cure = "finish the run or name one of its checkpoints"
    raise OnavError(f"There is no policy at {path}: {cure}.")


def _read_weights(path: Path, card: PolicyCard) -> dict[str, Tensor]:
    refuse_lfs_pointer(path)
    data = path.read_bytes() if path.is_file() else b""
    if hashlib.sha256(data).hexdigest() != card.weights_sha256:
        raise OnavError(f"{path} is missing or is not the file that config.json describes.")
    return safetensors.torch.load(data)
