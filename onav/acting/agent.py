"""`onav.load_agent`: a trained policy as an agent that takes habitat-lab's observations."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from onav.acting.known_goals import ANY_OTHER_GOAL, KnownGoals, with_rows
from onav.acting.observations import (
    Observations,
    array_in,
    frame_in,
    instruction_in,
    number_in,
    odometry_in,
    reading_in,
    with_flat_gps,
)
from onav.acting.odometry import OdometryCheck
from onav.acting.options import acting_options
from onav.acting.runner import PolicyRunner
from onav.encoders.devices import tf32
from onav.encoders.perception import Perception
from onav.formats.hub import local_policy
from onav.policies.base import BasePolicy
from onav.policies.saved import SavedPolicy, load_policy
from onav.spec.acting_options import ActingOptions
from onav.spec.goal_names import NO_GOAL, GoalNames, distinct_goals
from onav.spec.motions import Velocity, Waypoints
from onav.spec.odometer import Odometer
from onav.spec.protocol import Protocol
from onav.spec.sensors import EXACT_ODOMETRY, Frames, Observation, Odometry
from onav.spec.streams import HEIGHT, POSE_STREAMS, as_stream, goal_streams
from onav.support.errors import OnavError, did_you_mean
from onav.support.fingerprints import stable_seed
from onav.support.limits import TEXT
from onav.support.process_state import public_function
from onav.support.trust import honours_trust_code
from onav.tasks.split import read_split
from onav.tasks.task import Task, in_words, sensors_of, task_of
from onav.tasks.vln import VLN


class _KnownTask(NamedTuple):
    """A task that the policy was trained on, with those of its streams that the policy reads."""

    task: Task
    streams: set[str]
    """The streams by which the task itself shows its goals."""
    texts: set[str]
    """The streams that hold the goal in words. In a task without text, that is the goal's name."""

    @property
    def own_texts(self) -> set[str]:
        return self.streams & self.texts


class Agent:
    """A trained policy that takes habitat-lab's observations. `load_agent` makes it.

    Its `goals` are the names of what it was trained to find, and its `observation_names` are what
    `act` must be given. One that reads text takes any goal, and one that knows several tasks needs
    only the goal's streams of the task at hand.

    Args:
        saved: The loaded policy.
        heuristics: The options by which it acts, or a function from the built policy to those.
        goal_table: A table from the names of goals to their ids.
        device: The device to compute on.
        seed: The seed of sampled actions, and of a head's noise.
        goal_vectors: A file with the vectors of further goals.
        cuda_graphs: Replay the policy's step as a CUDA graph.
        insist: Take goals that the policy does not know.
    """

    def __init__(
        self,
        saved: SavedPolicy,
        heuristics: ActingOptions | Callable[[BasePolicy], ActingOptions],
        goal_table: Mapping[str, int] | None,
        device: torch.device,
        seed: int,
        goal_vectors: str | Path | None = None,
        cuda_graphs: bool = False,
        insist: bool = False,
    ) -> None:
        self._inputs = saved.card.inputs
        self._allowed_actions = saved.card.allowed_actions
        self._goal_table = goal_table
        self._unchanging: Frames = {}
        self._seed = seed
        self._insists = insist
        self._episodes = 0
        self._has_begun = False
        self._goal: str | None = None

        self._known = KnownGoals(saved.card, saved.new_vectors(goal_vectors))
        self.goals = tuple(filter(self._is_trained_to_find, saved.card.goals))
        policy, pipeline = with_rows(saved, self._known.further_rows(insist), self._known.vectors)
        self._known.look_at(policy)
        self._rows = GoalNames(policy.spec.goals)
        if callable(heuristics):
            heuristics = heuristics(policy)
        perception = Perception.stored(self._inputs, saved.folder, only=pipeline.needs).to(device)
        self._runner = PolicyRunner(
            policy.to(device), perception, pipeline, heuristics, 1, OdometryCheck(), cuda_graphs
        )

        self._readings = perception.readings
        names = sorted(perception.frame_names, reverse=True)
        self._sources = {name: self._inputs.protocol.source_of(name) for name in names}
        self._tasks = [self._known_task(each) for each in self._inputs.protocols]
        self._text_names = {name for each in self._tasks for name in each.texts}
        observed = sorted({*pipeline.needs, *perception.frame_names} - self._text_names)
        if policy.reads_pose or pipeline.reads_pose:
            observed += POSE_STREAMS
        if saved.card.height == "required":
            observed.append(HEIGHT)
        self.observation_names = tuple(observed)

    def reset(self, goal: str | int | None = None) -> None:
        """Begin an episode.

        Args:
            goal: The goal's name in any spelling, its id, or an instruction. Without one, the first
                observation gives it: as `objectgoal`, as the `text` of `instruction`, or as the
                task's own point, image or text. With `no goal`, a policy that was trained with
                hidden goals explores.
        """
        self._episodes += 1
        self._goal = None if goal is None else self._goal_name(goal)
        self._has_begun = False

    def act(self, observations: Observations) -> int | Waypoints | Velocity:
        """Return the action: a number from 0 to 5, or as the head has it, waypoints or a velocity.

        Args:
            observations: A value for each of `observation_names`. Frames, `gps` and `compass` are
                as habitat-lab gives them, and a sensor's reading is as its stream declares. Without
                a pose, no action is masked. `gps.height` is metres above the start, and a `gps` of
                habitat-lab's three dimensions holds it already. The pose need not begin at zero.
        """
        if not self._has_begun:
            self._begin(observations)
        observations = with_flat_gps(observations)
        frames = self._frames(observations)
        gps, compass = self._odometry(observations)
        self._update_height(observations)
        observation = Observation(frames, gps, compass, self._height)
        with tf32(False):
            action: int | Waypoints | Velocity = self._runner.decide({0: observation})[0].action
        return action

    def _known_task(self, protocol: Protocol) -> _KnownTask:
        own = self._inputs.streams_of_task(protocol).intersection(self._readings)
        shown = sensors_of(protocol, {}, self._readings).streams
        texts = {name for name in goal_streams(shown, "text") if shown[name].kind == "text"}
        return _KnownTask(task_of(protocol), own, texts)

    def _begin(self, observations: Observations) -> None:
        goal = self._goal_in_words(observations)
        self._task = self._task_at_hand(observations)
        task = self._task.task
        if goal is None and self.goals == (NO_GOAL,):
            goal = NO_GOAL
        if goal in (None, task.goal_name):
            goal = self._stand_in_for_goal(observations)

        of_tasks = {name for each in self._tasks for name in each.streams}
        unasked = (of_tasks - self._task.streams) | self._text_names
        self._unchanging = {}
        explores = goal == NO_GOAL and NO_GOAL in self.goals
        if explores:
            unasked |= self._task.streams
            for name in self._task.streams:
                stream = self._readings[name]
                self._unchanging[name] = np.zeros(stream.shape, stream.dtype)
        self._asked = [name for name in self._readings if name not in unasked]
        for name in self._task.texts:
            words = goal.strip() if name in self._task.own_texts else in_words(goal)
            self._unchanging[name] = as_stream(words, self._readings[name], (), "The goal")

        if task.goal_name:  # A task that training held out is as unknown as any other goal.
            self._goal_name(task.goal_name)
        row = self._rows.spelling(goal if explores else task.goal_name or goal)
        if self._insists and row not in self._rows:
            row = ANY_OTHER_GOAL
        seed = stable_seed(self._seed, self._episodes)
        self._runner.reset(0, row, seed, self._allowed_actions(task.actions))
        self._height = 0.0
        self._odometer = Odometer()
        self._has_begun = True

    def _goal_in_words(self, observations: Observations) -> str | None:
        """Return what `reset` was given, or else the observations' category or instruction."""
        if self._goal is None and "objectgoal" in observations:
            self.reset(int(number_in(observations, "objectgoal")))
            return self._goal
        names_a_task = any(self._goal == t.task.goal_name for t in self._tasks if t.own_texts)
        awaits_text = self._goal in (None, VLN.goal_name) or names_a_task
        has_text = observations.get("instruction") is not None
        if awaits_text and has_text and self._known.takes_any_text:
            return instruction_in(observations) or None
        return self._goal

    def _stand_in_for_goal(self, observations: Observations) -> str:
        """Return a name for a goal that only the observations show, as a point, image or text."""
        own_texts = self._task.own_texts
        if all(observations.get(name) is not None for name in own_texts):
            if self._task.task.goal_name:
                return self._task.task.goal_name
            if own_texts and self._known.takes_any_text:
                return ANY_OTHER_GOAL
        raise OnavError("The agent has no goal. Call reset(goal=NAME) before act.")

    def _task_at_hand(self, observations: Observations) -> _KnownTask:
        """Return the task that `reset` named, or else the one whose goal the observations show."""
        tasks = self._tasks
        if self._goal is not None:
            named = [each for each in tasks if each.task.goal_name == self._goal]
            worded = [each for each in tasks if each.task.goal_name is None or each.own_texts]
            tasks = named or worded or tasks
        shown = [each for each in tasks if self._shows_goal(observations, each)]
        if len(shown) > 1:
            cures = " or ".join(f"reset({each.task.goal_name!r})" for each in shown)
            raise OnavError(f"The observations hold several tasks' goals. Begin with {cures}.")
        without_streams = [each for each in tasks if not each.streams]
        return (shown or without_streams or tasks)[0]

    def _shows_goal(self, observations: Observations, task: _KnownTask) -> bool:
        def is_given(name: str) -> bool:
            if name in task.texts:
                return any(observations.get(key) is not None for key in (name, "instruction"))
            if observations.get(name) is None:
                return False
            return bool(array_in(observations, name, self._readings[name].shape).any())

        return bool(task.streams) and all(map(is_given, task.streams))

    def _goal_name(self, goal: str | int) -> str:
        """Return the policy's own name for a goal, or refuse one that it cannot be sent to."""
        if not isinstance(goal, str):
            goal = self._name_of_id(goal)
        TEXT.check(len(goal), "The goal")
        if self._known.objection_to(goal) and not self._insists:
            problem = f"The policy was not trained to find {goal}."
            if not self._known.can_see(goal):
                problem = f"The policy's segmenter has no {goal}, so Routes cannot see it."
            on_offer = [*self.goals, *filter(self._known.can_see, self._known.vectors)]
            hint = did_you_mean(goal, on_offer)
            raise OnavError(f"{problem} {hint} To go on, give load_agent insist=True.")
        return self._known.spelling(goal)

    def _name_of_id(self, goal: int) -> str:
        if self._goal_table is None:
            raise OnavError(
                f"Goal {goal} means different things in different datasets. Give its name, or "
                "give load_agent a goal_table: the episode file, or its table of names to ids."
            )
        names = distinct_goals(name for name, number in self._goal_table.items() if number == goal)
        if len(names) != 1:
            raise OnavError(f"The goal table has {len(names)} names for the id {goal}.")
        return names[0]

    def _is_trained_to_find(self, goal: str) -> bool:
        return self._known.was_trained_on(goal) and self._known.can_see(goal)

    def _frames(self, observations: Observations) -> Frames:
        for name in self._task.own_texts:
            if observations.get(name) is not None:
                self._unchanging[name] = as_stream(
                    observations[name], self._readings[name], (), name
                )
        frames = dict(self._unchanging)
        for name in self._asked:
            frames[name] = reading_in(observations, name, self._readings[name])
        for name, source in self._sources.items():
            frames[name] = frame_in(observations, name, source)
        return frames

    def _odometry(self, observations: Observations) -> Odometry:
        if "gps" in self.observation_names:
            return odometry_in(observations, self._odometer)
        if all(observations.get(name) is not None for name in POSE_STREAMS):
            return odometry_in(observations, None)
        return (math.nan, math.nan), math.nan

    def _update_height(self, observations: Observations) -> None:
        """Note the height. A policy that never saw stairs keeps its last while it is told none."""
        if observations.get(HEIGHT) is not None:
            self._height = number_in(observations, HEIGHT)
        elif HEIGHT in self.observation_names:
            raise OnavError(
                f"The policy was trained on several floors, so it needs {HEIGHT}: the metres above "
                "the start. In habitat-lab, set the GPS sensor's dimensionality to 3."
            )


@public_function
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
    """Load a policy folder, a run or a checkpoint for acting.

    Args:
        path: A policy folder, a run, a checkpoint, an `hf://` name, or `furnished` or
            `furnished-transformer`, which ship with onav.
        goal_table: A table from names to ids, or the episode file that holds it. It is needed only
            for goals that are given as integers.
        device: The device to compute on, such as `cuda`.
        sample: Sample actions, and do not take the likeliest.
        temperature: The temperature of `sample`, by default 1. Below 1 is nearer to greedy.
        seed: The seed of sampled actions, and of a head's noise.
        mask_blocked: Never repeat a blocked action. By default this is on if blocked steps were
            removed from the training data.
        odometry_tolerance: A step that changes the pose by at most so many metres and radians is
            blocked.
        compress_frames: Pass frames through the lossy codec that the training data did.
        goal_vectors: A file with further goals, for a policy that was trained with such a file.
        cuda_graphs: Replay the policy's step as a CUDA graph, as in `Runtime`.
        insist: Take goals that the policy never learned, or that its `Routes` cannot see.
        agent_options: The options of the policy's own `choose_actions`, as {name: value}.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
    """
    saved = load_policy(local_policy(path, trust_code))
    goal_table = goal_table_of(goal_table, saved)
    options = partial(
        acting_options,
        saved.card,
        sample=bool(sample),
        temperature=temperature,
        mask_blocked=mask_blocked,
        odometry_tolerance=odometry_tolerance,
        compress_frames=compress_frames,
        agent_options=agent_options,
    )
    return Agent(
        saved, options, goal_table, torch.device(device), seed, goal_vectors, cuda_graphs, insist
    )


def goal_table_of(
    given: Mapping[str, int] | str | Path | None, saved: SavedPolicy
) -> Mapping[str, int] | None:
    """Return the table itself, or that of the episode file which is given."""
    if isinstance(given, str | Path):
        return read_split(Path(given), 1, None, saved.card.inputs.protocols).goal_table
    return given
