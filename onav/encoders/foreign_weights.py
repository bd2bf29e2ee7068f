"""Reading other projects' checkpoints without running anything that is pickled in them."""

import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch
from torch import Tensor

from onav.support.errors import OnavError
from onav.support.files import refuse_lfs_pointer

_NEEDED_FOR_TENSORS = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
    ("torch._utils", "_rebuild_parameter"): torch._utils._rebuild_parameter,
}


class _Ignored(dict[Any, Any]):
    """Stands in for every other class or function, such as the config in DD-PPO's files."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        pass

    def append(self, item: Any) -> None:
        pass


class _TensorsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _NEEDED_FOR_TENSORS.get((module, name), _Ignored)


def _load(stream: IO[bytes], **options: Any) -> Any:
    return _TensorsOnly(stream, **options).load()


def _is_torchscript(stream: IO[bytes]) -> bool:
    if not zipfile.is_zipfile(stream):
        return False
    return any(name.endswith("constants.pkl") for name in zipfile.ZipFile(stream).namelist())


def read_foreign_weights(path: Path) -> dict[str, Tensor]:
    """Return the tensors of a state dict that is saved bare or under `state_dict`."""
    if not path.is_file():
        raise OnavError(f"There is no checkpoint file at {path}. Check the path.")
    refuse_lfs_pointer(path)
    stream = io.BytesIO(path.read_bytes())
    try:
        if _is_torchscript(stream):
            raise ValueError("it is a TorchScript program")
        stream.seek(0)
        guarded = SimpleNamespace(__name__="tensors_only", Unpickler=_TensorsOnly, load=_load)
        content = torch.load(stream, "cpu", guarded, weights_only=False)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        reason = str(error).partition(". ")[0]
        raise OnavError(f"{path} is not a readable PyTorch checkpoint ({reason}).") from None
    state = content
    if isinstance(content, dict):
        state = content.get("state_dict", content)
    if not (isinstance(state, dict) and state and all(map(torch.is_tensor, state.values()))):
        raise OnavError(f"{path} does not hold a plain state dict of tensors.")
    return {str(name): tensor for name, tensor in state.items()}
