"""The points of a grid, and the names of their runs."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from onav.spec.written import leaves
from onav.support import limits
from onav.support.fingerprints import fingerprint
from onav.support.sharing import shareable

_NAMING_OPTIONS = ("name", "model", "class_path")
"""The first of these that a section has stands for all of it."""
_LONGEST_LABEL = 48
_LONGEST_NAME = 160


class Point(NamedTuple):
    """One combination of a grid's values."""

    values: dict[str, Any]
    labels: list[str]
    """Each setting but the seed has one, such as `rgb=resnet18`."""

    def name_with(self, seed: object) -> str:
        """Return the name of its run. Every name ends in its seed, as reports expect."""
        settings = _shortened("_".join(self.labels), _LONGEST_NAME)
        return f"{settings}_seed={seed}".removeprefix("_")


def points_of(grid: Mapping[str, Sequence[Any]]) -> list[Point]:
    """Return every combination. The last setting changes fastest."""
    limits.SWEEP.check(math.prod(map(len, grid.values())), "The grid")
    axes = []
    for (setting, values), word in zip(grid.items(), _words_for(list(grid)), strict=True):
        labels = [f"{word}={label}" for label in _labels_of(values)]
        axes.append([(setting, *each) for each in zip(values, labels, strict=True)])
    points = []
    for chosen in itertools.product(*axes):
        combination = {setting: value for setting, value, _ in chosen}
        labels = [label for setting, _, label in chosen if setting != "seed"]
        points.append(Point(combination, labels))
    return points


def _words_for(settings: Sequence[str]) -> list[str]:
    """Return a word for each setting, such as `rgb` for encoders.rgb.name, or else all of it."""
    words = []
    for setting in settings:
        section, _, last = setting.rpartition(".")
        if section and last in _NAMING_OPTIONS:
            last = section.rpartition(".")[2]
        words.append(last)
    return [
        _as_file_name(word if words.count(word) == 1 and word != "seed" else setting)
        for word, setting in zip(words, settings, strict=True)
    ]


def _labels_of(values: Sequence[Any]) -> list[str]:
    """Return the shortest kind of label that tells the values apart."""

    def in_detail(value: Any) -> str:
        if isinstance(value, Mapping):
            return "-".join([*_naming(value)[:1], *_options_unlike(value, values)])
        if isinstance(value, str):
            return "-".join(PurePosixPath(value).parts[-2:])
        return label_of(value)

    kinds: list[Callable[[Any], str]] = [label_of, in_detail]
    for kind in kinds:
        labels = [_shortened(_as_file_name(kind(value)), _LONGEST_LABEL) for value in values]
        if len(set(labels)) == len(values):
            return labels
    return [
        f"{label}-{fingerprint(value)[:6]}" for label, value in zip(labels, values, strict=True)
    ]


def label_of(value: Any) -> str:
    """Return a value in a word or two. Of a path, a model or a class, that is its last part."""
    if isinstance(value, Mapping):
        return "-".join(_naming(value)[:1] or _options_unlike(value, [{}]))
    if isinstance(value, list | tuple):
        return "+".join(map(label_of, value)) or "none"
    if isinstance(value, str):
        last = PurePosixPath(value).name.removesuffix(".yaml")
        return _as_file_name(re.sub(r"^(\w+\.)+(?=[A-Z]\w*$)", "", last))
    return str(value).lower()


def _naming(section: Mapping[str, Any]) -> list[str]:
    return [label_of(section[option]) for option in _NAMING_OPTIONS if option in section]


def _options_unlike(section: Mapping[str, Any], others: Sequence[Any]) -> list[str]:
    """Return a label for each further option of a section that one of the `others` lacks."""
    of_others = [dict(leaves(shareable(each))) for each in others if isinstance(each, Mapping)]
    return [
        f"{name}-{label_of(value)}"
        for name, value in leaves(shareable(section))
        if name not in _NAMING_OPTIONS and any(other.get(name) != value for other in of_others)
    ]


def _as_file_name(text: str) -> str:
    """Keep only what a shell, Slurm, LaTeX and any file system take as it is."""
    return re.sub(r"[^A-Za-z0-9_.+-]+", "-", text) or "none"


def _shortened(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    return f"{text[: most - 7]}-{fingerprint(text)[:6]}"
