"""The commands' results as text."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import onav
from onav.support.errors import OnavError, one_line
from onav.support.files import local_path

_LISTED = ("topics", "features", "inputs")
"""These entries of a result get a line for each of their own."""
_WRONG_STOPS_SHOWN = 10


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
        elif name == "confusion":
            _print_confusion(value)
        elif value is not None:
            print(one_line(f"{name.replace('_', ' ')}: {_shown(value)}"))


def _print_confusion(counts: dict[str, dict[str, int]]) -> None:
    print("confusion, in steps (each row is a label, and each column the policy's choice):")
    rows = [[label, *(f"{count:,}" for count in row.values())] for label, row in counts.items()]
    _print_counts([["", *counts], *rows])


def _print_counts(rows: list[list[str]]) -> None:
    """Print an indented table that has names in its first column, and numbers in the others."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *numbers in rows:
        cells = map(str.rjust, numbers, widths[1:])
        print("  ".join(["", name.ljust(widths[0]), *cells]))


def _shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if value and isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    if not isinstance(value, dict):
        return str(value)
    entries = []
    for name, item in value.items():
        if isinstance(item, dict):
            entries.append(f"{name} ({_shown(item)})")
        elif item is not None:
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
    scored = {folder: summary for folder, summary in finished.items() if "success" in summary}
    for folder in sorted(finished.keys() - scored.keys()):
        print_result(finished[folder])
    if scored:
        print(onav.report(list(scored)))
    for number, folder in enumerate(scored):
        if number:
            print()
        title = f"failures of {folder.name}" if len(summaries) > 1 else "failures"
        _print_failures(title, local_path(folder))


def _print_failures(title: str, folder: Path) -> None:
    """Print how the failures ended against what they saw, and the commonest wrong STOPs."""
    from onav.evaluation import failures

    results = failures.results_in(folder)
    failed = [result for result in results if not result.success]
    print(one_line(f"{title}: {len(failed):,} of {len(results):,} episodes"))
    if failed:
        _print_counts([list(map(str, row)) for row in failures.table_of_endings(failed)])

    stops = failures.count_wrong_stops(failed)
    if stops:
        print(f"wrong stops: {_shown(failures.count_kinds_of_stop(failed))}")
    for stop in stops[:_WRONG_STOPS_SHOWN]:
        print(one_line(f"  {failures.describe_stops(stop)}: {stop.episodes:,}"))
    others = sum(stop.episodes for stop in stops[_WRONG_STOPS_SHOWN:])
    if others:
        print(f"  others, which summary.json lists: {others:,}")
