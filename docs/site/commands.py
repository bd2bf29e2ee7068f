"""Every command's options, read from the parser that the command itself builds."""

import argparse
from contextlib import suppress
from typing import NoReturn

from onav.cli.commands import COMMANDS
from onav.cli.parser import Parser


class _OptionsAreKnown(Exception):
    """A command has declared its options, and must go no further."""


class _ListingParser(Parser):
    def parse(self) -> NoReturn:
        raise _OptionsAreKnown


def command_entries() -> str:
    """Return a section for each command, as Markdown."""
    paragraphs = []
    for name, command in COMMANDS.items():
        parser = _ListingParser(f"onav {name}", command.__doc__, [])
        with suppress(_OptionsAreKnown):
            command(parser)
        paragraphs += [f"## {parser.prog}", parser.description or "", parser.epilog or ""]
        paragraphs += [_definition(action) for action in parser._actions if action.dest != "help"]
    return "\n\n".join(paragraphs)


def _definition(action: argparse.Action) -> str:
    words = list(action.option_strings)
    if action.choices:
        words.append("|".join(action.choices))
    elif action.nargs != 0:
        words.append(str(action.metavar or action.dest.upper()))
    if action.nargs == "+":
        words.append("...")
    term = f"`{' '.join(words)}`"
    if action.required:
        term += " (required)"
    if not action.help:
        return term
    meaning = " ".join(action.help.replace("%%", "%").split())
    return f"{term}\n: {meaning}"
