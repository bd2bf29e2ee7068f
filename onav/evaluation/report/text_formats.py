"""Tables as terminal text, Markdown, LaTeX and CSV. In each, names stay text."""

import csv
import io
import re
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from onav.evaluation.report.tables import Cell, Score, Table
from onav.support.errors import as_markdown_text, as_spreadsheet_text, one_line

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: "{" + character + "}" for character in "[]*"},  # They would attach to a \\.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "Δ": r"$\Delta$",
}


_TEX_TABLE = (
    rb"% [^\n]*Needs booktabs\.\n\\begin\{tabular\}[^\n]*\n"
    rb"(?:[^\n]*(?:\\\\|rule)\n)+\\end\{tabular\}\n"
)
AS_WRITTEN = {
    ".md": rb"(?:\n?(?:Scores in percent|Differences in points)[^\n]*\n\n(?:\|[^\n]*\|\n)+)+",
    ".tex": rb"(?:\n?" + _TEX_TABLE + rb")+",
    ".csv": rb"evaluation,(?:[^\n]*,)?(\w+),\1_low,\1_high,\1_seed_sd.*",
}
"""What a whole file of each format looks like. Only such a file is overwritten."""


def _one_line(cell: Cell) -> str:
    return one_line(str(cell))


def terminal(tables: Sequence[Table]) -> str:
    console = Console(file=io.StringIO(), width=1000, record=True)
    for table in tables:
        drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for title in table.header:
            drawn.add_column(Text(one_line(title)))
        for row in table.rows:
            drawn.add_row(*(Text(_one_line(cell)) for cell in row))
        console.print(Text(one_line(table.title)), drawn, "")
    return "\n".join(line.rstrip() for line in console.export_text().rstrip().splitlines()) + "\n"


def markdown(tables: Sequence[Table]) -> str:
    def written(cell: Cell) -> str:
        if isinstance(cell, Score):
            return f"**{cell.mean}**{cell.uncertainty}" if cell.is_best else str(cell)
        return as_markdown_text(str(cell))

    def line(cells: Sequence[Cell]) -> str:
        return f"| {' | '.join(map(written, cells))} |\n"

    return "\n".join(
        f"{written(table.title)}.\n\n{line(table.header)}{'|---' * len(table.header)}|\n"
        + "".join(map(line, table.rows))
        for table in tables
    )


def latex(tables: Sequence[Table]) -> str:
    def escaped(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in one_line(text))

    def written(cell: Cell) -> str:
        if not isinstance(cell, Score) or cell.estimate.mean is None:
            return "--" if str(cell) == "-" else escaped(str(cell))
        mean = rf"\textbf{{{cell.mean}}}" if cell.is_best else cell.mean
        rest = cell.uncertainty.replace("±", _LATEX["±"]).strip()
        return re.sub(r"[-+]", r"$\g<0>$", mean + rf" {{\scriptsize {rest}}}" * bool(rest))

    def line(cells: Sequence[Cell]) -> str:
        return " & ".join(map(written, cells)) + " \\\\\n"

    def tabular(table: Table) -> str:
        columns = "".join("r" if isinstance(cell, int) else "l" for cell in table.rows[0])
        return (
            f"% {one_line(table.title)}. Needs booktabs.\n\\begin{{tabular}}{{{columns}}}\n"
            f"\\toprule\n{line(table.header)}\\midrule\n{''.join(map(line, table.rows))}"
            "\\bottomrule\n\\end{tabular}\n"
        )

    return "\n".join(map(tabular, tables))


def comma_separated(tables: Sequence[Table]) -> str:
    """A score is a fraction, and three more columns hold its interval and its spread."""

    def fields(key: str, cell: Cell) -> dict[str, object]:
        if not isinstance(cell, Score):
            return {as_spreadsheet_text(key): as_spreadsheet_text(str(cell))}
        values = (cell.estimate.mean, cell.estimate.low, cell.estimate.high, cell.spread)
        ends = ("", "_low", "_high", "_seed_sd")
        return {key + end: value for end, value in zip(ends, values, strict=True)}

    (table,), text = tables, io.StringIO()
    records = [
        {k: v for pair in zip(table.keys, row, strict=True) for k, v in fields(*pair).items()}
        for row in table.rows
    ]
    writer = csv.DictWriter(text, list(records[0]))
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()
