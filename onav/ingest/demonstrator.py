"""Who acts in a recording: an expert with some noise, or a policy that the expert labels."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from onav.jobs.outputs import code_sources
from onav.sim.experts.baselines import DEMONSTRATORS, script_named
from onav.sim.experts.custom import CustomExpert
from onav.sim.experts.labelling import LabellingActor
from onav.sim.experts.script import ScriptActor, ScriptMaker
from onav.sim.jobs.runtime import Devices
from onav.sim.rollout import Actor
from onav.spec.protocol import Protocol
from onav.support.errors import OnavError, did_you_mean

if TYPE_CHECKING:
    from onav.acting.acting_policy import ActingPolicy


class Demonstrator:
    """It is pickled to the workers, which then call `prepare`."""

    is_relabelling = False

    def __init__(
        self, expert: str | Mapping[str, Any], protocol: Protocol, noise: float = 0.0
    ) -> None:
        """`expert` is a name, a class path, or a class path with options."""
        self._noise, self.sources = noise, dict[str, str]()
        self.script: ScriptMaker
        if isinstance(expert, str) and expert in DEMONSTRATORS:
            self.script = script_named(expert, protocol)
        elif isinstance(expert, str) and "." not in expert:
            hint = did_you_mean(expert, DEMONSTRATORS)
            raise OnavError(f"There is no demonstrator {expert}. {hint}")
        else:
            own = CustomExpert({"class_path": expert} if isinstance(expert, str) else expert)
            self.script, expert, self.sources = own, own.component, code_sources(own.code)
        self.frames = self.script.frames_needed(protocol)
        self.settings: dict[str, Any] = {"scripted_demonstrator": expert, "noise": noise}
        """With `sources`, all that decides its actions and labels."""

    def prepare(self, devices: Devices) -> None:
        """Load what is too large to pickle."""

    def acting(self) -> AbstractContextManager[None]:
        return nullcontext()

    def actor(self) -> Actor:
        return ScriptActor(self.script, self._noise)


class LabelledPolicy(Demonstrator):
    is_relabelling = True

    def __init__(
        self, expert: str | Mapping[str, Any], policy: "ActingPolicy", expert_probability: float
    ) -> None:
        super().__init__(expert, policy.protocol)
        self._policy, self._expert_probability = policy, expert_probability
        self.frames |= policy.sensors
        self.sources |= policy.sources
        self.settings |= {
            "policy": policy.fingerprint,
            "expert_probability": expert_probability,
            "acting": policy.heuristics.shared(),
            "lanes": policy.lanes,
        }

    def prepare(self, devices: Devices) -> None:
        self._policy.prepare(devices)

    def acting(self) -> AbstractContextManager[None]:
        return self._policy.acting()

    def actor(self) -> Actor:
        # Experts use the simulator while they decide, so it cannot step other lanes meanwhile.
        (learner,) = self._policy.actors(overlap=False)
        return LabellingActor(learner, self.script, self._expert_probability)
