"""A report's tables, as plain cells that any format can write."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from onav.evaluation.report.cautions import cautions_of
from onav.evaluation.report.comparison import Row
from onav.evaluation.report.settings import heuristics_of, setting_of, settings_by_name
from onav.evaluation.summary import estimate, novelty
from onav.formats.evaluation import Estimate
from onav.support.errors import OnavError, did_you_mean, log

SCORES = {"success": "Success", "spl": "SPL", "soft_spl": "Soft SPL"}
PERCENTAGES = SCORES | {"oracle_success": "Oracle success"}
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
        self._differing = [name for name in settings if len(set(settings[name]) - {None}) > 1]
        self._has_novelty = any(summary.by_novelty for summary in summaries)
        results = [result for row in rows for result in row.evaluations[0].results]
        self._task_scores = sorted({name for each in results for name in each.task_scores or ()})

        columns = {}
        for name, values in settings.items():
            columns[name] = _Column(self._title_of(name), [value or "-" for value in values])
        columns["seeds"] = _Column("Seeds", [len(row.evaluations) for row in rows])
        columns["episodes"] = _Column("Episodes", [each.episodes for each in summaries])
        columns["actions"] = _Column("Actions", [heuristics_of(each) for each in summaries])
        columns["setting"] = _Column("Setting", [setting_of(each, summaries) for each in summaries])
        columns["caution"] = _Column("Caution", [cautions_of(row) for row in rows])
        for name in self._task_scores:
            columns[name] = _Column(name, [_task_score(row, name) for row in rows])
        for metric, title in PERCENTAGES.items():
            scores = [Score(row.estimate(metric), row.spread(metric)) for row in rows]
            columns[metric] = _Column(title, _with_best(rows, scores))
            for kind in _NOVELTIES:
                scores = _with_best(rows, [_novelty_score(row, kind, metric) for row in rows])
                columns[f"{kind}_{metric}"] = _Column(f"{title}, {kind} goals", scores)
        self._columns = columns

    def _title_of(self, setting: str) -> str:
        """Return the last part of a setting's name, or all of it if that would be ambiguous."""
        if setting == "policy.class_path":
            return "Policy"
        words = setting.rpartition(".")[2]
        if sum(other.rpartition(".")[2] == words for other in self._differing) > 1:
            words = setting
        words = words.replace("_", " ").replace(".", " ")
        return words[:1].upper() + words[1:]

    def usual_columns(self, suffix: str) -> list[str]:
        """Return the columns that suit a file with this suffix. A terminal has an empty one."""
        sections = {name for row in self._rows for name in row.summary.training or ()}
        of_training = [name for name in self._differing if name.partition(".")[0] in sections]
        of_evaluation = [name for name in self._differing if name not in of_training]
        if suffix != ".csv" and len(of_training) > _MOST_SETTINGS:
            rest = ", ".join(of_training[_MOST_SETTINGS:])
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

        if suffix in _FOR_PAPERS:
            has_waypoints = any(row.summary.waypoints_followed_by for row in self._rows)
            if has_waypoints and "actions" not in of_evaluation:
                of_evaluation.append("actions")
            return [*of_training, *of_evaluation, "seeds", "episodes", *scores]
        options = [name for name in of_evaluation if name.startswith("agent_options.")]
        return ["seeds", "episodes", *scores, *of_training, "actions", *options, "setting"]

    def table(self, chosen: Sequence[str], suffix: str, baseline: Row | None = None) -> Table:
        """Return the `chosen` columns, or else the usual ones. Any cautions are always shown."""
        names = [row.plain_name for row in self._rows]
        if suffix not in _FOR_PAPERS or len(set(names)) < len(names):
            names = [row.name for row in self._rows]
        self._require_columns(chosen)
        columns = {"evaluation": _Column("Evaluation", names)}
        for key in chosen or self.usual_columns(suffix):
            columns[key] = self._columns[key]
        has_cautions = any(self._columns["caution"].cells)
        if has_cautions and not chosen:  # Among the usual columns, it precedes the differences.
            columns["caution"] = self._columns["caution"]

        title = _TITLE
        if baseline:
            name = names[self._rows.index(baseline)]
            title += f". Δ is in points over {name}, on the same episodes"
            columns |= self._differences(list(columns), baseline, name)
        if has_cautions:
            columns["caution"] = self._columns["caution"]
        header, cells = zip(*columns.values(), strict=True)
        lines = [list(line) for line in zip(*cells, strict=True)]
        return Table(title, list(header), lines, list(columns))

    def _require_columns(self, chosen: Sequence[str]) -> None:
        for key in chosen:
            if key not in self._columns:
                raise OnavError(f"There is no column {key}. {did_you_mean(key, self._columns)}")
            if chosen.count(key) > 1:
                raise OnavError(f"--columns names {key} twice.")
            is_by_novelty = self._columns[key].holds_scores and key not in PERCENTAGES
            if is_by_novelty and not self._has_novelty:
                raise OnavError(f"No row has {key}, since none played a goal that training lacked.")
        if chosen and not any(self._columns[key].holds_scores for key in chosen):
            raise OnavError(f"--columns needs a score, such as {', '.join(SCORES)}.")

    def _differences(self, keys: Sequence[str], baseline: Row, name: str) -> dict[str, _Column]:
        """Return a column of paired differences from the baseline for each score among `keys`."""
        metrics = [key for key in keys if key in PERCENTAGES]
        if not metrics:
            raise OnavError(f"--baseline needs one of {', '.join(SCORES)} among the columns.")
        rivals = [row for row in self._rows if row.played == baseline.played and row != baseline]
        if not rivals:
            raise OnavError(f"No other row played the episodes of {name}, the --baseline.")
        columns = {}
        for metric in metrics:
            scores = {row: Score(row.minus(baseline, metric), signed=True) for row in rivals}
            cells = [scores.get(row, Score()) for row in self._rows]
            columns[f"{metric}_difference"] = _Column(f"Δ {PERCENTAGES[metric]}", cells)
        return columns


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
    scenes = [results[index].scene for index in chosen]
    return Score(estimate(metric, row.per_episode(metric)[chosen].tolist(), scenes))


def _with_best(rows: Sequence[Row], scores: Sequence[Score]) -> list[Score]:
    """Mark the scores that are best, as printed, among the rows that played the same episodes."""
    printed = defaultdict(list)
    for row, score in zip(rows, scores, strict=True):
        if score.estimate.mean is not None:
            printed[row.played].append(float(score.mean))
    marked = []
    for row, score in zip(rows, scores, strict=True):
        rivals = printed[row.played]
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


def difference_table(rows: Sequence[Row]) -> Table:
    """Compare every pair while they are few, and otherwise each row with the first of its kind."""
    pairs = [(old, new) for old, new in combinations(rows, 2) if old.played == new.played]
    if len(pairs) > _MOST_PAIRS:
        later_rows = {new for _, new in pairs}
        pairs = [(old, new) for old, new in pairs if old not in later_rows]
    lines: list[list[Cell]] = []
    for old, new in pairs:
        scores = [Score(new.minus(old, metric), signed=True) for metric in SCORES]
        lines.append([new.name, old.name, *scores, cautions_of(new, old)])
    title = "Differences in points on the same episodes, with 95% intervals over scenes"
    return _with_any_cautions(title, ["Evaluation", "Minus", *SCORES.values()], lines)


def _with_any_cautions(title: str, header: list[str], lines: list[list[Cell]]) -> Table:
    """Make a table of lines that end in their cautions. If there are none, that column goes."""
    if any(line[-1] for line in lines):
        return Table(title, [*header, "Caution"], lines)
    return Table(title, header, [line[:-1] for line in lines])
