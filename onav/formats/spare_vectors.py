"""The file in which a policy keeps the vectors of goals that its training lacked."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from onav.support.errors import OnavError
from onav.support.files import inside, write_bytes


def _path(folder: Path, digest: str) -> Path:
    return inside(folder, f"encoders/{digest}.safetensors", folder)


class SpareVectors:
    """The vectors that `goal_vectors` had for such goals. Without any, there is no file."""

    def __init__(self, by_goal: Mapping[str, Tensor]) -> None:
        self.by_goal = dict(by_goal)
        self.digest = ""
        if by_goal:
            names = torch.tensor(list(json.dumps(list(by_goal)).encode()), dtype=torch.uint8)
            tensors = {"names": names, "vectors": torch.stack(list(by_goal.values()))}
            self._data = safetensors.torch.save(tensors)
            self.digest = hashlib.sha256(self._data).hexdigest()[:16]

    @classmethod
    def read(cls, folder: Path, digest: str | None) -> "SpareVectors":
        if not digest:
            return cls({})
        path = _path(folder, digest)
        data = path.read_bytes() if path.is_file() else b""
        if not hashlib.sha256(data).hexdigest().startswith(digest):
            raise OnavError(f"{path} is missing or altered. Copy it again.")
        tensors = safetensors.torch.load(data)
        names = json.loads(tensors["names"].numpy().tobytes())
        return cls(dict(zip(names, tensors["vectors"], strict=True)))

    def write(self, folder: Path) -> None:
        if self.digest:
            write_bytes(_path(folder, self.digest), self._data)
