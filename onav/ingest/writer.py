"""`onav.DemonstrationWriter`."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from types import TracebackType

import numpy as np
from numpy.typing import ArrayLike

from onav.data.manifest import complete_dataset
from onav.data.shard_writer import Sample, step_arrays
from onav.data.targets import SHARE_GRIDS, target_streams
from onav.encoders.devices import device_of, reproducible_inference
from onav.ingest.encoding import encode_steps, sensors_for
from onav.ingest.journal import Journal
from onav.ingest.recording_checks import check_depth, check_motion, check_rgb, is_constant_in_motion
from onav.ingest.template import template_of
from onav.policies.policy import WITHOUT_POSE
from onav.spec.actions import Action, action_code
from onav.spec.episode import MAX_DEMONSTRATION_STEPS, refuse_lookalike_goals
from onav.spec.pose import Pose, gps_and_compass, tilt_change, yaw_rotation
from onav.spec.sensors import EXACT_ODOMETRY, Frames, scale_depth, was_blocked
from onav.support.errors import OnavError, log
from onav.support.files import locked
from onav.support.outputs import Output, code_sources


class DemonstrationWriter:
    """Writes a packed dataset from arrays. It is complete once the `with` block ends without error.

    After an error or a kill every accepted demonstration is kept, and another writer continues.
    `like` is a recipe or a policy, whose encoders, protocol and rule for blocked steps are used.
    A step is blocked if it changes the pose by at most `odometry_tolerance` metres and radians.
    """

    def __init__(
        self, out: str | Path, *, like: str | Path, odometry_tolerance: float = EXACT_ODOMETRY
    ) -> None:
        self._output = Output(out, "DemonstrationWriter", [like])
        self._out, self._tolerance = self._output.folder, odometry_tolerance
        self._template = template_of(like)
        self._perception, self._protocol, drops_blocked, _, tasks = self._template
        for task in sorted(SHARE_GRIDS.keys() & tasks):
            log.warning(f"Recordings have no annotations. Train with --auxiliary.{task} 0.")
        self._inputs = self._perception.describe(self._protocol, drops_blocked)
        self._targets = target_streams(set(tasks) - SHARE_GRIDS.keys(), self._inputs, 0)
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
            }
            sources = code_sources(self._inputs.code())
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
        poses: ArrayLike | None = None,
        rgb: ArrayLike | None = None,
        depth: ArrayLike | None = None,
        scene: str = "recording",
        episode_id: str | None = None,
    ) -> None:
        """Add a demonstration of T steps. Row t of each array is from before action t.

        `rgb` is uint8 [T, H, W, 3]. `depth` is [T, H, W] in metres along the optical axis, with 0
        or NaN for no reading. `poses` is [T, 3] in any fixed frame with z up, as in ROS: x and y
        in metres, and yaw in radians, anticlockwise from x. It may be left out if the policy reads
        no pose. A demonstration that is refused leaves the writer usable.
        """
        if self._held is None:
            raise OnavError("Use the DemonstrationWriter in a `with` block.")
        name, camera = str(self.count if episode_id is None else episode_id), self._protocol.camera
        needed = sensors_for(self._inputs.streams, self._targets)
        colour, metres = np.asarray(rgb), np.asarray(depth)
        try:
            if not isinstance(goal, str) or not goal:
                raise ValueError(f"the goal must be a category's name, not {goal!r}")
            codes = _action_codes(actions)
            planar = self._checked_poses(poses, codes, name)
            if "rgb" in needed:
                check_rgb(colour, len(codes), camera)
            if "depth" in needed:
                metres = metres[..., 0] if metres.shape[3:] == (1,) else metres
                check_depth(metres, len(codes), camera)
        except ValueError as error:
            raise OnavError(f"Demonstration {name}: {error}.") from None

        earlier = self._journal.names
        refuse_lookalike_goals([goal, *(g for _, _, g in earlier)], f"Demonstration {name}")
        if (str(scene), name, goal) in earlier:
            log.warning(f"Demonstration {name} of {scene} is a duplicate of an earlier one's name.")

        in_habitat = [Pose((-y, 0.0, -x), yaw_rotation(yaw)) for x, y, yaw in planar.tolist()]
        odometry = [gps_and_compass(in_habitat[0], pose) for pose in in_habitat]
        kept = [
            t
            for t in range(len(codes))
            if t + 1 == len(codes)
            or not self._inputs.blocked_steps_removed
            or not was_blocked(codes[t], odometry[t], odometry[t + 1], self._tolerance)
        ]
        gps, compass = (np.array([odometry[t][part] for t in kept]) for part in (0, 1))
        tilts = np.cumsum(
            [0, *(tilt_change(c, self._protocol.tilt_degrees) for c in codes.tolist())]
        )

        def frames_at(step: int) -> Frames:
            frames: Frames = {"rgb": colour[kept[step]]} if "rgb" in needed else {}
            if "depth" in needed:
                frames["depth"] = scale_depth(
                    np.nan_to_num(metres[kept[step]].astype(np.float32)), camera
                )
            return frames

        with reproducible_inference():
            encoded = encode_steps(
                frames_at,
                gps,
                compass,
                tilts[kept].tolist(),
                self._perception,
                self._protocol,
                self._targets,
            )
        arrays = (
            step_arrays(codes[kept], codes[kept], *map(np.nan_to_num, (gps, compass))) | encoded
        )
        if np.isnan(planar).any():
            del arrays["gps"], arrays["compass"]
        self._journal.add(Sample(str(scene), name, str(goal), arrays))

    def _checked_poses(self, poses: ArrayLike | None, codes: np.ndarray, name: str) -> np.ndarray:
        """[T, 3], all NaN if the robot has no odometry."""
        if poses is not None:
            planar = np.asarray(poses, float)
            if not is_constant_in_motion(planar, codes):
                check_motion(planar, codes, self._protocol)
                return planar
        fault = "it has no poses" if poses is None else "its poses never change"
        if tasks := sorted({"view", "map"}.intersection(self._template.auxiliary_tasks)):
            raise ValueError(f"{fault}, and the {tasks[0]} task needs them")
        if self._policy_reads_pose:
            raise ValueError(f"{fault}, and the policy reads them. {WITHOUT_POSE.rstrip('.')}")
        if poses is not None:
            log.warning(f"Demonstration {name}: {fault}, so it is stored without them.")
        return np.full((len(codes), 3), np.nan)

    @cached_property
    def _policy_reads_pose(self) -> bool:
        return self._template.reads_pose(self._inputs)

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
        made_by = {"arrays": {"odometry_tolerance": self._tolerance}}
        complete_dataset(self._out, self._inputs, self._targets, [], self._journal.shards, made_by)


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
