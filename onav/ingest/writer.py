"""`onav.DemonstrationWriter`, which packs the arrays that a robot recorded."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from onav.encoders.devices import device_of
from onav.formats.inputs import Inputs
from onav.formats.manifest import complete_dataset
from onav.formats.shards import Sample
from onav.ingest.assumed_protocol import Size
from onav.ingest.encoding import Encoding, SampleBuilder, inference, joined
from onav.ingest.journal import Journal
from onav.ingest.logged_motion import Motion, checked_motion
from onav.ingest.recording_checks import check_camera_runs, check_heights, known_poses
from onav.ingest.rendering import reads_instances
from onav.ingest.robot_log import RobotLog, checked_frames, checked_streams
from onav.ingest.rules import LeftOut, require_own_end, steps_to_keep
from onav.ingest.template import Recorded, Template, template_of
from onav.jobs.outputs import JOB_FILE, Output, code_sources
from onav.policies.losses.chosen import build_losses, recorded_losses, stored_targets
from onav.policies.losses.loss import Loss
from onav.policies.policy import WITHOUT_POSE
from onav.spec.actions import NO_MOTION
from onav.spec.data_spec import DataSpec
from onav.spec.goal_names import NO_GOAL
from onav.spec.recipe import PackingRules, Recipe
from onav.spec.sensors import EXACT_ODOMETRY, SensorSuite
from onav.spec.streams import Arrays, goal_streams
from onav.support.components import Component
from onav.support.errors import OnavError, log
from onav.support.files import locked
from onav.support.json_files import read_json
from onav.support.process_state import public_function
from onav.support.trust import honours_trust_code
from onav.tasks.task import in_words, task_of
from onav.tasks.vln import VLN


class DemonstrationWriter:
    """Writes a packed dataset from arrays. It is complete once the `with` block ends without error.

    After an error or a kill every accepted demonstration is kept, and another writer continues.

    Args:
        out: The dataset's folder.
        like: A recipe or a policy, whose encoders, sensors, protocol and rules for blocked steps
            and overlong demonstrations are used. With `frames`, the first demonstration decides the
            frames' size, whether there is depth, and whether goals are instructions.
        odometry_tolerance: A step that changes the pose by at most so many metres and radians is
            blocked.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
    """

    @public_function
    @honours_trust_code
    def __init__(
        self,
        out: str | Path,
        *,
        like: str | Path,
        odometry_tolerance: float = EXACT_ODOMETRY,
        trust_code: bool = False,
    ) -> None:
        self._output = Output(out, "DemonstrationWriter", [like])
        self._out = self._output.folder
        self._tolerance = odometry_tolerance
        self._like = like
        self._recorded: Recorded | None = None
        self._held: ExitStack | None = None
        self._take(template_of(like, self._out))

    def _take(self, template: Template) -> None:
        self._template = template
        self._perception = template.perception
        self._protocol = template.protocol
        card = template.card
        recipe = template.recipe
        if card.inputs.further_protocols:
            raise OnavError(
                f"{self._like} knows several tasks. Give `like` a recipe for one of them."
            )
        self._task = task_of(self._protocol)
        self._inputs = msgspec.structs.replace(card.inputs, assumed=False)
        self._suite = self._inputs.sensor_suite()
        self._rules = PackingRules(
            blocked_steps="drop" if self._inputs.blocked_steps_removed else "keep",
            overlong=recipe.packing.overlong if recipe else "keep",
        )
        self._losses: dict[str, Loss] = {}
        self._about_losses: dict[str, dict[str, Component]] = {}
        self._loss_code: dict[str, str] = {}
        if recipe:
            self._choose_losses(recipe)
        self._targets = stored_targets(self._losses)
        self._perception.to(device_of(0))

    def _fit_to(self, recorded: Recorded) -> None:
        if self._template.is_open and recorded != self._recorded:
            self._take(template_of(self._like, self._out, recorded))
            self._recorded = recorded

    def _choose_losses(self, recipe: Recipe) -> None:
        """Take those of the recipe's losses whose targets need no annotations."""
        spec = DataSpec(self._protocol, self._inputs.streams)
        for name, loss in build_losses(recipe, spec).items():
            if reads_instances(loss.needs):
                weight = f"losses.{name}.weight" if name in recipe.losses else f"auxiliary.{name}"
                log.warning(f"Recordings have no annotations. Train with --{weight} 0.")
            else:
                self._losses[name] = loss
        own, self._loss_code = recorded_losses(recipe)
        taken = {name: component for name, component in own.items() if name in self._losses}
        if taken:
            self._about_losses = {"losses": taken}

    def __enter__(self) -> "DemonstrationWriter":
        with ExitStack() as stack:
            lock = self._out / ".locks" / "writer"
            stack.enter_context(locked(lock, f"{self._out} is being written."))
            self._journal = Journal(self._out)
            if self._journal.is_closed:
                raise OnavError(f"{self._out} already holds a dataset. Choose another folder.")
            if self._template.is_open and self.count:
                begun = read_json(self._out / JOB_FILE, dict)["inputs"]
                self._fit_to(Recorded.stored_as(msgspec.convert(begun, Inputs)))
            self._claim()
            self._output.remove_drafts()
            self._perception.save_weights(self._out)
            if self.count:
                log.warning(f"Continuing {self._out}, which holds {self.count} demonstration(s).")
            self._held = stack.pop_all()
        return self

    def _claim(self) -> None:
        settings = {
            "inputs": self._inputs,
            "targets": self._targets,
            "odometry_tolerance": self._tolerance,
            **self._about_losses,
        }
        sources = code_sources(self._inputs.code() | self._loss_code)
        sources["packing.overlong"] = self._rules.overlong
        self._output.claim(settings, sources, starts_anew=self._output.is_blank)

    @property
    def count(self) -> int:
        """The demonstrations so far, with those of the writers that this one continues."""
        return len(self._journal)

    def add(
        self,
        *,
        goal: str = NO_GOAL,
        instruction: str | None = None,
        actions: Sequence[int | str] | np.ndarray | None = None,
        labels: Sequence[int | str] | np.ndarray | None = None,
        poses: ArrayLike | None = None,
        heights: ArrayLike | None = None,
        seconds: ArrayLike | None = None,
        rgb: ArrayLike | None = None,
        depth: ArrayLike | None = None,
        scene: str = "recording",
        episode_id: str | None = None,
        streams: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        """Add a demonstration of T steps. Row t of each array is from before action t.

        A demonstration that is refused leaves the writer usable.

        Args:
            goal: The name of its category. For a point or an image, which is among `streams`, any
                name. Without one, training can draw goals in `hindsight`.
            instruction: The text that it follows, in place of a `goal`.
            actions: What was done: T names or numbers, or else velocities [T, 2], in metres a
                second ahead and radians a second to the left. Without discrete actions, only
                waypoints and velocities can be learned, and a demonstration with a goal ends where
                it should stop.
            labels: T names or numbers: what should have been done, and is learned. By default, the
                actions.
            poses: [T, 3] in any fixed frame with z up, as in ROS: x and y in metres, and yaw in
                radians, anticlockwise from x. They may be left out if the policy reads no pose.
            heights: [T], the z of those poses in metres. Without them, it keeps to one floor.
            seconds: The time from one frame to the next, or T such times, for `VelocityHead`. By
                default it is what any velocities take to cover the poses.
            rgb: uint8 [T, H, W, 3], at the size of the protocol's camera.
            depth: [T, H, W] in metres along the optical axis, with 0 or NaN for no reading.
            scene: Validation holds demonstrations out by this name.
            episode_id: By default, its number.
            streams: By name: further cameras' frames, such as `back_rgb`, and what only a simulator
                could compute, such as a sensor's readings or `target_NAME` for a loss.
        """
        if self._held is None:
            raise OnavError("Use the DemonstrationWriter in a `with` block.")
        name = str(self.count if episode_id is None else episode_id)
        try:
            if not self.count and self._template.is_open:
                self._fit_to(Recorded(_sizes_of(rgb, depth), instruction is not None))
                self._claim()
            goal = self._goal_of(goal, instruction)
            given = self._given(goal, {"rgb": rgb, "depth": depth, **(streams or {})})
            encoding = self._encoding_without(given)
            motion = checked_motion(self._protocol, actions, labels, poses, seconds)
            if not motion.has_poses:
                self._allow_no_poses(name, were_given=poses is not None)
            steps = len(motion.actions)
            robot_log = RobotLog(
                protocol=self._protocol,
                **motion._asdict(),
                heights=_checked_heights(heights, motion.planar_poses),
                frames=self._checked_frames(given, encoding.needs, motion),
                readings=checked_streams(given, self._suite.streams, steps),
            )
            targets = checked_streams(given, self._targets, steps)
        except (ValueError, OnavError) as error:
            raise OnavError(f"Demonstration {name}: {str(error).rstrip('.')}.") from None
        stored_goal = str(self._task.goal_name or goal)
        if self._journal.has(str(scene), name, stored_goal):
            log.warning(f"Demonstration {name} of {scene} is a duplicate of an earlier one's name.")

        blocked = robot_log.blocked(self._tolerance)
        kept, dropped = self._steps_to_keep(blocked, name)
        if motion.actions[0] == NO_MOTION:
            require_own_end(stored_goal, dropped)
        arrays = robot_log.step_arrays(kept)
        for key, values in targets.items():
            arrays[key] = joined([values[kept]], self._targets[key])
        with inference(overlap=False):
            builder = SampleBuilder(encoding)
            for state in robot_log.states(kept, self._perception.crop()):
                builder.add(state)
            sample = builder.finish(Sample(str(scene), name, stored_goal, arrays), blocked[kept])
        self._journal.add(sample)

    def _goal_of(self, goal: str, instruction: str | None) -> str:
        if instruction is None:
            if self._recorded and self._recorded.has_instructions and goal == NO_GOAL:
                raise ValueError("it has no instruction, and the first demonstration had one")
            return goal
        if not isinstance(instruction, str) or not instruction.strip():
            raise ValueError(f"the instruction must be one text, not {instruction!r}")
        if goal != NO_GOAL:
            raise ValueError("give it a goal or an instruction, and not both")
        if self._task.goal_name != VLN.goal_name:
            cure = "Give `like` a recipe whose protocol has the task onav.VLN, or `frames`"
            if self._template.is_open:
                cure = "The first demonstration had none"
            raise ValueError(f"the dataset's task takes no instruction. {cure}")
        return instruction

    def _given(self, goal: str, streams: Mapping[str, ArrayLike | None]) -> dict[str, ArrayLike]:
        """Return the streams that the caller supplies. The goal's name supplies its text."""
        if not isinstance(goal, str) or not goal:
            raise ValueError(f"the goal must be a category's name, not {goal!r}")
        given = {name: values for name, values in streams.items() if values is not None}
        if not self._task.goal_name:  # The goal is then a category, and not an instruction.
            goal = in_words(goal)
        for name in goal_streams(self._suite.streams, "text"):
            given.setdefault(name, goal)
        known = {*self._suite.streams, *self._targets, *self._protocol.frame_sources}
        unknown = given.keys() - known
        if unknown:
            raise ValueError(f"streams has {min(unknown)}, which `like` does not know")
        return given

    def _encoding_without(self, given: Collection[str]) -> Encoding:
        """Return the encoding of all that the caller does not supply."""
        sensors = {name: each for name, each in self._suite.sensors.items() if name not in given}
        losses = {name: loss for name, loss in self._losses.items() if loss.key not in given}
        return Encoding(self._perception, self._inputs.streams, SensorSuite(sensors), losses)

    def _checked_frames(
        self, given: Mapping[str, ArrayLike], needs: Collection[str], motion: Motion
    ) -> Arrays:
        for name, sensor in self._suite.sensors.items():
            if name not in given and reads_instances(sensor.needs):
                raise ValueError(f"a recording has no annotations, so give {name} in streams")
        frames = checked_frames(given, needs, self._protocol, len(motion.actions))
        poses = known_poses(motion.planar_poses, motion.actions)
        for name, values in frames.items():
            check_camera_runs(name, values, poses)
        return frames

    def _steps_to_keep(self, blocked: np.ndarray, name: str) -> tuple[np.ndarray, dict[str, int]]:
        try:
            return steps_to_keep(self._rules, self._protocol.max_steps, blocked)
        except LeftOut:
            raise OnavError(
                f"Demonstration {name} is over the protocol's {self._protocol.max_steps} steps, "
                "and the recipe's packing.overlong is leave-out."
            ) from None

    def _allow_no_poses(self, name: str, were_given: bool) -> None:
        """Refuse a demonstration without odometry, if anything needs that."""
        fault = "its poses never change" if were_given else "it has no poses"
        tasks = sorted(task for task, loss in self._losses.items() if loss.needs_pose)
        if tasks:
            raise ValueError(f"{fault}, and the {tasks[0]} task needs them")
        if self._template.reads_pose:
            raise ValueError(f"{fault}, and the policy reads them. {WITHOUT_POSE.rstrip('.')}")
        if were_given:
            log.warning(f"Demonstration {name}: {fault}, so it is stored without them.")

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        held = self._held or ExitStack()
        self._held = None
        with held:
            if error is None:
                if not self.count:
                    raise OnavError(f"No demonstration was added, so {self._out} is not a dataset.")
                self._write_manifest()
                self._journal.close()
            elif self.count:
                with suppress(OSError):  # The first error may have been a full disk.
                    self._write_manifest()
                log.warning(
                    f"{self._out} keeps {self.count} demonstration(s). Another writer continues it."
                )

    def _write_manifest(self) -> None:
        self._journal.flush()
        made_by = {"arrays": {"odometry_tolerance": self._tolerance}, **self._about_losses}
        complete_dataset(self._out, self._inputs, self._targets, [], self._journal.shards, made_by)


def _sizes_of(rgb: ArrayLike | None, depth: ArrayLike | None) -> dict[str, Size]:
    """Return the sizes of those that may be frames. What is wrong with the others is said later."""
    shapes = {"rgb": np.asarray(rgb).shape, "depth": np.asarray(depth).shape}
    if shapes["rgb"][3:] != (3,):
        del shapes["rgb"]
    return {name: Size(shape[2], shape[1]) for name, shape in shapes.items() if len(shape) > 2}


def _checked_heights(heights: ArrayLike | None, planar_poses: np.ndarray) -> np.ndarray:
    """Return [T], which is zeros for a robot that keeps to one floor."""
    if heights is None:
        return np.zeros(len(planar_poses))
    metres = np.asarray(heights, float)
    check_heights(metres, planar_poses)
    return metres
