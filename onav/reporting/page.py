"""The report as one HTML page that loads nothing."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from matplotlib.figure import Figure

from onav.evaluation import results as stored
from onav.evaluation.curves import Curves
from onav.reporting.comparison import Evaluation, Row
from onav.reporting.tables import SCORES, Score, Table, heuristics_of, simulator_of
from onav.support.json_files import read_json


def _curves_picture(evaluations: Sequence[Evaluation]) -> str | None:
    """A base64 PNG, or None if no policy came with its training curve."""
    figure = Figure(figsize=(8, 3.2), dpi=160, layout="constrained")
    axes = figure.add_subplot(xlabel="optimizer step", ylabel="loss (dashed: validation)")
    lines, names = [], []
    for evaluation in {each.summary.policy.fingerprint: each for each in evaluations}.values():
        curves: Curves = read_json(evaluation.folder / stored.CURVE_FILE, Curves)
        if curves.get("training"):
            lines += axes.plot(*zip(*curves["training"], strict=True), linewidth=1.2)
            names.append(evaluation.name)
            if curves.get("validation"):
                axes.plot(
                    *zip(*curves["validation"], strict=True), ".--", color=lines[-1].get_color()
                )
    if not lines:
        return None
    axes.spines[["top", "right"]].set_visible(False)
    for label in axes.legend(lines, names, frameon=False).get_texts():
        label.set_parse_math(False)
    png = io.BytesIO()
    figure.savefig(png, format="png")
    return base64.b64encode(png.getvalue()).decode()


def _group_table(title: str, groups: dict[str, stored.Group]) -> Table:
    def plain(estimate: stored.Estimate) -> str:
        return "undefined" if estimate.mean is None else f"{estimate.mean:.1f}"

    shares = {**SCORES, "oracle_success": "Oracle success"}
    counts = {"distance_to_goal": "Distance left (m)", "steps": "Steps", "collisions": "Collisions"}
    return Table(
        title,
        ["", "Episodes", *shares.values(), *counts.values()],
        [
            [
                name,
                group.episodes,
                *(Score(group.metrics[metric]) for metric in shares),
                *(plain(group.metrics[metric]) for metric in counts),
            ]
            for name, group in groups.items()
        ],
    )


def _details(evaluation: Evaluation) -> dict[str, Any]:
    summary = evaluation.summary
    overall = {"all episodes": summary.all}
    if summary.reachable_only and (summary.unreachable or summary.crashed):
        overall["reachable only"] = summary.reachable_only
    facts = {
        "Policy": summary.policy.name,
        "Training step": summary.policy.step,
        "Not trained for": "; ".join(summary.policy.untrained_for),
        "Scenes seen in training": ", ".join(summary.scenes_seen_in_training),
        "Off the navmesh": summary.off_navmesh
        and f"{summary.off_navmesh.episodes} episodes: {summary.off_navmesh}",
        "Actions": summary.heuristics and heuristics_of(summary),
        "Simulator": simulator_of(summary),
        "Fingerprints": ", ".join(
            f"{part} {digest}" for part, digest in summary.fingerprints.items()
        ),
    }
    return {
        "name": evaluation.name,
        "facts": {name: fact for name, fact in facts.items() if fact},
        "tables": [
            _group_table("Overall", overall),
            Table("Failures", ["Cause", "Episodes"], [[c, n] for c, n in summary.causes.items()]),
            _group_table("By goal", summary.by_goal),
            _group_table("By start distance", summary.by_start_distance),
            _group_table("By scene", summary.by_scene),
        ],
    }


def page(rows: Sequence[Row], tables: Sequence[Table]) -> str:
    evaluations = [evaluation for row in rows for evaluation in row.evaluations]
    episodes, plans = [], {}
    for evaluation in evaluations:
        pictures = read_json(evaluation.folder / stored.PICTURES_FILE, stored.Pictures)
        episodes.append({"results": evaluation.results, "traces": pictures.traces})
        plans.update(pictures.plans)
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template("page.html").render(
        tables=tables,
        curves=_curves_picture(evaluations),
        details=[_details(evaluation) for evaluation in evaluations],
        data=msgspec.to_builtins({"evaluations": episodes, "plans": plans}),
    )
