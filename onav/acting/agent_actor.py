"""The actor for a user's agent, which is any class with `reset(goal)` and `act(observations)`."""

import inspect
import os
import random
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from onav.acting.answers import motion_among
from onav.jobs.outputs import code_sources
from onav.sim.actor import Actor, Decisions, Randomness
from onav.sim.environment import Environment
from onav.sim.experts.custom import action_among
from onav.sim.jobs.runtime import Devices
from onav.spec.actions import Decision
from onav.spec.goal_names import GoalNames
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation
from onav.spec.streams import HEIGHT
from onav.support.components import import_class
from onav.support.digests import code_digests, file_digest
from onav.support.errors import OnavError
from onav.support.fingerprints import fingerprint
from onav.support.json_files import strings_in
from onav.tasks.task import GoalText, sensors_of, task_of


def agent_class(class_path: str) -> type:
    """Import a class, and refuse it unless it has an agent's methods."""
    cls = import_class(class_path, object)
    if not (_accepts(cls, "reset", goal="") and _accepts(cls, "act", {})):
        raise OnavError(
            f"{class_path} needs the methods reset(goal) and act(observations). The goal is given "
            "by that name."
        )
    return cls


def _accepts(cls: type, method: str, *arguments: object, **options: object) -> bool:
    if not inspect.isfunction(inspect.getattr_static(cls, method, None)):
        return callable(getattr(cls, method, None))
    try:
        inspect.signature(getattr(cls, method)).bind(None, *arguments, **options)
    except TypeError:
        return False
    return True


def _digests_of_files(texts: Iterable[object]) -> list[str]:
    paths = [Path(text) for text in texts if isinstance(text, str) and os.path.isfile(text)]
    return [file_digest(path) for path in paths]


class AgentActor(Actor):
    """An actor that gives a user's agent the observations that habitat-lab would."""

    def __init__(
        self,
        class_path: str,
        options: Mapping[str, Any],
        protocol: Protocol,
        goal_table: dict[str, int],
    ) -> None:
        cls = agent_class(class_path)
        try:
            inspect.signature(cls).bind(**options)
        except TypeError as error:
            raise OnavError(f"{class_path}: {error}. Check --agent_options.") from None
        self._class_path = class_path
        self._options = dict(options)
        self._protocol = protocol
        self._goal_table = goal_table
        self._actions = task_of(protocol).actions

        sources = protocol.frame_sources
        self._modalities = {
            name: each.modality for name, each in sources.items() if each.modality != "semantic"
        }
        if protocol.depth_camera:
            del self._modalities[protocol.aligned_depth]

        # An option that names a file, such as weights, stands for what is in it.
        files = [file_digest(Path(inspect.getfile(cls))), *_digests_of_files(options.values())]
        self.identity = fingerprint((class_path, options, files))
        self.sources = code_sources(code_digests([cls]))
        named_anywhere = _digests_of_files(strings_in(self._options))
        if named_anywhere:
            self.sources["agent_options: a file that they name"] = fingerprint(named_anywhere)

    def frames_needed(self, protocol: Protocol) -> frozenset[str]:
        return sensors_of(protocol, {}).needs.union(self._modalities)

    def prepare(self, devices: Devices) -> None:
        cls: Any = import_class(self._class_path, object)
        torch = sys.modules.get("torch")
        if devices.model is not None and torch and torch.cuda.is_available():
            from onav.encoders.devices import device_of

            torch.cuda.set_device(device_of(devices.model))
        self._agent = cls(**self._options)
        self.suite = sensors_of(self._protocol, {})
        # The goal's own text is given as habitat-lab gives it, which is as `instruction`.
        sensors = self.suite.sensors
        self._readings = [name for name in sensors if not isinstance(sensors[name], GoalText)]

    def begin(self, lane: int, environment: Environment, randomness: Randomness) -> None:
        # The global generators are the only ones within reach.
        random.seed(randomness.seed)
        np.random.seed(randomness.seed % 2**32)
        if "torch" in sys.modules:
            sys.modules["torch"].manual_seed(randomness.seed)
        self._goal = environment.episode.goal
        self._agent.reset(goal=self._goal.text or self._goal.name)

    def decide(self, observations: dict[int, Observation]) -> Decisions:
        answer = self._agent.act(self._as_in_habitat_lab(observations[0]))
        try:
            action = motion_among(answer) or action_among(self._actions, _unwrapped(answer))
        except ValueError as error:
            raise OnavError(f"{self._class_path}.act returned {answer!r}: {error}.") from None
        if action is None:
            raise OnavError(
                f"{self._class_path}.act returned {answer!r}. Return {min(self._actions):d} to "
                f"{max(self._actions):d}, or an action's name, onav.Waypoints or onav.Velocity."
            )
        return {0: Decision(action)}

    def _as_in_habitat_lab(self, seen: Observation) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for name, modality in self._modalities.items():
            given[name] = seen.frames[name]
            if modality == "depth":
                given[name] = given[name][..., None]
        for name in self._readings:
            given[name] = seen.frames[name]
        given["gps"] = np.array(seen.gps, np.float32)
        given["compass"] = np.array([seen.compass], np.float32)
        given[HEIGHT] = np.array([seen.height], np.float32)

        listed = GoalNames(self._goal_table).spelling(self._goal.name)
        if listed in self._goal_table:
            given["objectgoal"] = np.array([self._goal_table[listed]], np.int64)
        if self._goal.text:
            given["instruction"] = {"text": self._goal.text}
        return given


def _unwrapped(answer: Any) -> Any:
    """Take an action out of {"action": ...}, and out of an array or a tensor of one value."""
    if isinstance(answer, Mapping):
        answer = answer.get("action")
    with suppress(AttributeError, ValueError, TypeError, RuntimeError):
        return answer.item()
    return answer
