"""A sweep's file, and the options that it holds for other commands."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onav.spec.recipe import Recipe
from onav.spec.written import leaves
from onav.support.errors import OnavError, did_you_mean
from onav.support.files import local_path
from onav.support.settings import Settings, convert, read_yaml
from onav.sweeps.options import checked_options, option_names

_REQUIRED = ("config", "data")


class SlurmFlags(Settings, frozen=True):
    """The flags for sbatch, as a shell would be given them: for all jobs, and for each kind."""

    all: str = ""
    encode: str = ""
    train: str = ""
    eval: str = ""
    table: str = ""

    def __post_init__(self) -> None:
        for flags in (self.all, self.encode, self.train, self.eval, self.table):
            shlex.split(flags)  # It refuses a quote that is not closed.

    def of(self, kind: str) -> list[str]:
        return shlex.split(self.all) + shlex.split(getattr(self, kind))


class _AsWritten(Settings, frozen=True, kw_only=True):
    config: str | None = None
    data: str | list[str] | None = None
    grid: dict[str, Any]
    encode: dict[str, Any] = {}  # noqa: RUF012
    train: dict[str, Any] = {}  # noqa: RUF012
    eval: dict[str, Any] | None = None
    slurm: SlurmFlags = SlurmFlags()


@dataclass(frozen=True)
class SweepFile:
    """What a sweep's file asks for."""

    path: Path
    grid: dict[str, list[Any]]
    """It maps options of `onav train`, and settings of the recipe, to their values."""
    train: dict[str, Any]
    """Every run has these options and settings."""
    encode: dict[str, Any]
    eval: dict[str, Any] | None
    slurm: SlurmFlags

    def training_with(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the arguments of `train`, but for `out`, at one point of the grid."""
        given = self.train | dict(values)
        own = {name: value for name, value in given.items() if name in option_names("train")}
        options = checked_options("train", own, self.path)
        options["overrides"] = {name: value for name, value in given.items() if name not in own}
        if isinstance(options["data"], str):
            options["data"] = [options["data"]]
        beside = self.path.parent / local_path(options["config"])
        if beside.is_file():
            options["config"] = str(beside)
        return options


def read_sweep(file: str | Path) -> SweepFile:
    path = local_path(file)
    written = convert(read_yaml(path), _AsWritten, path)
    grid = _grid_of(written.grid, path)
    train = dict(written.train)
    for name in _REQUIRED:
        if name in train:
            raise OnavError(f"{path}: write {name} at the top of the file, and not under train.")
        if getattr(written, name) is not None:
            train[name] = getattr(written, name)
        elif name not in grid:
            raise OnavError(f"{path} has no {name}. A sweep needs config, data and grid.")
    _require_known_and_single(train, grid, path)

    evaluation = None
    if written.eval is not None:
        evaluation = checked_options("eval", written.eval, f"{path}, under eval")
    encoding = checked_options("encode", written.encode, f"{path}, under encode")
    return SweepFile(path, grid, train, encoding, evaluation, written.slurm)


def _grid_of(written: Mapping[str, Any], path: Path) -> dict[str, list[Any]]:
    """Return each setting's values under its dotted name. The seed comes last."""
    grid: dict[str, list[Any]] = {}
    for setting, values in leaves(written):
        if not isinstance(values, list) or not values:
            raise OnavError(
                f"{path}: grid.{setting} must be a list of one value or more, such as [1, 2]. "
                "What every run shares goes under train."
            )
        if setting in grid:
            raise OnavError(f"{path}: grid.{setting} is set twice, with dots and without.")
        grid[setting] = values
    if not grid:
        raise OnavError(f"{path}: the grid is empty. Give it settings, such as seed: [0, 1, 2].")
    return dict(sorted(grid.items(), key=lambda axis: axis[0] == "seed"))


def _require_known_and_single(
    train: Mapping[str, Any], grid: Mapping[str, Any], path: Path
) -> None:
    known = [*Recipe.__struct_fields__, *option_names("train")]
    for name in (*train, *grid):
        section = name.partition(".")[0]
        if section not in known:
            raise OnavError(
                f"{path}: {name} is neither a recipe's setting nor an option of `onav train`. "
                f"{did_you_mean(section, known)}"
            )
    for name in dict(leaves(train)).keys() & grid.keys():
        raise OnavError(f"{path} gives {name} in the grid, and for every run too. Keep one.")
