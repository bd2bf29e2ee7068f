"""Classes that are named by class path, and configured through their constructors."""

import importlib
import inspect
import os
import sys
import typing
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeVar

import msgspec

from onav.support.digests import code_digests
from onav.support.errors import OnavError
from onav.support.module_search import is_in_working_folder
from onav.support.settings import Settings, convert
from onav.support.stored_code import (
    class_paths_in,
    is_onavs,
    require_outside_stored_folders,
    require_own_code,
)
from onav.support.trust import ONLY_IF_TRUSTED, is_trusting

T = TypeVar("T")

Component = dict[str, Any]
"""A component is a `class_path` beside the keyword-only arguments of that class."""


def import_class(class_path: str, base: type[T]) -> type[T]:
    """Import a subclass of `base`, unless its code came with a stored folder."""
    module_name, _, class_name = class_path.rpartition(".")
    if not module_name:
        raise OnavError(f"Give the class {class_path} with its module, as package.module.Class.")
    is_named_as_onavs = module_name.partition(".")[0] == "onav"
    if is_named_as_onavs and not is_onavs(class_path):
        raise OnavError(f"{class_path} is not one of onav's classes.")
    require_outside_stored_folders(class_path)
    if not is_named_as_onavs:
        _search_working_folder_for(class_path)
    try:
        found = getattr(importlib.import_module(module_name), class_name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise OnavError(
            f"Cannot import {class_path} ({error}). Give it as package.module.Class, "
            "and install that package or run from its folder."
        ) from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise OnavError(f"{class_path} must be a subclass of {base.__name__}.")
    if is_named_as_onavs and found.__module__.partition(".")[0] != "onav":
        raise OnavError(f"{class_path} is not one of onav's classes.")
    return found


def _search_working_folder_for(class_path: str) -> None:
    """Put the working folder on the path, as `python` does and a console script does not.

    That is done only for a class that is in it, since a file there could pass for a library's
    optional package. Public functions take it out of the path again when they return.
    """
    if os.getcwd() not in sys.path and is_in_working_folder(class_path):
        sys.path.append(os.getcwd())


def require_only_onavs_classes(content: Any, source: object) -> None:
    """Refuse settings from the Hub that name any class but onav's, even one that the user has."""
    foreign = [path for path in class_paths_in(content) if not is_onavs(path)]
    if foreign and not is_trusting():
        raise OnavError(
            f"{source} would import {', '.join(foreign)}, from outside onav. {ONLY_IF_TRUSTED}"
        )
    require_own_code(content, source)


def _options_of(cls: type, method: str = "__init__") -> type[Settings]:
    """Return a method's keyword-only arguments, with those that it hands on as **options."""
    fields: dict[str, tuple[str, Any, Any]] = {}
    for owner in cls.__mro__:
        function = vars(owner).get(method)
        if not inspect.isfunction(function):
            continue
        hints = typing.get_type_hints(function, include_extras=True)
        parameters = inspect.signature(function).parameters.values()
        for parameter in parameters:
            name = parameter.name
            if parameter.kind is not parameter.KEYWORD_ONLY or name in fields:
                continue
            default = parameter.default
            if default is parameter.empty:
                default = msgspec.NODEFAULT
            fields[name] = (name, hints.get(name, Any), default)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    options = msgspec.defstruct("Options", fields.values(), bases=(Settings,), kw_only=True)
    return typing.cast(type[Settings], options)


def options_of_method(owner: object, method: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Check `given` against a method's keyword-only arguments, and add their defaults."""
    options = _options_of(type(owner), method)
    source = f"{type(owner).__name__}.{method}"
    if given and not options.__struct_fields__:
        raise OnavError(f"{source} takes no options, so --agent_options has no effect.")
    return msgspec.structs.asdict(convert(dict(given), options, f"--agent_options of {source}"))


def resolve(component: Mapping[str, Any], base: type[T]) -> tuple[type[T], dict[str, Any]]:
    """Return a component's class, and its checked options with their defaults."""
    given = dict(component)
    class_path = given.pop("class_path", None)
    if not isinstance(class_path, str):
        raise OnavError(f"The {base.__name__.removeprefix('Base').lower()} needs a class_path.")
    cls = import_class(class_path, base)
    options = convert(given, _options_of(cls), class_path)
    return cls, msgspec.structs.asdict(options)


def with_defaults(
    component: Mapping[str, Any], base: type, beside: Collection[str] = ()
) -> Component:
    """Spell out every option, so that a later change of defaults cannot alter what is stored.

    The keys in `beside` are no options of the class, and are kept as they are.
    """
    kept = {key: component[key] for key in beside if key in component}
    others = {key: value for key, value in component.items() if key not in kept}
    _, options = resolve(others, base)
    return {"class_path": component["class_path"], **kept, **msgspec.to_builtins(options)}


def without_defaults(component: Mapping[str, Any], base: type[T]) -> Component:
    """Keep only the options that differ from their defaults, so that a later one is no change."""
    cls, options = resolve(component, base)
    defaults = {each.name: each.default for each in msgspec.structs.fields(_options_of(cls))}
    chosen = {name: value for name, value in options.items() if value != defaults[name]}
    return {"class_path": component["class_path"], **msgspec.to_builtins(chosen)}


def code_of(components: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Return a digest of each module of the user's that the components are made of."""
    paths = [str(component["class_path"]) for component in components]
    users = [path for path in paths if not path.startswith("onav.")]
    return code_digests(import_class(path, object) for path in users)


def option_names(cls: type) -> tuple[str, ...]:
    return _options_of(cls).__struct_fields__


def build(component: Mapping[str, Any], base: type[T], *arguments: Any) -> T:
    cls, options = resolve(component, base)
    return cls(*arguments, **options)
