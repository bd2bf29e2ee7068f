"""The report as one HTML page that loads nothing."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import jinja2
import msgspec

from onav.evaluation.report.cautions import cautions_of
from onav.evaluation.report.comparison import Evaluation, Row
from onav.evaluation.report.curve_chart import curve_chart
from onav.evaluation.report.settings import heuristics_of, simulator_of
from onav.evaluation.report.tables import SCORES, Score, Table
from onav.formats import evaluation as stored
from onav.sim.experts.baselines import SCRIPTS
from onav.support.fingerprints import fingerprint
from onav.support.json_files import read_json

_SHOWN = ("scene", "episode_id", "goal", "instruction", "cause", "success", "spl", "steps")


class _Bar(NamedTuple):
    label: str
    episodes: int
    share: stored.Estimate


def _estimate(group: stored.Group, metric: str) -> stored.Estimate:
    """Releases 1 and 2 stored an interval for a single scene too, which is too narrow to show."""
    estimate = group.metrics[metric]
    return estimate if group.scenes > 1 else stored.Estimate(estimate.mean)


def _charts(summary: stored.Summary) -> dict[str, list[_Bar]]:
    def successes(groups: dict[str, stored.Group]) -> list[_Bar]:
        return [_Bar(name, x.episodes, _estimate(x, "success")) for name, x in groups.items()]

    causes = summary.causes.items()
    return {
        "Success by goal": successes(summary.by_goal),
        "Success by start distance": successes(summary.by_start_distance),
        "Failures by cause, among all episodes": [
            _Bar(cause, count, stored.Estimate(count / summary.episodes)) for cause, count in causes
        ],
    }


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
                *(Score(_estimate(group, metric)) for metric in shares),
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
        "caution": cautions_of(Row([evaluation])),
        "facts": {name: fact for name, fact in facts.items() if fact},
        "charts": _charts(summary),
        "tables": [
            _group_table("Overall", overall),
            _group_table("By goal", summary.by_goal),
            _group_table("By start distance", summary.by_start_distance),
            _group_table("By scene", summary.by_scene),
        ],
    }


def _floors_of(trace: stored.Trace) -> list[stored.Floor]:
    if trace.floors:
        return trace.floors
    if trace.plan is None:
        return []
    shortest = [trace.shortest or []]
    return [stored.Floor(1, trace.plan, [trace.path], trace.goals, shortest, True, True)]


def _shown_floor(floor: stored.Floor, keys: dict[str, str]) -> dict[str, Any]:
    return msgspec.structs.asdict(floor) | {"plan": keys.get(floor.plan)}


def _films_by_line(videos: Sequence[Path]) -> dict[int, list[Path]]:
    films = defaultdict(list)
    for video in videos:
        if (line := stored.line_of_film(video.name)) is not None:
            films[line].append(video)
    return films


def _episodes(
    evaluation: Evaluation, plans: dict[str, stored.Plan], page_folder: Path
) -> list[dict[str, Any]]:
    """What the page shows of each. Their floors are added to `plans`."""
    pictures = read_json(evaluation.folder / stored.PICTURES_FILE, stored.Pictures)
    # One scene's name can have another floor in another evaluation.
    keys = {name: fingerprint(plan) for name, plan in pictures.plans.items()}
    plans.update({keys[name]: plan for name, plan in pictures.plans.items()})
    videos = sorted(evaluation.folder.glob(f"{stored.VIDEOS_FOLDER}/*.mp4"))
    films = _films_by_line(videos)
    by_name = {f"{stored.VIDEOS_FOLDER}/{video.name}": video for video in videos}
    episodes = []
    for line, (result, trace) in enumerate(zip(evaluation.results, pictures.traces, strict=True)):
        own = films.get(line, [])
        if trace.video and trace.video in by_name:
            own.append(by_name[trace.video])
        episodes.append(
            {name: x for name in _SHOWN if (x := getattr(result, name)) is not msgspec.UNSET}
            | {"floors": [_shown_floor(floor, keys) for floor in _floors_of(trace)]}
            | {"videos": [f"./{quote(os.path.relpath(video, page_folder))}" for video in own]}
        )
    return episodes


def _first_shown(evaluations: Sequence[Evaluation]) -> int:
    """The most successful that is no scripted agent."""
    ranks = [(e.summary.policy.name not in SCRIPTS, e.summary.success) for e in evaluations]
    return ranks.index(max(ranks))


def page(rows: Sequence[Row], tables: Sequence[Table], folder: Path) -> str:
    """The first table has a line for each row. Links to videos are relative to `folder`."""
    evaluations = [evaluation for row in rows for evaluation in row.evaluations]
    plans: dict[str, stored.Plan] = {}
    episodes = [_episodes(evaluation, plans, folder) for evaluation in evaluations]
    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    curves, details = curve_chart(evaluations), list(map(_details, evaluations))
    row_of = [number for number, row in enumerate(rows) for _ in row.evaluations]
    for each, number in zip(details, row_of, strict=True):
        if name := rows[number].given_name:
            each["name"] = f"{name} ({each['name']})"
    return environment.get_template("page.html").render(
        tables=tables,
        curves=curves,
        details=details,
        first=_first_shown(evaluations),
        episodes=episodes,
        shared={
            "plans": msgspec.to_builtins(plans),
            "rows": row_of,
            "curves": curves.numbers if curves else [],
        },
    )
