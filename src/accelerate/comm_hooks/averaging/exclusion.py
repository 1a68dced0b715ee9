"""Matches the patterns of the option `exclude` against parameters' names."""

import re
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase


# What `torch.compile` and activation checkpointing add to a name.
_WRAPPERS = re.compile(r"_orig_mod\.|_checkpoint_wrapped_module\.")


def _matches(name: str, pattern: str) -> bool:
    """Whether `pattern` matches some whole components of `name`, as `wte` does in `transformer.wte.weight`."""
    name, pattern = _WRAPPERS.sub("", name), _WRAPPERS.sub("", pattern)
    return any(fnmatchcase(f".{name}.", f"*.{form}.*") for form in (pattern, pattern.removeprefix("module.")))


class Exclusion:
    """The patterns of one model. It remembers which have matched."""

    def __init__(self, patterns: Collection[str]) -> None:
        self._patterns = patterns
        self._unmatched = set(patterns)

    def covers(self, names: Collection[str]) -> bool:
        """Whether a parameter stays exact. A tied one has several `names`."""
        matched = {pattern for pattern in self._patterns if any(_matches(name, pattern) for name in names)}
        self._unmatched -= matched
        return bool(matched)

    def warnings(self) -> Iterator[str]:
        """One for each pattern that has matched nothing."""
        for pattern in sorted(self._unmatched):
            yield f"The `exclude` pattern {pattern!r} matches no trained parameter. See `model.named_parameters()`."
