"""`onav eval --snapshots`: scoring a run's snapshots, even as it trains, and choosing the best."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from onav.evaluation.agents import stored_policy
from onav.evaluation.best_snapshot import SCORES, Snapshot, publish_scores, sound_summary
from onav.evaluation.evaluate import evaluate
from onav.evaluation.options import check_options
from onav.formats import run as run_files
from onav.formats.run import step_name
from onav.jobs.outputs import JOB_FILE, WORK_FOLDER, Output
from onav.sim.jobs.job import EpisodesCrashed
from onav.sim.jobs.runtime import Runtime
from onav.support.errors import OnavError, log
from onav.support.files import is_locked, local_path, locked, write_bytes
from onav.support.fingerprints import fingerprint
from onav.support.json_files import read_json
from onav.support.process_state import public_function
from onav.support.tracking import Tracker
from onav.support.trust import honours_trust_code

if TYPE_CHECKING:
    from onav.policies.saved import SavedPolicy

_POLL_SECONDS = 1.0
_USUAL_PATIENCE = 3600.0
_MAY_CHANGE = ("callbacks", "code", "dagger")
"""These settings may change in the course of one run."""


@public_function
@honours_trust_code
def evaluate_snapshots(
    run: str | Path,
    episodes: str | Path,
    scenes: str | Path,
    out: str | Path,
    *,
    best_by: Literal["success", "spl"] = "success",
    follow: bool = False,
    patience: float | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Score each snapshot of a run and its final policy, and keep the best as OUT/best.

    It returns the lines of OUT/scores.jsonl. Each evaluation is in OUT/step-N. A snapshot
    whose episodes crashed gets no line, and makes the call raise once the others are scored.

    Args:
        run: The run's folder.
        episodes: The episodes to choose on. Report the best policy's score on others.
        scenes: The folder that scene ids are relative to.
        out: The folder to write. In RUN/scores, later evaluations find the scores for their curves.
        best_by: The score that chooses the best snapshot. The other settles ties.
        follow: Wait for more snapshots until the run has finished.
        patience: The seconds that `follow` waits for a run that is neither training nor finished.
            By default 3600. With 0, it ends when training does, for whatever reason.
        **options: The options of `evaluate`.
    """
    if patience is None:
        patience = _USUAL_PATIENCE
    elif not follow:
        raise OnavError("--patience says how long --follow waits. Add --follow.")
    check_options(options, "trained")
    if best_by not in ("success", "spl") or not patience >= 0:
        raise OnavError("--best_by is success or spl, and --patience cannot be negative.")

    # Check the paths and every output folder now, since the first snapshot may be hours away.
    for path in (episodes, scenes):
        if not local_path(path).exists():
            raise OnavError(f"There is no {path}. Check the path.")
    run = local_path(run)
    output = Output(out, "eval --snapshots", [run, episodes, scenes])
    for step in _policies_of(run):
        Output(output.folder / step_name(step), "eval")
    if not (follow or _policies_of(run)):
        raise OnavError(
            f"{run} has no snapshots. Name a run that was trained with "
            "--checkpoints.snapshot_every_steps N."
        )

    with ExitStack() as stack:
        scorer = _Scorer(output, best_by, {"episodes": episodes, "scenes": scenes} | options, stack)
        _score_until_finished(run, scorer, follow, patience)
    if scorer.crashes:
        raise EpisodesCrashed("\n  ".join(scorer.crashes.values()))
    lines = run_files.scores_in(output.folder)
    if len(lines) > 1:
        log.warning(
            f"{output.folder / 'best'} was chosen on these episodes, so its score here is "
            "optimistic. Report its score on others."
        )
    return [msgspec.to_builtins(line) for line in lines]


def _score_until_finished(run: Path, scorer: "_Scorer", follow: bool, patience: float) -> None:
    lock = run / run_files.LIVE_LOCK
    waited = 0.0
    while True:
        # Ask before reading the folder, so that training cannot add a snapshot in between.
        is_training = follow and lock.exists() and is_locked(lock)
        is_finished = (run_files.final_step(run) or -1) >= run_files.step_reached(run)
        if scorer.catch_up(_policies_of(run)):
            waited = 0.0
            continue  # Scoring takes time, in which training may have gone on.
        if is_training:
            waited = 0.0
        elif is_finished or not (follow and patience):
            return
        elif waited >= patience:
            raise OnavError(
                f"{run} is unfinished, and has not been training for {patience:g} s "
                "(--patience). The scores so far are kept, and the same command continues."
            )
        time.sleep(_POLL_SECONDS)
        waited += _POLL_SECONDS


def _policies_of(run: Path) -> dict[int, Path]:
    """Return the snapshots and any final policy, by step and oldest first."""
    final = run_files.final_step(run)
    policies = run_files.snapshots_of(run)
    if final:
        policies.setdefault(final, run / "policy")
    return dict(sorted(policies.items()))


def _card_of(policy: Path) -> bytes | None:
    """Return config.json, which has the weights' digest, or None while training replaces it."""
    with suppress(FileNotFoundError):
        return (policy / "config.json").read_bytes()
    return None


class _Scorer:
    """It evaluates each snapshot once. The `stack` holds its lock, and ends its wandb run."""

    def __init__(
        self, output: Output, best_by: str, options: dict[str, Any], stack: ExitStack
    ) -> None:
        self.crashes: dict[int, str] = {}
        """The error of each step whose episodes crashed."""
        self._output = output
        self._folder = output.folder
        self._best_by = best_by
        self._logs_to_wandb = options.pop("wandb", False)
        self._options = options
        self._stack = stack
        self._tracker: Tracker | None = None
        self._cards: dict[int, bytes | None] = {}
        self._scored: dict[int, Snapshot] = {}

    def catch_up(self, policies: Mapping[int, Path]) -> bool:
        """Score the policies that are new or have changed. Return True if there were any."""
        has_news = False
        self._scored = {step: each for step, each in self._scored.items() if step in policies}
        for step, policy in policies.items():
            card = _card_of(policy)
            if step in self._cards and self._cards[step] == card:
                continue
            has_news = True
            try:
                self._score(step, policies)
                self._cards[step] = card
            except (OnavError, FileNotFoundError):
                if _card_of(policy) == card:  # Or else training replaced it meanwhile.
                    raise
        return has_news

    def _score(self, step: int, policies: Mapping[int, Path]) -> None:
        saved = stored_policy(policies[step])
        snapshot = Snapshot(policies[step], saved.fingerprint)
        if not self._cards:
            self._begin(saved)
        folder = self._folder / step_name(step)
        publishing = self._folder / ".locks" / "publishing"
        with locked(publishing):
            _set_aside_if_superseded(folder, snapshot.fingerprint)
        is_new = sound_summary(folder) is None
        self.crashes.pop(step, None)
        try:
            summary = evaluate(snapshot.folder, out=folder, **self._options)
        except EpisodesCrashed as error:
            self.crashes[step] = str(error)
            return
        self._scored[step] = snapshot
        if summary is None:
            return
        if "success" not in summary:
            raise OnavError("These episodes have no goals, so they cannot choose a snapshot.")

        # Scores that were published before stay listed until their turn has come.
        if is_new or step == max(policies):
            with locked(publishing):
                publish_scores(self._folder, self._scored, policies, step, self._best_by)
        if is_new:
            log.info(f"Step {step}: success {summary['success']:.1%}, SPL {summary['spl']:.1%}.")
        sent = self._folder / WORK_FOLDER / f"sent-{step}-{snapshot.fingerprint}"
        if self._tracker and not sent.exists():
            self._tracker.log({"step": step, "scores": {name: summary[name] for name in SCORES}})
            write_bytes(sent, b"")

    def _begin(self, saved: "SavedPolicy") -> None:
        """Claim the folder for the run of this policy, and open any wandb run."""
        from onav.policies.family import chosen_settings  # `onav eval --help` needs no torch.

        training = saved.card.training
        if self._logs_to_wandb and not training.wandb:
            raise OnavError(f"{saved.folder} was not trained with wandb, so it has no project.")
        part = self._options.get("runtime", Runtime()).part
        self._stack.enter_context(locked(run_files.scoring_lock(self._folder, part)))
        chosen = chosen_settings(saved.card)
        lasting = {name: chosen[name] for name in chosen if not name.startswith(_MAY_CHANGE)}
        self._output.claim({"run": lasting | {"seed": training.seed}}, {})
        if self._logs_to_wandb and training.wandb and not self._tracker:
            # Two processes cannot write to one wandb run at a time, so this is a run beside it.
            name = f"{training.wandb['name']}/{self._folder.resolve().name}"
            own = {"id": fingerprint([training.wandb["id"], name])[:12], "name": name}
            self._tracker = Tracker(training.wandb | own, self._folder)
            self._stack.enter_context(self._tracker)


def _set_aside_if_superseded(folder: Path, policy: str) -> None:
    """Move away an evaluation of other weights, which a GPU gives when it trains a step again."""
    with suppress(OnavError, FileNotFoundError, KeyError, TypeError):
        if read_json(folder / JOB_FILE, dict)["policy"]["fingerprint"] != policy:
            taken = len(list(folder.parent.glob("superseded/*")))
            aside = folder.parent / "superseded" / f"{taken:03d}-{folder.name}"
            aside.parent.mkdir(exist_ok=True)
            folder.rename(aside)
            log.warning(f"The snapshot of {folder} has other weights now. That moves to {aside}.")
