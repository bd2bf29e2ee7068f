"""What a user's program can name: functions, classes, commands and shipped settings."""

import contextlib
import importlib
import inspect
import io
import re
from unittest import mock

import msgspec

from onav.cli.main import main
from onav.cli.parser import Parser
from onav.spec.protocol import load_protocol
from onav.spec.recipe import load_recipe

MODULES = ("onav", "onav.policies", "onav.encoders")


def name_of(value):
    return getattr(value, "__name__", repr(value))


def plain(value):
    return msgspec.json.decode(msgspec.json.encode(value, enc_hook=name_of))


def arguments_of(function):
    return [
        {"name": p.name, "kind": p.kind.name}
        | ({} if p.default is p.empty else {"default": plain(p.default)})
        for p in inspect.signature(function).parameters.values()
    ]


def members_of(cls):
    """Arguments for each method that onav defines, and None for other attributes."""
    names = {n for owner in cls.__mro__ if owner.__module__.startswith("onav") for n in vars(owner)}
    public = [n for n in names if not n.startswith("_") or n in ("__enter__", "__exit__")]
    members = {name: getattr(cls, name) for name in sorted(public)}
    return {n: arguments_of(m) if inspect.isfunction(m) else None for n, m in members.items()}


def describe(value):
    if inspect.isfunction(value):
        return {"arguments": arguments_of(value)}
    if getattr(value, "__module__", "").startswith("onav") and not issubclass(value, Exception):
        return {"arguments": arguments_of(value), "members": members_of(value)}
    return {}


def public_names():
    modules = map(importlib.import_module, MODULES)
    return {f"{m.__name__}.{n}": describe(getattr(m, n)) for m in modules for n in m.__all__}


def flags_of(command):
    class Parsing(Exception):
        pass

    def interrupt(parser):
        raise Parsing(parser._actions, parser.takes_settings)

    try:
        with mock.patch.object(Parser, "parse", interrupt):
            main([command])
    except Parsing as parsing:
        actions, takes_settings = parsing.args
    flags = {
        (action.option_strings or [action.dest])[-1]: {
            "required": action.required,
            "values": action.nargs,
            "choices": list(action.choices or ()),
        }
        for action in actions
    }
    return {"flags": flags, "takes_settings": takes_settings}


def commands():
    with contextlib.redirect_stdout(io.StringIO()) as usage:
        main(["--help"])
    return {name: flags_of(name) for name in re.findall(r"^  (\S+)", usage.getvalue(), re.M)}


def shipped(kind, name):
    return plain({"recipes": load_recipe, "protocols": load_protocol}[kind](name))
