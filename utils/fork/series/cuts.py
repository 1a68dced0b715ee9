"""Reads a cut, which says where one patch joins its feature to the earlier ones, and undoes it."""

import ast
import re
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from .. import BuildError
from . import Files
from .syntax import Node, Splice, extent, items_of, parse, removal, splice


def _pattern(text: str) -> re.Pattern:
    """Matches whole words of `text`, however it is wrapped. ` ... ` stands for any stretch."""
    parts = (re.findall(r"(\w+)|(\S)", part) for part in text.split(" ... "))
    tokens = ((rf"\b{word}\b" if word else re.escape(sign) for word, sign in part) for part in parts)
    return re.compile(".*?".join(map(r"\s*".join, tokens)), re.DOTALL)


def names_file(pattern: str, path: str) -> bool:
    """Whether `pattern` matches the end of `path`."""
    return fnmatchcase(f"/{path}", f"*/{pattern}")


@dataclass
class _Edit:
    """
    Args:
        place: Where the cut says so, for errors.
        is_whole: Whether `later` is only the start of a statement or an item, and stands for all of it.
        earlier: The lines that it replaces, if any.
    """

    place: str
    file: str
    is_whole: bool
    later: str
    earlier: list[str] = field(default_factory=list)

    def _replacement(self, source: str, start: int, end: int) -> Splice:
        line = source[source.rfind("\n", 0, start) + 1 : start]
        if self.earlier:
            indent = " " * (len(line) - len(line.lstrip()))
            return start, end, re.sub(r"\n(?!\n)", f"\n{indent}", "\n".join(self.earlier))
        if not line.strip() and source[end] == "\n":
            return start - len(line), end + 1, ""
        if line.strip() and line[-1] == " ":
            return start - 1, end, ""
        return start, end + (source[end] == " " and not line.strip()), ""

    def _whole_matches(self, source: str, pattern: re.Pattern) -> list[Splice]:
        nodes = list(ast.walk(parse(source)))
        statements: list[tuple[Node, Node]] = [(node, node) for node in nodes if isinstance(node, ast.stmt)]
        for candidates in (statements, [item for node in nodes for item in items_of(node)]):
            spans = [(extent(source, first)[0], extent(source, last)[1], first, last) for first, last in candidates]
            if found := [span for span in spans if pattern.match(source, *span[:2])]:
                if self.earlier:
                    return [self._replacement(source, start, end) for start, end, _, _ in found]
                return [removal(source, first, last) for _, _, first, last in found]
        return []

    def _undo_in(self, path: str, source: str) -> str:
        pattern = _pattern(self.later)
        if self.is_whole:
            splices = self._whole_matches(source, pattern) if pattern.search(source) else []
        else:
            splices = [self._replacement(source, *match.span()) for match in pattern.finditer(source)]
        earlier = splice(source, splices)
        try:
            parse(earlier if path.endswith(".py") else "")
        except SyntaxError as error:
            raise BuildError(f"{self.place}: without this, {path} is not Python: {error}") from None
        return earlier

    def undo(self, files: Files) -> Files:
        earlier = {path: self._undo_in(path, text) for path, text in files.items() if names_file(self.file, path)}
        if earlier.items() <= files.items():
            raise BuildError(
                f"{self.place}: {self.file} has no `{self.later}`, once the later cuts are undone. Make that line "
                "follow your change."
            )
        return {**files, **earlier}


class _Words(NamedTuple):
    """Regular expressions, the pattern of the files that they apply to, and those of the files that they do not."""

    expressions: list[str]
    file: str
    spared: list[str]


@dataclass
class Cut:
    """
    Attributes:
        files: Patterns of the files that come with this patch, although no import brings them in.
        words: A test, a case or a sentence that has one waits for this patch.
    """

    files: list[str] = field(default_factory=list)
    words: list[_Words] = field(default_factory=list)
    edits: list[_Edit] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Cut":
        cut, file = cls(), "*"
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), start=1):
            place, (mark, _, text) = f"{path.name}, line {number}", line.partition(" ")
            if mark == "files:":
                cut.files += text.split()
            elif mark == "in:":
                file = text
            elif mark == "words:":
                cut.words.append(_Words(text.split(), file, []))
            elif mark == "spared:" and cut.words:
                cut.words[-1].spared.extend(text.split())
            elif mark in ("+", ">"):
                cut.edits.append(_Edit(place, file, mark == "+", text))
            elif mark == "<" and cut.edits:
                cut.edits[-1].earlier.append(text)
            elif line.strip() and mark != "#":
                raise BuildError(f"{place}: no line of a cut can start with `{mark}` here. See CONTRIBUTING.md.")
        return cut

    def brings(self, path: str) -> bool:
        return any(names_file(pattern, path) for pattern in self.files)

    def words_for(self, path: str) -> list[str]:
        applying = (words for words in self.words if not any(names_file(spared, path) for spared in words.spared))
        return [expression for words in applying if names_file(words.file, path) for expression in words.expressions]

    def undo(self, files: Files) -> Files:
        """The files as they were before this patch, with the code that only it uses still in them."""
        earlier = {path: text for path, text in files.items() if not self.brings(path)}
        for edit in self.edits:
            earlier = edit.undo(earlier)
        return earlier
