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

_LATEX_ESCAPES = {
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


def terminal(tables: Sequence[Table]) -> str:
    console = Console(file=io.StringIO(), width=1000, record=True)
    for table in tables:
        drawn = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for title in table.header:
            drawn.add_column(Text(one_line(title)))
        for row in table.rows:
            drawn.add_row(*(Text(one_line(str(cell))) for cell in row))
        console.print(Text(one_line(table.title)), drawn, "")
    lines = console.export_text().rstrip().splitlines()
    return "".join(line.rstrip() + "\n" for line in lines)


def markdown(tables: Sequence[Table]) -> str:
    lines = []
    for table in tables:
        lines += [f"{as_markdown_text(table.title)}.", ""]
        lines += [_markdown_line(table.header), "|---" * len(table.header) + "|"]
        lines += [*map(_markdown_line, table.rows), ""]
    return "\n".join(lines)


def _markdown_line(cells: Sequence[Cell]) -> str:
    texts = []
    for cell in cells:
        if not isinstance(cell, Score):
            texts.append(as_markdown_text(str(cell)))
        elif cell.is_best:
            texts.append(f"**{cell.mean}**{cell.uncertainty}")
        else:
            texts.append(str(cell))
    return f"| {' | '.join(texts)} |"


def latex(table: Table) -> str:
    def line(cells: Sequence[Cell]) -> str:
        return " & ".join(map(_latex_cell, cells)) + r" \\"

    alignment = "".join("r" if isinstance(cell, int) else "l" for cell in table.rows[0])
    lines = [f"% {one_line(table.title)}. Needs booktabs.", rf"\begin{{tabular}}{{{alignment}}}"]
    lines += [r"\toprule", line(table.header), r"\midrule"]
    lines += map(line, table.rows)
    lines += [r"\bottomrule", r"\end{tabular}", ""]
    return "\n".join(lines)


def _latex_cell(cell: Cell) -> str:
    if str(cell) == "-":
        return "--"
    if not isinstance(cell, Score):
        return one_line(str(cell)).translate(str.maketrans(_LATEX_ESCAPES))
    text = cell.mean
    if cell.is_best:
        text = rf"\textbf{{{text}}}"
    if cell.uncertainty:
        uncertainty = cell.uncertainty.strip().replace("±", _LATEX_ESCAPES["±"])
        text += rf" {{\scriptsize {uncertainty}}}"
    return re.sub(r"[-+]", r"$\g<0>$", text)


def comma_separated(table: Table) -> str:
    """Write each score as a fraction, with three more columns for its interval and its spread."""
    records = []
    for row in table.rows:
        record: dict[str, object] = {}
        for key, cell in zip(table.keys, row, strict=True):
            if isinstance(cell, Score):
                record[key] = cell.estimate.mean
                record[f"{key}_low"] = cell.estimate.low
                record[f"{key}_high"] = cell.estimate.high
                record[f"{key}_seed_sd"] = cell.spread
            else:
                record[as_spreadsheet_text(key)] = as_spreadsheet_text(str(cell))
        records.append(record)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]))
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()
