"""Finds and removes pieces of Python source, and leaves the layout of the rest alone."""

import ast
import re
from collections.abc import Iterable
from functools import cache
from itertools import accumulate


Node = ast.stmt | ast.expr | ast.keyword
# A stretch of a file's characters, and what takes its place.
Splice = tuple[int, int, str]


@cache
def parse(source: str) -> ast.Module:
    return ast.parse(source)


@cache
def _lines(source: str) -> tuple[list[str], list[int]]:
    lines = source.splitlines(keepends=True)
    return lines, list(accumulate(map(len, lines), initial=0))


def extent(source: str, node: Node) -> tuple[int, int]:
    """Where `node` starts and ends. `ast` counts columns in bytes."""
    lines, starts = _lines(source)
    places = (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset)
    start, end = (starts[row - 1] + len(lines[row - 1].encode()[:column].decode()) for row, column in places)
    return start, end


def removal(source: str, first: Node, last: Node | None = None) -> Splice:
    """Takes out a statement, or an item with its comma, and the decorators and comments above it."""
    start = extent(source, [*getattr(first, "decorator_list", ()), first][0])[0]
    end = extent(source, last or first)[1]
    if comma := re.match(r"\s*,[ ]*", source[end:]):
        end += comma.end()
    lines_before = source[:start].split("\n")
    if lines_before[-1].strip(" @"):
        # A last item takes the comma before it, which would otherwise make the formatter spread the others out.
        return start if comma else len(source[:start].rstrip().removesuffix(",")), end, ""
    if not (rest := re.match(r"[ ]*(#.*)?\n", source[end:])):
        return start, end, ""
    start -= len(lines_before.pop())
    while lines_before and lines_before[-1].lstrip().startswith("#"):
        start -= len(lines_before.pop()) + 1
    return start, end + rest.end(), ""


def items_of(node: ast.AST) -> list[tuple[Node, Node]]:
    """The first and last node of each item of a collection, or of each argument of a call."""
    if isinstance(node, ast.Dict):
        return [(key, value) for key, value in zip(node.keys, node.values) if key is not None]
    items: list[Node] = [*node.args, *node.keywords] if isinstance(node, ast.Call) else getattr(node, "elts", [])
    return [(item, item) for item in items]


def splice(source: str, splices: Iterable[Splice]) -> str:
    """Makes all changes. One that lies within another has no effect."""
    pieces, position = [], 0
    for start, end, text in sorted(splices, key=lambda change: (change[0], -change[1])):
        if end > position:
            pieces += [source[position:start], text]
            position = end
    return "".join([*pieces, source[position:]])
