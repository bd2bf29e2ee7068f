"""A trained policy as an agent to evaluate, with what its results record of it."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from onav.acting.policy_actor import PolicyActor
from onav.evaluation.agents import Provenance
from onav.evaluation.options import HEURISTICS
from onav.formats.evaluation import PolicyRecord
from onav.formats.inputs import Inputs
from onav.formats.run import SCORES_FOLDER, Choice, run_of, scores_in, step_reached
from onav.policies.family import family_of
from onav.policies.saved import SavedPolicy, load_policy
from onav.sim.jobs.runtime import USUAL_LANES
from onav.sim.jobs.units import Unit
from onav.spec.episode import file_stem
from onav.support.errors import OnavError, log
from onav.support.fingerprints import fingerprint
from onav.tasks.split import Split


def trained_agent(
    path: Path,
    saved: SavedPolicy,
    options: Mapping[str, Any],
    split: Split,
    units: list[Unit],
    out: Path,
) -> tuple[PolicyActor, Provenance]:
    """Return the agent of the evaluation in `out`, for these `options` of `evaluate`."""
    acting = (*HEURISTICS, "agent_options")
    asked = {name: options[name] for name in acting if options[name] is not None}
    actor = PolicyActor(
        path,
        saved,
        split,
        options["lanes"] or USUAL_LANES,
        asked,
        insist=options["insist"],
        goal_vectors=options["goal_vectors"],
    )
    _refuse_idle_heuristics(actor, asked)
    training = saved.card.training
    if options["wandb"] and not training.wandb:
        raise OnavError(f"{path} was not trained with wandb, so there is no run to add scores to.")

    scenes = {name for unit in units for name in (unit.scene_name, file_stem(unit.scene_id))}
    familiar = sorted(scenes.intersection(training.scenes))
    if familiar:
        log.warning(
            f"{len(familiar)} of these scenes were in the training data, such as {familiar[0]}."
        )
    chosen_on = _episodes_that_chose(_choice_of(saved, actor.identity, out), split)
    if chosen_on:
        log.warning(
            f"{path} was chosen among its run's snapshots on {chosen_on:,} of these "
            f"{len(split.episodes):,} episodes, so its score on them is optimistic. Report others."
        )
    return actor, Provenance(
        record=_record_of(saved, actor),
        heuristics=actor.options.shared(),
        training=replace(training, settings=training.settings | _as_packed(saved.card.inputs)),
        folder=saved.folder,
        conditions=_conditions_of(saved),
        unseen_goals=actor.unseen_goals,
        familiar_scenes=familiar,
        chosen_on=chosen_on,
    )


def _as_packed(inputs: Inputs) -> dict[str, Any]:
    """Return what the recipe said of packing, under the recipe's own keys, for tables to show."""
    encoders = {name: card.chosen for name, card in inputs.encoders.items()}
    frames = {name: asdict(each) for name, each in inputs.frames.items()}
    return {"encoders": encoders, "frames": frames, "sensors": inputs.sensors}


def _refuse_idle_heuristics(actor: PolicyActor, asked: Mapping[str, Any]) -> None:
    """Refuse an option that this policy, as it now acts, would never read."""
    if "odometry_tolerance" in asked and not actor.options.mask_blocked:
        raise OnavError("--odometry_tolerance tells blocked steps only for --mask_blocked. Add it.")
    formats = actor.card.inputs.frames.values()
    if "compress_frames" in asked and all(each.lossless for each in formats):
        raise OnavError("--compress_frames has no effect: the training data had no lossy codec.")


def _record_of(saved: SavedPolicy, actor: PolicyActor) -> PolicyRecord:
    training = saved.card.training
    return PolicyRecord(
        name=saved.card.policy["class_path"].rpartition(".")[2],
        fingerprint=actor.identity,
        family=family_of(saved),
        step=training.step,
        seed=training.seed,
        untrained_for=actor.untrained_for,
    )


def _conditions_of(saved: SavedPolicy) -> dict[str, str]:
    training = saved.card.training
    conditions = {"precision": training.precision}
    if saved.card.height:
        conditions["trail"] = "by floor"
    if training.chosen:
        conditions["chosen among steps"] = fingerprint(training.chosen.among)
        conditions["chosen on episodes"] = fingerprint(training.chosen.episodes)
    elif saved.folder.name == "best":
        conditions["chosen among steps up to"] = str(step_reached(saved.folder.parent))
    return conditions


def _choice_of(saved: SavedPolicy, digest: str, out: Path) -> Choice | None:
    """Return how a policy was chosen: as the copy in best/, or as the snapshot that won."""
    if saved.card.training.chosen:
        return saved.card.training.chosen
    scores = run_of(saved.folder) / SCORES_FOLDER
    has_won = any(line.best and line.policy == digest for line in scores_in(scores))
    is_choosing = out.resolve().parent == scores.resolve()
    if has_won and not is_choosing:
        with suppress(OnavError):
            return load_policy(scores / "best").card.training.chosen or None
    return None


def _episodes_that_chose(choice: Choice | None, split: Split) -> int:
    if choice is None or len(choice.among) <= 1:
        return 0
    played = set(choice.episodes)
    return sum(episode.identity in played for episode in split.episodes)
