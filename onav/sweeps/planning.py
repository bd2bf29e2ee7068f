"""From a sweep's file to its runs and their jobs. Every run is checked as its commands would."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from onav.data.agreement import PackedOtherwise
from onav.formats.dataset import Dataset
from onav.formats.run import has_finished, step_reached
from onav.formats.sweep import SweepRecord, dataset_in, evaluation_in, run_in
from onav.spec.effects import READ_BY_PACKING
from onav.spec.written import is_within
from onav.support.errors import OnavError
from onav.support.fingerprints import fingerprint, list_differences
from onav.support.progress import Progress
from onav.support.storage import Place
from onav.support.trust import is_trusting
from onav.sweeps import checks
from onav.sweeps.file import SweepFile
from onav.sweeps.grid import Point, points_of
from onav.sweeps.identity import identity_of_run, name_of_encoded
from onav.sweeps.jobs import Job, Run
from onav.sweeps.options import as_arguments
from onav.training.request import Request
from onav.training.train import request_for

_MOST_NAMED = 3


class Planner:
    """Finds what is left to do for each run of a sweep.

    Args:
        file: The sweep's file.
        out: The sweep's folder, in which nothing is written.
        record: The runs that the folder has had.
        queued: The names of the runs that Slurm has yet to train, or is training.
        scratch: An empty folder, for the encoders' weights.
    """

    def __init__(
        self,
        file: SweepFile,
        out: Path,
        record: SweepRecord,
        queued: Collection[str],
        scratch: Path,
    ) -> None:
        self._file = file
        self._out = out
        self._record = record
        self._queued = queued
        self._scratch = scratch
        self._names = {fingerprint(run.identity): name for name, run in record.runs.items()}
        self._opened: dict[Place, Dataset] = {}
        self._encoded: dict[str, tuple[Dataset, Job | None]] = {}
        self._passed: dict[str, list[str]] = {}
        """It has the encoded datasets of each new run that was checked, whatever its seed."""
        self._trust = {"trust_code": True} if is_trusting() else {}

    def runs(self) -> list[Run]:
        """Return the runs of the grid, or else refuse it with the faults of all its runs."""
        points = points_of(self._file.grid)
        runs: dict[str, Run] = {}
        faults = defaultdict(list)
        with Progress("check", len(points)) as progress:
            for point in points:
                try:
                    run = self._run_at(point)
                    _require_new(run, runs)
                    runs[run.name] = run
                except OnavError as error:
                    faults[str(error)].append(point.name_with(point.values.get("seed", "*")))
                progress.advance()
        if faults:
            raise _refusal(faults, len(points))
        return list(runs.values())

    def _run_at(self, point: Point) -> Run:
        options = self._file.training_with(point.values) | self._trust
        # Its settings decide its name, so at first it has no folder of its own.
        request = request_for(as_arguments("train", options | {"out": self._scratch / "run"}))
        sources = [self._open(place) for place in request.data]
        identity = identity_of_run(request, [each.manifest.fingerprint for each in sources])
        name = self._names.get(fingerprint(identity)) or point.name_with(request.recipe.seed)
        self._require_unchanged(name, identity)

        folder = run_in(self._out, name)
        options["out"] = str(folder)
        request = request_for(as_arguments("train", options))
        if _has_begun(folder):
            encoded = self._record.runs[name].encoded
            training = self._continued(name, options, request, encoded)
        else:
            encoded = self._check_new(name, options, request, identity)
            training = self._training(name, options, encoded)

        jobs = []
        if training:
            jobs += [*training.needs, training]
        if self._file.eval is not None:
            evaluation = Job("eval", name, self._evaluating(name), tuple(jobs[-1:]))
            if training or not checks.is_evaluated(evaluation.options):
                jobs.append(evaluation)
        return Run(name, identity, encoded, jobs)

    def _open(self, place: Place) -> Dataset:
        if place not in self._opened:
            self._opened[place] = Dataset(place)
        return self._opened[place]

    def _require_unchanged(self, name: str, identity: Mapping[str, Any]) -> None:
        """Refuse to give the name of a run that has begun to another."""
        folder = run_in(self._out, name)
        if not (_has_begun(folder) or name in self._queued):
            return
        if name not in self._record.runs:
            raise OnavError(f"{folder} holds a run that this sweep did not begin. Move it.")
        changes = list_differences(self._record.runs[name].identity, identity, "there", "now")
        if changes:
            raise OnavError(
                "The run of this name was begun with other settings or data. Restore them, put "
                f"the new value into the grid beside the old, or choose another --out.{changes}"
            )

    def _check_new(
        self, name: str, options: dict[str, Any], request: Request, identity: Mapping[str, Any]
    ) -> list[str]:
        """Check a run that has no checkpoint, and return the datasets to encode for it."""
        unseeded = fingerprint({**identity, "seed": None})
        if unseeded in self._passed:
            return self._passed[unseeded]
        sources = [self._open(place) for place in request.data]
        encoded = []
        try:
            setup = checks.new_run(request, sources, is_readable=True)
        except PackedOtherwise:
            if not all(source.codecs for source in sources):
                raise
            frames = [source.manifest.fingerprint for source in sources]
            encoded = [name_of_encoded(request.recipe, each) for each in frames]
            datasets, jobs = zip(*self._encodings(options, encoded), strict=True)
            setup = checks.new_run(request, datasets, is_readable=not any(jobs))
        if self._file.eval is not None:
            checks.future_evaluation(self._evaluating(name), setup, self._scratch)
        self._passed[unseeded] = encoded
        return encoded

    def _continued(
        self, name: str, options: dict[str, Any], request: Request, encoded: list[str]
    ) -> Job | None:
        """Check a run that has begun, and return its job unless it has finished."""
        has_policy = has_finished(request.out)
        has_data = all(dataset_in(self._out, each).exists() for each in encoded)
        if has_policy and not (has_data and step_reached(request.out)):
            return None  # A finished run's checkpoints and encoded datasets may be deleted.
        training = self._training(name, options, encoded)
        if training.needs:
            return training  # It checks the checkpoint itself, once the data is there again.
        setup = checks.begun_run(request_for(as_arguments("train", training.options)))
        if has_policy and setup.is_finished:
            return None
        if self._file.eval is not None:
            checks.future_evaluation(self._evaluating(name), setup, self._scratch)
        return training

    def _training(self, name: str, options: dict[str, Any], encoded: list[str]) -> Job:
        if not encoded:
            return Job("train", name, options)
        needs = tuple(job for _, job in self._encodings(options, encoded) if job)
        data = [str(dataset_in(self._out, each)) for each in encoded]
        return Job("train", name, options | {"data": data}, needs)

    def _encodings(
        self, options: Mapping[str, Any], names: list[str]
    ) -> list[tuple[Dataset, Job | None]]:
        """Return each of a run's encoded datasets, with the job that has yet to make it, if any."""
        for name, frames in zip(names, options["data"], strict=True):
            if name in self._encoded:
                continue
            encoding = {
                "data": frames,
                "config": options["config"],
                "overrides": _read_by_encoding(options["overrides"]),
                "out": str(dataset_in(self._out, name)),
            }
            job = Job("encode", name, encoding | self._file.encode | self._trust)
            dataset, is_made = checks.encoding(job.options, self._scratch)
            self._encoded[name] = (dataset, None if is_made else job)
        return [self._encoded[name] for name in names]

    def _evaluating(self, name: str) -> dict[str, Any]:
        """Return the options of a run's evaluation."""
        assert self._file.eval is not None
        places = {"policy": run_in(self._out, name), "out": evaluation_in(self._out, name)}
        return {key: str(path) for key, path in places.items()} | self._file.eval | self._trust


def _has_begun(run: Path) -> bool:
    return step_reached(run) > 0 or has_finished(run)


def _read_by_encoding(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a run's settings that `encode` takes."""
    settings: dict[str, Any] = {}
    for setting, value in overrides.items():
        if setting == "backbone" and isinstance(value, Mapping):  # It reads only a part of these.
            settings |= {f"backbone.{name}": each for name, each in value.items()}
        else:
            settings[setting] = value
    return {
        setting: value
        for setting, value in settings.items()
        if is_within(setting, *READ_BY_PACKING, "cache")
    }


def _require_new(run: Run, others: Mapping[str, Run]) -> None:
    for other in others.values():
        if other.name == run.name or other.identity == run.identity:
            raise OnavError(
                f"It is the same run as {other.name}. Take out a value that is repeated, or a "
                "setting that changes no result."
            )


def _refusal(faults: Mapping[str, list[str]], runs: int) -> OnavError:
    """Return an error that has each fault once, after the runs that have it."""
    faulty = sum(map(len, faults.values()))
    message = f"Nothing was started, since {faulty} of the {runs} run(s) would fail:"
    for fault, names in faults.items():
        named = ", ".join(names[:_MOST_NAMED])
        if len(names) > _MOST_NAMED:
            named += f" and {len(names) - _MOST_NAMED} more"
        message += f"\n  {named}:\n    " + fault.replace("\n  ", "\n      ")
    if any(" --" in fault.replace("another --out", "") for fault in faults):
        message += "\n  In the sweep's file, write an option without its dashes, under its command."
    return OnavError(message)
