"""Training curves as SVG, in which the page can pick out one policy's."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

from onav.evaluation.curves import Curves, score_curves
from onav.evaluation.report.comparison import Evaluation
from onav.formats import evaluation as stored
from onav.support.json_files import read_json

_LINES = {"training": (0, "-"), "validation": (0, "--"), "success": (1, "-"), "spl": (1, "--")}
"""Each curve's panel and style."""


class CurveChart(NamedTuple):
    svg: str
    """It holds none of the user's text."""
    shows: str
    numbers: list[int | None]
    """For each evaluation, the N of the lines whose ids begin with curve-N-."""


def _source(evaluation: Evaluation) -> object:
    """A run's snapshots share the last one's curve, which holds theirs."""
    is_snapshot = bool(evaluation.of_its_run)
    return (
        evaluation.folder.resolve().parent if is_snapshot else evaluation.summary.policy.fingerprint
    )


def curve_chart(evaluations: Sequence[Evaluation]) -> CurveChart | None:
    """None if no policy came with its training curve."""
    by_step = sorted(evaluations, key=lambda each: each.summary.policy.step or 0)
    curves = {
        source: read_json(each.folder / stored.CURVE_FILE, Curves) | score_curves(each.of_its_run)
        for source, each in {_source(each): each for each in by_step}.items()
    }
    if not (curves := {source: own for source, own in curves.items() if own.get("training")}):
        return None
    has_scores = any("success" in own for own in curves.values())
    figure = Figure(figsize=(5.5 * (1 + has_scores), 3), layout="constrained")
    panels = figure.subplots(1, 1 + has_scores, squeeze=False)[0]
    for number, own in enumerate(curves.values()):
        for name, (panel, style) in _LINES.items():
            if own.get(name):
                steps, values = zip(*own[name], strict=True)
                shown = [value * (100 if panel else 1) for value in values]
                form, gid = "." * (name != "training") + style, f"curve-{number}-{name}"
                panels[panel].plot(steps, shown, form, gid=gid, markeredgewidth=0)
    labels = ("action loss (dashed: validation)", "success in % (dashed: SPL)")
    for axes, label in zip(panels, labels, strict=False):
        axes.spines[["top", "right"]].set_visible(False)
        axes.set(xlabel="optimizer step", ylabel=label)
    if has_scores:
        panels[1].set_ylim(-2, 102)
    text = io.StringIO()
    with matplotlib.rc_context({"svg.hashsalt": "onav"}):  # So that its ids are always the same.
        figure.savefig(
            text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
        )
    numbers = {source: number for number, source in enumerate(curves)}
    return CurveChart(
        text.getvalue()[text.getvalue().index("<svg") :],
        "Loss and success" if has_scores else "Loss",
        [numbers.get(_source(each)) for each in evaluations],
    )
