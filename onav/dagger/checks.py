"""What is checked at the start, so that no collection fails after hours of training."""

import tempfile
from pathlib import Path

from onav.acting.known_goals import KnownGoals, blank_policy
from onav.acting.options import acting_options
from onav.acting.proposals import first_proposal
from onav.dagger.run import Run
from onav.dagger.stages import collect_round, sampling
from onav.encoders.perception import Perception
from onav.policies.building import pipeline_of
from onav.sim.jobs.job import identify_simulator
from onav.sim.jobs.runtime import Runtime
from onav.spec.goal_names import distinct_goals
from onav.spec.streams import goal_streams
from onav.support.errors import OnavError
from onav.training.run_folder import store_encoder_weights


def require_learnable(run: Run, insist: bool) -> None:
    """Refuse a policy that cannot act as asked, or a new one that cannot see some of the goals."""
    asked = sampling(run)
    if asked["sample"]:
        acting_options(run.card, blank_policy(run.card), **asked)
    if run.cloning.policy.proposes_actions:
        policy = blank_policy(run.card)
        options = policy.acting_options({})
        if first_proposal(policy, pipeline_of(run.card, policy), options).velocities is not None:
            raise OnavError("DAgger records discrete actions, and this policy gives velocities.")
    if insist or run.step:
        return
    known = KnownGoals(run.card)
    unseen = [goal for goal in distinct_goals(run.pool.goals) if not known.can_see(goal)]
    if unseen:
        reasons = "".join(f"\n  {known.objection_to(goal)}" for goal in unseen)
        raise OnavError(
            f"The policy could never learn some goals of {run.pool.path}. Name other episodes, or "
            f"pass --insist to collect for them all the same.{reasons}"
        )


def prepare_collection(run: Run, runtime: Runtime) -> None:
    """Check the simulator, the goals' texts and the finished rounds, and mend what is damaged."""
    identify_simulator(runtime, run.pool.protocol)
    if not run.stages_left():  # Training does this as it starts, but a finished run never trains.
        store_encoder_weights(run.cloning)
    _require_readable_texts(run)
    if run.request.allows_edits:
        return
    for number in run.collected_rounds():
        if run.snapshot(number - 1).exists():
            # This refuses changed inputs, mends damage, and otherwise does nothing.
            collect_round(run, number, runtime)


def _require_readable_texts(run: Run) -> None:
    """Refuse a goal's text that the policy, or the data's text encoder, cannot read whole."""
    run.cloning.policy.check_texts(run.pool.texts)
    for dataset in run.cloning.corpus.datasets:
        inputs = dataset.manifest.inputs
        encoded = [name for name in goal_streams(inputs.streams, "text") if name in inputs.encoders]
        if encoded:
            with tempfile.TemporaryDirectory() as folder:
                dataset.copy_encoder_weights(Path(folder))
                reader = Perception.stored(inputs, Path(folder), only=encoded)
            reader.require_readable(run.pool.texts)
            return
