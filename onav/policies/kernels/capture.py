"""Capturing a function as a CUDA graph, in a way that a process can go on after its refusal."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def graph_of(
    function: Callable[..., Tensor], samples: tuple[Tensor, ...], **options: Any
) -> Callable[..., Tensor]:
    """Return torch's graph of a function. Raise a RuntimeError if the function waits for the GPU.

    No graph can hold a wait, such as that of `.item()`. One during a capture would leave torch's
    random generator unusable, so the function is first run with waits forbidden.
    """
    function(*samples)  # A first call may wait, to fill a cache.
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
        try:
            function(*samples)
        finally:
            torch.cuda.set_sync_debug_mode(usual)
    graph: Any = torch.cuda.make_graphed_callables(function, samples, **options)
    return graph
