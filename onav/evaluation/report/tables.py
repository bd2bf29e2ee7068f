"""A report's tables, as plain cells that any format can write."""

from collections.abc import Sequence
from typing import NamedTuple

from onav.evaluation.report.cautions import cautions_of
from onav.evaluation.report.comparison import Row, comparable_pairs
from onav.evaluation.report.settings import heuristics_of, setting_of, settings_by_name
from onav.evaluation.summary import estimate, novelty
from onav.formats.evaluation import Estimate
from onav.support.errors import OnavError, did_you_mean, log

SCORES = {"success": "Success", "spl": "SPL", "soft_spl": "Soft SPL"}
_MOST_PAIRS, _MOST_SETTINGS = 6, 5
_TITLE = "Scores in percent, with 95% intervals over scenes and ± one standard deviation over seeds"
_NOVELTIES = ("seen", "unseen")
_OWN_TITLES = {"policy.class_path": "Policy"}


class Score(NamedTuple):
    estimate: Estimate
    spread: float | None = None
    signed: bool = False
    is_best: bool = False
    shows_interval: bool = True

    @property
    def mean(self) -> str:
        return self._percent(self.estimate.mean)

    @property
    def uncertainty(self) -> str:
        """Any spread between seeds, and the interval."""
        spread = "" if self.spread is None else f" ± {100 * self.spread:.1f}"
        if self.estimate.low is None or not self.shows_interval:
            return spread
        return f"{spread} [{self._percent(self.estimate.low)}, {self._percent(self.estimate.high)}]"

    def _percent(self, value: float | None) -> str:
        return "-" if value is None else f"{100 * value:{'+' * self.signed}.1f}"

    def __str__(self) -> str:
        return self.mean + self.uncertainty


Cell = str | int | Score


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[Cell]]
    keys: Sequence[str] = ()
    """The columns' names for a program."""

    def without_intervals(self) -> "Table":
        rows = [
            [c._replace(shows_interval=False) if isinstance(c, Score) else c for c in row]
            for row in self.rows
        ]
        title = self.title.replace("95% intervals over scenes and ", "")
        return self._replace(title=title.replace(", with 95% intervals over scenes", ""), rows=rows)


class _Column(NamedTuple):
    title: str
    cells: Sequence[Cell]


def _task_score(row: Row, name: str) -> str:
    """A task's own metric, in its own units, averaged over the seeds."""
    means = [each.summary.all.metrics.get(name, Estimate(None)).mean for each in row.evaluations]
    known = [mean for mean in means if mean is not None]
    return f"{sum(known) / len(known):.3g}" if len(known) == len(means) else "-"


def _of_novelty(row: Row, kind: str, metric: str) -> Score:
    unseen, results = set(row.summary.unseen_goals or ()), row.evaluations[0].results
    if kind not in (row.summary.by_novelty or ()):
        return Score(Estimate(None))
    chosen = [i for i, result in enumerate(results) if novelty(result, unseen) == kind]
    values, scenes = row.per_episode(metric), row.scenes
    return Score(estimate(metric, [values[i] for i in chosen], [scenes[i] for i in chosen]))


def _with_best(rows: Sequence[Row], scores: Sequence[Score]) -> list[Score]:
    """The best as printed, among the rows that played the same episodes."""
    rivals: dict[tuple[str, ...], list[int]] = {}
    for number, row in enumerate(rows):
        if scores[number].estimate.mean is not None:
            rivals.setdefault(tuple(row.played), []).append(number)
    marked = list(scores)
    for numbers in (numbers for numbers in rivals.values() if len(numbers) > 1):
        best = max(float(scores[number].mean) for number in numbers)
        for number in numbers:
            marked[number] = scores[number]._replace(is_best=float(scores[number].mean) == best)
    return marked


def _title_of(setting: str, others: Sequence[str]) -> str:
    last = setting.rpartition(".")[2]
    is_unique = sum(other.rpartition(".")[2] == last for other in others) <= 1
    words = (last if is_unique else setting).replace("_", " ").replace(".", " ")
    return _OWN_TITLES.get(setting, words[0].upper() + words[1:])


class ScoreTable:
    """One line for each row. It has every column that can be chosen."""

    def __init__(self, rows: Sequence[Row], baseline: Row | None) -> None:
        self._rows, self._baseline, self._settings = rows, baseline, settings_by_name(rows)
        results = (result for row in rows for result in row.evaluations[0].results)
        self._own = sorted({name for result in results for name in result.task_scores or ()})
        self._differing = [n for n, xs in self._settings.items() if len(set(xs) - {None}) > 1]
        summaries = [row.summary for row in rows]
        self._columns = {
            name: _Column(_title_of(name, self._differing), [x or "-" for x in values])
            for name, values in self._settings.items()
        }
        self._columns |= {
            "seeds": _Column("Seeds", [len(row.evaluations) for row in rows]),
            "episodes": _Column("Episodes", [each.episodes for each in summaries]),
            "actions": _Column("Actions", list(map(heuristics_of, summaries))),
            "setting": _Column("Setting", [setting_of(each, summaries) for each in summaries]),
            "caution": _Column("Caution", list(map(cautions_of, rows))),
            **{n: _Column(n, [_task_score(row, n) for row in rows]) for n in self._own},
        }
        for metric, title in (SCORES | {"oracle_success": "Oracle success"}).items():
            scores = [Score(row.estimate(metric), row.spread(metric)) for row in rows]
            self._columns[metric] = _Column(title, _with_best(rows, scores))
            for kind in _NOVELTIES:
                scores = _with_best(rows, [_of_novelty(row, kind, metric) for row in rows])
                self._columns[f"{kind}_{metric}"] = _Column(f"{title}, {kind} goals", scores)

    def usual_columns(self, suffix: str | None) -> list[str]:
        is_paper, is_alone = suffix in (".md", ".tex"), suffix in (".tex", ".csv")
        trained = {name for row in self._rows for name in row.summary.training or ()}
        learned = [name for name in self._differing if name.partition(".")[0] in trained]
        if suffix != ".csv" and len(learned) > _MOST_SETTINGS:
            rest = ", ".join(learned[_MOST_SETTINGS:])
            log.info(f"The rows differ in more settings, which --columns can show: {rest}.")
            learned = learned[:_MOST_SETTINGS]
        played = [name for name in self._differing if name.partition(".")[0] not in trained]
        if "episode_set" in played and "scene_set" in played:
            played.remove("scene_set")
        scores = [*SCORES, *["oracle_success"] * ("navigation_error" in self._own), *self._own]
        if is_alone and any(row.summary.by_novelty for row in self._rows):
            scores += [f"{kind}_{metric}" for kind in _NOVELTIES for metric in ("success", "spl")]
        cautions = ["caution"] * any(self._columns["caution"].cells)
        if is_paper:
            return [*learned, *played, "seeds", "episodes", *scores, *cautions]
        return ["seeds", "episodes", *scores, *learned, "actions", "setting", *cautions]

    def _differences(self, metric: str, baseline: Row) -> _Column:
        scores = [
            Score(row.minus(baseline, metric), signed=True)
            if row is not baseline and row.played == baseline.played
            else Score(Estimate(None))
            for row in self._rows
        ]
        return _Column(f"Δ {self._columns[metric].title}", scores)

    def _check(self, chosen: Sequence[str]) -> None:
        has_novelty = any(row.summary.by_novelty for row in self._rows)
        for key in chosen:
            if key not in self._columns:
                raise OnavError(f"There is no column {key}. {did_you_mean(key, self._columns)}")
            if chosen.count(key) > 1:
                raise OnavError(f"--columns names {key} twice.")
            is_score = isinstance(self._columns[key].cells[0], Score)
            if is_score and key.partition("_")[0] in _NOVELTIES and not has_novelty:
                raise OnavError(f"No row has {key}, since none played a goal that training lacked.")

    def table(self, chosen: Sequence[str], suffix: str | None) -> Table:
        """With the `chosen` columns, or else those that suit this suffix. Cautions always stay."""
        names = [row.plain_name for row in self._rows]
        if suffix not in (".md", ".tex") or len(set(names)) < len(names):
            names = [row.name for row in self._rows]
        columns = {"evaluation": _Column("Evaluation", names)}
        self._check(chosen)
        columns |= {key: self._columns[key] for key in chosen or self.usual_columns(suffix)}
        if not any(isinstance(column.cells[0], Score) for column in columns.values()):
            raise OnavError(f"--columns needs a score, such as {', '.join(SCORES)}.")
        title = _TITLE
        if baseline := self._baseline:
            name = next(n for n, row in zip(names, self._rows, strict=True) if row is baseline)
            title += f". Δ is in points over {name}, on the same episodes"
            compared = [key for key in columns if key in (*SCORES, "oracle_success")]
            if not compared:
                raise OnavError(f"--baseline needs one of {', '.join(SCORES)} among the columns.")
            if sum(row.played == baseline.played for row in self._rows) == 1:
                raise OnavError(f"No other row played the episodes of {name}, the --baseline.")
            columns |= {f"{key}_difference": self._differences(key, baseline) for key in compared}
        if any(self._columns["caution"].cells):
            columns.setdefault("caution", self._columns["caution"])
        lines = [list(line) for line in zip(*(c.cells for c in columns.values()), strict=True)]
        return Table(title, [column.title for column in columns.values()], lines, list(columns))


def _with_cautions(table: Table, cautions: Sequence[str]) -> Table:
    if not any(cautions):
        return table
    lines = [[*line, caution] for line, caution in zip(table.rows, cautions, strict=True)]
    return table._replace(header=[*table.header, "Caution"], rows=lines)


def novelty_table(rows: Sequence[Row]) -> Table:
    groups = [(row, *item) for row in rows for item in (row.summary.by_novelty or {}).items()]
    table = Table(
        "Scores in percent, for goals that were seen in training and goals that were not",
        ["Evaluation", "Goals", "Episodes", *SCORES.values()],
        [
            [row.name, kind, group.episodes, *(_of_novelty(row, kind, metric) for metric in SCORES)]
            for row, kind, group in groups
        ],
    )
    return _with_cautions(table, [cautions_of(row) for row, _, _ in groups])


def difference_table(rows: Sequence[Row]) -> Table:
    """Every pair while they are few, and otherwise each row against the first of its kind."""
    pairs = comparable_pairs(rows)
    if len(pairs) > _MOST_PAIRS:
        later = {id(a) for a, _ in pairs}
        pairs = [(a, b) for a, b in pairs if id(b) not in later]
    table = Table(
        "Differences in points on the same episodes, with 95% intervals over scenes",
        ["Evaluation", "Minus", *SCORES.values()],
        [
            [a.name, b.name, *(Score(a.minus(b, metric), signed=True) for metric in SCORES)]
            for a, b in pairs
        ],
    )
    return _with_cautions(table, [cautions_of(a, b) for a, b in pairs])
