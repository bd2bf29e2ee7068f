"""Reading YAML as its writer meant it, within limits, and writing it so that it reads back."""

import re
from collections.abc import Iterator
from copy import deepcopy
from functools import lru_cache
from typing import Any

import yaml

from onav.support import limits
from onav.support.errors import OnavError

_TAG = "tag:yaml.org,2002:"
_WHOLE = r"(0|[1-9][0-9_]*)"
_NUMBERS = {
    "int": rf"[-+]?({_WHOLE}|0x[0-9a-fA-F]+)",
    "float": rf"[-+]?({_WHOLE}(\.[0-9_]*)?|\.[0-9]+)([eE][-+]?[0-9]{{1,2}})?"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
}
"""YAML 1.1 reads 3e-4 as text, 010 as 8, and 1:30 as 90. A name such as 309e463 is no number."""
_AS_IN_YAML_1_1 = (f"{_TAG}bool", f"{_TAG}null", f"{_TAG}merge")


def _mistake(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


class _Loader(yaml.SafeLoader):
    """It reads numbers by `_NUMBERS`, keeps to the limits, and refuses what could be misread."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag in _AS_IN_YAML_1_1]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    _depth = 0
    _values = 0

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        """Count an alias as all that it stands for, since that is what gets copied later."""
        is_alias = self.check_event(yaml.AliasEvent)
        self._count(self._depth)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if is_alias:
            if node.end_mark is None:
                raise _mistake(node, "an alias stands inside its own anchor")
            self._count_inside(node, self._depth)
        elif isinstance(node, yaml.MappingNode):
            _check_entries(node)
        return node

    def _count(self, depth: int) -> None:
        self._values += 1
        limits.YAML_VALUES.check(self._values, "With any aliases spelt out, the part read so far")
        limits.NESTING.check(depth, "A value")

    def _count_inside(self, node: yaml.Node, depth: int) -> None:
        for child in _children(node):
            self._count(depth + 1)
            self._count_inside(child, depth + 1)


class _Dumper(yaml.SafeDumper):
    """It quotes all text that either YAML 1.1 or `_Loader` would read as something else."""


for _kind, _pattern in _NUMBERS.items():
    for _dialect in (_Loader, _Dumper):
        _dialect.add_implicit_resolver(
            _TAG + _kind, re.compile(f"({_pattern})$"), list("-+.0123456789")
        )


def _children(node: yaml.Node) -> Iterator[yaml.Node]:
    if isinstance(node, yaml.SequenceNode):
        yield from node.value
    elif isinstance(node, yaml.MappingNode):
        for entry in node.value:
            yield from entry


def _is_empty(node: yaml.Node) -> bool:
    return node.tag == f"{_TAG}null" and not node.value


def _check_entries(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, value in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _mistake(key, "a name must be one word")
        if key.value in seen:
            raise _mistake(key, f"{key.value} is set twice")
        seen.add(key.value)
        if _is_empty(value):
            raise _mistake(key, f"{key.value} has no value. Give it one, or null, or take it out")
        is_plain_number = re.fullmatch(r"-?(0|[1-9][0-9]*)", key.value)
        if not is_plain_number and key.tag != f"{_TAG}merge":
            key.tag = f"{_TAG}str"  # A camera may be named `on`.


@lru_cache(maxsize=64)  # The shipped recipes and protocols are read many times over.
def _parsed(text: str) -> Any:
    loader = _Loader(text)
    document = None
    while loader.check_node():
        node = loader.get_node()
        assert node is not None
        if _is_empty(node):
            continue
        if document is not None:
            raise _mistake(node, "a second document begins. Take out the --- before it")
        document = node
    if document is None:
        raise ValueError("it is empty, or only a comment. To unset a setting, write null")
    if isinstance(document, yaml.ScalarNode) and text[document.end_mark.index :].strip():
        raise _mistake(document, "what follows the # would be lost. Put the text in quotes")
    return loader.construct_document(document)


def parse_yaml(text: str, source: object) -> Any:
    """Read a file's text, or one value from the command line."""
    limits.YAML_SIZE.check(len(text) / limits.MEBIBYTE, source)
    try:
        return deepcopy(_parsed(text))
    except limits.PastLimit as error:
        raise limits.PastLimit(f"{source} is too large. {error}") from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", error)
        place = ""
        if mark:
            place = f" at line {mark.line + 1}, column {mark.column + 1}"
        hint = ""
        if re.search("^ *\t|\N{NO-BREAK SPACE}", text, re.MULTILINE):
            hint = " It has tabs or no-break spaces, where YAML needs plain spaces."
        raise OnavError(f"{source} is not valid YAML{place}: {problem}.{hint}") from None


def as_yaml(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False)
