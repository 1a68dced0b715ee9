"""Holds back the tests, and the cases of tests, that need a later patch."""

import ast
import re
from collections.abc import Callable, Iterator

from . import Files
from .definitions import ITSELF, Symbol, definitions_in, module_of, uses_in
from .pruning import removals
from .syntax import Node, Splice, extent, items_of, removal, splice


def symbols_of(files: Files) -> set[Symbol]:
    """The modules, and the names at their top level."""
    found = {(module_of(path), ITSELF) for path in files}
    for path, source in files.items():
        names = (name for each in definitions_in(path, source) if not each.owner for name in each.names)
        found.update((module_of(path), name) for name in names)
    return found


def _tables(node: ast.AST, is_iterated: bool = False) -> Iterator[ast.AST]:
    """The outermost lists and dictionaries in an expression, and the tuples that it loops over."""
    if isinstance(node, (ast.List, ast.Dict)) or (is_iterated and isinstance(node, ast.Tuple)):
        yield node
    elif not isinstance(node, (ast.Tuple, ast.Lambda)):
        for child in ast.iter_child_nodes(node):
            yield from _tables(child, isinstance(node, ast.comprehension) and child is node.iter)


def _early_cases(source: str, node: ast.stmt, is_early: Callable[[Node], bool]) -> Iterator[Splice]:
    """Takes them out of a test's decorators or a constant. A table that would be empty is left to fall whole."""
    places = [node.value] if isinstance(node, (ast.Assign, ast.AugAssign)) else getattr(node, "decorator_list", [])
    for table in (table for place in places for table in _tables(place)):
        early = [item for item in items_of(table) if any(map(is_early, item))]
        if early and len(early) == len(items_of(table)) - 1 and isinstance(table, ast.Tuple):
            (left,) = (first for first, last in items_of(table) if (first, last) not in early)
            yield *extent(source, table), f"[{ast.unparse(left)}]"
        elif len(early) < len(items_of(table)):
            yield from (removal(source, *item) for item in early)


def _hold_back(path: str, source: str, words: re.Pattern, absent: set[Symbol]) -> str:
    """Drops some of what has `words` or uses something `absent`, and adds it to that."""

    def has_words(node: Node) -> bool:
        start = extent(source, [*getattr(node, "decorator_list", ()), node][0])[0]
        return bool(words.search(source, start, extent(source, node)[1]))

    def is_early(node: Node) -> bool:
        return has_words(node) or not absent.isdisjoint(uses_in(node, path))

    lost, cases = [], []
    for definition in definitions_in(path, source):
        if not absent.isdisjoint(definition.uses) or (not definition.alias and has_words(definition.node)):
            # A table may be fine without its early cases. The next round judges it again.
            if own_cases := list(_early_cases(source, definition.node, is_early)):
                cases += own_cases
            elif definition.names:
                lost.append(definition)
                absent.update((module_of(path), name) for name in definition.names)
    return splice(source, [*cases, *removals(source, lost)])


def hold_back(tests: Files, words_for: Callable[[str], re.Pattern], absent: set[Symbol]) -> Files:
    """`tests`, without those that have their file's words, or need what is `absent` from the package."""
    absent, before = set(absent), None
    while before != tests:
        before, tests = tests, {path: _hold_back(path, text, words_for(path), absent) for path, text in tests.items()}
    return tests
