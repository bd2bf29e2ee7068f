"""Options. One that is not given is left out, so that the library's default applies."""

import argparse
import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from onav.support.errors import OnavError, did_you_mean, one_line

_RUNTIME_OPTIONS = ("sim", "habitat_python", "workers", "part", "timeout")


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


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, summary: str, arguments: Sequence[str]) -> None:
        super().__init__(
            name,
            description=f"{summary[0].upper()}{summary[1:]}.",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self._arguments = [_underscored(argument) for argument in arguments]

    def error(self, message: str) -> NoReturn:
        raise OnavError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def path(self, name: str, kind: str, help: str, **more: Any) -> None:
        self.add_argument(f"--{name}", metavar=kind, required=True, help=help, **more)

    def option(self, name: str, kind: str, help: str, **more: Any) -> None:
        convert = {"N": int, "X": float}.get(kind, str)
        self.add_argument(f"--{name}", metavar=kind, type=convert, help=help, **more)

    def switch(self, name: str, help: str) -> None:
        self.add_argument(f"--{name}", action="store_true", help=help)

    def choice_of_two(self, name: str, help: str) -> None:
        both = {"nargs": "?", "const": True, "type": _boolean, "metavar": "true|false"}
        self.add_argument(f"--{name}", help=help, **both)  # type: ignore[arg-type]

    def simulator(self, default: str = "habitat") -> None:
        self.add_argument("--sim", choices=("habitat", "builtin"), help=f"default: {default}")
        self.option(
            "habitat_python", "PATH", "the interpreter with habitat-sim (ONAV_HABITAT_PYTHON)"
        )

    def job(self, default_protocol: str) -> None:
        """The options that record, pack and eval share."""
        self.path("scenes", "DIR", "the folder that scene ids are relative to")
        self.path("out", "DIR", "run the same command again to continue in it")
        self.option(
            "protocol", "NAME|FILE", f"body, camera and rules (default: {default_protocol})"
        )
        self.option("objects", "DIR", "the models that Habitat-Web's episodes insert")
        self.option("limit", "N", "only the first N episodes")
        self.simulator()
        self.option("workers", "N", "processes with a simulator each; 0 works in this one")
        self.add_argument("--part", type=_part, metavar="I/N", help="one of N shares, from 0")
        self.option("timeout", "X", "seconds before a silent worker is restarted (default: 600)")

    def parse(self, takes_settings: bool = False) -> dict[str, Any]:
        """Keyword arguments for the library. Any recipe settings come as `overrides`."""
        known, rest, settings = self._option_string_actions, [], {}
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
                meant = nested.get(name)
                hint = f"Did you mean {meant}?" if meant else did_you_mean(name, choices)
                raise OnavError(f"`{self.prog}` has no option {name}. {hint}")
            if not equals and (not waiting or waiting[0].startswith("--")):
                self.error(f"the setting {name} needs a value")
            settings[name[2:]] = parse_yaml(value if equals else waiting.pop(0), name)
        options = vars(self.parse_args(rest))
        if "--part" in known:
            from onav.sim.jobs.runtime import Runtime

            given = {name: options.pop(name) for name in _RUNTIME_OPTIONS if name in options}
            options["runtime"] = Runtime(**given)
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
