"""`onav report`."""

from collections.abc import Sequence
from pathlib import Path

from onav.evaluation.report import text_formats
from onav.evaluation.report.comparison import read_rows
from onav.evaluation.report.tables import difference_table, novelty_table, score_table
from onav.support.errors import OnavError
from onav.support.files import as_paths, write_bytes
from onav.support.outputs import require_own_file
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
def report(evaluations: str | Path | Sequence[str | Path], out: str | Path | None = None) -> str:
    """Compare evaluations in a table or on a page.

    Returns the tables as text for a terminal.

    Args:
        evaluations: Their folders.
        out: A file to write as well: .html for the page, or .md, .tex or .csv.
    """
    suffix = None if out is None else Path(out).suffix.lower()
    if suffix not in (None, ".html", *_WRITERS):
        raise OnavError(f"A report's name must end in .html, {', '.join(_WRITERS)}, unlike {out}.")
    if out is not None and suffix:
        require_own_file(out, AS_WRITTEN[suffix])
    rows = read_rows(as_paths(evaluations))
    drawn = (score_table(rows), novelty_table(rows), difference_table(rows))
    tables = [table for table in drawn if table.rows]
    if out is not None and suffix == ".html":
        from onav.evaluation.report.page import page

        write_bytes(Path(out), page(rows, tables).encode())
    elif out is not None and suffix:
        write_bytes(Path(out), _WRITERS[suffix](tables).encode())
    return text_formats.terminal(tables)
