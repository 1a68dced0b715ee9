"""Derives our files as they are after each patch."""

import ast
import gc
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .. import PATCHES, ROOT, BuildError
from ..base import Base
from ..patching import apply_patch, split_patch, stored_patches
from . import Files
from .cuts import Cut
from .definitions import ATTRIBUTE, ITSELF, Symbol, definitions_in, module_of, uses_in
from .pages import shorten_pages
from .pruning import never_named, prune
from .testing import hold_back, symbols_of


_CUT_TRAILER = re.compile(r"^Cut: (\S+)\n?", re.MULTILINE)
_FOLDERS = ("src/accelerate", "tests/comm_hooks", "docs/source/comm_hooks", "examples")
_VERSION_MESSAGE = """Mark the version as the fork's

A bug report must show whether it comes from the fork. This also holds what
only the fork's users need. Drop it when merging upstream.

Cut: fork"""


@dataclass
class Stage:
    """
    The library after one patch.

    Args:
        base_files: The base's package, patched so far.
        own_files: Ours, of which the Python files are not yet formatted.
    """

    message: str
    cut: Cut
    base_files: dict[str, bytes]
    own_files: dict[str, bytes]


def own_paths() -> list[Path]:
    paths = (path for folder in _FOLDERS for path in sorted((ROOT / folder).rglob("*")))
    return [path for path in paths if path.is_file() and "__pycache__" not in path.parts]


def _read_stages(base: Base) -> Iterator[Stage]:
    files = base.files()
    for patch in [*stored_patches(), None]:
        message = split_patch(patch)[0] if patch else _VERSION_MESSAGE
        if patch:
            apply_patch(patch, files)
        named = _CUT_TRAILER.search(message)
        if named and not (PATCHES / f"cuts/{named[1]}.txt").is_file():
            raise BuildError(f"There is no patches/cuts/{named[1]}.txt. Correct the `Cut:` trailer that names it.")
        cut = Cut.read(PATCHES / f"cuts/{named[1]}.txt") if named else Cut()
        yield Stage(_CUT_TRAILER.sub("", message), cut, dict(files), {})


@cache
def _uses_of_patched(path: str, stock: bytes, patched: bytes) -> list[Symbol]:
    """What a file of the base imports, and the attributes that its new lines read."""
    added = b"\n".join(set(patched.splitlines()) - set(stock.splitlines())).decode()
    imports = (node for node in ast.walk(ast.parse(patched)) if isinstance(node, ast.ImportFrom))
    attributes = ((ATTRIBUTE, name) for name in re.findall(r"\.(\w+)", added))
    return [*attributes, *(symbol for node in imports for symbol in uses_in(node, path))]


def _called_by_base(stock: dict[str, bytes], patched: dict[str, bytes]) -> Iterator[Symbol]:
    for path in (path for path in patched if patched[path] != stock[path]):
        yield from _uses_of_patched(path, stock[path], patched[path])


def _python_in(files: Files, folder: str) -> Files:
    return {path: text for path, text in files.items() if path.startswith(folder) and path.endswith(".py")}


class _Deriver:
    """Takes from our files, with some cuts undone, what a stage has use for."""

    def __init__(self, final: Files, stock: dict[str, bytes], patched: dict[str, bytes]) -> None:
        self._final = final
        self._stock = stock
        self._symbols = symbols_of(_python_in(final, ""))
        self._pinned = {folder: never_named(_python_in(final, folder)) for folder in ("src/", "tests/")}
        self._pinned["src/"] -= {name for _, name in _called_by_base(stock, patched)}

    def derive(self, files: Files, patched: dict[str, bytes], earlier: Sequence[Cut], later: Sequence[Cut]) -> Files:
        @cache
        def words_for(path: str) -> re.Pattern:
            return re.compile("|".join(word for cut in later for word in cut.words_for(path)) or "(?!)")

        brought = {path: text for path, text in files.items() if any(cut.brings(path) for cut in earlier)}
        roots = {
            (module_of(path), ITSELF) for path in _python_in(brought, "") if "/test_" not in path or "src/" in path
        }
        all_tests, package = _python_in(files, "tests/"), _python_in(files, "src/")
        roots_of_package = {*roots, *_called_by_base(self._stock, patched)}
        package = prune(package, roots_of_package, self._pinned["src/"] | _constants_for(all_tests, package))

        tests = hold_back(all_tests, words_for, self._symbols - symbols_of({**package, **all_tests}))
        roots.update((module_of(path), ITSELF) for path, source in tests.items() if "\ndef test_" in source)
        tests = prune(tests, roots, self._pinned["tests/"])

        pages = {path: text for path, text in brought.items() if path.endswith(".md")}
        absent = {Path(path).name for path in self._final if path.startswith("docs/") and path not in brought}
        others = {path: text for path, text in brought.items() if path not in all_tests}
        return {**others, **package, **tests, **shorten_pages(pages, words_for, absent)}


def _constants_for(tests: Files, package: Files) -> set[str]:
    """Class constants that tests read, such as a hook's error bound."""
    read = {name for item in tests.items() for each in definitions_in(*item) for _, name in each.uses}
    members = (each for item in package.items() for each in definitions_in(*item) if each.owner)
    return {name for each in members if isinstance(each.node, ast.Assign) for name in each.names & read}


def derive_stages(base: Base) -> list[Stage]:
    """One for each stored patch, and a last one that marks the version."""
    stages = list(_read_stages(base))
    # Latin-1 takes any bytes there and back, but `ast` must see characters.
    encodings = {path: "latin-1" if path.suffix in (".png", ".bin") else "utf-8" for path in own_paths()}
    contents = {path.relative_to(ROOT).as_posix(): path.read_bytes().decode(encodings[path]) for path in encodings}
    deriver = _Deriver(contents, base.files(), stages[-1].base_files)
    cuts, files = [stage.cut for stage in stages], contents
    for number, stage in reversed(list(enumerate(stages, start=1))):
        derived = deriver.derive(files, stage.base_files, cuts[:number], cuts[number:])
        if number == len(stages) and (orphans := [path for path in contents if derived.get(path) != contents[path]]):
            raise BuildError(
                f"No patch has a use for all of {', '.join(orphans)}. Delete what is dead, or name the file after "
                "`files:` in the cut of its feature."
            )
        stage.own_files = {path: text.encode(encodings[ROOT / path]) for path, text in derived.items()}
        files = stage.cut.undo(files)
        # Or each collection would go through all the cached syntax trees.
        gc.freeze()
    return stages
