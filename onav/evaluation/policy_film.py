"""Filming an episode together with what its policy received and what it proposed."""

from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from onav.acting.policy_actor import PolicyActor
from onav.acting.runner import Received
from onav.acting.shown_inputs import InputViewer, Shown
from onav.evaluation.input_panel import draw_inputs
from onav.evaluation.pictures import FloorPlans, require_same_path
from onav.evaluation.retracing import Retracing
from onav.evaluation.video import Video, above_inputs
from onav.formats.evaluation import Trace
from onav.sim.environment import Environment
from onav.sim.jobs.runtime import Devices
from onav.sim.jobs.units import SimulatorJob, Unit
from onav.sim.rollout import rollout
from onav.sim.simulator import Simulator
from onav.spec.actions import Action, Decision
from onav.spec.episode import Episode
from onav.spec.motions import Velocity
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation
from onav.support.errors import OnavError, log
from onav.tasks.episode_file import EpisodeFile

_MOST_DIFFERENCES = 0.05
"""Another device's rounding may tip a close choice, at one step or at this share of the steps."""


@dataclass
class PolicyFilming(SimulatorJob):
    """The job in which a policy retraces episodes, while a further and larger camera films."""

    label = "film"
    result_type = bool

    actor: PolicyActor
    evaluated: Protocol
    seed: int
    height: int
    wanted: dict[tuple[Path, int], tuple[Trace, Path]]
    """What happened in each episode and where its video goes, by its file and position."""

    def __post_init__(self) -> None:
        main = self.evaluated.camera
        self.layout = above_inputs(main.width / main.height, self.height)
        _, _, width, height = self.layout.colour
        name = "film"
        while name in self.evaluated.cameras:
            name += "_"
        camera = msgspec.structs.replace(main, width=width, height=height)
        cameras = self.evaluated.cameras | {name: camera}
        self.protocol = msgspec.structs.replace(self.evaluated, cameras=cameras)
        self.large_frame = f"{name}_rgb"
        self.sensors = self.actor.frames_needed(self.evaluated) | {self.large_frame, "rgb"}

    def files(self, unit: Unit) -> list[str]:
        return []

    def prepare(self, devices: Devices) -> None:
        self.actor.prepare(devices)
        self._viewer = InputViewer(self.actor.card, *self.actor.parts, self.actor.options)

    def run(self, simulator: Simulator, unit: Unit, file: EpisodeFile) -> bool:
        simulator.insert(())
        plans = FloorPlans(simulator, unit.scene_name)
        for position in unit.positions:
            trace, path = self.wanted[unit.file, position]
            episode = file.episode(position)
            with Video(path, plans.house_of(episode), self.layout) as video:
                self._film(simulator, episode, trace, video)
        return True

    def _film(self, simulator: Simulator, episode: Episode, trace: Trace, video: Video) -> None:
        with self.actor.playing(overlap=simulator.runs_elsewhere) as (policy, *_):
            assert isinstance(policy, PolicyActor)
            retracing = Retracing(policy, self.evaluated, trace.taken)
            shot = _Shot(self, self._viewer, policy, retracing, trace, video)
            ((_, played),) = rollout(
                simulator, [retracing], [episode], self.sensors, self.seed, shot.add_step
            )
        require_same_path(played, trace)
        _check_differences(episode, retracing.differences, len(trace.taken))


@dataclass
class _Shot:
    """One episode's video, with the latest inputs and waypoints of its policy."""

    job: PolicyFilming
    viewer: InputViewer
    policy: PolicyActor
    retracing: Retracing
    trace: Trace
    video: Video

    def __post_init__(self) -> None:
        self._received: Received | None = None
        self._shown: list[Shown] = []
        self._waypoints: np.ndarray | None = None

    def add_step(self, _: int, played: Environment, seen: Observation, decision: Decision) -> None:
        received = self.policy.received(played.slot)
        is_stale = received is self._received
        if received and not is_stale:
            self._received = received
            self._shown = self.viewer.show(received)
            self._waypoints = decision.waypoints

        assert self.job.layout.inputs
        _, _, width, height = self.job.layout.inputs
        remark = self._remark(played, decision, is_stale)
        panel = draw_inputs((width, height), self._shown, self._waypoints, remark, is_stale)
        large = replace(seen, frames={"rgb": seen.frames[self.job.large_frame]})
        self.video.add(played, large, decision, self.trace.predicted or (), panel)

    def _remark(self, played: Environment, decision: Decision, is_stale: bool) -> str:
        """Return what a viewer needs to be told about this step, if anything."""
        preferred = self.retracing.preferred
        if preferred is not None:
            choice = "other speeds" if isinstance(preferred, Velocity) else Action(preferred).name
            if self.retracing.may_be_forced(decision.action):
                return f"The policy chose {choice}, and the protocol forced a STOP."
            return f"The policy chooses {choice} here, unlike in the evaluation."
        if not is_stale:
            return ""
        if self.policy.options.mask_blocked and played.poses[-3] == played.poses[-2]:
            return "The last action was blocked, so it is masked and the policy gets no new input."
        return "An earlier decision is being carried out, so the policy gets no new input."


def _check_differences(episode: Episode, differences: int, steps: int) -> None:
    if not differences:
        return
    finding = (
        f"In {episode.scene}/{episode.episode_id}, the policy chooses otherwise than in the "
        f"evaluation at {differences} of {steps} steps."
    )
    if differences > max(1, _MOST_DIFFERENCES * steps):
        raise OnavError(
            f"{finding} Use the scenes, the simulator's version and the kind of device that were "
            "evaluated. A policy that draws from torch's own generator repeats itself only if it "
            "was evaluated with --lanes 1. Without --policy, the episode can still be filmed."
        )
    log.warning(f"{finding} Rounding on another device can do that. The video marks those steps.")
