"""Options, taken from the library's signatures and docstrings.

One that is not given is left out, so that the library's default applies.
"""

import argparse
import difflib
import inspect
import json
import re
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

import docstring_parser

from onav.support.errors import OnavError, one_line


def _part(written: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", written)
    if match is None:
        raise argparse.ArgumentTypeError(f"write it as I/N, such as 0/4, not {written}")
    return int(match[1]), int(match[2])


def _boolean(written: str) -> bool:
    answers = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}
    if written.lower() not in answers:
        raise argparse.ArgumentTypeError(f"write true or false, not {written}")
    return answers[written.lower()]


def _underscored(argument: str) -> str:
    """--batch-size means --batch_size."""
    name, equals, value = argument.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if name.startswith("--") else argument


def _nested_settings(recipe: Any) -> dict[str, str]:
    """Such as --schedule.epochs, by --epochs."""
    return {
        f"--{name}": f"--{group}.{name}"
        for group, kind in recipe.__annotations__.items()
        for name in getattr(kind, "__struct_fields__", ())
    }


def _mapping(written: str) -> dict[str, Any]:
    from onav.support.settings import parse_yaml

    content = parse_yaml(written, written)
    if not isinstance(content, dict):
        raise argparse.ArgumentTypeError(f"write it as '{{name: value, ...}}', not {written}")
    return content


def _form_of(hint: Any) -> dict[str, Any]:
    """How an argument of this type is written."""
    for each in (hint, *typing.get_args(hint)):
        if typing.get_origin(each) is typing.Literal:
            return {"choices": typing.get_args(each)}
    if hint == tuple[int, int]:
        return {"type": _part, "metavar": "I/N"}
    if hint is bool:
        return {"action": "store_true"}
    kinds = {typing.get_origin(each) or each for each in (hint, *typing.get_args(hint))}
    forms: dict[Any, dict[str, Any]] = {
        bool: {"type": _boolean, "nargs": "?", "const": True, "metavar": "true|false"},
        Sequence: {"nargs": "+", "action": "extend", "metavar": "PATH"},
        Mapping: {"type": _mapping, "metavar": "YAML"},
        int: {"type": int, "metavar": "N"},
        float: {"type": float, "metavar": "X"},
    }
    return next((form for kind, form in forms.items() if kind in kinds), {})


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, summary: str, arguments: Sequence[str]) -> None:
        super().__init__(
            name,
            description=f"{summary[0].upper()}{summary[1:]}.",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self.takes_settings = False
        self._runtime: type | None = None
        self._arguments = [_underscored(argument) for argument in arguments]

    def error(self, message: str) -> NoReturn:
        raise OnavError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def add_arguments_of(
        self,
        function: Callable[..., Any],
        positional: Collection[str] = (),
        without: Collection[str] = (),
        several: Collection[str] = (),
    ) -> None:
        """An option for each argument. `runtime` gives its own, and `overrides` a recipe's.

        Those in `several` are parsed as a list, though the function takes one at a time.
        """
        hints = typing.get_type_hints(function)
        documented = docstring_parser.parse(inspect.getdoc(function) or "").params
        helps = {each.arg_name: each.description or "" for each in documented}
        for name, parameter in inspect.signature(function).parameters.items():
            if name == "runtime":
                self._runtime = hints[name]
                self.add_arguments_of(hints[name], without=without)
            elif name == "overrides":
                self.takes_settings = True
            elif name not in without:
                form, default = _form_of(hints[name]), parameter.default
                is_required = default is parameter.empty
                if not (is_required or default is None or isinstance(default, bool | tuple)):
                    helps[name] += f" Default: {default}."
                if hints[name] in (Sequence[str], Sequence[str] | None):
                    form["metavar"] = "NAME"
                if name in several:
                    form["nargs"] = "+"
                form["help"] = helps[name].replace("%", "%%")
                if name in positional:
                    self.add_argument(name, **form)
                else:
                    self.add_argument(f"--{name}", required=is_required, **form)

    def parse(self) -> dict[str, Any]:
        """Keyword arguments for the library. Any recipe settings come as `overrides`."""
        takes_settings = self.takes_settings
        known = self._option_string_actions
        rest = []
        settings: dict[str, Any] = {}
        waiting = list(self._arguments)
        while waiting:
            argument = waiting.pop(0)
            name, equals, value = argument.partition("=")
            if not name.startswith("--") or name in known:
                rest.append(argument)
                continue
            from onav.spec.recipe import Recipe
            from onav.support.settings import parse_yaml

            fields = [f"--{field}" for field in Recipe.__struct_fields__ if takes_settings]
            if name.partition(".")[0] not in fields:
                nested = _nested_settings(Recipe) if takes_settings else {}
                choices = {*fields, *known} - {"-h", "--help"}
                close = difflib.get_close_matches(name[2:], [c[2:] for c in choices], 1, 0.7)
                meant = nested.get(name) or (close and f"--{close[0]}")
                hint = f"Did you mean {meant}?" if meant else f"See `{self.prog} --help`."
                if name == "--limit" and self.prog == "onav train":
                    hint = "To train on less, give --subset.demonstrations or --subset.fraction."
                raise OnavError(f"`{self.prog}` has no option {name}. {hint}")
            if not equals and (not waiting or waiting[0].startswith("--")):
                self.error(f"the setting {name} needs a value")
            given = parse_yaml(value if equals else waiting.pop(0), name)
            earlier = settings.pop(name[2:], None)  # The later of two takes the later place.
            if isinstance(earlier, dict) and isinstance(given, dict):
                self.error(f"{name} is given twice. Put its settings in one {{...}}")
            settings[name[2:]] = given
        options = vars(self.parse_args(rest))
        if self._runtime:
            names = inspect.signature(self._runtime).parameters
            options["runtime"] = self._runtime(**{n: options.pop(n) for n in names if n in options})
        return {**options, "overrides": settings} if takes_settings else options


def print_result(result: dict[str, Any], as_json: bool = False) -> None:
    if as_json:
        print(json.dumps(result, indent=2))
        return

    def shown(value: Any) -> str:
        if isinstance(value, dict):
            pairs = (
                f"{k} ({shown(v)})" if isinstance(v, dict) else f"{k} {shown(v)}"
                for k, v in value.items()
            )
            return ", ".join(pairs) or "none"
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    for name, value in ((name, value) for name, value in result.items() if value is not None):
        print(one_line(f"{name.replace('_', ' ')}: {shown(value)}"))
