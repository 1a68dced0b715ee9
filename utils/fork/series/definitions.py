"""Splits a Python file into definitions, each with the names that it uses."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import resolve_name

from .syntax import parse


# A module and a name in it. `ATTRIBUTE` stands for any object in place of the module, and `ITSELF` for no name.
Symbol = tuple[str, str]
ATTRIBUTE, ITSELF = ".", ""
# As the table of hooks names a class.
_IMPLEMENTATION = re.compile(r"([a-z_.]+):([A-Z]\w+)")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True, eq=False)
class Definition:
    """
    A statement of a module or a class, or one name of an import.

    Args:
        names: Those that it binds. One that binds none stays as long as its owner does.
        owner: Its class, if it is a member of one.
    """

    node: ast.stmt
    names: frozenset[str]
    uses: frozenset[Symbol]
    owner: "Definition | None" = None
    alias: ast.alias | None = None


def module_of(path: str) -> str:
    return path.removeprefix("src/").removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def imported_by(node: ast.ImportFrom, alias: ast.alias, path: str) -> set[Symbol]:
    package = module_of(path.rpartition("/")[0])
    module = resolve_name("." * node.level + (node.module or ""), package)
    return {(module, ITSELF), (module, alias.name), (f"{module}.{alias.name}", ITSELF)}


def uses_in(root: ast.AST, path: str) -> Iterator[Symbol]:
    for node in ast.walk(root):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            yield module_of(path), node.id
        elif isinstance(node, ast.Attribute):
            yield ATTRIBUTE, node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (symbol for alias in node.names for symbol in imported_by(node, alias, path))
        elif isinstance(node, ast.Constant) and (found := _IMPLEMENTATION.fullmatch(str(node.value))):
            yield from ((f"accelerate.comm_hooks.{found[1]}", name) for name in (ITSELF, found[2]))
        for annotation in filter(None, (getattr(node, "annotation", None), getattr(node, "returns", None))):
            yield from ((module_of(path), name) for name in re.findall(r"\w+", ast.unparse(annotation)))


def _bound_by(node: ast.stmt) -> frozenset[str]:
    if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
        return frozenset([node.name])
    if not isinstance(node, (ast.Assign, ast.AnnAssign, ast.AugAssign)):
        return frozenset()
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    names = (each for target in targets for each in ast.walk(target) if isinstance(each, ast.Name))
    return frozenset(name.id for name in names if isinstance(name.ctx, ast.Store))


def _with_members(node: ast.ClassDef, path: str) -> Iterator[Definition]:
    """Fields stay with their class, since a call may give them by position. Those of a protocol need not."""
    is_protocol = any(ast.unparse(base) == "Protocol" for base in node.bases)
    kinds = (*_FUNCTIONS, ast.Assign, *[ast.AnnAssign] * is_protocol)
    members = [member for member in node.body if isinstance(member, kinds)]
    parts = [*node.bases, *node.decorator_list, *(member for member in node.body if member not in members)]
    yield (owner := Definition(node, _bound_by(node), frozenset(use for part in parts for use in uses_in(part, path))))
    yield from (Definition(member, _bound_by(member), frozenset(uses_in(member, path)), owner) for member in members)


def is_for_types(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"


@cache
def definitions_in(path: str, source: str) -> list[Definition]:
    """Only the classes of the package itself are split into members."""
    found: list[Definition] = []
    for outer in parse(source).body:
        guard = {(module_of(path), "TYPE_CHECKING")} if is_for_types(outer) else set()
        for node in vars(outer)["body"] if guard else [outer]:
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                for alias in node.names:
                    uses = imported_by(node, alias, path) if isinstance(node, ast.ImportFrom) else set()
                    name = alias.asname or alias.name.partition(".")[0]
                    found.append(Definition(node, frozenset([name]), frozenset(uses | guard), alias=alias))
            elif isinstance(node, ast.ClassDef) and path.startswith("src/"):
                found += _with_members(node, path)
            else:
                found.append(Definition(node, _bound_by(node), frozenset(uses_in(node, path))))
    return found
