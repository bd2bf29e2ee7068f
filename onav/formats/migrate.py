"""What onav knows of the folders that its earlier releases stored.

Only the check of release 2's episodes is elsewhere, since it needs a simulator.
What those releases stored is never rewritten, and its fingerprints never change. Every package may
import this module, so it imports only `onav.spec` and `onav.support`.
"""

import hashlib
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from onav.spec.recipe import Recipe
from onav.spec.streams import GOAL_TEXT, Stream
from onav.spec.written import Written
from onav.support.components import Component, import_class, option_names, with_defaults
from onav.support.errors import OnavError, log
from onav.support.files import pretty_json
from onav.support.fingerprints import differences, fingerprint
from onav.support.json_files import read_json
from onav.support.settings import merge

FAILED_RULE_SOURCE = "packing.failed"
"""The name, among a job's sources, of the rule that its recipe asked for."""

DAGGER_OF_RELEASE_2: dict[str, Any] = {"takeover": None, "newest_weight": 1.0}
"""These values of later settings say how its rounds went."""

_EARLIER_DATASET_VERSIONS = (1, 2)
_RELEASE_2_RUNNER = "f21a288b209790b397530aa7ea1337656a987b814a2258f2dd02aa5290f3200d"
_COMMANDS_BY_SETTING = {
    "generator": "houses",
    "scripted_demonstrator": "record",
    "rules": "pack",
    "onav_rim_features": "import-rim features",
    "heuristics": "eval",
}


class _Encoder(msgspec.Struct):
    options: Component


class _Inputs(msgspec.Struct):
    encoders: dict[str, _Encoder] = {}
    streams: dict[str, Stream] = {}


class _Job(msgspec.Struct):
    """The part of a job.json that describes a dataset. A recording has it under `rendered`."""

    sources: dict[str, str] = {}
    inputs: _Inputs | None = None
    rules: dict[str, Any] | None = None
    rendered: "_Job | None" = None


def _job_in(folder: Path) -> _Job | None:
    path = folder / "job.json"
    if not path.is_file():
        return None
    return read_json(path, _Job)


def was_begun_with(folder: Path, source: str, value: str) -> bool:
    """Return True if the job in `folder` has this source, or began before that was recorded."""
    job = _job_in(folder)
    return job is not None and job.sources.get(source, value) == value


def kept_failures_by_default(folder: Path) -> bool:
    """Return True if the job in `folder` began in release 1 or 2, and kept its failed replays.

    `packing.failed: keep` was their default, and they did not record what the recipe asked for.
    """
    job = _job_in(folder)
    if job is None or not was_begun_with(folder, FAILED_RULE_SOURCE, "auto"):
        return False
    rules = (job.rendered or job).rules or {}
    return rules.get("failed") == "keep"


def encoders_begun_with(folder: Path) -> dict[str, Component]:
    """Return the stored options of the encoders that the dataset in `folder` was begun with.

    A dataset that release 1 or 2 began goes on with the defaults that its encoders had then.
    """
    job = _job_in(folder) or _Job()
    inputs = (job.rendered or job).inputs or _Inputs()
    return {name: encoder.options for name, encoder in inputs.encoders.items()}


def readings_as_begun(readings: Mapping[str, Stream], folder: Path) -> dict[str, Stream]:
    """Give the goal's text the size that the dataset in `folder` was begun with.

    Release 2 stored 2,048 bytes of it.
    """
    job = _job_in(folder) or _Job()
    earlier = ((job.rendered or job).inputs or _Inputs()).streams.get(GOAL_TEXT)
    begun = dict(readings)
    if earlier and earlier.kind == "text" and GOAL_TEXT in begun:
        begun[GOAL_TEXT] = msgspec.structs.replace(begun[GOAL_TEXT], shape=earlier.shape)
    return begun


def encoder_options_like(options: Component, other: Component) -> Component:
    """Return `options` as releases 1 and 2 spelt them, if `other` is theirs and means the same.

    Stored options are part of fingerprints, so they are respelt only in order to be compared.
    """
    options = dict(options)
    if options["class_path"] == "onav.encoders.Text" and "cut" not in other:
        options.pop("cut", None)  # Text that was not cut has the same features either way.
        if options.get("max_tokens") is None:
            options["max_tokens"] = other.get("max_tokens")
    is_former_timm = other.get("preprocessing") == "timm" and "crop_mode" not in other
    if options["class_path"] == "onav.encoders.Timm" and is_former_timm:
        if options.get("preprocessing") == "center":
            options["preprocessing"] = "timm"
        is_square = len(set(np.ravel(options.get("size", 1)))) == 1
        if options.get("crop_mode") == "center" and is_square:
            del options["crop_mode"]
    return options


def manifest_as_before(manifest: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return a new manifest with its folder's earlier version, if nothing else has changed.

    The version counts in the fingerprint, by which runs and encoded datasets know their data. So a
    dataset of release 1 or 2 must keep it when it is mended. The ledger's last receipt has the
    digest of the earlier manifest, and a recording keeps that receipt one folder up.
    """
    paths = [each / ".work" / "whole.json" for each in (folder, folder.parent)]
    receipts = b"".join(path.read_bytes() for path in paths if path.is_file())
    for version in _EARLIER_DATASET_VERSIONS:
        earlier = manifest | {"version": version}
        earlier["fingerprint"] = fingerprint(earlier | {"fingerprint": ""})
        if hashlib.sha256(pretty_json(earlier)).hexdigest().encode() in receipts:
            return earlier
    return manifest


def is_former_runner(content: bytes) -> bool:
    """Return True for release 2's onav_agent.py, unedited. It cannot run today's graphs."""
    return hashlib.sha256(content).hexdigest() == _RELEASE_2_RUNNER


def upgraded_encoder_options(stored: Component) -> Component:
    """Return today's options for an encoder's stored ones. Later ones come back as they are."""
    return _as_formerly_meant(stored, stored)


def were_formerly_stored_for(stored: Component, component: Component) -> bool:
    """Return True if release 1 or 2 stored these options when a recipe named this very encoder."""
    if stored["class_path"] != component["class_path"]:
        return False
    then = upgraded_encoder_options(stored)
    if then == stored:
        return False
    now = _as_formerly_meant(component, stored)
    changes = differences(with_defaults(then, object), with_defaults(now, object))
    return all(name.partition(".")[0] in ("weights", "architecture") for name, _, _ in changes)


def _as_formerly_meant(options: Component, stored: Component) -> Component:
    """Return today's options for what releases 1 and 2 made of `options`.

    `stored` gives any value that was left to a shipped recipe or to a default then.
    """
    cls = import_class(options["class_path"], object)
    if issubclass(cls, import_class("onav.encoders.Text", object)):
        # Text was always cut, and no `cut` was stored.
        if "cut" not in options and "cut" in option_names(cls):
            return {"max_tokens": stored["max_tokens"], **options, "cut": True}
    elif issubclass(cls, import_class("onav.encoders.Timm", object)):
        # `timm` was the default, and cropped the centre of every model. It stored no crop_mode.
        is_timm = options.get("preprocessing", "timm") == "timm"
        if "preprocessing" in stored and is_timm and not options.get("crop_mode"):
            return options | {"preprocessing": "center"}
    return options


def drop_intervals_of_single_scenes(summary: Any) -> None:
    """Take out the intervals that releases 1 and 2 gave a single scene, which are too narrow."""
    groups = [summary.all, summary.reachable_only]
    for breakdown in (summary.by_goal, summary.by_scene, summary.by_start_distance):
        groups += breakdown.values()
    for group in groups:
        if group is not None and group.scenes < 2:
            for name, estimate in group.metrics.items():
                group.metrics[name] = msgspec.structs.replace(estimate, low=None, high=None)


def with_ending_and_sight(result: Any, actions: str, max_steps: int) -> Any:
    """Work out an episode's ending and sight from the one cause that releases 1 and 2 stored.

    Release 1 stored no `actions`, so there an episode chose STOP if it ended before the limit.
    Neither release recorded whether an agent that was stuck had left a goal that it saw.
    """
    if result.ending is not None:
        return result
    cause = result.cause
    if cause in ("never saw the goal", "saw it and left"):
        has_stopped = actions.endswith("0") if actions else result.steps < max_steps
        ending = "wrong stop" if has_stopped else "out of steps"
    elif cause == "stopped too far":
        ending = "wrong stop"
    else:
        ending = cause or "success"

    sight = None
    if result.saw_goal is False:
        sight = "never saw the goal"
    elif cause == "saw it and left":
        sight = cause
    elif result.saw_goal and cause in (None, "stopped too far", "out of steps"):
        sight = "saw it and stayed"
    return msgspec.structs.replace(result, ending=ending, sight=sight)


def lacks_placement_rule(job_file: Path) -> bool:
    """Return True if release 2's `onav episodes` wrote this job file.

    It could put episodes on roofs, walls or furniture, and recorded no rule for placing them.
    """
    return job_file.exists() and "placement" not in read_json(job_file, dict)


def read_model_signature(stream: io.BufferedReader) -> np.ndarray | None:
    """Read the last array of a baked model's file. Return None for release 2, which stored none."""
    if not stream.peek(1):
        return None
    return np.asarray(np.load(stream))


def recipe_of_earlier_run(recipe: Recipe, written: Written, run: Path) -> Recipe:
    """Return the recipe as releases 1 and 2 read it. They learned from failed STOPs."""
    if written.is_own("learn_failed_stops") and not recipe.learn_failed_stops:
        raise OnavError(
            f"{run} began with learn_failed_stops true, which its release took for "
            "granted. Restore that, or choose another --out."
        )
    later = DAGGER_OF_RELEASE_2.items()
    unwritten = {name: value for name, value in later if not written.is_own(f"dagger.{name}")}
    dagger = msgspec.structs.replace(recipe.dagger, **unwritten)
    return msgspec.structs.replace(recipe, learn_failed_stops=True, dagger=dagger)


@contextmanager
def sparing_earlier_run(is_earlier_run: bool) -> Iterator[None]:
    """Turn a refusal into a warning for a run of release 1 or 2, which it would only strand."""
    try:
        yield
    except OnavError as fault:
        if not is_earlier_run:
            raise
        log.warning(f"This run goes on as it began, but a new one would be refused: {fault}")


def command_of_older_job(job: Mapping[str, Any]) -> str | None:
    """Return the command that wrote a job.json of release 1, which only its settings tell."""
    if job.keys() & {"simulator", "rooms", "rgb_fts"}:
        for setting, command in _COMMANDS_BY_SETTING.items():
            if setting in job:
                return command
    return None


def is_older_run(folder: Path) -> bool:
    """Return True for a run of release 1, which has no job.json.

    A copy of a run's config.yaml is not enough, since that is how people start another.
    """
    config = folder / "config.yaml"
    has_metrics = (folder / "metrics.jsonl").is_file()
    if any(folder.glob(f"checkpoints/step-{'[0-9]' * 8}.ckpt")):
        return has_metrics or not config.exists()
    return has_metrics and config.is_file() and config.read_bytes().startswith(b"# Data: ")


def with_later_defaults(job: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored job with the default of each of `settings` that did not exist yet."""
    filled = dict(job)
    for name, value in settings.items():
        if isinstance(value, msgspec.Struct):
            with suppress(msgspec.ValidationError):
                whole = msgspec.to_builtins(msgspec.convert(job.get(name), type(value)))
                filled[name] = merge(whole, job[name])
    return filled


def warn_if_sources_are_unknown(job: Mapping[str, Any], folder: Path) -> None:
    """Warn that a job of release 1, which has no digests of its inputs, is taken on trust."""
    if job.get("sources") is None:
        log.warning(
            f"{folder} is from release 1, which recorded less about its inputs. It is "
            "taken to be made from these; if any was edited since, choose another --out."
        )


def is_bare_result(receipt: bytes) -> bool:
    """Return True for a receipt of release 1, which is a piece's result and nothing more."""
    return b'"checksum"' not in receipt and b'"files"' not in receipt


def black_frames_refusal(folder: Path, mesh: Path) -> OnavError:
    """Return the error for a folder that has work in a mesh with no material, and no lighting."""
    return OnavError(
        f"{folder} was made by release 2, which drew {mesh} black since it has no material. "
        "Choose another --out, or delete it."
    )
