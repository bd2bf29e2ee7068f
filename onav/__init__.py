"""Offline imitation learning for embodied navigation.

These names, with those of `onav.policies` and `onav.encoders`, are the public API. They are
imported on first use, so that `import onav` does not import torch.
"""

from typing import TYPE_CHECKING

from onav.support.imports import imported_on_first_use
from onav.support.version import __version__ as __version__

if TYPE_CHECKING:
    from onav.acting.agent import Agent, load_agent
    from onav.acting.export.export import export
    from onav.acting.export.merge import merge
    from onav.contrib.furnished.goal_planes import GoalPlanes
    from onav.contrib.furnished.routes import Routes
    from onav.contrib.onav_rim.checkpoint import import_rim_checkpoint
    from onav.contrib.onav_rim.features import import_rim_features
    from onav.data.torch_transform import TorchTransform
    from onav.data.transforms import Transform
    from onav.evaluation.evaluate import evaluate
    from onav.evaluation.film import film
    from onav.evaluation.report.card_scores import write_model_card
    from onav.evaluation.report.report import report
    from onav.evaluation.snapshots import evaluate_snapshots
    from onav.formats.dataset import verify
    from onav.ingest.encode import encode
    from onav.ingest.importing.command import import_dataset
    from onav.ingest.pack import pack
    from onav.ingest.record import record
    from onav.ingest.writer import DemonstrationWriter
    from onav.inspection.inspect import inspect
    from onav.rounds.dagger import run_dagger
    from onav.rounds.reinforce import reinforce
    from onav.scenes.any_scene import make_episodes
    from onav.scenes.generate import make_houses
    from onav.sim.experts.custom import Expert
    from onav.sim.jobs.runtime import Runtime
    from onav.sim.rewards import Reward
    from onav.spec.data_spec import DataSpec
    from onav.spec.episode import Goal
    from onav.spec.motions import Velocity, Waypoints
    from onav.spec.sensors import GoalMask, Sensor, State
    from onav.spec.streams import Stream
    from onav.support.errors import OnavError
    from onav.sweeps.sweep import sweep
    from onav.tasks.instance_imagenav import InstanceImageNav
    from onav.tasks.objectnav import ObjectNav
    from onav.tasks.pointnav import ImageNav, PointNav
    from onav.tasks.task import Task
    from onav.tasks.vln import VLN
    from onav.training.train import train
    from onav.training.validation import validate

__all__ = [
    "VLN",
    "Agent",
    "DataSpec",
    "DemonstrationWriter",
    "Expert",
    "Goal",
    "GoalMask",
    "GoalPlanes",
    "ImageNav",
    "InstanceImageNav",
    "ObjectNav",
    "OnavError",
    "PointNav",
    "Reward",
    "Routes",
    "Runtime",
    "Sensor",
    "State",
    "Stream",
    "Task",
    "TorchTransform",
    "Transform",
    "Velocity",
    "Waypoints",
    "encode",
    "evaluate",
    "evaluate_snapshots",
    "export",
    "film",
    "import_dataset",
    "import_rim_checkpoint",
    "import_rim_features",
    "inspect",
    "load_agent",
    "make_episodes",
    "make_houses",
    "merge",
    "pack",
    "record",
    "reinforce",
    "report",
    "run_dagger",
    "sweep",
    "train",
    "validate",
    "verify",
    "write_model_card",
]

_HOMES = {
    "Sensor": "spec.sensors",
    "State": "spec.sensors",
    "GoalMask": "spec.sensors",
    "Stream": "spec.streams",
    "Velocity": "spec.motions",
    "Waypoints": "spec.motions",
    "DataSpec": "spec.data_spec",
    "Goal": "spec.episode",
    "Task": "tasks.task",
    "ObjectNav": "tasks.objectnav",
    "PointNav": "tasks.pointnav",
    "ImageNav": "tasks.pointnav",
    "InstanceImageNav": "tasks.instance_imagenav",
    "VLN": "tasks.vln",
    "make_episodes": "scenes.any_scene",
    "GoalPlanes": "contrib.furnished.goal_planes",
    "Routes": "contrib.furnished.routes",
    "TorchTransform": "data.torch_transform",
    "Transform": "data.transforms",
    "Agent": "acting.agent",
    "DemonstrationWriter": "ingest.writer",
    "OnavError": "support.errors",
    "Runtime": "sim.jobs.runtime",
    "encode": "ingest.encode",
    "evaluate": "evaluation.evaluate",
    "evaluate_snapshots": "evaluation.snapshots",
    "export": "acting.export.export",
    "film": "evaluation.film",
    "write_model_card": "evaluation.report.card_scores",
    "run_dagger": "rounds.dagger",
    "reinforce": "rounds.reinforce",
    "Reward": "sim.rewards",
    "Expert": "sim.experts.custom",
    "import_rim_checkpoint": "contrib.onav_rim.checkpoint",
    "import_rim_features": "contrib.onav_rim.features",
    "import_dataset": "ingest.importing.command",
    "inspect": "inspection.inspect",
    "load_agent": "acting.agent",
    "make_houses": "scenes.generate",
    "merge": "acting.export.merge",
    "pack": "ingest.pack",
    "record": "ingest.record",
    "report": "evaluation.report.report",
    "sweep": "sweeps.sweep",
    "train": "training.train",
    "validate": "training.validation",
    "verify": "formats.dataset",
}

__getattr__ = imported_on_first_use(__name__, _HOMES)
