"""`onav.DemonstrationWriter`."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from types import TracebackType

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from onav.encoders.devices import device_of, reproducible_inference
from onav.formats.manifest import complete_dataset
from onav.formats.shards import Sample, step_arrays
from onav.ingest.encoding import Encoding
from onav.ingest.journal import Journal
from onav.ingest.recording_checks import (
    check_depth,
    check_heights,
    check_motion,
    check_rgb,
    is_constant_in_motion,
)
from onav.ingest.replay import LeftOut, steps_to_keep
from onav.ingest.template import template_of
from onav.jobs.outputs import Output, code_sources
from onav.mapping.ground import ground_along
from onav.policies.losses.chosen import build_losses, recorded_losses, stored_targets
from onav.policies.losses.loss import Loss
from onav.policies.policy import WITHOUT_POSE
from onav.spec.actions import Action, action_code
from onav.spec.data_spec import DataSpec
from onav.spec.episode import MAX_DEMONSTRATION_STEPS
from onav.spec.pose import Pose, gps_and_compass, tilt_change, yaw_rotation
from onav.spec.protocol import Camera
from onav.spec.recipe import PackingRules
from onav.spec.sensors import EXACT_ODOMETRY, Frames, SensorSuite, State, scale_depth, was_blocked
from onav.spec.streams import GOAL_TEXT, Arrays, as_stream
from onav.support.errors import OnavError, log
from onav.support.files import locked
from onav.support.process_state import restores_process_state
from onav.support.trust import honours_trust_code
from onav.tasks.task import in_words, task_of


class DemonstrationWriter:
    """Writes a packed dataset from arrays. It is complete once the `with` block ends without error.

    After an error or a kill every accepted demonstration is kept, and another writer continues.

    Args:
        out: The dataset's folder.
        like: A recipe or a policy, whose encoders, sensors, protocol and rules for blocked steps
            and overlong demonstrations are used.
        odometry_tolerance: A step that changes the pose by at most so many metres and radians is
            blocked.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
    """

    @restores_process_state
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
        self._out, self._tolerance = self._output.folder, odometry_tolerance
        self._template = template_of(like, self._out)
        self._perception, self._protocol, card, recipe = self._template
        if card.inputs.further_protocols:
            raise OnavError(f"{like} knows several tasks. Give `like` a recipe for one of them.")
        self._task = task_of(self._protocol)
        self._inputs = msgspec.structs.replace(card.inputs, assumed=False)
        self._rules = PackingRules(
            blocked_steps="drop" if self._inputs.blocked_steps_removed else "keep",
            overlong=recipe.packing.overlong if recipe else "keep",
        )
        self._suite, self._losses = self._inputs.sensor_suite(), dict[str, Loss]()
        spec = DataSpec(self._protocol, self._inputs.streams)
        for name, loss in (build_losses(recipe, spec) if recipe else {}).items():
            if any(frame.endswith("semantic") for frame in loss.needs):
                is_own = recipe and name in recipe.losses
                weight = f"losses.{name}.weight" if is_own else f"auxiliary.{name}"
                log.warning(f"Recordings have no annotations. Train with --{weight} 0.")
            else:
                self._losses[name] = loss
        self._targets = stored_targets(self._losses)
        own, self._loss_code = recorded_losses(recipe) if recipe else ({}, {})
        own = {name: component for name, component in own.items() if name in self._losses}
        self._about_losses = {"losses": own} if own else {}
        self._perception.to(device_of(0))
        self._held: ExitStack | None = None

    def __enter__(self) -> "DemonstrationWriter":
        with ExitStack() as stack:
            stack.enter_context(
                locked(self._out / ".locks" / "writer", f"{self._out} is being written.")
            )
            self._journal = Journal(self._out)
            if self._journal.is_closed:
                raise OnavError(f"{self._out} already holds a dataset. Choose another folder.")
            settings = {
                "inputs": self._inputs,
                "targets": self._targets,
                "odometry_tolerance": self._tolerance,
                **self._about_losses,
            }
            sources = code_sources(self._inputs.code() | self._loss_code)
            sources["packing.overlong"] = self._rules.overlong
            self._output.claim(settings, sources, starts_anew=self._output.is_blank)
            self._output.remove_drafts()
            self._perception.save_weights(self._out)
            if self.count:
                log.warning(f"Continuing {self._out}, which holds {self.count} demonstration(s).")
            self._held = stack.pop_all()
        return self

    @property
    def count(self) -> int:
        """The demonstrations so far, with those of the writers that this one continues."""
        return len(self._journal)

    def add(
        self,
        *,
        goal: str,
        actions: Sequence[int | str] | np.ndarray,
        labels: Sequence[int | str] | np.ndarray | None = None,
        poses: ArrayLike | None = None,
        heights: ArrayLike | None = None,
        rgb: ArrayLike | None = None,
        depth: ArrayLike | None = None,
        scene: str = "recording",
        episode_id: str | None = None,
        streams: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        """Add a demonstration of T steps. Row t of each array is from before action t.

        A demonstration that is refused leaves the writer usable.

        Args:
            goal: The name of its category, or its instruction. For a point or an image, which is
                among `streams`, any name.
            actions: T names or numbers: what was done.
            labels: T names or numbers: what should have been done, and is learned. By default, the
                actions.
            poses: [T, 3] in any fixed frame with z up, as in ROS: x and y in metres, and yaw in
                radians, anticlockwise from x. They may be left out if the policy reads no pose.
            heights: [T], the z of those poses in metres. Without them, it keeps to one floor.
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
        given = {"rgb": rgb, "depth": depth, **(streams or {})}
        if GOAL_TEXT in self._suite.streams and isinstance(goal, str):
            given.setdefault(GOAL_TEXT, goal if self._task.goal_name else in_words(goal))
        encoding = self._encoding_without(given)
        try:
            if not isinstance(goal, str) or not goal:
                raise ValueError(f"the goal must be a category's name, not {goal!r}")
            goal, codes = self._task.goal_name or goal, _action_codes(actions)
            to_learn = codes if labels is None else _label_codes(labels, len(codes))
            if others := {*codes.tolist(), *to_learn.tolist()}.difference(self._task.actions):
                raise ValueError(f"{type(self._task).__name__} has no {Action(min(others)).name}")
            planar = self._checked_poses(poses, codes, name)
            ups = np.zeros(len(codes))
            if heights is not None:
                ups = np.asarray(heights, float)
                check_heights(ups, planar)
            frames, supplied = self._checked_streams(given, encoding.needs, len(codes))
        except (ValueError, OnavError) as error:
            raise OnavError(f"Demonstration {name}: {str(error).rstrip('.')}.") from None
        earlier = self._journal.names
        if (str(scene), name, goal) in earlier:
            log.warning(f"Demonstration {name} of {scene} is a duplicate of an earlier one's name.")

        spatial = np.column_stack([planar, ups]).tolist()
        in_habitat = [Pose((-y, z, -x), yaw_rotation(yaw)) for x, y, yaw, z in spatial]
        odometry = [gps_and_compass(in_habitat[0], pose) for pose in in_habitat]
        moves = zip(codes.tolist(), odometry, odometry[1:], strict=False)
        blocked = np.array([*(was_blocked(*move, self._tolerance) for move in moves), False])
        unknown = np.zeros_like(blocked)
        try:
            kept = steps_to_keep(unknown, blocked, self._rules, self._protocol.max_steps)[
                0
            ].tolist()
        except LeftOut:
            raise OnavError(
                f"Demonstration {name} is over the protocol's {self._protocol.max_steps} steps, "
                "and the recipe's packing.overlong is leave-out."
            ) from None
        gps, compass = (np.array([odometry[t][part] for t in kept]) for part in (0, 1))
        tilts = np.cumsum(
            [0, *(tilt_change(c, self._protocol.tilt_degrees) for c in codes.tolist())]
        )

        memory: dict[object, object] = {}
        ground = ground_along(np.array([pose.position for pose in in_habitat]))

        def state_at(step: int) -> State:
            t, seen = kept[step], Frames()
            for key, values in frames.items():
                _, camera, modality = sources[key]
                is_depth = modality == "depth"
                seen[key] = _scaled(values[t], camera) if is_depth else values[t]
            seen |= {key: supplied[key][t] for key in supplied.keys() & self._suite.streams.keys()}
            return State(
                step=step,
                frames=seen,
                gps=odometry[t][0],
                compass=odometry[t][1],
                pose=in_habitat[t]._replace(tilt=float(tilts[t])),
                memory=memory,
                path=gps,
                ground=ground,
                crop=crop,
            )

        sources, crop = self._protocol.frame_sources, self._perception.crop()
        with reproducible_inference():
            encoded, files = encoding.encode(state_at, blocked[kept])
        for key, stream in self._targets.items():
            if key in supplied:
                encoded[key] = supplied[key][kept if stream.per == "step" else [0]]
        arrays = (
            step_arrays(codes[kept], to_learn[kept], *map(np.nan_to_num, (gps, compass))) | encoded
        )
        if np.isnan(planar).any():
            del arrays["gps"], arrays["compass"]
        self._journal.add(Sample(str(scene), name, str(goal), arrays, files=files))

    def _encoding_without(self, given: Collection[str]) -> Encoding:
        """Of what the caller does not supply."""
        sensors = {name: each for name, each in self._suite.sensors.items() if name not in given}
        losses = {name: loss for name, loss in self._losses.items() if loss.key not in given}
        return Encoding(self._perception, self._inputs.streams, SensorSuite(sensors), losses)

    def _checked_streams(
        self, given: Mapping[str, ArrayLike | None], needs: Collection[str], steps: int
    ) -> tuple[Arrays, Arrays]:
        """The frames that are needed, and the readings and targets that were supplied."""
        frames, declared = {}, self._suite.streams | self._targets
        for name in given.keys() - {*declared, *self._protocol.frame_sources}:
            raise ValueError(f"streams has {name}, which `like` does not know")
        for name in sorted(needs, reverse=True):
            _, camera, modality = self._protocol.source_of(name)
            array = np.asarray(given.get(name))
            if modality == "rgb":
                check_rgb(name, array, steps, camera)
            elif modality == "depth":
                array = array[..., 0] if array.shape[3:] == (1,) else array
                check_depth(name, array, steps, camera)
            else:
                readers = [n for n, sensor in self._suite.sensors.items() if name in sensor.needs]
                raise ValueError(f"a recording has no annotations, so give {readers[0]} in streams")
            frames[name] = array
        supplied = {}
        for name, stream in declared.items():
            if (values := given.get(name)) is not None:
                array = as_stream(values, stream, (steps,) * (stream.per == "step"), name)
                supplied[name] = np.broadcast_to(array, (steps, *stream.shape))
        return frames, supplied

    def _checked_poses(self, poses: ArrayLike | None, codes: np.ndarray, name: str) -> np.ndarray:
        """[T, 3], all NaN if the robot has no odometry."""
        if poses is not None:
            planar = np.asarray(poses, float)
            if not is_constant_in_motion(planar, codes):
                check_motion(planar, codes, self._protocol)
                return planar
        fault = "it has no poses" if poses is None else "its poses never change"
        if tasks := sorted(name for name, loss in self._losses.items() if loss.needs_pose):
            raise ValueError(f"{fault}, and the {tasks[0]} task needs them")
        if self._policy_reads_pose:
            raise ValueError(f"{fault}, and the policy reads them. {WITHOUT_POSE.rstrip('.')}")
        if poses is not None:
            log.warning(f"Demonstration {name}: {fault}, so it is stored without them.")
        return np.full((len(codes), 3), np.nan)

    @cached_property
    def _policy_reads_pose(self) -> bool:
        return self._template.reads_pose()

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        held, self._held = self._held, None
        with held or ExitStack():
            if error is None:
                if not self.count:
                    raise OnavError(f"No demonstration was added, so {self._out} is not a dataset.")
                self._write_manifest()
                self._journal.close()
            elif self.count:
                with suppress(OSError):  # Such as the full disk that may have brought us here.
                    self._write_manifest()
                log.warning(
                    f"{self._out} keeps {self.count} demonstration(s). Another writer continues it."
                )

    def _write_manifest(self) -> None:
        self._journal.flush()
        made_by = {"arrays": {"odometry_tolerance": self._tolerance}, **self._about_losses}
        complete_dataset(self._out, self._inputs, self._targets, [], self._journal.shards, made_by)


def _scaled(metres: np.ndarray, camera: Camera) -> np.ndarray:
    return scale_depth(np.nan_to_num(metres.astype(np.float32)), camera)


def _action_codes(actions: Sequence[int | str] | np.ndarray) -> np.ndarray:
    codes = np.array([action_code(action) for action in actions], np.int8)
    if not 0 < len(codes) <= MAX_DEMONSTRATION_STEPS:
        raise ValueError(
            f"it must have 1 to {MAX_DEMONSTRATION_STEPS:,} actions, not {len(codes):,}"
        )
    if codes.min() < 0:
        raise ValueError(f"action {codes.argmin()} is not one of ObjectNav's six")
    if Action.STOP in codes[:-1]:
        raise ValueError("STOP ends a demonstration, so only the last action can be STOP")
    return codes


def _label_codes(labels: Sequence[int | str] | np.ndarray, steps: int) -> np.ndarray:
    """Any of them may be STOP, since the agent may have gone on where it should have stopped."""
    codes = np.array([action_code(label) for label in labels], np.int8)
    if len(codes) != steps:
        raise ValueError(f"it has {steps:,} actions and {len(codes):,} labels")
    if codes.min() < 0:
        raise ValueError(f"label {codes.argmin()} is not one of ObjectNav's six actions")
    return codes
