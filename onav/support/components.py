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
"""A `class_path` beside the keyword-only arguments of that class."""


def import_class(class_path: str, base: type[T]) -> type[T]:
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
    """A console script, unlike `python`, does not look in the working folder.

    That folder is searched only for a class that is in it, since a file there could pass for a
    library's optional package. Public functions take it out of the path again when they return.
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
            if parameter.kind is parameter.KEYWORD_ONLY:
                required = parameter.default is parameter.empty
                default = msgspec.NODEFAULT if required else parameter.default
                fields.setdefault(
                    parameter.name, (parameter.name, hints.get(parameter.name, Any), default)
                )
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


def _resolve(component: Mapping[str, Any], base: type[T]) -> tuple[type[T], Settings]:
    given = dict(component)
    class_path = given.pop("class_path", None)
    if not isinstance(class_path, str):
        raise OnavError(f"The {base.__name__.removeprefix('Base').lower()} needs a class_path.")
    cls = import_class(class_path, base)
    return cls, convert(given, _options_of(cls), class_path)


def with_defaults(
    component: Mapping[str, Any], base: type, beside: Collection[str] = ()
) -> Component:
    """Every option spelt out, so that a later change of defaults cannot alter what is stored.

    The keys in `beside` are no options of the class, and are kept as they are.
    """
    kept = {key: component[key] for key in beside if key in component}
    _, options = _resolve({k: v for k, v in component.items() if k not in kept}, base)
    return {"class_path": component["class_path"], **kept, **msgspec.to_builtins(options)}


def code_of(components: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """A digest of each module of the user's that the components are made of."""
    paths = [str(component["class_path"]) for component in components]
    return code_digests(import_class(p, object) for p in paths if not p.startswith("onav."))


def option_names(cls: type) -> tuple[str, ...]:
    return _options_of(cls).__struct_fields__


def resolve(component: Mapping[str, Any], base: type[T]) -> tuple[type[T], dict[str, Any]]:
    """The class, and its checked options."""
    cls, options = _resolve(component, base)
    return cls, msgspec.structs.asdict(options)


def build(component: Mapping[str, Any], base: type[T], *arguments: Any) -> T:
    cls, options = resolve(component, base)
    return cls(*arguments, **options)
