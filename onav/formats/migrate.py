"""All that onav knows of what its earlier releases stored. No other module speaks of them.

What those releases stored is never rewritten, and its fingerprints never change. Every package may
import this module, so it imports only `onav.spec` and `onav.support`.
"""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from onav.support.components import Component
from onav.support.fingerprints import fingerprint
from onav.support.json_files import read_json

FAILED_RULE_SOURCE = "packing.failed"
"""The name, among a job's sources, of the rule that its recipe asked for."""

_EARLIER_DATASET_VERSIONS = (1, 2)


class _Encoder(msgspec.Struct):
    options: Component


class _Inputs(msgspec.Struct):
    encoders: dict[str, _Encoder] = {}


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


def manifest_as_before(manifest: dict[str, Any], earlier_fingerprint: str | None) -> dict[str, Any]:
    """Return a new manifest with its folder's earlier version, if nothing else has changed.

    The version counts in the fingerprint, by which runs and encoded datasets know their data. So a
    dataset of release 1 or 2 must keep it when a damaged shard is packed again.
    """
    for version in _EARLIER_DATASET_VERSIONS:
        earlier = manifest | {"version": version}
        if fingerprint(earlier | {"fingerprint": ""}) == earlier_fingerprint:
            return earlier
    return manifest
