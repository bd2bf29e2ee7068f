"""Runs the policy that `onav export` wrote beside this file.

It needs Python 3.9 or later, NumPy and onnxruntime. It also needs Pillow if it resizes frames, and
simplejpeg if the policy was trained on JPEG files. habitat-lab's Benchmark takes it as it is.

    agent = Agent()
    agent.reset("bed")
    action = agent.act({"rgb": rgb, "depth": depth, "gps": gps, "compass": compass})
"""

from __future__ import annotations

import hashlib
import json
import math
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

# An exported agent has the code of these modules here, and imports nothing of onav.
from onav.spec.motions import Velocity, Waypoints, as_previous_action, motion_in
from onav.spec.odometer import Odometer, check_point_goal
from onav.support.frame_operations import digest_of_pixels, prepare

ACTIONS = ("STOP", "MOVE_FORWARD", "TURN_LEFT", "TURN_RIGHT", "LOOK_UP", "LOOK_DOWN")
_MOTIONS = [1, 2, 3]
_OTHERS = [0, 4, 5]
_POSE = {"gps": {"shape": [2], "dtype": "float64"}, "compass": {"shape": [1], "dtype": "float64"}}
_HEIGHT = "gps.height"
_NO_GOAL = "no goal"
_POINT = "pointgoal_with_gps_compass"
_LAYOUTS = {**_POSE, _HEIGHT: {"shape": [1], "dtype": "float32"}}


def _goal_key(name: str) -> str:
    """Return a name without its case, spaces, underscores, hyphens and invisible marks."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    unspaced = "".join(folded.split())
    return "".join(c for c in unspaced if unicodedata.category(c) not in ("Pc", "Pd", "Cf"))


class Agent:
    """Prepares observations, runs the graph, keeps its memory, and chooses actions.

    Args:
        folder: The folder with policy.onnx and agent.json.
        providers: The devices that onnxruntime may use.
        threads: The number of threads. With 0, every core is used.
        **changes: New values for any of the `acting` settings in agent.json.
    """

    def __init__(
        self,
        folder: str | Path = Path(__file__).parent,
        providers: Sequence[str] = ("CPUExecutionProvider",),
        threads: int = 0,
        **changes: Any,
    ) -> None:
        self.card = json.loads(Path(folder, "agent.json").read_bytes())
        self.acting = {**self.card["acting"], **changes}
        self._proposal = self.card.get("proposal", {"output": "logits"})
        self._has_logits = self._proposal["output"] == "logits"
        self._check_settings(changes)
        self._check_libraries()

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        if self.card.get("height") == "optional":
            options.log_severity_level = 3  # onnxruntime warns of any input that has a default.
        graph = str(Path(folder, "policy.onnx"))
        self._session = onnxruntime.InferenceSession(graph, options, providers=list(providers))

        self._episodes = 0
        self._step = 0
        self._goal: int | None = None
        self._has_moved = False
        self._has_looked = True
        self._is_frozen = False
        self._ahead: list[np.ndarray] = []
        self._odometer = Odometer()
        self._hidden_goal: dict[str, np.ndarray] = {}
        self._proposed: np.ndarray = np.zeros(())
        self.logits: np.ndarray = np.zeros(len(ACTIONS))

    def _check_settings(self, changes: Mapping[str, Any]) -> None:
        unknown = changes.keys() - self.card["acting"].keys()
        if unknown:
            raise TypeError(f"{min(unknown)} is not one of {', '.join(self.card['acting'])}.")
        if not (self.acting["temperature"] > 0 and self.acting["odometry_tolerance"] >= 0):
            raise ValueError("temperature must be above 0, and odometry_tolerance at least 0.")
        if changes.get("temperature", 1) != 1 and not self.acting["sample"]:
            raise ValueError("A temperature applies to sampled actions only: add sample=True.")
        if not self._has_logits and (self.acting["sample"] or self.acting["mask_blocked"]):
            raise ValueError("This policy gives no logits, so it can neither sample nor mask.")

    def _check_libraries(self) -> None:
        """Warn if the installed libraries make other pixels than those of the exporting machine."""
        for name, graph_input in self.card.get("graph_inputs", {}).items():
            observation = graph_input["observation"]
            blank = np.zeros(**self.card["observations"][observation])
            digest = digest_of_pixels(self._as_frame(observation, blank), graph_input["operations"])
            if digest != graph_input["digest"]:
                pins = " ".join(map("==".join, self.card["libraries"].items()))
                warnings.warn(
                    f"The libraries here give {name} other pixels than those that the policy was "
                    f"exported with, so its actions may differ. For the same: pip install {pins}",
                    stacklevel=3,
                )

    def reset(self, goal: str | int | None = None) -> None:
        """Begin an episode. Without a goal's name or id, the first `objectgoal` gives it."""
        self._goal = None if goal is None else self._row_of(goal)
        self._episodes += 1
        self._step = 0

    def act(self, observations: Mapping[str, Any]) -> int | Waypoints | Velocity:
        """Return a position in ACTIONS, or else waypoints or a velocity if the policy gives those.

        Frames, `gps` and `compass` are as habitat-lab has them. The pose need not begin at zero.
        """
        if self._step == 0:
            self._begin(observations)
        if np.shape(observations.get("gps", ())) == (3,):
            right, up, back = observations["gps"]  # These are habitat-lab's three dimensions.
            observations = {**observations, "gps": [-back, right], _HEIGHT: up}
        observations = {**observations, **self._hidden_goal}
        seen = {name: self._read(observations, name) for name in self.card["observations"]}
        if _POINT in seen:
            check_point_goal(*seen[_POINT].tolist())
        if "height" in self.card:
            self._update_height(observations)
        pose = np.full(3, np.nan)
        if self.card["reads_pose"] or all(observations.get(name) is not None for name in _POSE):
            pose = np.concatenate([self._read(observations, name) for name in _POSE])
        if self.card["reads_pose"]:
            pose = np.array(self._odometer.from_start(*pose.tolist()))

        self._update_proposal(seen, pose)
        self._last_pose = pose
        if self._proposal["output"] in ("logits", "actions"):
            self._last_action = self._choose()
            return self._last_action
        motion = motion_in(self._proposal["output"], self._proposed)
        protocol = self.card["protocol"]
        turn = math.radians(protocol["turn_degrees"])
        self._last_action = as_previous_action(motion, protocol["forward_step"], turn)
        return motion

    def _update_proposal(self, seen: dict[str, np.ndarray], pose: np.ndarray) -> None:
        has_looked = self._has_looked
        self._has_looked = not self._stays_in_chunk(pose)
        is_masked = self.acting["mask_blocked"]
        if not self._has_looked:
            self._take_next_of_proposal()
        # The policy never saw a blocked step in training, so it is not shown one.
        elif not (is_masked and has_looked and self._mask_if_blocked(pose)):
            self._advance(seen, pose)
            if is_masked and not has_looked and self._was_blocked(pose):
                self.logits[self._last_action] = -np.inf
                self._ahead = []

    def _stays_in_chunk(self, pose: np.ndarray) -> bool:
        """Return True if the policy is spared this step. It looks when blocked, and before STOP."""
        if not (self._proposal.get("skips_steps") and self._ahead):
            return False
        if self._has_logits:
            would_stop = self._ahead[0].argmax() == 0
            self._ahead[0][0] = -np.inf
        else:
            would_stop = self._ahead[0] == 0
        if would_stop or self._was_blocked(pose):
            self._ahead = []
        return bool(self._ahead)

    def _choose(self) -> int:
        if not self._has_logits:
            return int(self._proposed)
        odds = np.exp((self.logits - self.logits.max()) / self.acting["temperature"])
        if self.acting["sample"]:
            return int(self._random.choice(len(odds), p=odds / odds.sum()))
        return int(odds.argmax())

    def _begin(self, observations: Mapping[str, Any]) -> None:
        if self._goal is None and self.card["task_goal"]:
            self._goal = self._row_of(self.card["task_goal"])
        elif self._goal is None and self.card["goals"] == [_NO_GOAL]:
            self._goal = 0
        elif self._goal is None and "objectgoal" in observations:
            self.reset(int(np.ravel(observations["objectgoal"])[0]))
        elif self._goal is None:
            raise ValueError("The agent has no goal. Call reset(goal=NAME) before act.")
        key = f"[{self.acting['seed']},{self._episodes}]".encode()
        self._random = np.random.default_rng(int(hashlib.sha256(key).hexdigest()[:16], 16) >> 1)
        self._memory = {name: np.zeros(**layout) for name, layout in self.card["memory"].items()}
        self._last_action = -1
        self._last_pose = np.full(3, np.nan)
        self._ahead = []
        self._height: np.ndarray = np.zeros(1, np.float32)
        self._odometer = Odometer()
        self._hidden_goal = {}
        if self.card["goals"][self._goal] == _NO_GOAL:
            layouts = self.card["observations"]
            for name in layouts.keys() & {_POINT, "imagegoal"}:
                self._hidden_goal[name] = np.zeros(**layouts[name])

    def _update_height(self, observations: Mapping[str, Any]) -> None:
        """Note the height. A policy that never saw stairs keeps the last while it is told none."""
        if observations.get(_HEIGHT) is not None:
            self._height = self._read(observations, _HEIGHT)
        elif self.card["height"] == "required":
            raise ValueError(
                f"The policy was trained on several floors, so it needs {_HEIGHT}: the metres "
                "above the start. In habitat-lab, set the GPS sensor's dimensionality to 3."
            )

    def _row_of(self, goal: str | int) -> int:
        if not isinstance(goal, str):
            table = (self.acting["goal_table"] or {}).items()
            names = {_goal_key(name): name for name, number in table if number == goal}
            if len(names) != 1:
                raise ValueError(f"Give goal {goal} by its name, or give a goal_table that has it.")
            (goal,) = names.values()
        goals = self.card["goals"]
        known = [name for name in goals if name not in self.card.get("unknown_goals", ())]
        alike = [name for name in known if _goal_key(name) == _goal_key(goal)]
        if goal in alike:
            return int(goals.index(goal))
        if alike:
            return int(goals.index(alike[0]))
        if "any_other_goal" in self.card:
            return int(self.card["any_other_goal"])
        raise ValueError(f"The policy finds {', '.join(known)}, and not {goal}.")

    def _read(self, observations: Mapping[str, Any], name: str) -> np.ndarray:
        layout: Any = _LAYOUTS.get(name) or self.card["observations"][name]
        if observations.get(name) is None:
            raise ValueError(f"The policy reads {name}, which is not among the observations.")
        array = np.asarray(observations[name])
        shape = tuple(layout["shape"])
        if shape not in (array.shape, (*array.shape, 1)):
            raise ValueError(f"{name} must have the shape {shape}, not {array.shape}.")
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError(f"{name} holds values that are not finite.")
        modality = self.card["frames"].get(name)
        if modality == "rgb" and array.dtype != np.uint8:
            raise ValueError(f"{name} must be uint8, not {array.dtype}.")
        if modality == "depth" and not 0 <= array.min() <= array.max() <= 1:
            raise ValueError(f"{name} must be clipped to its camera's range and scaled to 0 to 1.")
        return array.reshape(shape).astype(layout["dtype"], copy=False)

    def _as_frame(self, name: str, observation: np.ndarray) -> np.ndarray:
        """Return an observation as the operations take it, which is depth without a channel."""
        if self.card["frames"].get(name, "rgb") == "rgb":
            return observation
        return observation[..., 0]

    def _prepared(self, seen: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the graph's inputs. A card that lists none has a graph that takes observations."""
        if "graph_inputs" not in self.card:
            return seen
        inputs = {}
        for name, graph_input in self.card["graph_inputs"].items():
            observation = graph_input["observation"]
            frames = self._as_frame(observation, seen[observation])[None]
            inputs[name] = prepare(frames, graph_input["operations"]).reshape(graph_input["shape"])
        return inputs

    def _advance(self, seen: dict[str, np.ndarray], pose: np.ndarray) -> None:
        if self._step == self.card["most_steps"]:
            raise ValueError(f"This policy remembers {self._step} steps. Start a new episode.")
        counts = {"goal": self._goal, "last_action": self._last_action, "step": self._step}
        inputs = {name: np.array([count], np.int64) for name, count in counts.items()}
        inputs["gps"] = pose[:2].astype(np.float32)
        inputs["compass"] = pose[2:].astype(np.float32)
        if "height" in self.card:
            inputs[_HEIGHT] = self._height
        if "noise" in self.card:
            inputs["acting.noise"] = self._random.standard_normal(self.card["noise"], np.float32)
        proposal, *memory = self._session.run(None, self._prepared(seen) | inputs | self._memory)
        self._memory = dict(zip(self._memory, memory))
        self._step += 1
        if not self._ahead:  # A proposal for several steps is followed to its end.
            self._ahead = list(self._allowed(proposal))
        self._take_next_of_proposal()

    def _take_next_of_proposal(self) -> None:
        self._proposed = self._ahead.pop(0)
        if self._has_logits:
            self.logits = self._proposed

    def _allowed(self, proposal: np.ndarray) -> np.ndarray:
        """Return logits [K, 6] without forbidden actions, allowed actions [K], or one motion."""
        forbidden = self.card["forbidden_actions"]
        kind = self._proposal["output"]
        if kind == "actions":
            allowed = [action for action in range(len(ACTIONS)) if action not in forbidden]
            if not np.isin(proposal, allowed).all():
                raise ValueError(f"The policy proposed {proposal}. The task has {allowed}.")
            return proposal
        if not np.isfinite(proposal).all():
            raise ValueError(f"The policy's {kind} are not finite. Check its inputs.")
        if kind != "logits":
            return proposal[None].astype(np.float64)
        logits = proposal.reshape(-1, len(ACTIONS)).astype(np.float64)
        logits[:, forbidden] = -np.inf
        return logits

    def _was_blocked(self, pose: np.ndarray) -> bool:
        forward, right, turn = pose - self._last_pose
        changes = (math.hypot(forward, right), abs(math.remainder(turn, math.tau)))
        is_unchanged = all(change <= self.acting["odometry_tolerance"] for change in changes)
        return is_unchanged and self._last_action in _MOTIONS

    def _mask_if_blocked(self, pose: np.ndarray) -> bool:
        """Return True if the last motion was blocked. Odometry that never changes masks nothing."""
        if self._last_action not in _MOTIONS:
            return False
        if not self._was_blocked(pose):
            self._has_moved = True
            self._is_frozen = False
            return False
        self.logits[self._last_action] = -np.inf
        self._ahead = []
        if np.isinf(self.logits[_MOTIONS]).all():
            self._is_frozen = True
            warnings.warn("gps and compass do not change, so no action is masked.", stacklevel=3)
        elif not self._has_moved or ACTIONS[self._last_action] != "MOVE_FORWARD":
            self.logits[_OTHERS] = -np.inf  # Force another motion, to see if the pose changes.
        return not self._is_frozen
