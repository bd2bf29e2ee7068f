"""`onav report`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from onav.evaluation.report import text_formats
from onav.evaluation.report.comparison import read_rows, row_named
from onav.evaluation.report.tables import ScoreTable, Table, difference_table, novelty_table
from onav.jobs.outputs import require_own_file
from onav.support.errors import OnavError
from onav.support.files import as_paths, write_bytes
from onav.support.process_state import restores_process_state

_WRITERS = {
    ".md": text_formats.markdown,
    ".tex": text_formats.latex,
    ".csv": text_formats.comma_separated,
}
AS_WRITTEN = {
    **text_formats.AS_WRITTEN,
    ".html": rb"\s*<!doctype html>.*<title>onav report</title>.*</html>\s*",
}


@restores_process_state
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
        evaluations: Their folders.
        out: A file to write as well: .html for the page, or .md, .tex or .csv.
        columns: Scores and settings, such as `success spl optimizer.learning_rate`. By default the
            scores, and the settings in which the rows differ. Any cautions are always shown.
        names: New names for rows, as {row or one of its evaluations: name}.
        baseline: A row. The others get columns with their paired differences from it.
        no_intervals: Leave the intervals out. CSV keeps their columns.
    """
    suffix = None if out is None else Path(out).suffix.lower()
    if suffix not in (None, ".html", *_WRITERS):
        raise OnavError(f"A report's name must end in .html, {', '.join(_WRITERS)}, unlike {out}.")
    if out is not None and suffix:
        require_own_file(out, AS_WRITTEN[suffix])
    rows = read_rows(as_paths(evaluations))
    renamed = {id(row_named(rows, str(old))): str(new) for old, new in (names or {}).items()}
    if len(renamed) < len(names or {}):
        raise OnavError("--names names one row twice. Evaluations of several seeds share a row.")
    rows = [replace(row, given_name=renamed.get(id(row))) for row in rows]
    if any(sum(row.name == name for row in rows) > 1 for name in renamed.values()):
        raise OnavError("--names gives two rows the same name.")
    scores = ScoreTable(rows, None if baseline is None else row_named(rows, baseline))
    main = scores.table([columns] if isinstance(columns, str) else columns, suffix)
    further = [] if columns else [novelty_table(rows), *[difference_table(rows)] * (not baseline)]
    tables: list[Table] = [
        table.without_intervals() if no_intervals else table
        for table in (main, *further)
        if table.rows
    ]
    if out is not None and suffix == ".html":
        from onav.evaluation.report.page import page

        write_bytes(Path(out), page(rows, tables, Path(out).parent).encode())
    elif out is not None and suffix:
        write_bytes(Path(out), _WRITERS[suffix](tables if suffix == ".md" else tables[:1]).encode())
    return text_formats.terminal(tables)
