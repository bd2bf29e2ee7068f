"""`onav report`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from onav.evaluation.report import text_formats
from onav.evaluation.report.comparison import Row, read_rows, row_named
from onav.evaluation.report.tables import (
    ScoreTable,
    Table,
    difference_table,
    language_table,
    novelty_table,
)
from onav.jobs.outputs import require_own_file
from onav.support.errors import OnavError
from onav.support.files import as_paths, write_bytes
from onav.support.process_state import public_function

AS_WRITTEN = {
    ".html": rb"\s*<!doctype html>.*<title>onav report</title>.*</html>\s*",
    ".md": rb"(?:\n?(?:Scores in percent|Differences in points)[^\n]*\n\n(?:\|[^\n]*\|\n)+)+",
    ".tex": (
        rb"(?:\n?% [^\n]*Needs booktabs\.\n\\begin\{tabular\}[^\n]*\n"
        rb"(?:[^\n]*(?:\\\\|rule)\n)+\\end\{tabular\}\n)+"
    ),
    ".csv": rb"evaluation,(?:[^\n]*,)?(\w+),\1_low,\1_high,\1_seed_sd.*",
}
"""Each pattern matches a whole report of its format. Only such a file is overwritten."""


@public_function
def report(
    evaluations: str | Path | Sequence[str | Path],
    out: str | Path | None = None,
    *,
    columns: Sequence[str] = (),
    names: Mapping[str, str] | None = None,
    baseline: str | None = None,
    no_intervals: bool = False,
) -> str:
    """Compare evaluations in a table or on a page.

    Returns the tables as text for a terminal.

    Args:
        evaluations: The evaluations' folders.
        out: A file to write as well: .html for the page, or .md, .tex or .csv.
        columns: Scores and a recipe's settings, such as `encoders.rgb batch_size success spl`. By
            default they are the scores, and the settings in which the rows differ. Any cautions
            are always shown.
        names: New names for rows, as {row or one of its evaluations: name}.
        baseline: A row. The others get columns with their paired differences from it.
        no_intervals: Leave the intervals out. CSV keeps their columns.
    """
    suffix = ""
    if out is not None:
        suffix = Path(out).suffix.lower()
        if suffix not in AS_WRITTEN:
            raise OnavError(f"A report's name must end in {', '.join(AS_WRITTEN)}, unlike {out}.")
        require_own_file(out, AS_WRITTEN[suffix])
    if isinstance(columns, str):
        columns = [columns]

    rows = read_rows(as_paths(evaluations))
    _rename(rows, names or {})
    baseline_row = None
    if baseline is not None:
        baseline_row = row_named(rows, baseline)
    tables = [ScoreTable(rows).table(columns, suffix, baseline_row)]
    if not columns:
        tables += [novelty_table(rows), language_table(rows)]
        if not baseline:
            tables.append(difference_table(rows, suffix))
    tables = [table for table in tables if table.rows]
    if no_intervals:
        tables = [table.without_intervals() for table in tables]

    if out is not None:
        write_bytes(Path(out), _as_file(rows, tables, suffix, Path(out).parent).encode())
    return text_formats.terminal(tables)


def _rename(rows: Sequence[Row], names: Mapping[str, str]) -> None:
    new_names = {row_named(rows, str(old)): str(new) for old, new in names.items()}
    if len(new_names) < len(names):
        raise OnavError("--names names one row twice. Evaluations of several seeds share a row.")
    for row, name in new_names.items():
        row.given_name = name
    shown = [row.name for row in rows]
    if any(shown.count(name) > 1 for name in new_names.values()):
        raise OnavError("--names gives two rows the same name.")


def _as_file(rows: Sequence[Row], tables: Sequence[Table], suffix: str, folder: Path) -> str:
    if suffix == ".md":
        return text_formats.markdown(tables)
    if suffix == ".tex":
        return text_formats.latex(tables[0])
    if suffix == ".csv":
        return text_formats.comma_separated(tables[0])
    from onav.evaluation.report.page import page  # It imports matplotlib, which is slow.

    return page(rows, tables, folder)
