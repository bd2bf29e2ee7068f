"""The policy folder, which holds all that acting needs, and reading policies from checkpoints."""

import hashlib
import pickle
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from onav.encoders.foreign_weights import load_weights, with_prefix
from onav.policies.goals import with_goals
from onav.policies.interface import Policy
from onav.policies.spec import PolicySpec
from onav.shards.inputs import Inputs, copy_encoder_weights
from onav.support.components import Component, build
from onav.support.errors import OnavError
from onav.support.files import atomic_folder, write_bytes, write_json
from onav.support.fingerprints import fingerprint
from onav.support.json_files import check_versioned, read_versioned

POLICY_FORMAT, POLICY_VERSION = "onav-policy", 1
CHECKPOINT_FORMAT, CHECKPOINT_VERSION = "onav-checkpoint", 1


class Training(msgspec.Struct, frozen=True, kw_only=True):
    """Where a policy came from."""

    step: int | None
    seed: int | None
    settings: dict[str, Any]
    """Whatever else decided its weights. Policies that share these differ only in their seed."""
    scenes: list[str] = []
    precision: str = "float32"
    inflection_weight: float = 1.0
    stop_weight: float | None = None
    wandb: dict[str, str | None] | None = None


class PolicyCard(msgspec.Struct, frozen=True, kw_only=True):
    format: str = POLICY_FORMAT
    version: int = POLICY_VERSION
    policy: Component
    goals: tuple[str, ...]
    goal_vector_size: int | None = None
    inputs: Inputs
    training: Training
    weights_sha256: str = ""

    def new_policy(self) -> Policy:
        """With fresh weights."""
        max_steps = self.inputs.protocol.max_steps
        spec = PolicySpec(self.inputs.streams, self.goals, max_steps, self.goal_vector_size)
        return build(self.policy, Policy, spec)


@dataclass(frozen=True)
class SavedPolicy:
    card: PolicyCard
    weights: dict[str, Tensor]
    folder: Path
    """Where encoders/ is."""

    def build(self, extra_goals: Sequence[str] = ()) -> Policy:
        card = self.card
        goals = (*card.goals, *(goal for goal in extra_goals if goal not in card.goals))
        policy = msgspec.structs.replace(card, goals=goals).new_policy()
        complaint = f"{self.folder} does not fit {card.policy['class_path']}"
        load_weights(policy, with_goals(self.weights, card.goals, goals), complaint)
        return policy.eval()

    @property
    def fingerprint(self) -> str:
        card = self.card
        return fingerprint((_serialise(self.weights)[1], card.policy, card.goals, card.inputs))

    def save(self, target: Path) -> None:
        data, digest = _serialise(self.weights)
        with atomic_folder(target) as draft:
            write_bytes(draft / "model.safetensors", data)
            copy_encoder_weights(self.card.inputs, self.folder, draft)
            write_json(
                draft / "config.json", msgspec.structs.replace(self.card, weights_sha256=digest)
            )


def _serialise(weights: dict[str, Tensor]) -> tuple[bytes, str]:
    data = safetensors.torch.save({k: v.cpu().contiguous().clone() for k, v in weights.items()})
    return data, hashlib.sha256(data).hexdigest()


class DamagedCheckpoint(OnavError):
    pass


class _Header(msgspec.Struct):
    card: PolicyCard
    step: int


def read_checkpoint(path: Path) -> tuple[PolicyCard, dict[str, Any]]:
    """A checkpoint's card and its whole content, after checking every byte."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load ignores the archive's checksums.
            if damaged := archive.testzip():
                raise zipfile.BadZipFile(f"wrong checksum in {damaged}")
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (
        zipfile.BadZipFile,
        pickle.UnpicklingError,
        RuntimeError,
        ValueError,
        EOFError,
    ) as error:
        reason = str(error).partition(". ")[0]
        raise DamagedCheckpoint(f"{path} is damaged or is not a checkpoint ({reason}).") from None
    if not isinstance(content, dict) or "format" not in content:
        raise OnavError(f"{path} is not onav's. If it is onav_rim's, use `onav import-rim`.")
    return check_versioned(
        content, _Header, CHECKPOINT_FORMAT, CHECKPOINT_VERSION, path
    ).card, content


def load_policy(path: Path) -> SavedPolicy:
    """From a policy folder, a run folder or a checkpoint file."""
    if path.is_file() and path.name not in ("config.json", "model.safetensors"):
        card, content = read_checkpoint(path)
        return SavedPolicy(
            card, with_prefix(content["model"], "policy."), path.resolve().parents[1]
        )
    candidates = (path.parent,) if path.is_file() else (path, path / "policy")
    folder = next((each for each in candidates if (each / "config.json").is_file()), None)
    if folder is None:
        unfinished = (path / "checkpoints").is_dir()
        hint = "finish the run or name one of its checkpoints" if unfinished else "check the path"
        raise OnavError(f"There is no policy at {path}: {hint}.")
    card = read_versioned(folder / "config.json", PolicyCard, POLICY_FORMAT, POLICY_VERSION)
    weights = folder / "model.safetensors"
    data = weights.read_bytes() if weights.is_file() else b""
    if hashlib.sha256(data).hexdigest() != card.weights_sha256:
        raise OnavError(f"{weights} is missing or is not the file that config.json describes.")
    return SavedPolicy(card, safetensors.torch.load(data), folder)
