"""A report's tables, as plain cells that any format can write."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from textwrap import shorten
from typing import NamedTuple

import numpy as np

from onav.evaluation.report.cautions import cautions_of, with_caution_of_protocols
from onav.evaluation.report.comparison import Row
from onav.evaluation.report.recipe_columns import is_unrecorded, recipe_of, telling_apart
from onav.evaluation.report.settings import (
    are_told_apart_by_name,
    follows_instructions,
    heuristics_of,
    protocol_label_of,
    setting_of,
    settings_by_name,
)
from onav.evaluation.summary import TASK_FRACTIONS, estimate, language_of, novelty
from onav.formats.evaluation import Estimate
from onav.support.errors import OnavError, did_you_mean, log

SCORES = {"success": "Success", "spl": "SPL", "soft_spl": "Soft SPL"}
PERCENTAGES = SCORES | {"oracle_success": "Oracle success"}
_IN_METRES = ("navigation_error", "path_length")
_TITLE = "Scores in percent, with 95% intervals over scenes and ± one standard deviation over seeds"
_NOVELTIES = ("seen", "unseen")
_FOR_PAPERS = (".md", ".tex")
_MOST_PAIRS = 6
_MOST_SETTINGS = 5


class Score(NamedTuple):
    """A cell that holds a percentage, with its interval and its spread between seeds."""

    estimate: Estimate = Estimate(None)
    spread: float | None = None
    signed: bool = False
    is_best: bool = False
    shows_interval: bool = True

    @property
    def mean(self) -> str:
        return self._percent(self.estimate.mean)

    @property
    def uncertainty(self) -> str:
        text = ""
        if self.spread is not None:
            text += f" ± {100 * self.spread:.1f}"
        if self.estimate.low is not None and self.shows_interval:
            text += f" [{self._percent(self.estimate.low)}, {self._percent(self.estimate.high)}]"
        return text

    def _percent(self, value: float | None) -> str:
        if value is None:
            return "-"
        if self.signed:
            return f"{100 * value:+.1f}"
        return f"{100 * value:.1f}"

    def __str__(self) -> str:
        return self.mean + self.uncertainty


Cell = str | int | Score


class Table(NamedTuple):
    """Rows of cells under a title."""

    title: str
    header: list[str]
    rows: list[list[Cell]]
    keys: Sequence[str] = ()
    """These are the columns' names for a program, which CSV has in place of the header."""

    def without_intervals(self) -> "Table":
        def shortened(cell: Cell) -> Cell:
            return cell._replace(shows_interval=False) if isinstance(cell, Score) else cell

        title = self.title.replace("95% intervals over scenes and ", "")
        title = title.replace(", with 95% intervals over scenes", "")
        return self._replace(title=title, rows=[list(map(shortened, row)) for row in self.rows])


class _Column(NamedTuple):
    title: str
    cells: Sequence[Cell]

    @property
    def holds_scores(self) -> bool:
        return isinstance(self.cells[0], Score)


class ScoreTable:
    """The main table, with a line for each row. It knows every column that can be chosen."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows
        summaries = [row.summary for row in rows]
        settings = settings_by_name(summaries)
        self._differing = telling_apart(settings, summaries)
        self._has_novelty = any(summary.by_novelty for summary in summaries)
        results = [result for row in rows for result in row.evaluations[0].results]
        self._task_scores = sorted({name for each in results for name in each.task_scores or ()})
        self._percentages = PERCENTAGES | _fractions_among(rows)
        self._names_protocols = any(map(follows_instructions, summaries))
        if are_told_apart_by_name(summaries):
            self._differing = [name for name in self._differing if not name.startswith("protocol.")]

        columns = {}
        for name, values in settings.items():
            columns[name] = _Column(self._title_of(name), [value or "-" for value in values])
        columns["protocol"] = _Column("Protocol", list(map(protocol_label_of, summaries)))
        columns["seeds"] = _Column("Seeds", [len(row.evaluations) for row in rows])
        columns["seed"] = _Column("Seed", list(map(_training_seeds, rows)))
        columns["episodes"] = _Column("Episodes", [each.episodes for each in summaries])
        columns["actions"] = _Column("Actions", [heuristics_of(each) for each in summaries])
        columns["setting"] = _Column("Setting", [setting_of(each, summaries) for each in summaries])
        columns["caution"] = _Column("Caution", [cautions_of(row) for row in rows])
        for name in self._task_scores:
            title = f"{name} (m)" if name in _IN_METRES else name
            columns[name] = _Column(title, [_task_score(row, name) for row in rows])
        for metric, title in self._percentages.items():
            columns[metric] = _Column(
                title, _with_best(rows, [_score(row, metric) for row in rows])
            )
        for metric, title in PERCENTAGES.items():
            for kind in _NOVELTIES:
                scores = _with_best(rows, [_novelty_score(row, kind, metric) for row in rows])
                columns[f"{kind}_{metric}"] = _Column(f"{title}, {kind} goals", scores)
        self._columns = columns

    def _title_of(self, setting: str) -> str:
        """Return the last part of a setting's name, or all of it if that would be ambiguous."""
        if setting == "policy.class_path":
            return "Policy"
        if re.fullmatch(r"encoders\.\w+", setting):
            stream = setting.removeprefix("encoders.").replace("_", " ").capitalize()
            return f"{re.sub('[Rr]gb', 'RGB', stream)} encoder"
        words = setting.rpartition(".")[2]
        if sum(other.rpartition(".")[2] == words for other in self._differing) > 1:
            words = setting
        words = words.replace("_", " ").replace(".", " ")
        return words[:1].upper() + words[1:]

    def usual_columns(self, suffix: str) -> list[str]:
        """Return the columns that suit a file with this suffix. A terminal has an empty one."""
        sections = {name for row in self._rows for name in recipe_of(row.summary)}
        of_training = [name for name in self._differing if name.partition(".")[0] in sections]
        of_evaluation = [name for name in self._differing if name not in of_training]
        if suffix != ".csv" and len(of_training) > _MOST_SETTINGS:
            rest = shorten(", ".join(of_training[_MOST_SETTINGS:]), 200, placeholder=" and others")
            log.info(f"The rows differ in more settings, which --columns can show: {rest}.")
            of_training = of_training[:_MOST_SETTINGS]
        if "episode_set" in of_evaluation and "scene_set" in of_evaluation:
            of_evaluation.remove("scene_set")

        scores = list(SCORES)
        if "navigation_error" in self._task_scores:
            scores.append("oracle_success")
        scores += self._task_scores
        if self._has_novelty and suffix in (".tex", ".csv"):  # They have no second table.
            scores += ["seen_success", "seen_spl", "unseen_success", "unseen_spl"]

        protocol = ["protocol"] if self._names_protocols else []
        if suffix in _FOR_PAPERS:
            has_waypoints = any(row.summary.waypoints_followed_by for row in self._rows)
            if has_waypoints and "actions" not in of_evaluation:
                of_evaluation.append("actions")
            return [*of_training, *protocol, *of_evaluation, "seeds", "episodes", *scores]
        options = [name for name in of_evaluation if name.startswith("agent_options.")]
        return [
            *protocol,
            "seeds",
            "episodes",
            *scores,
            *of_training,
            "actions",
            *options,
            "setting",
        ]

    def table(self, chosen: Sequence[str], suffix: str, baseline: Row | None = None) -> Table:
        """Return the `chosen` columns, or else the usual ones. Any cautions are always shown."""
        names = list(_names_of(self._rows, suffix).values())
        self._require_columns(chosen)
        columns = {"evaluation": _Column("Evaluation", names)}
        if chosen and self._would_hide_protocols(chosen):
            columns["protocol"] = self._columns["protocol"]
        for key in chosen or self.usual_columns(suffix):
            columns[key] = self._columns[key]
        cautions = self._cautions(baseline)
        has_cautions = any(cautions.cells)
        if has_cautions and not chosen:  # Among the usual columns, it precedes the differences.
            columns["caution"] = cautions

        title = _TITLE
        if baseline:
            name = names[self._rows.index(baseline)]
            title += f". Δ is in points over {name}, on the same episodes"
            columns |= self._differences(list(columns), baseline, name)
        if has_cautions:
            columns["caution"] = cautions
        header, cells = zip(*columns.values(), strict=True)
        lines = [list(line) for line in zip(*cells, strict=True)]
        return Table(title, list(header), lines, list(columns))

    def _would_hide_protocols(self, chosen: Sequence[str]) -> bool:
        """Return True if the rows differ in their protocols, and no chosen column shows it."""
        is_shown = any(key.partition(".")[0] == "protocol" for key in chosen)
        return not is_shown and len({row.rules for row in self._rows}) > 1

    def _cautions(self, baseline: Row | None) -> _Column:
        cells = []
        for row in self._rows:
            cautions = cautions_of(row)
            if baseline and row.played == baseline.played:
                cautions = with_caution_of_protocols(cautions, row, baseline)
            cells.append(cautions)
        return _Column("Caution", cells)

    def _require_columns(self, chosen: Sequence[str]) -> None:
        for key in chosen:
            if key not in self._columns and is_unrecorded(key):
                raise OnavError(
                    f"There is no column {key}: evaluations do not record that setting."
                )
            if key not in self._columns:
                raise OnavError(f"There is no column {key}. {did_you_mean(key, self._columns)}")
            if chosen.count(key) > 1:
                raise OnavError(f"--columns names {key} twice.")
            is_by_novelty = self._columns[key].holds_scores and key not in self._percentages
            if is_by_novelty and not self._has_novelty:
                raise OnavError(f"No row has {key}, since none played a goal that training lacked.")
        if chosen and not any(self._columns[key].holds_scores for key in chosen):
            raise OnavError(f"--columns needs a score, such as {', '.join(SCORES)}.")

    def _differences(self, keys: Sequence[str], baseline: Row, name: str) -> dict[str, _Column]:
        """Return a column of paired differences from the baseline for each score among `keys`."""
        metrics = [key for key in keys if key in self._percentages and baseline.has(key)]
        if not metrics:
            raise OnavError(f"--baseline needs one of {', '.join(SCORES)} among the columns.")
        rivals = [row for row in self._rows if row.played == baseline.played and row != baseline]
        if not rivals:
            raise OnavError(f"No other row played the episodes of {name}, the --baseline.")
        columns = {}
        for metric in metrics:
            scores = {
                row: Score(row.minus(baseline, metric), signed=True)
                for row in rivals
                if row.has(metric)
            }
            cells = [scores.get(row, Score()) for row in self._rows]
            columns[f"{metric}_difference"] = _Column(f"Δ {self._percentages[metric]}", cells)
        return columns


def _names_of(rows: Sequence[Row], suffix: str) -> dict[Row, str]:
    """Return the rows' names. For a paper they lack the mark of their seeds, if they can."""
    plain = {row: row.plain_name for row in rows}
    if suffix in _FOR_PAPERS and len(set(plain.values())) == len(rows):
        return plain
    return {row: row.name for row in rows}


def _fractions_among(rows: Sequence[Row]) -> dict[str, str]:
    """Return the titles of the tasks' scores that are shown in percent, by their names."""
    metrics = {name for row in rows for name in row.summary.all.metrics}
    return {name: name for name in TASK_FRACTIONS if name in metrics}


def _training_seeds(row: Row) -> str:
    seeds = dict.fromkeys(each.summary.policy.seed for each in row.evaluations)
    return ", ".join(str(seed) for seed in seeds if seed is not None) or "-"


def _score(row: Row, metric: str) -> Score:
    if not row.has(metric):
        return Score()
    return Score(row.estimate(metric), row.spread(metric))


def _task_score(row: Row, name: str) -> str:
    """Return a task's own metric, in its own units, averaged over the seeds."""
    means = []
    for evaluation in row.evaluations:
        mean = evaluation.summary.all.metrics.get(name, Estimate(None)).mean
        if mean is None:
            return "-"
        means.append(mean)
    return f"{sum(means) / len(means):.3g}"


def _novelty_score(row: Row, kind: str, metric: str) -> Score:
    """Return a score over the episodes whose goals are of one kind: seen or unseen."""
    if kind not in (row.summary.by_novelty or ()):
        return Score()
    unseen = set(row.summary.unseen_goals or ())
    results = row.evaluations[0].results
    chosen = [index for index, result in enumerate(results) if novelty(result, unseen) == kind]
    return _score_over(row, chosen, metric)


def _score_over(row: Row, chosen: list[int], metric: str) -> Score:
    """Return a score over the episodes at some indices."""
    if not row.has(metric):
        return Score()
    scenes = np.array(row.scenes)[chosen].tolist()
    return Score(estimate(metric, row.per_episode(metric)[chosen].tolist(), scenes))


def _with_best(rows: Sequence[Row], scores: Sequence[Score]) -> list[Score]:
    """Mark the scores that are best, as printed, among rows of one protocol and episode set."""
    printed = defaultdict(list)
    for row, score in zip(rows, scores, strict=True):
        if score.estimate.mean is not None:
            printed[row.played, row.rules].append(float(score.mean))
    marked = []
    for row, score in zip(rows, scores, strict=True):
        rivals = printed[row.played, row.rules]
        is_contested = score.estimate.mean is not None and len(rivals) > 1
        marked.append(score._replace(is_best=is_contested and float(score.mean) == max(rivals)))
    return marked


def novelty_table(rows: Sequence[Row]) -> Table:
    lines: list[list[Cell]] = []
    for row in rows:
        for kind, group in (row.summary.by_novelty or {}).items():
            scores = [_novelty_score(row, kind, metric) for metric in SCORES]
            lines.append([row.name, kind, group.episodes, *scores, cautions_of(row)])
    title = "Scores in percent, for goals that were seen in training and goals that were not"
    return _with_any_cautions(title, ["Evaluation", "Goals", "Episodes", *SCORES.values()], lines)


def language_table(rows: Sequence[Row]) -> Table:
    titles = SCORES | _fractions_among(rows)
    lines: list[list[Cell]] = []
    for row in rows:
        spoken = list(map(language_of, row.evaluations[0].results))
        for language in row.summary.by_language or ():
            chosen = [index for index, each in enumerate(spoken) if each == language]
            scores = [_score_over(row, chosen, metric) for metric in titles]
            protocol = protocol_label_of(row.summary)
            lines.append([row.name, protocol, language, len(chosen), *scores, cautions_of(row)])
    header = ["Evaluation", "Protocol", "Language", "Episodes", *titles.values()]
    return _with_any_cautions("Scores in percent, for each language", header, lines)


def difference_table(rows: Sequence[Row], suffix: str) -> Table:
    """Compare every pair while they are few, and otherwise each row with the first of its kind."""
    pairs = [(old, new) for old, new in combinations(rows, 2) if old.played == new.played]
    if len(pairs) > _MOST_PAIRS:
        later_rows = {new for _, new in pairs}
        pairs = [(old, new) for old, new in pairs if old not in later_rows]
    names = _names_of(rows, suffix)
    lines: list[list[Cell]] = []
    for old, new in pairs:
        scores = [Score(new.minus(old, metric), signed=True) for metric in SCORES]
        cautions = with_caution_of_protocols(cautions_of(new, old), new, old)
        lines.append([names[new], names[old], *scores, cautions])
    title = "Differences in points on the same episodes, with 95% intervals over scenes"
    return _with_any_cautions(title, ["Evaluation", "Minus", *SCORES.values()], lines)


def _with_any_cautions(title: str, header: list[str], lines: list[list[Cell]]) -> Table:
    """Make a table of lines that end in their cautions. If there are none, that column goes."""
    if any(line[-1] for line in lines):
        return Table(title, [*header, "Caution"], lines)
    return Table(title, header, [line[:-1] for line in lines])
