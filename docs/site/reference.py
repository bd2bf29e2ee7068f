"""Which names the Python reference describes. Sphinx's autodoc writes each description."""

import importlib
import inspect
from collections.abc import Iterator
from typing import Any

MODULES = ("onav", "onav.policies", "onav.encoders")


def public_names(module_name: str) -> Iterator[tuple[str, Any]]:
    """Yield a module's public functions and then its classes, each with its full name."""
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name.lower())):
        value = getattr(module, name)
        is_type_alias = not value.__module__.startswith("onav")
        if not is_type_alias:
            yield f"{module_name}.{name}", value


def public_members(owner: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and the function of each method and property that a class introduces."""
    if not inspect.isclass(owner):
        return
    for name, member in vars(owner).items():
        # A property keeps its function in `fget`, and a cached property in `func`.
        function = getattr(member, "fget", getattr(member, "func", member))
        if inspect.isfunction(function) and not name.startswith("_") and _is_new(owner, name):
            yield name, function


def _is_new(owner: type, name: str) -> bool:
    """Return False for an override, which its base describes. torch's `forward` does not count."""
    bases = [base for base in owner.__mro__[1:] if hasattr(base, name)]
    if name == "forward":
        bases = [base for base in bases if base.__module__.startswith("onav")]
    return not bases


def reference_entries() -> str:
    """Return a heading and an autodoc directive for each public name, as Markdown."""
    public = {module: dict(public_names(module)) for module in MODULES}
    names = {value: name for entries in public.values() for name, value in entries.items()}
    lines = []
    for module, entries in public.items():
        lines.append(f"## {module}")
        for name, value in entries.items():
            lines.append(f"### {name}")
            bases = [names[base] for base in getattr(value, "__mro__", ())[1:] if base in names]
            if bases:
                lines.append(f"This class extends {{py:class}}`{bases[0]}`.")
            lines += ["```{eval-rst}", *_directive(name, value), "```"]
    return "\n".join(lines)


def _directive(name: str, value: Any) -> list[str]:
    if not inspect.isclass(value):
        return [f".. autofunction:: {name}"]
    lines = [f".. autoclass:: {name}"]
    members = dict(public_members(value))
    if members:
        lines += [f"   :members: {', '.join(members)}", "   :member-order: bysource"]
    return lines
