"""Drops the modules, definitions and imports that nothing uses yet. It goes by name, so it errs towards keeping."""

import ast
from collections.abc import Collection, Iterable, Iterator

from . import Files
from .definitions import ATTRIBUTE, ITSELF, Definition, Symbol, definitions_in, is_for_types, module_of
from .syntax import Splice, extent, parse, removal, splice


def never_named(files: Files) -> set[str]:
    """The names that only torch, pytest or Python itself can be calling. They stay as long as their owner does."""
    everything = [each for path, source in files.items() for each in definitions_in(path, source) if not each.alias]
    named = {name for each in everything for _, name in each.uses if name not in each.names}
    return {name for each in everything for name in each.names if name not in named or name.startswith("__")}


def _in_use(files: Files, roots: Iterable[Symbol], pinned: Collection[str]) -> tuple[set[Symbol], set[Definition]]:
    used, kept = set(roots), set[Definition]()
    waiting = [(module_of(path), each) for path, source in files.items() for each in definitions_in(path, source)]

    def is_due(module: str, definition: Definition) -> bool:
        if (module, ITSELF) not in used or (definition.owner and definition.owner not in kept):
            return False
        # A module's function is an attribute only to code that has imported the module by its name.
        package, _, last = module.rpartition(".")
        scopes = [ATTRIBUTE] if definition.owner else [module, *[ATTRIBUTE] * ((package, last) in used)]
        if definition.alias:
            return any((module, name) in used for name in definition.names)
        named = any(name in pinned or (scope, name) in used for name in definition.names for scope in scopes)
        return named or not definition.names

    while due := [definition for module, definition in waiting if is_due(module, definition)]:
        kept.update(due)
        used.update(symbol for definition in due for symbol in definition.uses)
        waiting = [entry for entry in waiting if entry[1] not in kept]
    return used, kept


def removals(source: str, dropped: Collection[Definition]) -> Iterator[Splice]:
    """What takes those definitions out of `source`."""
    aliases = {definition.alias for definition in dropped}
    for node in {definition.node for definition in dropped}:
        if isinstance(node, ast.ImportFrom) and (names := [each for each in node.names if each not in aliases]):
            yield *extent(source, node), ast.unparse(ast.ImportFrom(node.module, names, node.level))
        else:
            yield removal(source, node)
    for block in filter(is_for_types, parse(source).body):
        if all(alias in aliases for node in vars(block)["body"] for alias in node.names):
            yield removal(source, block)


def prune(files: Files, roots: Iterable[Symbol], pinned: Collection[str]) -> Files:
    """What `roots` need of the Python `files`."""
    used, kept = _in_use(files, roots, pinned)
    modules = [module for module in map(module_of, files) if (module, ITSELF) in used]
    pruned = {}
    for path, source in files.items():
        if any(f"{module}.".startswith(f"{module_of(path)}.") for module in modules):
            dropped = [each for each in definitions_in(path, source) if each.names and each not in kept]
            pruned[path] = splice(source, removals(source, dropped))
    return pruned
