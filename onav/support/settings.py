"""YAML settings: found by name or path, overridden by dotted keys, checked against types."""

import math
import re
from collections.abc import Collection, Mapping
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import yaml

from onav.support.errors import OnavError, did_you_mean
from onav.support.files import local_path
from onav.support.json_files import as_utf8, explain

T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=0)]
PositiveInt = Annotated[int, msgspec.Meta(ge=1)]
PositiveFloat = Annotated[float, msgspec.Meta(gt=0)]
NonNegative = Annotated[float, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, lt=1)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Base of everything that users write by hand, where an unknown key is a typo."""

    def __post_init__(self) -> None:
        for name, value in msgspec.structs.asdict(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise ValueError(f"{name} must be a finite number")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{key.value} is set twice", key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 3e-4 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)


@lru_cache(maxsize=64)  # The shipped recipes and protocols are read many times over.
def _parsed(text: str) -> Any:
    return yaml.load(text, _Loader)


def parse_yaml(text: str, source: object) -> Any:
    try:
        return deepcopy(_parsed(text))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise OnavError(f"{source} is not valid YAML{place}: {problem}.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise OnavError(f"There is no file {path}. Check the path.")
    content = parse_yaml(as_utf8(path.read_bytes(), path).decode(), path)
    if not isinstance(content, dict):
        raise OnavError(f"{path} must hold `name: value` settings.")
    return content


def shipped_folder(name: str) -> Path:
    """configs/ or slurm/: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def find_config(kind: str, name: str | Path, beside: Path = Path()) -> Path:
    """A shipped recipe or protocol by its name, or any other by its path from `beside`."""
    shipped = {path.stem: path for path in (shipped_folder("configs") / f"{kind}s").glob("*.yaml")}
    if str(name) in shipped:
        return shipped[str(name)]
    if (beside / local_path(name)).is_file():
        return beside / name
    raise OnavError(
        f"{name} is neither a file nor a shipped {kind}. {did_you_mean(str(name), shipped)}"
    )


def read_config(kind: str, name: str | Path, file_settings: Collection[str] = ()) -> dict[str, Any]:
    """A config's settings, laid over those of the config that it names as its `base`.

    A file that one of `file_settings` names is looked for beside the config that names it.
    """
    chain = [find_config(kind, name)]

    def read_last() -> dict[str, Any]:
        own = read_yaml(chain[-1])
        for key in (key for key in file_settings if isinstance(own.get(key), str)):
            places = (config.parent / own[key] for config in reversed(chain))
            own[key] = next((str(path) for path in places if path.is_file()), own[key])
        return own

    content = read_last()
    while (base := content.pop("base", None)) is not None:
        path = find_config(kind, str(base), chain[-1].parent)
        if any(path.samefile(earlier) for earlier in chain):
            raise OnavError(f"{path} is its own base.")
        chain.append(path)
        content = merge(read_last(), content)
    return content


def merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes`, whose keys may be dotted. Another class starts with no options."""
    merged = dict(base)
    if changes.get("class_path", base.get("class_path")) != base.get("class_path"):
        merged = {}
    classes_first = sorted(
        changes.items(), key=lambda item: not str(item[0]).endswith("class_path")
    )
    for dotted, change in classes_first:
        key, _, rest = str(dotted).partition(".")
        value = {rest: change} if rest else change
        if isinstance(value, Mapping):
            previous = merged.get(key)
            value = merge(previous if isinstance(previous, Mapping) else {}, value)
        merged[key] = value
    return merged


def convert(content: Any, shape: type[T], source: object) -> T:
    try:
        return msgspec.convert(content, shape, strict=False)
    except msgspec.ValidationError as error:
        raise OnavError(f"{source}: {_with_choices(explain(error), shape)}") from None


def _with_choices(problem: str, shape: type) -> str:
    place = problem.partition(": ")[0].split(".") if ": " in problem else []
    node = msgspec.inspect.type_info(shape)
    for name in place:
        fields = {field.name: field.type for field in getattr(node, "fields", ())}
        node = fields.get(name, msgspec.inspect.AnyType())
    unknown = re.search("unknown field `(.*)`", problem)
    if unknown and isinstance(node, msgspec.inspect.StructType):
        hint = did_you_mean(unknown[1], (field.name for field in node.fields))
        return f"there is no setting {'.'.join([*place, unknown[1]])}. {hint}"
    if section := re.match(r"(.*)\[\.\.\.\]: expected `object", problem):
        return f"{section[1]} has settings for each name, as in {section[1]}.NAME.SETTING."
    if isinstance(node, msgspec.inspect.LiteralType):
        return f"{problem}. Choose from: {', '.join(map(str, node.values))}."
    return f"{problem}."
