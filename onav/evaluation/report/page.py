"""The report as one HTML page that loads nothing."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import jinja2
import msgspec

from onav.evaluation import failures
from onav.evaluation.report.cautions import cautions_of
from onav.evaluation.report.comparison import Evaluation, Row
from onav.evaluation.report.curve_chart import curve_chart
from onav.evaluation.report.settings import as_text, heuristics_of, protocol_label_of, simulator_of
from onav.evaluation.report.tables import PERCENTAGES, Cell, Score, Table
from onav.formats import evaluation as stored
from onav.sim.experts.baselines import SCRIPTS
from onav.support.fingerprints import fingerprint
from onav.support.json_files import read_json

_SHOWN = ("scene", "episode_id", "goal", "instruction", "ending", "success", "spl", "steps")
_PREDICTIONS_SHOWN = 12
_AMOUNTS = {"distance_to_goal": "Distance left (m)", "steps": "Steps", "collisions": "Collisions"}


class _Bar(NamedTuple):
    label: str
    episodes: int
    share: stored.Estimate


def page(rows: Sequence[Row], tables: Sequence[Table], folder: Path) -> str:
    """Render a page whose first table has a line for each row. It is to be saved in `folder`."""
    evaluations = []
    row_numbers = []
    details = []
    for number, row in enumerate(rows):
        for as_stored in row.evaluations:
            evaluation = replace(as_stored, results=failures.results_in(as_stored.folder))
            evaluations.append(evaluation)
            row_numbers.append(number)
            details.append(_details(evaluation, row.given_name))
    plans: dict[str, stored.Plan] = {}
    episodes = [_episodes(evaluation, plans, folder) for evaluation in evaluations]
    curves = curve_chart(evaluations)
    # The page opens on the most successful agent that is not scripted.
    ranks = [(e.summary.policy.name not in SCRIPTS, e.summary.success) for e in evaluations]

    loader = jinja2.FileSystemLoader(Path(__file__).parent / "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html").render(
        tables=tables,
        curves=curves,
        details=details,
        first=ranks.index(max(ranks)),
        episodes=episodes,
        has_waypoints=any(each.summary.waypoints_followed_by for each in evaluations),
        has_stairs=any(len(each["floors"]) > 1 for played in episodes for each in played),
        shared={
            "plans": msgspec.to_builtins(plans),
            "rows": row_numbers,
            "curves": curves.numbers if curves else [],
        },
    )


def _details(evaluation: Evaluation, given_name: str | None) -> dict[str, Any]:
    """Return what the page shows of an evaluation once it is chosen, but for its episodes."""
    summary = evaluation.summary
    overall = {"all episodes": summary.all}
    if summary.reachable_only and (summary.unreachable or summary.crashed):
        overall["reachable only"] = summary.reachable_only
    failed = [result for result in evaluation.results if not result.success]
    name = evaluation.name
    if given_name:
        name = f"{given_name} ({name})"
    return {
        "name": name,
        "caution": cautions_of(Row([evaluation])),
        "facts": _facts(summary),
        "charts": {
            "Success by goal": _success_bars(summary.by_goal),
            "Success by start distance": _success_bars(summary.by_start_distance),
            "How failures ended, among all episodes": [
                _Bar(ending, count, stored.Estimate(count / summary.episodes))
                for ending, count in failures.count_endings(failed).items()
            ],
        },
        "failures": _failure_tables(failed),
        "tables": [
            _group_table("Overall", overall),
            _group_table("By goal", summary.by_goal),
            _group_table("By start distance", summary.by_start_distance),
            _group_table("By scene", summary.by_scene),
        ],
    }


def _failure_tables(failed: Sequence[stored.EpisodeResult]) -> list[Table]:
    """Return those that the scenes' annotations allow."""
    tables = []
    if any(result.sight for result in failed):
        header, *lines = failures.table_of_endings(failed)
        titles = [str(title).capitalize() for title in header]
        tables.append(Table("What the failures saw", titles, [list(line) for line in lines]))
    stops: list[list[Cell]] = [
        [stop.goal, failures.place_of(stop), stop.episodes]
        for stop in failures.count_wrong_stops(failed)
    ]
    if stops:
        tables.append(Table("Wrong stops", ["Sought", "Stopped at", "Episodes"], stops))
    return tables


def _facts(summary: stored.Summary) -> dict[str, object]:
    def listed(values: dict[str, Any]) -> str:
        return ", ".join(f"{name} {as_text(value)}" for name, value in values.items())

    facts: dict[str, object] = {
        "Policy": summary.policy.name,
        "Training step": summary.policy.step,
        "Not trained for": "; ".join(summary.policy.untrained_for),
        "Scenes seen in training": ", ".join(summary.scenes_seen_in_training),
    }
    if summary.off_navmesh:
        facts["Off the navmesh"] = f"{summary.off_navmesh.episodes} episodes: {summary.off_navmesh}"
    if summary.heuristics or summary.waypoints_followed_by:
        facts["Actions"] = heuristics_of(summary)
    if summary.heuristics:
        facts["Agent options"] = listed(summary.heuristics.agent_options)
    facts["Protocol"] = protocol_label_of(summary)
    facts["Simulator"] = simulator_of(summary)
    facts["Fingerprints"] = listed(summary.fingerprints)
    return {name: fact for name, fact in facts.items() if fact}


def _success_bars(groups: dict[str, stored.Group]) -> list[_Bar]:
    return [_Bar(name, group.episodes, group.metrics["success"]) for name, group in groups.items()]


def _group_table(title: str, groups: dict[str, stored.Group]) -> Table:
    lines = []
    for name, group in groups.items():
        line: list[Cell] = [name, group.episodes]
        line += [Score(group.metrics[metric]) for metric in PERCENTAGES]
        for metric in _AMOUNTS:
            mean = group.metrics[metric].mean
            line.append("undefined" if mean is None else f"{mean:.1f}")
        lines.append(line)
    return Table(title, ["", "Episodes", *PERCENTAGES.values(), *_AMOUNTS.values()], lines)


def _episodes(
    evaluation: Evaluation, plans: dict[str, stored.Plan], page_folder: Path
) -> list[dict[str, Any]]:
    """Return what the page shows of each episode, and add their floors to `plans`."""
    pictures = read_json(evaluation.folder / stored.PICTURES_FILE, stored.Pictures)
    # One scene's name can have another floor in another evaluation, so the content is the key.
    keys = {name: fingerprint(plan) for name, plan in pictures.plans.items()}
    plans.update({keys[name]: plan for name, plan in pictures.plans.items()})
    links = _video_links(evaluation.folder, pictures.traces, page_folder)

    episodes = []
    for line, (result, trace) in enumerate(zip(evaluation.results, pictures.traces, strict=True)):
        fields = msgspec.to_builtins(result)
        episode = {name: fields[name] for name in _SHOWN if name in fields}
        episode["sight"] = result.sight or failures.UNKNOWN_SIGHT
        if result.stopped_at:
            episode["stopped_at"] = failures.place_of(result.stopped_at)
        episode["floors"] = [
            msgspec.structs.asdict(floor)
            | {"plan": keys.get(floor.plan), "predicted": _predicted_on(floor, trace)}
            for floor in _floors_of(trace)
        ]
        episode["videos"] = links[line]
        episodes.append(episode)
    return episodes


def _predicted_on(floor: stored.Floor, trace: stored.Trace) -> list[list[tuple[float, float]]]:
    """Return a few of the paths that were predicted on a floor, evenly spread."""
    paths = [
        each.path
        for each in trace.predicted or ()
        if len(each.path) > 1 and (each.floor == floor.number or not trace.floors)
    ]
    return paths[:: max(1, math.ceil(len(paths) / _PREDICTIONS_SHOWN))]


def _video_links(
    folder: Path, traces: Sequence[stored.Trace], page_folder: Path
) -> dict[int | None, list[str]]:
    """Return the links for each line of episodes.jsonl: its films, and then its own video."""
    link_of = {}
    links = defaultdict(list)
    for video in sorted(folder.glob(f"{stored.VIDEOS_FOLDER}/*.mp4")):
        link = f"./{quote(os.path.relpath(video, page_folder))}"
        link_of[f"{stored.VIDEOS_FOLDER}/{video.name}"] = link
        links[stored.line_of_film(video.name)].append(link)
    for line, trace in enumerate(traces):
        if trace.video and trace.video in link_of:
            links[line].append(link_of[trace.video])
    return links


def _floors_of(trace: stored.Trace) -> list[stored.Floor]:
    """Return the floors to draw. A trace that stays on one floor does not list it."""
    if trace.floors:
        return trace.floors
    if trace.plan is None:
        return []
    shortest = [trace.shortest or []]
    return [stored.Floor(1, trace.plan, [trace.path], trace.goals, shortest, True, True)]
