"""A trained policy that goes through an evaluation's stored actions again, as it did then."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from onav.acting.policy_actor import PolicyActor
from onav.evaluation.report.comparison import Evaluation
from onav.jobs.outputs import JOB_FILE
from onav.policies.saved import SavedPolicy
from onav.sim.actor import ActorWrapper, Decisions, Randomness
from onav.sim.environment import Environment
from onav.sim.following import Following
from onav.sim.jobs.runtime import USUAL_LANES
from onav.spec.actions import Action, Decision
from onav.spec.motions import Velocity
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation
from onav.support.errors import OnavError
from onav.support.fingerprints import list_differences
from onav.support.json_files import read_json
from onav.tasks.split import Split

_SAME_SPEED = 0.01
"""Speeds that differ by less, in metres or radians a second, differ only by rounding."""


class _Job(msgspec.Struct):
    lanes: int = USUAL_LANES


def require_evaluated_policy(done: Evaluation, path: Path, saved: SavedPolicy) -> None:
    record = done.summary.policy
    if saved.fingerprint != record.fingerprint:
        raise OnavError(
            f"{path} is not the policy that {done.folder} evaluated. That was a {record.name} at "
            f"step {record.step} with the fingerprint {record.fingerprint}, and this one is at "
            f"step {saved.card.training.step} with {saved.fingerprint}. If the run has gone on "
            "since, name its snapshot or checkpoint of that step."
        )


def actor_as_evaluated(
    done: Evaluation,
    path: Path,
    saved: SavedPolicy,
    split: Split,
    agent_options: Mapping[str, Any],
    goal_vectors: str | Path | None,
) -> PolicyActor:
    """Return the policy with the evaluation's options. `split` has all that it played then."""
    summary = done.summary
    assert summary.heuristics
    asked = msgspec.structs.asdict(summary.heuristics)
    asked["agent_options"] = summary.heuristics.agent_options | dict(agent_options)
    for name, value in asked["agent_options"].items():
        if isinstance(value, str) and value.startswith("withheld:"):
            raise OnavError(
                f"{done.folder} withholds the value of the acting option {name}. Give it again in "
                "--agent_options."
            )
    if not summary.heuristics.sample:
        asked["temperature"] = None

    # The size of a batch affects its rounding, so the policy gets the lanes that it had then.
    job_file = done.folder / JOB_FILE
    job = read_json(job_file, _Job) if job_file.is_file() else _Job()
    actor = PolicyActor(
        path, saved, split, job.lanes, asked, insist=True, goal_vectors=goal_vectors
    )

    then = msgspec.to_builtins(summary.heuristics.agent_options)
    now = actor.options.shared().agent_options
    changes = list_differences(then, now, "in the evaluation", "now")
    if changes:
        raise OnavError(f"The policy's acting options must be the evaluation's.{changes}")
    _require_same_sources(done, actor)
    return actor


def _require_same_sources(done: Evaluation, actor: PolicyActor) -> None:
    """Refuse other goal vectors, and classes of the user's that have been edited since."""
    conditions = done.summary.conditions
    if conditions is None:
        return
    of_vectors = [name for name in conditions if name.startswith("goal_vectors")]
    for name in (*of_vectors, *actor.sources):
        if conditions.get(name) != actor.sources.get(name):
            cure = "Restore the code, or evaluate again with a new --out."
            if name.startswith("goal_vectors"):
                cure = "Give --goal_vectors as the evaluation had it."
            raise OnavError(f"This differs from what {done.folder} evaluated: {name}. {cure}")


class Retracing(ActorWrapper):
    """A policy that decides as usual in one episode, while the stored actions are what is taken.

    Attributes:
        preferred: The action that the policy chose at the last step, if another one was taken.
        differences: The number of steps at which that happened, but for a forced STOP.
    """

    def __init__(
        self, policy: PolicyActor, protocol: Protocol, taken: Sequence[int] | Sequence[Velocity]
    ) -> None:
        super().__init__(Following(policy, protocol))
        self.suite = policy.suite
        self._protocol = protocol
        self._waiting: Iterator[int | Velocity] = iter(taken)
        self.preferred: int | Velocity | None = None
        self.differences = 0

    def begin(self, lane: int, environment: Environment, randomness: Randomness) -> None:
        self._actor.begin(lane, environment, randomness)

    def decide(self, observations: dict[int, Observation]) -> Decisions:
        (lane,) = observations
        action = next(self._waiting, None)
        decision = None if action is None else self._actor.decide(observations)[lane]
        if action is None or decision is None:
            return {lane: None}
        self._compare(lane, decision, action)
        return {lane: decision._replace(action=action)}

    def may_be_forced(self, action: int | Velocity) -> bool:
        return self._protocol.forced_stop is not None and action == Action.STOP

    def _compare(self, lane: int, decision: Decision, action: int | Velocity) -> None:
        if isinstance(action, Velocity):
            is_same = np.allclose(decision.action[:4], action[:4], atol=_SAME_SPEED)
        else:
            is_same = decision.action == action
        self.preferred = None if is_same else decision.action
        if is_same or self.may_be_forced(action):
            return
        self.differences += 1
        if not isinstance(action, Velocity):
            self._actor.overrule(lane, action)
