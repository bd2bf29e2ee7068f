"""The packing rules that a command works by, from its recipe's and its other options."""

from pathlib import Path

import msgspec

from onav.jobs.outputs import JOB_FILE
from onav.spec.protocol import SMALL_CAMERA_PROTOCOL
from onav.spec.recipe import PackingRules, Recipe
from onav.spec.written import Written
from onav.support.errors import OnavError
from onav.support.json_files import read_json

ASKED_FOR_FAILURES = "packing.failed"
"""Among a job's sources: the rule that its recipe asked for. Releases 1 and 2 did not record it."""


def rules_with_objects(rules: PackingRules, written: Written) -> PackingRules:
    """Return the rules of a job that has the models of inserted objects."""
    for origin in written.under("packing.inserted_objects"):
        if origin.is_own and origin.value == "leave-out":
            raise OnavError(f"--objects inserts what {origin} leaves out. Drop one.")
    return msgspec.structs.replace(rules, inserted_objects="keep")


def was_begun_with(out: Path, source: str, value: str) -> bool:
    """Return True if a job in `out` has this source, or began before that was recorded."""
    if not (out / JOB_FILE).is_file():
        return False
    return bool(read_json(out / JOB_FILE, dict).get("sources", {}).get(source, value) == value)


def rules_as_begun(rules: PackingRules, out: Path) -> PackingRules:
    """A folder that was begun while failures were kept by default goes on keeping them."""
    if rules.failed != "auto" or not was_begun_with(out, ASKED_FOR_FAILURES, "auto"):
        return rules
    job = read_json(out / JOB_FILE, dict)
    stored = job.get("rendered", job).get("rules") or {}
    if stored.get("failed") == "keep":
        return msgspec.structs.replace(rules, failed="keep")
    return rules


def protocol_asked_by(recipe: Recipe, written: Written) -> str | None:
    """Return None for a shipped recipe's hm3d-small, which leaves the choice to the episodes."""
    if recipe.protocol == SMALL_CAMERA_PROTOCOL and not written.is_own("protocol"):
        return None
    return recipe.protocol
