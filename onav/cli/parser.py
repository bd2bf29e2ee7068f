"""Options, taken from the library's signatures and docstrings.

An option that is not given is left out, so that the library's default applies.
"""

import argparse
import difflib
import inspect
import re
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn

import docstring_parser
import msgspec

from onav.spec.rounds import ROUND_SECTIONS
from onav.support.errors import OnavError
from onav.support.yaml_text import parse_yaml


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


def _mapping(written: str) -> dict[str, Any]:
    content = parse_yaml(written, written)
    if not isinstance(content, dict):
        raise argparse.ArgumentTypeError(f"write it as '{{name: value, ...}}', not {written}")
    return content


_FORMS: dict[type, dict[str, Any]] = {
    bool: {"type": _boolean, "nargs": "?", "const": True, "metavar": "true|false"},
    Sequence: {"nargs": "+", "action": "extend", "metavar": "PATH"},
    Mapping: {"type": _mapping, "metavar": "YAML"},
    int: {"type": int, "metavar": "N"},
    float: {"type": float, "metavar": "X"},
}
"""An argument is written in the first of these forms whose type is among its own."""


def _form_of(hint: Any) -> dict[str, Any]:
    """Return the options of `add_argument` for an argument of this type."""
    alternatives = (hint, *typing.get_args(hint))
    for each in alternatives:
        if typing.get_origin(each) is typing.Literal:
            return {"choices": typing.get_args(each)}
    if hint == tuple[int, int]:
        return {"type": _part, "metavar": "I/N"}
    if hint is bool:
        return {"action": "store_true"}
    if hint in (Sequence[str], Sequence[str] | None):
        return _FORMS[Sequence] | {"metavar": "NAME"}
    kinds = {typing.get_origin(each) or each for each in alternatives}
    for kind, form in _FORMS.items():
        if kind in kinds:
            return dict(form)
    return {}


def _help_of(parameter: inspect.Parameter, description: str) -> str:
    default = parameter.default
    if default is not parameter.empty and not isinstance(default, bool | tuple | None):
        description += f" Default: {default}."
    return description.replace("%", "%%")


def _underscored(argument: str) -> str:
    """Turn --batch-size into --batch_size."""
    if not argument.startswith("--"):
        return argument
    name, equals, value = argument.removeprefix("--").partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"


def _value_of(written: str, flag: str) -> Any:
    """Read a setting as YAML. A prompt is plain text, with its colons and braces, unless quoted."""
    if flag.endswith(".prompt") and not re.fullmatch(r"(['\"]).*\1", written, re.DOTALL):
        return written
    return parse_yaml(written, flag)


class Parser(argparse.ArgumentParser):
    """The options of one command. A mistake in `arguments` raises OnavError."""

    def __init__(self, name: str, summary: str | None, arguments: Sequence[str]) -> None:
        super().__init__(
            name, description=summary, argument_default=argparse.SUPPRESS, allow_abbrev=False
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
        """Add an option for each argument. `runtime` gives its own, and `overrides` a recipe's.

        Those in `several` are parsed as a list, though the function takes one at a time.
        """
        hints = typing.get_type_hints(function)
        documented = docstring_parser.parse(inspect.getdoc(function) or "").params
        descriptions = {each.arg_name: each.description or "" for each in documented}
        for name, parameter in inspect.signature(function).parameters.items():
            if name == "runtime":
                self._runtime = hints[name]
                self.add_arguments_of(hints[name], without=without)
            elif name == "overrides":
                self.takes_settings = True
            elif name not in without:
                form = _form_of(hints[name])
                form["help"] = _help_of(parameter, descriptions[name])
                if name in several:
                    form["nargs"] = "+"
                if name in positional:
                    self.add_argument(name, **form)
                else:
                    is_required = parameter.default is parameter.empty
                    self.add_argument(f"--{name}", required=is_required, **form)

    def parse(self) -> dict[str, Any]:
        """Return keyword arguments for the library. Any recipe settings come as `overrides`."""
        settings, others = self._take_out_settings()
        options = vars(self.parse_args(others))
        if self._runtime:
            names = inspect.signature(self._runtime).parameters.keys() & options.keys()
            options["runtime"] = self._runtime(**{name: options.pop(name) for name in names})
        if self.takes_settings:
            options["overrides"] = settings
        return options

    def _take_out_settings(self) -> tuple[dict[str, Any], list[str]]:
        """Return the recipe's settings among the arguments, and the other arguments."""
        settings: dict[str, Any] = {}
        others = []
        waiting = list(self._arguments)
        while waiting:
            argument = waiting.pop(0)
            flag, equals, written = argument.partition("=")
            if not flag.startswith("--") or flag in self._option_string_actions:
                others.append(argument)
                continue
            name = flag.removeprefix("--")
            if name.partition(".")[0] not in self._recipe_fields():
                raise OnavError(f"`{self.prog}` has no option {flag}. {self._hint(name)}")
            if not equals:
                if not waiting or waiting[0].startswith("--"):
                    self.error(f"the setting {flag} needs a value")
                written = waiting.pop(0)
            value = _value_of(written, flag)
            earlier = settings.pop(name, None)  # The later of two takes the later place.
            if isinstance(earlier, dict) and isinstance(value, dict):
                self.error(f"{flag} is given twice. Put its settings in one {{...}}")
            settings[name] = value
        return settings, others

    def _recipe_fields(self) -> dict[str, Any]:
        """Return the type of each of a recipe's settings and sections, if the command takes any."""
        if not self.takes_settings:
            return {}
        from onav.spec.recipe import Recipe

        return {field.name: field.type for field in msgspec.structs.fields(Recipe)}

    def _hint(self, name: str) -> str:
        """Return a sentence about what an unknown option may have been meant to be."""
        if name == "limit" and self.prog == "onav train":
            return "To train on less, give --subset.demonstrations or --subset.fraction."
        fields = self._recipe_fields()
        command = self.prog.removeprefix("onav ")
        sections = [section for section in reversed(fields) if section not in ROUND_SECTIONS]
        for section in (command, *sections):
            if name in getattr(fields.get(section), "__struct_fields__", ()):
                return f"Did you mean --{section}.{name}?"
        options = {flag.lstrip("-") for flag in self._option_string_actions} - {"h", "help"}
        close = difflib.get_close_matches(name, [*fields, *options], n=1, cutoff=0.7)
        if close:
            return f"Did you mean --{close[0]}?"
        return f"See `{self.prog} --help`."
