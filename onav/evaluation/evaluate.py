"""`onav eval`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from onav.acting.agent_actor import agent_class
from onav.evaluation.agents import Provenance, kind_of, stored_policy, untrained_agent
from onav.evaluation.job import EvaluationJob
from onav.evaluation.leaderboard import predictions_file
from onav.evaluation.options import check_options
from onav.evaluation.results import Results
from onav.formats.evaluation import PREDICTION_LINES_FILE, PREDICTIONS_FILE, VIDEOS_FOLDER
from onav.formats.hub import local_policy
from onav.formats.policy_names import refuse_ambiguous_policy
from onav.jobs.outputs import Output
from onav.sim.experts.baselines import SCRIPTS
from onav.sim.following import Following
from onav.sim.jobs.job import identify_simulator, run_job
from onav.sim.jobs.runtime import Runtime
from onav.sim.jobs.units import Unit, cut_into_units, refuse_unused_objects, require_objects
from onav.sim.simulator import SimulatorCard
from onav.spec.episode import Source
from onav.spec.protocol import Protocol, load_protocol, protocol_file
from onav.support.errors import OnavError, log
from onav.support.files import is_on_hub, local_path
from onav.support.process_state import public_function
from onav.support.trust import honours_trust_code
from onav.tasks.recognition import OtherTask, refuse_rules_of_houses
from onav.tasks.split import Split, read_split
from onav.tasks.split_files import count_episodes

if TYPE_CHECKING:
    from onav.policies.saved import SavedPolicy

_EPISODES_PER_UNIT = 32


@public_function
@honours_trust_code
def evaluate(
    policy: str | Path,
    episodes: str | Path,
    scenes: str | Path,
    out: str | Path,
    *,
    protocol: str | Path | None = None,
    limit: int | None = None,
    spread: bool = False,
    objects: str | Path | None = None,
    seed: int = 0,
    sample: bool | None = None,
    temperature: float | None = None,
    mask_blocked: bool | None = None,
    odometry_tolerance: float | None = None,
    compress_frames: bool | None = None,
    insist: bool = False,
    lanes: int | None = None,
    agent_options: Mapping[str, Any] | None = None,
    videos: int = 0,
    wandb: bool = False,
    goal_vectors: str | Path | None = None,
    trust_code: bool = False,
    runtime: Runtime = Runtime(),
) -> dict[str, Any] | None:
    """Score an agent on episodes in a simulator.

    It returns the summary, or None while other parts are unfinished. A split without goals has no
    scores: it gives a file of predictions for its leaderboard, and returns where that is.
    If episodes crash the simulator, it writes the rest and raises. The same call tries them again.

    Args:
        policy: A policy folder, run, checkpoint or `hf://` name; `furnished` or
            `furnished-transformer`, which ship with onav; `random`, `replay`, `frontier`,
            `shortest-path` or `reference-path`; or the path of a class with `reset(goal)` and
            `act(observations)`.
        episodes: A Habitat split file, its folder, or one content file.
        scenes: The folder that scene ids are relative to.
        out: The folder to write. The same call continues in it.
        protocol: A shipped name or a file. By default the policy's for the episodes' task. For
            scripted agents it is that of the episodes' benchmark, or the one they were made for.
        limit: Play only so many episodes, from the first. Reports mark that as a part of the split.
        spread: Take the `limit` from all the scenes instead. A larger sample holds a smaller one.
        objects: The folder of the models that Habitat-Web's episodes insert.
        seed: Each episode's randomness follows from it.
        sample: Sample actions. By default the likeliest is taken.
        temperature: The temperature of `sample`, by default 1. Below 1 is nearer to greedy.
        mask_blocked: Never repeat a blocked action. By default this is on if blocked steps were
            removed from the training data.
        odometry_tolerance: A step that changes the pose by at most so many metres and radians is
            blocked. By default 1e-4.
        compress_frames: Pass frames through the lossy codec that the training data did. By default
            this is on.
        insist: Go on with a camera, body or goal that the policy was not trained for.
        lanes: The number of environments in each worker, for a trained policy. By default 8.
        agent_options: Keyword arguments for an agent's class, or for a trained policy's own
            `choose_actions`, as {name: value}.
        videos: Film so many episodes, from the first.
        wandb: Add the scores and videos to the policy's wandb run.
        goal_vectors: A file with further goals, for a policy that was trained with such a file.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
        runtime: The simulator and its workers.
    """
    options = dict(locals())  # These are the arguments, by name.
    refuse_ambiguous_policy(policy, SCRIPTS)
    check_options(options, kind_of(policy))
    if is_on_hub(policy):
        options["policy"] = policy = local_policy(policy, trust_code)
    saved = None
    if kind_of(policy) == "trained":
        saved = stored_policy(Path(policy))
    plan = plan_evaluation(options, saved)

    # Play the units that are not done yet, and complete the folder.
    results = plan.results_in(identify_simulator(runtime, plan.split.protocol))
    settings = results.settings
    if not run_job(
        plan.output, plan.job, plan.units, runtime, settings, results.sources, results.write
    ):
        return None
    summary = results.read()
    if wandb:
        results.add_to_wandb(summary)
    return summary


class EvaluationPlan(NamedTuple):
    """An evaluation whose inputs have been checked, and of which nothing is written yet."""

    output: Output
    job: EvaluationJob
    agent: Provenance
    split: Split
    split_size: int
    units: list[Unit]

    def results_in(self, simulator: SimulatorCard) -> Results:
        return Results(self.job, self.agent, self.split, self.split_size, self.units, simulator)


def plan_evaluation(options: Mapping[str, Any], saved: "SavedPolicy | None") -> EvaluationPlan:
    """Check all the arguments of `evaluate` against the episodes and any trained policy."""
    policy = options["policy"]
    protocol = options["protocol"]
    scenes = options["scenes"]
    objects = options["objects"]

    # Read the episodes, and check them and the output folder.
    path = local_path(options["episodes"])
    source: Source | None = "reference_replay" if policy == "replay" else None
    on_offer = _protocols_on_offer(protocol, policy, saved)
    try:
        split = read_split(path, options["limit"], source, on_offer, options["spread"])
    except OtherTask as error:
        if protocol is not None:
            raise
        raise OnavError(
            f"The task of {policy} is {error.offered}, and {path} holds {error.held} episodes. "
            "Give it episodes of its own task, or evaluate a policy for theirs."
        ) from None
    predictions = None
    if not _is_scored(split, policy, options["wandb"]):
        predictions = predictions_file(split)
    if protocol is None:
        refuse_rules_of_houses(split.protocol, split.benchmarks)
    read = [*split.places, scenes, objects, protocol_file(protocol), options["goal_vectors"]]
    if saved:
        read.append(policy)
    unwritten = [name for name in (PREDICTIONS_FILE, PREDICTION_LINES_FILE) if name != predictions]
    output = Output(options["out"], "eval", read, unwritten)
    _require_playable(split, path, objects, source)
    units = cut_into_units(split, scenes, objects, _EPISODES_PER_UNIT)

    # Make the actor.
    if saved is None:
        actor, agent = untrained_agent(str(policy), options["agent_options"] or {}, split)
    else:
        from onav.evaluation.trained_agent import trained_agent  # Other agents need no torch.

        actor, agent = trained_agent(Path(policy), saved, options, split, units, output.folder)

    filmed = _video_names(split, options["videos"])
    actor = Following(actor, split.protocol)
    seed = options["seed"]
    job = EvaluationJob(actor, split.protocol, seed, source, output.folder, filmed, predictions)
    split_size = _size_of_whole(split, path, options["limit"])
    return EvaluationPlan(output, job, agent, split, split_size, units)


def _protocols_on_offer(
    protocol: str | Path | None, policy: str | Path, saved: "SavedPolicy | None"
) -> Sequence[Protocol] | None:
    """Return the protocols that the episodes may be played under, or None for their own."""
    if protocol is not None:
        return [load_protocol(protocol)]
    if saved:
        return [_for_guides(each) for each in saved.card.inputs.protocols]
    if policy in SCRIPTS:
        return None
    agent_class(str(policy))  # A fault in the class is named first.
    raise OnavError(f"Name the camera and body for {policy}: --protocol hm3d-2022, say.")


def _for_guides(protocol: Protocol) -> Protocol:
    """Return a policy's protocol without the roles that it was trained on, as VLN-CE scores it."""
    if protocol.episodes is None:
        return protocol
    choice = None
    if protocol.episodes.languages:
        choice = msgspec.structs.replace(protocol.episodes, roles=None)
    return msgspec.structs.replace(protocol, episodes=choice)


def _is_scored(split: Split, policy: str | Path, wandb: bool) -> bool:
    """Return False for a test split, which keeps its goals secret, or refuse it."""
    secret = sum(not episode.is_scored for episode in split.episodes)
    if not secret:
        return True
    path = split.places[0]
    if policy in SCRIPTS and policy != "random":
        split.require_goals()
    if secret < len(split.episodes):
        raise OnavError(f"{secret:,} of the episodes in {path} have no goals, and the others have.")
    if wandb:
        raise OnavError(f"--wandb adds scores, and {path} has no goals to give any.")
    return False


def _require_playable(
    split: Split, path: Path, objects: str | Path | None, source: Source | None
) -> None:
    if split.unusable:
        raise split.unusable[0].error
    require_objects(split, objects)
    refuse_unused_objects(path, split, objects)
    if source and any(episode.demonstration_steps is None for episode in split.episodes):
        raise OnavError(f"--policy replay needs a reference_replay in every episode of {path}.")
    straight = sum(episode.seeks_inserted_object for episode in split.episodes)
    if straight:
        log.info(
            f"{straight:,} episode(s) seek an inserted object. As in Habitat-Web, their distances "
            "are straight lines, and they succeed within 1 m."
        )


def _video_names(split: Split, count: int) -> dict[tuple[Path, int], str]:
    return {
        (episode.file, episode.position): f"{VIDEOS_FOLDER}/{number:05d}.mp4"
        for number, episode in enumerate(split.episodes[:count])
    }


def _size_of_whole(split: Split, path: Path, limit: int | None) -> int:
    """Return the whole split's number of episodes. It is counted only if a part was read."""
    is_limited = len(split.episodes) == limit
    is_one_scene = path.absolute().parent.name == "content"
    if is_limited or is_one_scene:
        return count_episodes(path, split.protocol.episodes)
    return len(split.episodes)
