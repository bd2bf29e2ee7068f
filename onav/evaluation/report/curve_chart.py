"""Training curves as SVG, in which the page can pick out one policy's."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from onav.evaluation.curves import Curves, score_curves
from onav.evaluation.report.comparison import Evaluation
from onav.formats.evaluation import CURVE_FILE
from onav.support.json_files import read_json


class CurveChart(NamedTuple):
    """The curves of all the policies on a page."""

    svg: str
    """It holds none of the user's text."""
    shows: str
    numbers: list[int | None]
    """Each evaluation has the lines whose ids begin with curve-N-, where N is its number here."""


def curve_chart(evaluations: Sequence[Evaluation]) -> CurveChart | None:
    """Draw the chart, or return None if no policy came with its training curve."""
    curves = _read_curves(evaluations)
    if not curves:
        return None
    runs = list(curves.values())
    has_scores = any("success" in run for run in runs)
    columns = 2 if has_scores else 1
    figure = Figure(figsize=(5.5 * columns, 3), layout="constrained")
    panels = figure.subplots(1, columns, squeeze=False)[0]
    shows = "Loss"
    _plot(panels[0], runs, {"training": "-", "validation": ".--"}, scale=1)
    validates = any(run.get("validation") for run in runs)
    panels[0].set(ylabel="action loss (dashed: validation)" if validates else "action loss")
    if has_scores:
        shows = "Loss and success"
        _plot(panels[1], runs, {"success": ".-", "spl": ".--"}, scale=100)
        panels[1].set(ylabel="success in % (dashed: SPL)", ylim=(-2, 102))

    file = io.StringIO()
    no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    with matplotlib.rc_context({"svg.hashsalt": "onav"}):  # Its ids are then always the same.
        figure.savefig(file, format="svg", metadata=no_metadata)
    svg = file.getvalue()
    number_of = {source: number for number, source in enumerate(curves)}
    numbers = [number_of.get(_source(evaluation)) for evaluation in evaluations]
    return CurveChart(svg[svg.index("<svg") :], shows, numbers)


def _source(evaluation: Evaluation) -> object:
    """Return a key that is equal for evaluations with one curve, as a run's snapshots have."""
    if evaluation.snapshot_scores:
        return evaluation.folder.resolve().parent
    return evaluation.summary.policy.fingerprint


def _read_curves(evaluations: Sequence[Evaluation]) -> dict[object, Curves]:
    """Read the curves of each source from its latest snapshot, which has those of the others."""
    by_step = sorted(evaluations, key=lambda each: each.summary.policy.step or 0)
    latest = {_source(evaluation): evaluation for evaluation in by_step}
    curves = {}
    for source, evaluation in latest.items():
        stored = read_json(evaluation.folder / CURVE_FILE, Curves)
        if stored.get("training"):
            curves[source] = stored | score_curves(evaluation.snapshot_scores)
    return curves


def _plot(panel: Axes, runs: Sequence[Curves], styles: dict[str, str], scale: int) -> None:
    panel.spines[["top", "right"]].set_visible(False)
    panel.set(xlabel="optimizer step")
    for number, run in enumerate(runs):
        for name, style in styles.items():
            if run.get(name):
                steps = [step for step, _ in run[name]]
                values = [value * scale for _, value in run[name]]
                panel.plot(steps, values, style, gid=f"curve-{number}-{name}", markeredgewidth=0)
