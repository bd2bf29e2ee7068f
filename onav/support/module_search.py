"""What importing a class path would run, found out without running any of it."""

import ast
import os
import sys
from collections import deque
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import resolve_name
from pathlib import Path

_PACKAGES_OF_BASES = ("onav", "lightning")
"""Every class that settings can name is derived from a class of one of these."""


def _top_level_spec(name: str) -> ModuleSpec | None:
    """Search as `import_class` does, which looks in the working folder last."""
    for finder in sys.meta_path:
        path = None
        if finder is PathFinder:  # type: ignore[comparison-overlap]
            path = [*sys.path, os.getcwd()]
        spec = finder.find_spec(name, path)
        if spec:
            return spec
    return None


def modules_along(class_path: str) -> list[ModuleSpec]:
    """Return the packages and the module that lead to a class, as far as they exist."""
    top, *others = class_path.rpartition(".")[0].split(".")
    if not top:
        return []
    found = []
    spec = _top_level_spec(top)
    while spec is not None:
        found.append(spec)
        if not (others and spec.submodule_search_locations):
            break
        spec = PathFinder.find_spec(others.pop(0), list(spec.submodule_search_locations))
    return found


def places_of_module(spec: ModuleSpec) -> list[Path]:
    """Return a package's folders, or a module's file. A built-in module has neither."""
    if spec.submodule_search_locations:
        return [Path(os.path.abspath(folder)) for folder in spec.submodule_search_locations]
    if spec.has_location and spec.origin:
        return [Path(os.path.abspath(spec.origin))]
    return []


def is_in_working_folder(class_path: str) -> bool:
    """Return True if the class's module, or its outermost package, lies in the working folder."""
    outermost = modules_along(class_path)[:1]
    places = (place for spec in outermost for place in places_of_module(spec))
    return any(place.parent == Path.cwd() for place in places)


def may_be_a_component(class_path: str) -> bool:
    """Return True if the source derives this class from one of onav's or Lightning's.

    A module that has such a class was written to be imported. Any other may be a program.
    """
    waiting = deque([class_path])
    seen = set()
    while waiting:
        path = waiting.popleft()
        package = path.partition(".")[0]
        if package in _PACKAGES_OF_BASES:
            return True
        if path in seen or package in sys.stdlib_module_names:
            continue
        seen.add(path)
        modules = modules_along(path)
        if not modules or modules[-1].origin is None:
            continue
        source = _Source(path, modules)
        if source.is_opaque and package == class_path.partition(".")[0]:
            return True
        waiting += source.origins()
    return False


class _Source:
    """The innermost module that a dotted path reaches, and the name that it seeks there."""

    def __init__(self, path: str, modules: list[ModuleSpec]) -> None:
        parts = path.split(".")
        self._module = ".".join(parts[: len(modules)])
        self._name, *self._attributes = parts[len(modules) :]
        self._package = self._module
        if not modules[-1].submodule_search_locations:
            self._package = self._module.rpartition(".")[0]
        tree = _parsed(Path(str(modules[-1].origin)))
        self._statements = list(_outside_functions(tree or ast.Module([], [])))
        functions = (each.name for each in self._statements if isinstance(each, ast.FunctionDef))
        self.is_opaque = tree is None or "__getattr__" in functions
        """Its names cannot be read if it is compiled or broken, or makes them on demand."""

    def origins(self) -> Iterator[str]:
        """Yield the dotted paths of the name's base classes, or of what it is imported from."""
        for statement in self._statements:
            if isinstance(statement, ast.ClassDef) and statement.name == self._name:
                for base in statement.bases:
                    yield from self._paths_in(base)
            elif isinstance(statement, ast.Assign) and self._is_alias(statement):
                yield from self._paths_in(statement.value)
            elif isinstance(statement, ast.Import | ast.ImportFrom):
                for origin in self._imported_by(statement):
                    yield ".".join([origin, *self._attributes])

    def _is_alias(self, assignment: ast.Assign) -> bool:
        return self._name in map(ast.unparse, assignment.targets)

    def _paths_in(self, expression: ast.expr) -> Iterator[str]:
        for node in ast.walk(expression):
            if isinstance(node, ast.Name | ast.Attribute):
                written = ast.unparse(node)
                if written.replace(".", "").isidentifier():
                    yield f"{self._module}.{written}"

    def _imported_by(self, statement: ast.Import | ast.ImportFrom) -> Iterator[str]:
        for alias in statement.names:
            if isinstance(statement, ast.Import):
                origin = alias.name
                if not alias.asname:  # `import a.b` binds the name a.
                    origin = origin.partition(".")[0]
                if (alias.asname or origin) == self._name and self._attributes:
                    yield origin
            elif alias.name == "*":
                yield f"{self._absolute(statement)}.{self._name}"
            elif (alias.asname or alias.name) == self._name:
                yield f"{self._absolute(statement)}.{alias.name}"

    def _absolute(self, statement: ast.ImportFrom) -> str:
        written = "." * statement.level + (statement.module or "")
        try:
            return resolve_name(written, self._package)
        except ImportError:
            return ""


def _parsed(file: Path) -> ast.Module | None:
    try:
        return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, OSError):
        return None


def _outside_functions(node: ast.AST) -> Iterator[ast.AST]:
    """Yield a module's statements, with those under `if`, `try` and `with`."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            yield from _outside_functions(child)
