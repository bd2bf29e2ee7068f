"""`onav eval --snapshots`: scoring a run's snapshots, even as it trains, and choosing the best."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from onav.evaluation.evaluate import evaluate
from onav.evaluation.options import check_options
from onav.formats import evaluation as stored
from onav.formats import run as run_files
from onav.formats.run import Choice, SnapshotScores, step_name
from onav.jobs.outputs import JOB_FILE, WORK_FOLDER, Output
from onav.policies.building import chosen_settings
from onav.sim.jobs.job import EpisodesCrashed
from onav.sim.jobs.runtime import Runtime
from onav.support.errors import OnavError, log
from onav.support.files import is_locked, local_path, locked, write_bytes, write_json_lines
from onav.support.fingerprints import fingerprint
from onav.support.imports import importing_libraries
from onav.support.json_files import read_json, read_json_lines
from onav.support.process_state import restores_process_state
from onav.support.tracking import Tracker
from onav.support.trust import honours_trust_code

if TYPE_CHECKING:
    from onav.policies.saved import SavedPolicy

_POLL_SECONDS = 1.0
_USUAL_PATIENCE = 3600.0
_SCORES = ("success", "spl", "soft_spl")


@restores_process_state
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

    Returns the lines of OUT/scores.jsonl. Each evaluation is in OUT/step-N. A snapshot
    whose episodes crashed gets no line, and makes the call raise once the others are scored.

    Args:
        run: The run's folder.
        episodes: Those to choose on. Report the best policy's score on others.
        scenes: The folder that scene ids are relative to.
        out: The folder to write. In RUN/scores, later evaluations find the scores for their curves.
        best_by: The score that chooses the best snapshot. The other settles ties.
        follow: Wait for more snapshots until the run has finished.
        patience: When following, seconds to wait for a run that is neither training nor finished.
            By default 3600. With 0, it ends when training does, for whatever reason.
        **options: Those of `evaluate`.
    """
    if patience is None:
        patience = _USUAL_PATIENCE
    elif not follow:
        raise OnavError("--patience says how long --follow waits. Add --follow.")
    check_options(options, "trained")
    if best_by not in ("success", "spl") or not patience >= 0:
        raise OnavError("--best_by is success or spl, and --patience cannot be negative.")
    for path in (episodes, scenes):  # Now, since the first snapshot may be hours away.
        if not local_path(path).exists():
            raise OnavError(f"There is no {path}. Check the path.")
    run = local_path(run)
    output = Output(out, "eval --snapshots", [run, episodes, scenes])
    for step in _policies_of(run):  # Each would be refused, but only in its turn.
        Output(output.folder / step_name(step), "eval")
    if not (follow or _policies_of(run)):
        raise OnavError(
            f"{run} has no snapshots. Name a run that was trained with "
            "--checkpoints.snapshot_every_steps N."
        )
    with ExitStack() as stack:
        scores = _Scores(output, best_by, {"episodes": episodes, "scenes": scenes} | options, stack)
        waited = 0.0
        while True:
            # Asked before the folder is read, so that training cannot add a snapshot in between.
            is_training = follow and _is_training(run)
            is_finished = (run_files.final_step(run) or -1) >= run_files.step_reached(run)
            if scores.catch_up(_policies_of(run)):
                waited = 0.0
                continue  # Scoring takes time, in which training may have gone on.
            if is_training:
                waited = 0.0
            elif is_finished or not (follow and patience):
                break
            elif waited >= patience:
                raise OnavError(
                    f"{run} is unfinished, and has not been training for {patience:g} s "
                    "(--patience). The scores so far are kept, and the same command continues."
                )
            time.sleep(_POLL_SECONDS)
            waited += _POLL_SECONDS
    if scores.crashes:
        raise EpisodesCrashed("\n  ".join(scores.crashes.values()))
    lines = run_files.scores_in(output.folder)
    if len(lines) > 1:
        log.warning(
            f"{output.folder / 'best'} was chosen on these episodes, so its score here is "
            "optimistic. Report its score on others."
        )
    return [msgspec.to_builtins(line) for line in lines]


def _is_training(run: Path) -> bool:
    return (run / run_files.LIVE_LOCK).exists() and is_locked(run / run_files.LIVE_LOCK)


def _policies_of(run: Path) -> dict[int, Path]:
    final = run_files.final_step(run)
    return dict(
        sorted((({final: run / "policy"} if final else {}) | run_files.snapshots_of(run)).items())
    )


def _card_of(policy: Path) -> bytes | None:
    """It holds the digest of the weights. It is absent for a moment while they are replaced."""
    with suppress(FileNotFoundError):
        return (policy / "config.json").read_bytes()
    return None


def _load(policy: Path) -> "SavedPolicy":
    with importing_libraries():
        from onav.policies.saved import load_policy  # `onav eval --help` needs no torch.

    return load_policy(policy)


def _sound_summary(folder: Path) -> stored.Summary | None:
    """Return None unless the evaluation is complete, and none of its episodes crashed."""
    with suppress(OnavError, FileNotFoundError):
        summary = read_json(folder / stored.SUMMARY_FILE, stored.Summary)
        return None if summary.crashed else summary
    return None


class _Scores:
    def __init__(
        self, output: Output, best_by: str, options: dict[str, Any], stack: ExitStack
    ) -> None:
        """`stack` holds its lock and ends its wandb run."""
        self._output, self._folder, self._best_by = output, output.folder, best_by
        self._options, self._stack = options, stack
        self._logs_to_wandb = options.pop("wandb", False)
        self._tracker: Tracker | None = None
        self._cards: dict[int, bytes | None] = {}
        self._policies: dict[int, tuple[Path, str]] = {}
        """Those that have been seen to, with their fingerprints."""
        self.crashes: dict[int, str] = {}
        """The error of each step whose episodes crashed."""

    def catch_up(self, policies: Mapping[int, Path]) -> bool:
        """Score what is new. Returns whether there was any."""
        has_news = False
        self._policies = {step: each for step, each in self._policies.items() if step in policies}
        for step, policy in policies.items():
            card = _card_of(policy)
            if step in self._cards and self._cards[step] == card:
                continue
            has_news = True
            try:
                self._score(step, policy, policies)
                self._cards[step] = card
            except (OnavError, FileNotFoundError):
                if _card_of(policy) == card:  # Or else training replaced it meanwhile.
                    raise
        return has_news

    def _score(self, step: int, policy: Path, policies: Mapping[int, Path]) -> None:
        saved, folder = _load(policy), self._folder / step_name(step)
        if not self._cards:
            self._begin(saved)
        with locked(self._folder / ".locks" / "publishing"):
            _set_aside_if_superseded(folder, saved.fingerprint)
        is_new = _sound_summary(folder) is None
        self.crashes.pop(step, None)
        try:
            summary = evaluate(policy, out=folder, **self._options)
        except EpisodesCrashed as error:
            self.crashes[step] = str(error)
            return
        if summary is not None and "success" not in summary:
            raise OnavError("These episodes have no goals, so they cannot choose a snapshot.")
        self._policies[step] = (policy, saved.fingerprint)
        # Scores that were published before stay listed until their turn has come.
        is_due = is_new or step == max(policies)
        if summary is not None and is_due:
            with locked(self._folder / ".locks" / "publishing"):
                self._publish(step, policies)
        if summary is not None and is_new:
            log.info(f"Step {step}: success {summary['success']:.1%}, SPL {summary['spl']:.1%}.")
        sent = self._folder / WORK_FOLDER / f"sent-{step}-{saved.fingerprint}"
        if summary is not None and self._tracker and not sent.exists():
            self._tracker.log({"step": step, "scores": {name: summary[name] for name in _SCORES}})
            write_bytes(sent, b"")

    def _begin(self, saved: "SavedPolicy") -> None:
        origin, part = saved.card.training, self._options.get("runtime", Runtime()).part
        if self._logs_to_wandb and not origin.wandb:
            raise OnavError(f"{saved.folder} was not trained with wandb, so it has no project.")
        self._stack.enter_context(locked(run_files.scoring_lock(self._folder, part)))
        may_change = ("callbacks", "code", "dagger")  # In the course of one run.
        settings = chosen_settings(saved.card)
        settings = {k: v for k, v in settings.items() if not k.startswith(may_change)}
        self._output.claim({"run": settings | {"seed": origin.seed}}, {})
        if self._logs_to_wandb and origin.wandb and not self._tracker:
            # Two processes cannot write to one wandb run at a time, so this is a run beside it.
            name = f"{origin.wandb['name']}/{self._folder.resolve().name}"
            own = {"id": fingerprint([origin.wandb["id"], name])[:12], "name": name}
            self._tracker = Tracker(origin.wandb | own, self._folder)
            self._stack.enter_context(self._tracker)

    def _way_of_scoring(self, step: int) -> dict[str, Any] | None:
        with suppress(OnavError, FileNotFoundError):
            job = read_json(self._folder / step_name(step) / JOB_FILE, dict)
            return {name: value for name, value in job.items() if name not in ("policy", "sources")}
        return None

    def _publish(self, latest: int, policies: Mapping[int, Path]) -> None:
        """A deleted snapshot keeps its line, and stays the best for as long as none is better."""
        way, sources = self._way_of_scoring(latest), dict(self._policies)
        lines = [
            line
            for line in run_files.scores_in(self._folder)
            if line.step not in policies and self._way_of_scoring(line.step) == way
        ]
        kept = self._folder / "best"
        sources |= {x.step: (kept, x.policy) for x in lines if x.best and _card_of(kept)}
        for step, (_, digest) in self._policies.items():
            if summary := _sound_summary(self._folder / step_name(step)):
                scores = {name: getattr(summary, name) for name in _SCORES}
                lines.append(
                    SnapshotScores(step=step, episodes=summary.episodes, policy=digest, **scores)
                )
        lines.sort(key=lambda line: line.step)
        at_hand = (line for line in lines if line.step in sources)
        best = max(at_hand, key=lambda x: (getattr(x, self._best_by), x.success, x.spl, x.step))
        results = self._folder / step_name(best.step) / stored.EPISODES_FILE
        played = [result.identity for result in read_json_lines(results, stored.EpisodeResult)]
        choice = Choice(by=self._best_by, among=[line.step for line in lines], episodes=played)
        saved, change = _load(sources[best.step][0]), msgspec.structs.replace
        if saved.fingerprint == best.policy:  # Or else it has been replaced, and is scored again.
            card = change(saved.card, training=change(saved.card.training, chosen=choice))
            replace(saved, card=card).save(kept)
        marked = (change(line, best=line is best) for line in lines)
        write_json_lines(self._folder / run_files.SCORES_FILE, marked)


def _set_aside_if_superseded(folder: Path, policy: str) -> None:
    """After a kill, a run trains some steps again, and on a GPU ends with other weights."""
    with suppress(OnavError, FileNotFoundError, KeyError, TypeError):
        if read_json(folder / JOB_FILE, dict)["policy"]["fingerprint"] != policy:
            taken = len(list(folder.parent.glob("superseded/*")))
            aside = folder.parent / "superseded" / f"{taken:03d}-{folder.name}"
            aside.parent.mkdir(exist_ok=True)
            folder.rename(aside)
            log.warning(f"The snapshot of {folder} has other weights now. That moves to {aside}.")
