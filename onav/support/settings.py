"""YAML settings: found by name or path, overridden by dotted keys, checked against types."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from onav.support import limits
from onav.support.errors import OnavError, did_you_mean
from onav.support.files import local_path
from onav.support.json_files import explain, read_text
from onav.support.stored_code import require_own_code_in_config
from onav.support.yaml_text import parse_yaml

T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=0)]
PositiveInt = Annotated[int, msgspec.Meta(ge=1)]
PositiveFloat = Annotated[float, msgspec.Meta(gt=0)]
NonNegative = Annotated[float, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, lt=1)]
Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of everything that users write by hand, where an unknown key is a typo."""

    def __post_init__(self) -> None:
        for name, value in msgspec.structs.asdict(self).items():
            if not isinstance(value, tuple | list):
                value = [value]
            if any(isinstance(item, float) and not math.isfinite(item) for item in value):
                raise ValueError(f"{name} must be a finite number")


def read_yaml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise OnavError(f"There is no file {path}. Check the path.")
    content = parse_yaml(read_text(path, limits.YAML_SIZE), path)
    if not isinstance(content, dict):
        raise OnavError(f"{path} must hold `name: value` settings.")
    return content


def shipped_folder(name: str) -> Path:
    """Return configs/ or slurm/, which a wheel has inside the package and a checkout beside it."""
    package = Path(__file__).resolve().parents[1]
    if (package / name).is_dir():
        return package / name
    return package.parent / name


def find_config(kind: str, name: str | Path, beside: Path = Path()) -> Path:
    """Find a shipped recipe or protocol by its name, or any other by its path from `beside`."""
    shipped = {path.stem: path for path in (shipped_folder("configs") / f"{kind}s").glob("*.yaml")}
    if str(name) in shipped:
        return shipped[str(name)]
    if (beside / local_path(name)).is_file():
        return beside / name
    raise OnavError(
        f"{name} is neither a file nor a shipped {kind}. {did_you_mean(str(name), shipped)}"
    )


def read_config(kind: str, name: str | Path) -> dict[str, Any]:
    """Return a config's settings, laid over those of the config that it names as its `base`."""
    content: dict[str, Any] = {}
    for settings in reversed(layers_of(kind, name).values()):
        content = _laid_over(content, settings)
    return content


def layers_of(
    kind: str, name: str | Path, file_settings: Collection[str] = ()
) -> dict[Path, dict[str, Any]]:
    """Return the settings of a config, then those of its base, and so on.

    A file that one of `file_settings` names is looked for beside the config that names it.
    """
    layers: dict[Path, dict[str, Any]] = {}
    path = find_config(kind, name)
    while not any(path.samefile(earlier) for earlier in layers):
        settings = _nested(read_yaml(path), path)
        require_own_code_in_config(settings, path)
        layers[path] = settings
        for key in file_settings:
            if isinstance(settings.get(key), str):
                settings[key] = _beside_a_config(settings[key], reversed(layers))
        base = settings.pop("base", None)
        if base is None:
            return layers
        path = find_config(kind, str(base), path.parent)
    raise OnavError(f"{path} is its own base.")


def _beside_a_config(name: str, configs: Iterable[Path]) -> str:
    """Return the path of a file beside the first config that has one, or else `name` as it is."""
    for config in configs:
        if (config.parent / name).is_file():
            return str(config.parent / name)
    return name


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with `changes`, whose keys may be dotted. Another class has no options yet.

    Of two changes to one setting the later counts, as with any option that is repeated.
    """
    return _laid_over(base, _nested(changes))


def _leaves(settings: Mapping[str, Any]) -> Iterator[tuple[list[str], Any]]:
    """Yield each value with the names that lead to it. A class's own tables keep their dots."""
    for key, value in settings.items():
        names = str(key).split(".")
        if isinstance(value, Mapping) and value and "class_path" not in settings:
            for inner_names, leaf in _leaves(value):
                yield [*names, *inner_names], leaf
        else:
            yield names, value


def _nested(settings: Mapping[str, Any], file: Path | None = None) -> dict[str, Any]:
    """Return `settings` without dotted keys. In a `file`, no setting may be given twice."""
    nested: dict[str, Any] = {}
    for names, value in _leaves(settings):
        limits.NESTING.check(len(names), f"The setting {names[0]}")
        for name in reversed(names):
            value = {name: value}
        _add(nested, value, file, "")
    return nested


def _add(nested: dict[str, Any], added: Mapping[str, Any], file: Path | None, prefix: str) -> None:
    for key, value in added.items():
        name = str(key)
        joins_section = isinstance(value, Mapping) and isinstance(nested.get(name), dict)
        if file and name in nested and not joins_section:
            raise OnavError(f"{file}: {prefix}{name} is set twice, with dots and without.")
        if isinstance(value, Mapping):
            if not joins_section:
                nested[name] = {}
            _add(nested[name], value, file, f"{prefix}{name}.")
        else:
            nested[name] = value


def _laid_over(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    if "class_path" in base and changes.get("class_path", base["class_path"]) != base["class_path"]:
        merged = {}
    for key, value in changes.items():
        if isinstance(value, Mapping):
            previous = merged.get(key)
            if not isinstance(previous, Mapping):
                previous = {}
            value = _laid_over(previous, value)
        merged[key] = value
    return merged


def convert(content: Any, shape: type[T], source: object) -> T:
    """Check plain values from `source` against a type, and say how to mend any that do not fit."""
    try:
        return msgspec.convert(content, shape, strict=False)
    except msgspec.ValidationError as error:
        raise OnavError(f"{source}: {_with_advice(explain(error), shape)}") from None


def _with_advice(problem: str, shape: type) -> str:
    place = []
    if ": " in problem:
        place = problem.partition(": ")[0].split(".")
    node = msgspec.inspect.type_info(shape)
    for name in place:
        fields = {field.name: field.type for field in getattr(node, "fields", ())}
        node = fields.get(name, msgspec.inspect.AnyType())
    unknown = re.search("unknown field `(.*)`", problem)
    if unknown and isinstance(node, msgspec.inspect.StructType):
        hint = did_you_mean(unknown[1], (field.name for field in node.fields))
        return f"there is no setting {'.'.join([*place, unknown[1]])}. {hint}"
    section = re.match(r"(.*)\[\.\.\.\]: expected `object", problem)
    if section:
        return f"{section[1]} has settings for each name, as in {section[1]}.NAME.SETTING."
    for each in getattr(node, "types", [node]):  # A setting may also take a number or a class.
        if isinstance(each, msgspec.inspect.LiteralType) and (each is node or "enum" in problem):
            words = "Choose from" if each is node else "The words that it takes are"
            return f"{problem}. {words}: {', '.join(map(str, each.values))}."
    if re.search(r"expected `str[^`]*`, got `(int|float|bool)`", problem):
        return f"{problem}. Put quotes round a name that looks like a number, a yes or a no."
    if re.search(r"expected `(int|float)[^`]*`, got `str`", problem):
        return f"{problem}. Write a number like 1000, 0.5 or 3e-4, with no unit or leading zero."
    return f"{problem.rstrip('.')}."
