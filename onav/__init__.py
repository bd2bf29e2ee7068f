"""Offline imitation learning for object-goal navigation.

These names, with those of `onav.policies` and `onav.encoders`, are the public API. They are
imported on first use, so that `import onav` does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onav.agents.recording import record
    from onav.evaluation.deployment import Agent, load_agent
    from onav.evaluation.evaluate import evaluate
    from onav.houses.generate import make_houses
    from onav.jobs.runtime import Runtime
    from onav.packing.pack import pack
    from onav.recordings.writer import DemonstrationWriter
    from onav.reporting.report import report
    from onav.rim_import.checkpoint import import_rim_checkpoint
    from onav.rim_import.features import import_rim_features
    from onav.shards.overview import inspect
    from onav.shards.verification import verify
    from onav.support.errors import OnavError
    from onav.training.train import train
    from onav.training.validation import validate

__all__ = [
    "Agent",
    "DemonstrationWriter",
    "OnavError",
    "Runtime",
    "evaluate",
    "import_rim_checkpoint",
    "import_rim_features",
    "inspect",
    "load_agent",
    "make_houses",
    "pack",
    "record",
    "report",
    "train",
    "validate",
    "verify",
]

_HOMES = {
    "Agent": "evaluation.deployment",
    "DemonstrationWriter": "recordings.writer",
    "OnavError": "support.errors",
    "Runtime": "jobs.runtime",
    "evaluate": "evaluation.evaluate",
    "import_rim_checkpoint": "rim_import.checkpoint",
    "import_rim_features": "rim_import.features",
    "inspect": "shards.overview",
    "load_agent": "evaluation.deployment",
    "make_houses": "houses.generate",
    "pack": "packing.pack",
    "record": "agents.recording",
    "report": "reporting.report",
    "train": "training.train",
    "validate": "training.validation",
    "verify": "shards.verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'onav' has no attribute {name!r}")
    return getattr(importlib.import_module(f"onav.{_HOMES[name]}"), name)
