"""The options of the commands that a sweep runs: from its file, for a call, and for sbatch."""

import inspect
import json
import operator
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from pathlib import Path
from typing import Any, Literal

import msgspec

from onav.evaluation.evaluate import evaluate
from onav.ingest.encode import encode
from onav.sim.jobs.runtime import Runtime
from onav.support.settings import Settings, convert
from onav.training.train import train

Command = Literal["encode", "train", "eval"]

FUNCTIONS: dict[Command, Callable[..., Any]] = {"encode": encode, "train": train, "eval": evaluate}
_OF_THE_SWEEP = ("out", "overrides", "trust_code", "runtime", "part")
_NOT_IN_THE_FILE = {
    "encode": ("data", "config", "sim", "habitat_python", "render_devices", "cuda_graphs"),
    "train": ("resume", "callbacks", "loggers"),
    "eval": ("policy",),
}


@cache
def _options_type(command: Command) -> type[Settings]:
    """Return a struct of the command's options, made from its function's signature."""
    owners = [FUNCTIONS[command]]
    if command != "train":
        owners.append(Runtime)
    fields = []
    for owner in owners:
        hints = typing.get_type_hints(owner)
        for name, parameter in inspect.signature(owner).parameters.items():
            if name in (*_OF_THE_SWEEP, *_NOT_IN_THE_FILE[command]):
                continue
            default = parameter.default
            if default is parameter.empty:
                default = msgspec.NODEFAULT
            fields.append((name, _without_paths(hints[name]), default))
    options = msgspec.defstruct("Options", fields, bases=(Settings,), kw_only=True)
    return typing.cast(type[Settings], options)


def _without_paths(hint: Any) -> Any:
    """Return a type as YAML can give it. Wherever a Path is taken, so is text."""
    if isinstance(hint, types.UnionType):
        kinds = [_without_paths(each) for each in typing.get_args(hint) if each is not Path]
        return reduce(operator.or_, kinds)
    if typing.get_origin(hint) is Sequence:
        return list[str]
    return hint


def option_names(command: Command) -> tuple[str, ...]:
    return _options_type(command).__struct_fields__


def checked_options(command: Command, given: Mapping[str, Any], source: object) -> dict[str, Any]:
    """Check options against their types, and return those that are not at their defaults."""
    options = convert(dict(given), _options_type(command), source)
    return {
        field.name: getattr(options, field.name)
        for field in msgspec.structs.fields(options)
        if field.name in given and getattr(options, field.name) not in (field.default, [])
    }


def as_arguments(command: Command, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return all the arguments of the command's function, with their defaults."""
    arguments = dict(options)
    if command != "train":
        names = inspect.signature(Runtime).parameters.keys() & arguments.keys()
        arguments["runtime"] = Runtime(**{name: arguments.pop(name) for name in names})
    bound = inspect.signature(FUNCTIONS[command]).bind(**arguments)
    bound.apply_defaults()
    return bound.arguments


def as_flags(options: Mapping[str, Any]) -> list[str]:
    """Return the options as the command line takes them."""
    flags = []
    for name, value in options.items():
        if name == "overrides":
            flags += [f"--{setting}={_as_yaml(each)}" for setting, each in value.items()]
        elif value is True:
            flags.append(f"--{name}")
        elif isinstance(value, list):
            flags += [f"--{name}={each}" for each in value]
        elif isinstance(value, Mapping | bool):
            flags.append(f"--{name}={_as_yaml(value)}")
        else:
            flags.append(f"--{name}={value}")
    return flags


def _as_yaml(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
