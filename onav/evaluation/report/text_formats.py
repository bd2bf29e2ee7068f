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
from onav.support.errors import as_spreadsheet_text, one_line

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
}


_TEX_TABLE = (
    rb"% [^\n]*Needs booktabs\.\n\\begin\{tabular\}[^\n]*\n"
    rb"(?:[^\n]*(?:\\\\|rule)\n)+\\end\{tabular\}\n"
)
AS_WRITTEN = {
    ".md": rb"(?:\n?(?:Scores in percent|Differences in points)[^\n]*\n\n(?:\|[^\n]*\|\n)+)+",
    ".tex": rb"(?:\n?" + _TEX_TABLE + rb")+",
    ".csv": rb"evaluation,seeds,episodes,success,success_low,.*",
}
"""What a whole file of each format looks like. Only such a file is overwritten."""


def _one_line(cell: Cell) -> str:
    return one_line(str(cell))


def terminal(tables: Sequence[Table]) -> str:
    console = Console(file=io.StringIO(), width=1000, record=True)
    for table in tables:
        drawn = RichTable(*table.header, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for row in table.rows:
            drawn.add_row(*(Text(_one_line(cell)) for cell in row))
        console.print(Text(table.title), drawn, "")
    return "\n".join(line.rstrip() for line in console.export_text().rstrip().splitlines()) + "\n"


def markdown(tables: Sequence[Table]) -> str:
    def line(cells: Sequence[Cell]) -> str:
        escaped = (
            re.sub(r"([\\`*_\[\]<>|&$~!])", r"\\\1", _one_line(c)) if isinstance(c, str) else str(c)
            for c in cells
        )
        return f"| {' | '.join(escaped)} |\n"

    return "\n".join(
        f"{table.title}.\n\n{line(table.header)}{'|---' * len(table.header)}|\n"
        + "".join(map(line, table.rows))
        for table in tables
    )


def latex(tables: Sequence[Table]) -> str:
    def escaped(cell: Cell) -> str:
        return "".join(_LATEX.get(character, character) for character in _one_line(cell))

    def line(cells: Sequence[Cell]) -> str:
        return " & ".join(map(escaped, cells)) + " \\\\\n"

    def tabular(table: Table) -> str:
        columns = "".join("l" if isinstance(cell, str) else "r" for cell in table.rows[0])
        return (
            f"% {table.title}. Needs booktabs.\n\\begin{{tabular}}{{{columns}}}\n\\toprule\n"
            f"{line(table.header)}\\midrule\n{''.join(map(line, table.rows))}"
            "\\bottomrule\n\\end{tabular}\n"
        )

    return "\n".join(map(tabular, tables))


def comma_separated(tables: Sequence[Table]) -> str:
    """One table for all, with scores as fractions: differences are the rows that have a `minus`."""
    records = []
    for table in tables:
        for row in table.rows:
            record: dict[str, object] = {}
            for title, cell in zip(table.header, row, strict=True):
                name = title.lower().replace(" ", "_")
                if isinstance(cell, Score):
                    value = cell.estimate
                    record |= {
                        name: value.mean,
                        f"{name}_low": value.low,
                        f"{name}_high": value.high,
                    }
                    record[f"{name}_seed_sd"] = cell.spread
                else:
                    record[name] = as_spreadsheet_text(cell) if isinstance(cell, str) else str(cell)
            records.append(record)
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for record in records for name in record}))
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()
