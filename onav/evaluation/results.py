"""An evaluation's folder: what it answers for, and the files that complete it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from onav.evaluation.agents import Provenance
from onav.evaluation.curves import training_curves
from onav.evaluation.failures import explained
from onav.evaluation.job import EvaluationJob, UnitResults
from onav.evaluation.leaderboard import write_predictions
from onav.evaluation.summary import summarise
from onav.formats import evaluation as stored
from onav.jobs.outputs import code_sources
from onav.sim.jobs.job import EpisodesCrashed
from onav.sim.jobs.units import Unit, scene_label, scenes_fingerprint, sources_of
from onav.sim.navmesh_check import warn_off_navmesh
from onav.sim.simulator import SimulatorCard
from onav.support.errors import log
from onav.support.files import write_bytes, write_json, write_json_lines
from onav.support.fingerprints import fingerprint
from onav.support.json_files import read_json
from onav.support.tracking import Tracker
from onav.tasks.benchmarks import departure_from, name_among
from onav.tasks.split import Split
from onav.tasks.task import task_code


@dataclass
class Results:
    """The results of one job. `split_size` counts the episodes that `split` may be a part of."""

    job: EvaluationJob
    agent: Provenance
    split: Split
    split_size: int
    units: list[Unit]
    simulator: SimulatorCard

    def __post_init__(self) -> None:
        self._folder = self.job.out
        self._setup: dict[str, Any] = {
            "policy": self.agent.record,
            "heuristics": self.agent.heuristics,
            "seed": self.job.seed,
            "protocol": self.split.protocol,
            "simulator": self.simulator,
        }
        scenes = scenes_fingerprint(self.units)
        self._played_on = {"episodes": self.split.fingerprint, "scenes": scenes}
        self.sources = {
            **sources_of(self.split, self.units, self.split.protocol),
            **self.job.actor.sources,
        }
        """The digests in job.json, which a rerun must match."""
        self._conditions = self._conditions_of_a_row()

    @property
    def settings(self) -> dict[str, Any]:
        """Return the settings in job.json, which a rerun must match."""
        settings = self._setup | self._played_on
        settings["units"] = len(self.units)
        settings["lanes"] = self.job.actor.lanes
        settings["videos"] = len(self.job.filmed)
        if any(episode.has_unknown_actions for episode in self.split.episodes):
            settings["replays actions beyond the six"] = True
        return settings

    def write(self, done: Iterable[UnitResults]) -> None:
        """Complete the folder from the results of all its units."""
        if self.job.predictions_file:
            predictions: dict[str, Any] = {}
            for unit in done:
                predictions |= unit.predictions or {}
            write_predictions(self._folder / self.job.predictions_file, self.split, predictions)
            return

        results = []
        pictures = stored.Pictures([], {})
        for unit in done:
            results += unit.results
            pictures.traces += unit.pictures.traces
            pictures.plans |= unit.pictures.plans
        results = explained(results, pictures.traces, self.split.protocol)
        curves = {}
        if self.agent.folder:
            curves = training_curves(self.agent.folder, self.agent.record.step)
        write_json_lines(self._folder / stored.EPISODES_FILE, results)
        write_bytes(self._folder / stored.PICTURES_FILE, msgspec.json.encode(pictures))
        write_bytes(self._folder / stored.CURVE_FILE, msgspec.json.encode(curves))
        write_json(self._folder / stored.SUMMARY_FILE, self._summary(results, pictures))

    def read(self) -> dict[str, Any]:
        """Return the complete folder's summary, and warn of anything in it that may mislead."""
        if self.job.predictions_file:
            path = self._folder / self.job.predictions_file
            return {"episodes": len(self.split.episodes), "predictions": str(path)}
        summary = read_json(self._folder / stored.SUMMARY_FILE, dict)
        if summary["crashed"]:  # With its receipts, the job would have tried them again.
            raise EpisodesCrashed(
                f"{len(summary['crashed']):,} episode(s) crashed in {self._folder}, which lacks "
                "the receipts to try only those again. Choose another --out."
            )
        if summary["unreachable"]:
            log.warning(
                f"{len(summary['unreachable'])} unreachable episode(s) count as failures; see "
                "summary.json."
            )
        warn_off_navmesh(summary.get("off_navmesh"), summary["episodes"], summary["success"] > 0.8)
        return summary

    def add_to_wandb(self, summary: dict[str, Any]) -> None:
        """Log the scores and the videos to the run that trained the policy."""
        assert self.agent.training and self.agent.training.wandb
        scores = {metric: value["mean"] for metric, value in summary["all"]["metrics"].items()}
        values = {"step": self.agent.record.step, "eval": {self._folder.resolve().name: scores}}
        videos = [self._folder / name for name in self.job.filmed.values()]
        with Tracker(self.agent.training.wandb, self._folder) as tracker:
            tracker.log(values, [video for video in videos if video.exists()])

    def _conditions_of_a_row(self) -> dict[str, str]:
        """Return what must be equal, beside the fingerprints, in evaluations that share a row."""
        labels = sorted(set(map(scene_label, self.units)))
        return {
            "scenes": fingerprint([self.sources[label] for label in labels]),
            "goals": fingerprint(self.split.details),
            **self.job.actor.sources,
            **code_sources(task_code(self.split.protocol)),
            **self.agent.conditions,
        }

    def _way_of_following(
        self, pictures: stored.Pictures
    ) -> Literal["actions", "velocities"] | msgspec.UnsetType:
        if not any(trace.predicted for trace in pictures.traces):
            return msgspec.UNSET
        return "velocities" if self.split.protocol.velocity_control else "actions"

    def _summary(
        self, results: list[stored.EpisodeResult], pictures: stored.Pictures
    ) -> stored.Summary:
        agent = self.agent
        split = self.split
        novel = set(agent.unseen_goals)
        unseen = {episode.category for episode in split.episodes if episode.goal_name in novel}
        is_a_part = len(split.episodes) < self.split_size
        return stored.Summary(
            **summarise(results, sorted(unseen)),
            **self._setup,
            waypoints_followed_by=self._way_of_following(pictures),
            scenes_seen_in_training=agent.familiar_scenes,
            chosen_on_episodes=agent.chosen_on or msgspec.UNSET,
            episodes_in_split=self.split_size if is_a_part else msgspec.UNSET,
            unlike_benchmark=departure_from(split.benchmarks, split.protocol) or msgspec.UNSET,
            benchmark_protocol=name_among(split.benchmarks, split.protocol) or msgspec.UNSET,
            fingerprints={
                "policy": agent.record.fingerprint,
                **self._played_on,
                "protocol": fingerprint(split.protocol),
                "simulator": fingerprint(self.simulator),
            },
            conditions=self._conditions,
            training=agent.training.settings if agent.training else msgspec.UNSET,
        )
