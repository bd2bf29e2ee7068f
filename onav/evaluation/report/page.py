"""The report as one HTML page that loads nothing."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from onav.evaluation import results as stored
from onav.evaluation.curves import Curves, score_curves
from onav.evaluation.report.comparison import Evaluation, Row
from onav.evaluation.report.tables import SCORES, Score, Table, heuristics_of, simulator_of
from onav.support.fingerprints import fingerprint
from onav.support.json_files import read_json


def _curves_by_name(evaluations: Sequence[Evaluation]) -> dict[str, Curves]:
    """One for each policy, but of a run's snapshots only the last, whose curve holds theirs."""
    distinct = {
        each.folder.resolve().parent if each.of_its_run else each.summary.policy.fingerprint: each
        for each in sorted(evaluations, key=lambda e: (e.of_its_run and e.summary.policy.step) or 0)
    }
    curves = {
        each.name: read_json(each.folder / stored.CURVE_FILE, Curves)
        | score_curves(each.of_its_run)
        for each in distinct.values()
    }
    return {name: own for name, own in curves.items() if own.get("training")}


def _curves(evaluations: Sequence[Evaluation]) -> dict[str, Any] | None:
    """A base64 PNG and its legend, or None if no policy came with its training curve."""
    if not (curves := _curves_by_name(evaluations)):
        return None
    palette = colormaps["tab10"] if len(curves) <= 10 else colormaps["turbo"].resampled(len(curves))
    colours = {name: to_hex(palette(number)) for number, name in enumerate(curves)}
    has_scores = any("success" in own for own in curves.values())
    figure = Figure(figsize=(8, 3.2 + 2.4 * has_scores), dpi=160, layout="constrained")
    panels = figure.subplots(1 + has_scores, sharex=True, squeeze=False)[:, 0]
    losses, scores = panels[0], panels[-1]
    losses.set_ylabel("action loss (dashed: validation)")
    for name, own in curves.items():
        losses.plot(*zip(*own["training"], strict=True), linewidth=1.2, color=colours[name])
        if own.get("validation"):
            losses.plot(*zip(*own["validation"], strict=True), ".--", color=colours[name])
        for metric, style in (("success", ".-"), ("spl", ".--")):
            if own.get(metric):
                steps, shares = zip(*own[metric], strict=True)
                scores.plot(steps, [100 * each for each in shares], style, color=colours[name])
                scores.set(ylabel="success in % (dashed: SPL)", ylim=(-2, 102))
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel("optimizer step")
    png = io.BytesIO()
    figure.savefig(png, format="png")
    shows = "Loss and success" if has_scores else "Loss"
    return {"png": base64.b64encode(png.getvalue()).decode(), "colours": colours, "shows": shows}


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
        # One scene's name can have another floor in another evaluation.
        keys = {name: fingerprint(plan) for name, plan in pictures.plans.items()}
        plans.update({keys[name]: plan for name, plan in pictures.plans.items()})
        traces = [msgspec.structs.replace(t, plan=keys.get(t.plan or "")) for t in pictures.traces]
        episodes.append({"results": evaluation.results, "traces": traces})
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template("page.html").render(
        tables=tables,
        curves=_curves(evaluations),
        details=[_details(evaluation) for evaluation in evaluations],
        data=msgspec.to_builtins({"evaluations": episodes, "plans": plans}),
    )
