"""Goals in hindsight: a later position or frame of a recording becomes its goal.

The data then looks like PointNav's or ImageNav's, so the policy acts in those tasks.
"""

from typing import NamedTuple

import msgspec
import numpy as np
import torch

from onav.data.corpus import Corpus
from onav.data.futures import planar_poses
from onav.data.torch_transform import Memory, Tensors, TorchTransform
from onav.formats.deferred import at_steps
from onav.formats.inputs import Inputs
from onav.spec.actions import Action
from onav.spec.data_spec import DataSpec
from onav.spec.goal_names import NO_GOAL
from onav.spec.motions import seen_from
from onav.spec.recipe import Hindsight
from onav.spec.streams import Arrays, Stream, goal_streams
from onav.support.errors import OnavError
from onav.tasks.pointnav import ImageNav, PointGoal, PointNav

_TASKS = {"position": PointNav, "frame": ImageNav}
_STREAMS = {"position": "pointgoal_with_gps_compass", "frame": "imagegoal"}
_ARRIVED_METRES = 0.05


def give_goals(corpus: Corpus, settings: Hindsight) -> None:
    """Make a corpus one of the task that the goals stand for, in place of any goals of its own."""
    corpus.require_poses("hindsight", "Name a dataset that has them.")
    name = str(_TASKS[settings.goal].goal_name)
    corpus.before_hindsight = corpus.inputs
    corpus.inputs = _with_goal_stream(corpus.inputs, settings)
    corpus.demonstrations = [
        stored._replace(entry=msgspec.structs.replace(stored.entry, goal=name))
        for stored in corpus.demonstrations
    ]
    corpus.goals = [name, NO_GOAL] if settings.hidden else [name]


def without_goals(inputs: Inputs) -> Inputs:
    """Return the inputs of recordings that are of no task."""
    protocol = msgspec.structs.replace(inputs.protocol, task=None)
    inputs = inputs.only(inputs.streams.keys() - set(goal_streams(inputs.streams)))
    return msgspec.structs.replace(inputs, protocol=protocol, further_protocols=[])


def _with_goal_stream(inputs: Inputs, settings: Hindsight) -> Inputs:
    """A goal's frame passes through the codec and the encoder of the camera's own."""
    inputs = without_goals(inputs)
    name = _STREAMS[settings.goal]
    stream = PointGoal.stream
    encoders = dict(inputs.encoders)
    frames = dict(inputs.frames)
    if settings.goal == "frame":
        if "rgb" not in inputs.streams:
            raise OnavError("hindsight.goal is frame, and the data has no rgb. Set it to position.")
        stream = msgspec.structs.replace(inputs.streams["rgb"], goal="image")
        if "rgb" in encoders:
            encoders[name] = encoders["rgb"]
        if "rgb" in frames:
            frames[name] = frames["rgb"]
    task = {"class_path": f"onav.{_TASKS[settings.goal].__name__}"}
    return msgspec.structs.replace(
        inputs,
        protocol=msgspec.structs.replace(inputs.protocol, task=task),
        stored_streams=inputs.stored_streams | {name: stream},
        encoders=encoders,
        frames=frames,
    )


class Relabelled(NamedTuple):
    """A demonstration with its goals in hindsight."""

    arrays: Arrays
    is_hidden: bool
    is_taught: np.ndarray
    """It is False where the action was not the label, or was a STOP for the old goal."""


def relabelled(
    read: Arrays, settings: Hindsight, spacing: int, random: np.random.Generator
) -> Relabelled:
    """Draw goals for a stored demonstration, and a STOP on reaching each unless they are hidden."""
    poses = planar_poses(read["gps"], read["compass"])
    is_hidden = random.random() < settings.hidden
    goals, is_arrival = _drawn_goals(poses, settings, spacing, random)
    if settings.goal == "frame":
        stream = at_steps(read["rgb"], goals)
    else:
        x, y, _ = seen_from(poses, poses[goals]).T
        stream = np.column_stack([np.hypot(x, y), np.arctan2(y, x)])

    # What was done leads to the new goal. A label that differs was advice for the old one.
    actions = read["actions"]
    is_taught = (read["labels"] == actions) & (actions != Action.STOP)
    labels = np.where(actions == Action.STOP, Action.MOVE_FORWARD, actions)
    if not is_hidden:
        labels[is_arrival] = Action.STOP
        is_taught |= is_arrival
    arrays = read | {_STREAMS[settings.goal]: stream, "labels": labels}
    return Relabelled(arrays, is_hidden, is_taught)


def _drawn_goals(
    poses: np.ndarray, settings: Hindsight, spacing: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the step that is each step's goal, and whether it is reached there.

    A goal is kept until it is reached. A new one at each step would show a memory the way ahead.
    """
    last = len(poses) - 1
    goals = np.empty(len(poses), int)
    is_arrival = np.zeros(len(poses), bool)
    start = 0
    while start <= last:
        most = min(settings.farthest, max(1, (last - start) // spacing))
        goal = min(start + spacing * int(random.integers(1, most + 1)), last)
        arrival = goal
        if settings.goal == "position":
            distances = np.linalg.norm(poses[start : goal + 1, :2] - poses[goal, :2], axis=1)
            arrival = start + int(np.argmax(distances < _ARRIVED_METRES))
        goals[start : arrival + 1] = goal
        is_arrival[arrival] = True
        start = arrival + 1
    return goals, is_arrival


class HiddenGoal(TorchTransform):
    """Turns the goal's point or image into zeros in an episode that has no goal."""

    def __init__(self, spec: DataSpec) -> None:
        super().__init__(spec)
        self._shown = self.streams_of(spec)
        self._row = spec.categories.index(NO_GOAL)
        self.reads = ("goal", *self._shown)
        self.writes: dict[str, Stream] = {name: spec.streams[name] for name in self._shown}

    @staticmethod
    def streams_of(spec: DataSpec) -> list[str]:
        """Return the streams that it hides. If there are none, it is not needed."""
        if NO_GOAL not in spec.categories:
            return []
        return [name for name in goal_streams(spec.streams) if name in _STREAMS.values()]

    def forward(self, streams: Tensors, memory: Memory) -> tuple[Tensors, Memory]:
        has_goal = streams["goal"] != self._row
        hidden = {}
        for name in self._shown:
            values = streams[name]
            is_shown = has_goal.reshape(-1, *[1] * (values.ndim - 1))
            hidden[name] = torch.where(is_shown, values, torch.zeros_like(values))
        return hidden, memory
