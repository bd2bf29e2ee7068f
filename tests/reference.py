"""docs/reference.md, from the public names' docstrings. `python -m tests.reference` rewrites it."""

import importlib
import inspect
import textwrap

import docstring_parser

from tests.helpers import ROOT
from tests.releases.surface import MODULES

PAGE = ROOT / "docs" / "reference.md"
HEAD = """# Python reference

These names are the public API, and keep working in later releases. Everything else may change.
This page is made from their docstrings. Arguments after a `*` are keyword-only."""


def parameters_of(value):
    if inspect.isclass(value) and issubclass(value, Exception):
        return []
    return [p for p in inspect.signature(value).parameters.values() if p.name != "self"]


def is_part_of_the_api(cls, name):
    """A member that overrides a documented one of onav's or torch's is described there."""
    return not name.startswith("_") and not any(
        hasattr(base, name) and (name != "forward" or base.__module__.startswith("onav"))
        for base in cls.__mro__[1:]
    )


def entries():
    """Each public function, class, method and property, with its full name and its depth."""
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            value = getattr(module, name)
            if not getattr(value, "__module__", "").startswith("onav"):
                continue  # A type's alias.
            yield f"{module.__name__}.{name}", value
            for member, found in vars(value).items() if inspect.isclass(value) else ():
                found = getattr(found, "fget", getattr(found, "func", found))
                if inspect.isfunction(found) and is_part_of_the_api(value, member):
                    yield f"{module.__name__}.{name}.{member}", found


def docstring_of(value):
    return docstring_parser.parse(
        inspect.cleandoc(value.__doc__ or ""), docstring_parser.Style.GOOGLE
    )


def signature_of(value):
    class Shown(str):
        __repr__ = str.__str__

    def plain(parameter):
        default = parameter.default
        if default is not parameter.empty and len(repr(default)) > 24:
            default = Shown("...")
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature([plain(parameter) for parameter in parameters_of(value)]))


def wrapped(text, indent=""):
    return textwrap.fill(
        " ".join(text.split()),
        100,
        subsequent_indent=indent,
        break_on_hyphens=False,
        break_long_words=False,
    )


def page():
    public, parts = dict(entries()), [HEAD]
    for name, value in public.items():
        (parent, _, short), docstring = name.rpartition("."), docstring_of(value)
        call = f"{short}{signature_of(value)}"
        if parent in MODULES:
            bases = [b for b in getattr(value, "__mro__", ())[1:] if b in public.values()]
            extends = f" extends `{bases[0].__name__}`" if bases else ""
            parts += [f"## {name}", wrapped(f"`{call}`{extends}")]
        else:
            is_method = inspect.isfunction(vars(public[parent])[short])
            parts.append(f"### `{call if is_method else short}`")
        parts += map(wrapped, inspect.cleandoc(value.__doc__).split("\n\nArgs:")[0].split("\n\n"))
        lines = [wrapped(f"- `{p.arg_name}`: {p.description}", "  ") for p in docstring.params]
        parts += ["\n".join(lines)] * bool(lines)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
