"""The commands' results as text."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import onav
from onav.support.errors import OnavError, one_line
from onav.support.files import local_path

_LISTED = ("topics", "features")
"""These entries of a result get a line for each of their own."""


def print_result(result: dict[str, Any], as_json: bool = False) -> None:
    """Print a line for each entry that has a value, or else all as JSON."""
    if as_json:
        print(json.dumps(result, indent=2))
        return
    for name, value in result.items():
        if name in _LISTED:
            print(f"{name}:")
            for key, item in value.items():
                print(one_line(f"  {key}: {item}"))
        elif value is not None:
            print(one_line(f"{name.replace('_', ' ')}: {_shown(value)}"))


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if not isinstance(value, dict):
        return str(value)
    entries = []
    for name, item in value.items():
        if isinstance(item, dict):
            entries.append(f"{name} ({_shown(item)})")
        else:
            entries.append(f"{name} {_shown(item)}")
    return ", ".join(entries) or "none"


def print_account(account: dict[str, Any] | None, out: str) -> None:
    if account:
        details = ("scenes", "left_out_failed_or_drifted")
        totals = {name: value for name, value in account.items() if name not in details}
        print_result({**totals, "account for each scene": Path(out, "account.json")})


def print_snapshots(lines: list[dict[str, Any]], out: str) -> None:
    from onav.evaluation.report.cautions import cautions_of
    from onav.evaluation.report.comparison import read_rows
    from onav.formats.run import step_name

    for line in lines:
        text = f"step {line['step']}: success {line['success']:.1%}, SPL {line['spl']:.1%}"
        if line["best"]:
            text += " (the best)"
        with suppress(OnavError):  # Other parts may still be making its evaluation again.
            cautions = cautions_of(*read_rows([local_path(out) / step_name(line["step"])]))
            if cautions:
                text += f". Caution: {cautions}"
        print(text)


def print_evaluations(summaries: dict[Path, dict[str, Any] | None]) -> None:
    finished = {folder: summary for folder, summary in summaries.items() if summary}
    scored = {folder: summary for folder, summary in finished.items() if "causes" in summary}
    for folder in sorted(finished.keys() - scored.keys()):
        print_result(finished[folder])
    if scored:
        print(onav.report(list(scored)))
    for folder, summary in scored.items():
        causes = summary["causes"]
        if len(summaries) > 1:
            causes = {folder.name: causes}
        print_result({"failures": causes})
