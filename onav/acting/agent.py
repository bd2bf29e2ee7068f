"""`onav.load_agent`: a trained policy as an agent that takes habitat-lab's observations."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from onav.acting.known_goals import ANY_OTHER_GOAL, KnownGoals, with_rows
from onav.acting.odometry import OdometryCheck
from onav.acting.options import acting_options
from onav.acting.runner import PolicyRunner
from onav.encoders.devices import tf32
from onav.encoders.perception import Perception
from onav.formats.hub import local_policy
from onav.policies.saved import SavedPolicy, load_policy
from onav.spec.acting_options import ActingOptions
from onav.spec.goal_names import GoalNames, distinct_goals
from onav.spec.sensors import EXACT_ODOMETRY, Frames, Observation, Odometry
from onav.spec.streams import GOAL_TEXT, HEIGHT, POSE_STREAMS, as_stream
from onav.support.errors import OnavError, did_you_mean
from onav.support.fingerprints import stable_seed
from onav.support.limits import TEXT
from onav.support.process_state import restores_process_state
from onav.support.trust import honours_trust_code
from onav.tasks.split import read_split
from onav.tasks.task import Task, in_words, task_of
from onav.tasks.vln import VLN


class _KnownTask(NamedTuple):
    task: Task
    streams: set[str]
    """Of its goals, as far as the policy reads them."""


class Agent:
    """A trained policy that takes habitat-lab's observations. `load_agent` makes it.

    Its `goals` are the names of what it was trained to find, and its `observation_names` are what
    `act` must be given. One that reads text takes any goal, and one that knows several tasks needs
    only the goal's streams of the task at hand.

    Args:
        saved: The loaded policy.
        heuristics: How its logits become actions.
        goal_table: From names to ids.
        device: Where it computes.
        seed: For sampled actions.
        goal_vectors: A file with those of further goals.
        cuda_graphs: Whether its step is replayed as a CUDA graph.
        insist: Whether it takes goals that it does not know.
    """

    def __init__(
        self,
        saved: SavedPolicy,
        heuristics: ActingOptions,
        goal_table: Mapping[str, int] | None,
        device: torch.device,
        seed: int,
        goal_vectors: str | Path | None = None,
        cuda_graphs: bool = False,
        insist: bool = False,
    ) -> None:
        self._inputs = saved.card.inputs
        self._goal_table = goal_table
        self._seed = seed
        self._insists = insist
        self._known = KnownGoals(saved.card, saved.new_vectors(goal_vectors))
        self.goals = tuple(filter(self._is_trained_to_find, saved.card.goals))
        policy, pipeline = with_rows(saved, self._known.further_rows(insist), self._known.vectors)
        policy = policy.to(device)
        self._rows = GoalNames(policy.spec.goals)
        self._takes_any_goal = self._known.takes_any_text
        reads_pose = policy.reads_pose or pipeline.reads_pose
        perception = Perception.stored(self._inputs, saved.folder, only=pipeline.needs).to(device)
        observed = sorted({*pipeline.needs, *perception.frame_names} - {GOAL_TEXT})
        self.observation_names = (*observed, *(POSE_STREAMS if reads_pose else ()))
        if saved.card.height == "required":
            self.observation_names += (HEIGHT,)
        self._tasks = [
            _KnownTask(task_of(each), self._inputs.streams_of_task(each) & set(pipeline.needs))
            for each in self._inputs.protocols
        ]
        self._readings = perception.readings
        self._sources = {
            name: self._inputs.protocol.source_of(name) for name in perception.frame_names
        }
        self._runner = PolicyRunner(
            policy, perception, pipeline, heuristics, 1, OdometryCheck(), cuda_graphs
        )
        self._episodes, self._has_begun = 0, False
        self._goal: str | None = None

    def reset(self, goal: str | int | None = None) -> None:
        """Begin an episode.

        Args:
            goal: Its name in any spelling, its id, or an instruction. Without one, the first
                observation gives it: as `objectgoal`, as the `text` of `instruction`, or as a point
                or an image.
        """
        self._episodes += 1
        self._goal, self._has_begun = None if goal is None else self._goal_name(goal), False

    def act(self, observations: Mapping[str, Any]) -> int:
        """The action, 0 to 5.

        Args:
            observations: Those in `observation_names`. Frames, `gps` and `compass` are as
                habitat-lab gives them, and a sensor's reading is as its stream declares. Without a
                pose, no action is masked. `gps.height` is metres above the start, and a `gps` of
                habitat-lab's three dimensions holds it already.
        """
        if not self._has_begun:
            self._begin(observations)
        observations = _with_flat_gps(observations)
        frames = self._frames(observations)
        gps, compass = self._odometry(observations)
        self._update_height(observations)
        observation = Observation(frames, gps, compass, self._height)
        with tf32(False):
            return self._runner.decide({0: observation})[0].action

    def _begin(self, observations: Mapping[str, Any]) -> None:
        goal = self._goal_in_words(observations)
        task, shown = self._task_at_hand(observations)
        follows_instructions = GOAL_TEXT in shown
        if goal in (None, task.goal_name):  # A task's name will do for a point or an image.
            goal = None if follows_instructions else task.goal_name
        if goal is None:
            raise OnavError("The agent has no goal. Call reset(goal=NAME) before act.")
        unasked = {name for each in self._tasks for name in each.streams} - shown | {GOAL_TEXT}
        self._asked = {name: s for name, s in self._readings.items() if name not in unasked}
        self._text = {}
        if stream := self._readings.get(GOAL_TEXT):
            words = goal.strip() if follows_instructions else in_words(goal)
            self._text[GOAL_TEXT] = as_stream(words, stream, (), "The goal")
        if task.goal_name:  # A task that training held out is as unknown as any other goal.
            self._goal_name(task.goal_name)
        name = self._rows.spelling(task.goal_name or goal)
        if self._insists and name not in self._rows:
            name = ANY_OTHER_GOAL
        self._runner.reset(0, name, stable_seed(self._seed, self._episodes), task.actions)
        self._height = 0.0
        self._has_begun = True

    def _goal_in_words(self, observations: Mapping[str, Any]) -> str | None:
        """What `reset` was given, or else the category or the instruction in the observations."""
        instruction = observations.get("instruction")
        if self._goal is None and "objectgoal" in observations:
            self.reset(int(_array(observations, "objectgoal", (1,))[0]))
        elif (
            self._goal in (None, VLN.goal_name) and instruction is not None and self._takes_any_goal
        ):
            text = instruction.get("text") if isinstance(instruction, Mapping) else instruction
            if not isinstance(text, str):
                raise OnavError("Give the instruction as text: its token ids are another model's.")
            TEXT.check(len(text), "The instruction")
            return text or None
        return self._goal

    def _task_at_hand(self, observations: Mapping[str, Any]) -> _KnownTask:
        """The one that `reset` named, or else the one whose goal the observations show."""

        def is_given(name: str) -> bool:
            if name == GOAL_TEXT:
                return observations.get("instruction") is not None
            is_there = observations.get(name) is not None
            return is_there and bool(_array(observations, name, self._readings[name].shape).any())

        tasks = self._tasks
        if self._goal is not None:
            worded = [t for t in tasks if t.task.goal_name is None or GOAL_TEXT in t.streams]
            tasks = [t for t in tasks if t.task.goal_name == self._goal] or worded or tasks
        shown = [each for each in tasks if each.streams and all(map(is_given, each.streams))]
        if len(shown) > 1:
            cures = " or ".join(f"reset({each.task.goal_name!r})" for each in shown)
            raise OnavError(f"The observations hold several tasks' goals. Begin with {cures}.")
        return (shown or [each for each in tasks if not each.streams] or tasks)[0]

    def _goal_name(self, goal: str | int) -> str:
        if not isinstance(goal, str):
            if self._goal_table is None:
                raise OnavError(
                    f"Goal {goal} means different things in different datasets. Give its name, or "
                    "give load_agent a goal_table: the episode file, or its table of names to ids."
                )
            table = self._goal_table.items()
            names = distinct_goals(name for name, number in table if number == goal)
            if len(names) != 1:
                raise OnavError(f"The goal table has {len(names)} names for the id {goal}.")
            goal = names[0]
        TEXT.check(len(goal), "The goal")
        if self._known.objection_to(goal) and not self._insists:
            problem = f"The policy was not trained to find {goal}."
            if not self._known.can_see(goal):
                problem = f"The policy's segmenter has no {goal}, so Routes cannot see it."
            hint = did_you_mean(goal, self._goals_on_offer())
            raise OnavError(f"{problem} {hint} To go on, give load_agent insist=True.")
        return self._known.spelling(goal)

    def _is_trained_to_find(self, goal: str) -> bool:
        return self._known.was_trained_on(goal) and self._known.can_see(goal)

    def _goals_on_offer(self) -> list[str]:
        return [*self.goals, *filter(self._known.can_see, self._known.vectors)]

    def _odometry(self, observations: Mapping[str, Any]) -> Odometry:
        is_given = all(observations.get(name) is not None for name in ("gps", "compass"))
        if not (is_given or "gps" in self.observation_names):
            return (math.nan, math.nan), math.nan
        forward, right = _array(observations, "gps", (2,)).tolist()
        return (forward, right), float(_array(observations, "compass", (1,))[0])

    def _update_height(self, observations: Mapping[str, Any]) -> None:
        """A policy that never saw stairs stays at its last height while it is told none."""
        if observations.get(HEIGHT) is not None:
            self._height = float(_array(observations, HEIGHT, (1,))[0])
        elif HEIGHT in self.observation_names:
            raise OnavError(
                f"The policy was trained on several floors, so it needs {HEIGHT}: the metres above "
                "the start. In habitat-lab, set the GPS sensor's dimensionality to 3."
            )

    def _frames(self, observations: Mapping[str, Any]) -> Frames:
        frames = self._text | {
            name: as_stream(_array(observations, name, stream.shape), stream, (), name)
            for name, stream in self._asked.items()
        }
        for name, (_, camera, modality) in sorted(self._sources.items(), reverse=True):
            if modality == "rgb":
                frames[name] = _array(observations, name, (camera.height, camera.width, 3))
                if frames[name].dtype != np.uint8:
                    raise OnavError(f"{name} must be uint8, not {frames[name].dtype}.")
            else:
                depth = _array(observations, name, (camera.height, camera.width, 1))[..., 0]
                if depth.min() < 0 or depth.max() > 1:
                    raise OnavError(
                        f"{name} must be clipped to {camera.min_depth} to {camera.max_depth} m and "
                        f"scaled to 0 to 1, but it runs from {depth.min():g} to {depth.max():g}."
                    )
                frames[name] = depth.astype(np.float32, copy=False)
        return frames


def _with_flat_gps(observations: Mapping[str, Any]) -> Mapping[str, Any]:
    """habitat-lab's GPS of three dimensions is right, up and back, and not forward and right."""
    if np.shape(observations.get("gps", ())) != (3,):
        return observations
    right, up, back = _array(observations, "gps", (3,)).tolist()
    return {**observations, "gps": [-back, right], HEIGHT: up}


def _array(observations: Mapping[str, Any], name: str, shape: tuple[int, ...]) -> np.ndarray:
    if observations.get(name) is None:
        given = ", ".join(key for key, value in observations.items() if value is not None)
        raise OnavError(f"The policy reads {name}, and the observations have only {given}.")
    array = np.asarray(observations[name])
    array = array[..., None] if (*array.shape, 1) == shape else array
    if array.shape != shape:
        raise OnavError(f"The policy was trained on {name} of shape {shape}, not {array.shape}.")
    if array.dtype.kind not in "biu" and not np.isfinite(array).all():
        raise OnavError(f"{name} holds values that are not finite.")
    return array


@restores_process_state
@honours_trust_code
def load_agent(
    path: str | Path,
    *,
    goal_table: Mapping[str, int] | str | Path | None = None,
    device: str = "cpu",
    sample: bool = False,
    temperature: float | None = None,
    seed: int = 0,
    mask_blocked: bool | None = None,
    odometry_tolerance: float = EXACT_ODOMETRY,
    compress_frames: bool = True,
    goal_vectors: str | Path | None = None,
    cuda_graphs: bool = False,
    insist: bool = False,
    agent_options: Mapping[str, Any] | None = None,
    trust_code: bool = False,
) -> Agent:
    """Load a policy folder, run folder or checkpoint for acting.

    Args:
        path: A policy folder, a run, a checkpoint, an `hf://` name, or `furnished`, which ships
            with onav.
        goal_table: From names to ids, or the episode file that holds it. It is needed only for
            goals that are given as integers.
        device: Such as `cuda`.
        sample: Whether to sample actions, and not take the likeliest.
        temperature: With `sample`, below 1 is nearer to greedy. By default 1.
        seed: For sampled actions.
        mask_blocked: Whether a blocked action is never repeated. By default, if blocked steps were
            removed from the training data.
        odometry_tolerance: A step that changes the pose by at most so many metres and radians is
            blocked.
        compress_frames: Whether frames pass through the lossy codec that the training data did.
        goal_vectors: For a policy that was trained with such a file, one with further goals.
        cuda_graphs: Replay the policy's step as a CUDA graph, as in `Runtime`.
        insist: Take goals that the policy never learned, or that its `Routes` cannot see.
        agent_options: The options of the policy's own `choose_actions`, as {name: value}.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
    """
    saved = load_policy(local_policy(path, trust_code))
    goal_table = goal_table_of(goal_table, saved)
    heuristics = acting_options(
        saved.card,
        saved.build(),
        sample=sample,
        temperature=temperature,
        mask_blocked=mask_blocked,
        odometry_tolerance=odometry_tolerance,
        compress_frames=compress_frames,
        agent_options=agent_options,
    )
    return Agent(
        saved, heuristics, goal_table, torch.device(device), seed, goal_vectors, cuda_graphs, insist
    )


def goal_table_of(
    given: Mapping[str, int] | str | Path | None, saved: SavedPolicy
) -> Mapping[str, int] | None:
    if isinstance(given, str | Path):
        return read_split(Path(given), 1, None, saved.card.inputs.protocols).goal_table
    return given
