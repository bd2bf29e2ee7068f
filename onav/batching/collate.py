"""The collator: the only place where padding is added."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from onav.batching.batch import Batch, Steps
from onav.batching.examples import Arrays
from onav.batching.plan import Window

_QUERY_HORIZON = 20


def cut(example: Arrays, window: Window, max_steps: int, random: np.random.Generator) -> Arrays:
    """A window of an example. Previous actions and weights stay those of the whole."""
    row = {name: array[window.start : window.stop] for name, array in example.items()}
    # Acting never counts to the step limit, so a window that would starts again from 0.
    row["index"] = np.arange(window.steps) + (window.start if window.stop <= max_steps else 0)
    if "view" in row:
        reachable = np.minimum(np.arange(window.steps) + _QUERY_HORIZON, window.steps)
        asked = random.integers(reachable)
        row |= {
            "query": asked,
            "query_gps": row["gps"][asked],
            "query_compass": row["compass"][asked],
        }
    return row


def _pad(rows: list[np.ndarray], pin: bool) -> Tensor:
    dtype = getattr(torch, rows[0].dtype.name)
    padded = torch.empty((len(rows), *rows[0].shape), dtype=dtype, pin_memory=pin)
    for slot, row in zip(padded.numpy(), rows, strict=True):
        slot[: len(row)], slot[len(row) :] = row, 0
    return padded


def collate(
    rows: Sequence[Arrays], names: Sequence[str], streams: Collection[str], pin: bool = False
) -> Batch:
    """`rows` come longest first. With `pin`, copies to a GPU can be asynchronous."""
    tensors = {name: _pad([row[name] for row in rows], pin) for name in rows[0]}
    steps = Steps(
        streams={name: tensors.pop(name) for name in streams},
        lengths=tuple(len(row["index"]) for row in rows),
        gps=tensors.pop("gps"),
        compass=tensors.pop("compass"),
        goal=tensors.pop("goal"),
        previous_action=tensors.pop("previous_action"),
        index=tensors.pop("index"),
        trail=tensors.pop("trail", None),
    )
    return Batch(steps, tensors, tuple(names))
