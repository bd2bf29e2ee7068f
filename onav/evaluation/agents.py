"""What evaluation asks of anything that `--policy` can name: scripted agents and the user's own."""

import inspect
import os
import random
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from onav.formats.evaluation import PolicyRecord
from onav.jobs.outputs import code_sources
from onav.sim.environment import Environment
from onav.sim.experts.baselines import script_named
from onav.sim.experts.script import ScriptActor
from onav.sim.jobs.runtime import Devices
from onav.sim.rollout import Actor
from onav.spec.actions import Decision, action_code
from onav.spec.goal_names import GoalNames
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation
from onav.spec.streams import GOAL_TEXT, HEIGHT
from onav.support.components import import_class
from onav.support.digests import code_digests, file_digest
from onav.support.errors import OnavError
from onav.support.fingerprints import fingerprint
from onav.support.json_files import strings_in
from onav.tasks.task import sensors_of, task_of


class EvaluatedAgent(ABC):
    """Pickled to the workers, which then call `prepare`."""

    record: PolicyRecord
    protocol: Protocol
    sensors: frozenset[str]
    sources: Mapping[str, str] = {}
    """Digests of what decides its actions, beyond its record's fingerprint."""

    def prepare(self, devices: Devices) -> None:  # noqa: B027
        """Load what is too large to pickle."""

    def acting(self) -> AbstractContextManager[None]:
        return nullcontext()

    @abstractmethod
    def actors(self, overlap: bool) -> Sequence[Actor]:
        """With `overlap`, a second actor is welcome to decide while the first's episodes step."""


class ScriptedAgent(EvaluatedAgent):
    def __init__(self, name: str, protocol: Protocol) -> None:
        self._script, self.protocol = script_named(name, protocol), protocol
        self.sensors = self._script.frames_needed(protocol)
        self.record = PolicyRecord(
            name=name, fingerprint=fingerprint(name), family=fingerprint(name)
        )

    def actors(self, overlap: bool) -> list[Actor]:
        return [ScriptActor(self._script)]


def looks_like_class_path(name: str) -> bool:
    return re.fullmatch(r"([A-Za-z_]\w*\.)+[A-Z]\w*", name) is not None and not Path(name).exists()


def _takes(cls: type, method: str, *arguments: object, **options: object) -> bool:
    found = getattr(cls, method, None)
    if not inspect.isfunction(inspect.getattr_static(cls, method, None)):
        return callable(found)
    try:
        inspect.signature(getattr(cls, method)).bind(None, *arguments, **options)
    except TypeError:
        return False
    return True


def agent_class(class_path: str) -> type:
    cls = import_class(class_path, object)
    if not (_takes(cls, "reset", goal="") and _takes(cls, "act", {})):
        raise OnavError(f"{class_path} needs the methods reset(goal) and act(observations).")
    return cls


class CustomAgent(EvaluatedAgent, Actor):
    """Any class with `reset(goal=NAME)` and `act(observations)`."""

    def __init__(
        self,
        class_path: str,
        options: Mapping[str, Any],
        protocol: Protocol,
        goal_table: dict[str, int],
    ) -> None:
        cls = agent_class(class_path)
        self.protocol, self._goal_table, suite = protocol, goal_table, sensors_of(protocol, {})
        modalities = {name: source.modality for name, source in protocol.frame_sources.items()}
        frames = [name for name, modality in modalities.items() if modality != "semantic"]
        if protocol.depth_camera:
            frames.remove(protocol.aligned_depth)
        self._actions = task_of(protocol).actions
        self._depths = {name for name in frames if modalities[name] == "depth"}
        readings = [name for name in suite.sensors if name != GOAL_TEXT]
        self._given, self.sensors = (*frames, *readings), suite.needs.union(frames)
        try:
            inspect.signature(cls).bind(**options)
        except TypeError as error:
            raise OnavError(f"{class_path}: {error}. Check --agent_options.") from None
        self._class_path, self._options = class_path, dict(options)
        # An option that names a file, such as weights, stands for what is in it.
        named = (value for value in options.values() if isinstance(value, str))
        files = [inspect.getfile(cls), *filter(os.path.isfile, named)]
        digest = fingerprint((class_path, options, [file_digest(Path(file)) for file in files]))
        self.record = PolicyRecord(name=class_path, fingerprint=digest, family=digest)
        nested = [text for text in strings_in(self._options) if os.path.isfile(text)]
        self.sources = code_sources(code_digests([cls]))
        if nested:
            self.sources["agent_options: a file that they name"] = fingerprint(
                [file_digest(Path(file)) for file in nested]
            )

    def prepare(self, devices: Devices) -> None:
        cls: Any = import_class(self._class_path, object)
        torch = sys.modules.get("torch")
        if devices.model is not None and torch and torch.cuda.is_available():
            torch.cuda.set_device(devices.model)
        self._agent, self.suite = cls(**self._options), sensors_of(self.protocol, {})

    def actors(self, overlap: bool) -> list[Actor]:
        return [self]

    def begin(self, lane: int, environment: Environment, seed: int) -> None:
        # The global generators are the only ones within reach.
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if "torch" in sys.modules:
            sys.modules["torch"].manual_seed(seed)
        self._goal, self._text = environment.episode.goal.name, environment.episode.goal.text
        self._agent.reset(goal=self._text or self._goal)

    def decide(self, observations: dict[int, Observation]) -> dict[int, Decision | None]:
        seen = observations[0]
        given: dict[str, Any] = {
            **{
                name: seen.frames[name][..., None] if name in self._depths else seen.frames[name]
                for name in self._given
            },
            "gps": np.array(seen.gps, np.float32),
            "compass": np.array([seen.compass], np.float32),
            HEIGHT: np.array([seen.height], np.float32),
        }
        listed = GoalNames(self._goal_table).spelling(self._goal)
        if listed in self._goal_table:
            given["objectgoal"] = np.array([self._goal_table[listed]], np.int64)
        if self._text:
            given["instruction"] = {"text": self._text}
        answer = self._agent.act(given)
        action = answer.get("action") if isinstance(answer, Mapping) else answer
        try:
            code = action_code(action.item() if hasattr(action, "item") else action)  # type: ignore[union-attr, arg-type]
        except (ValueError, TypeError, RuntimeError):
            code = -1
        if code not in self._actions:
            raise OnavError(
                f"{self.record.name}.act returned {answer!r}. Return {min(self._actions):d} to "
                f"{max(self._actions):d}, or an action's name."
            )
        return {0: Decision(code)}
