"""Matches the patterns of the option `exclude` against parameter names. A matching parameter is sent uncompressed."""

import re
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase


# The parts that `torch.compile` and activation checkpointing insert into a parameter's name. Matching ignores them.
_WRAPPERS = re.compile(r"_orig_mod\.|_checkpoint_wrapped_module\.")


def _matches(name: str, pattern: str) -> bool:
    """
    Returns whether the glob `pattern` matches one or more consecutive dot-separated parts of `name`.

    For example, `wte` and `*.weight` match `transformer.wte.weight`, and `wt` does not. A pattern may start with DDP's
    prefix `module.`. The parts that `torch.compile` and activation checkpointing insert into names are ignored.
    """
    name, pattern = _WRAPPERS.sub("", name), _WRAPPERS.sub("", pattern)
    return any(fnmatchcase(f".{name}.", f"*.{form}.*") for form in (pattern, pattern.removeprefix("module.")))


class Exclusion:
    """
    Decides which parameters of one model have their gradients sent uncompressed, because their names match one of the
    glob `patterns` of the option `exclude`. Also tracks the patterns that match nothing.
    """

    def __init__(self, patterns: Collection[str]) -> None:
        self._patterns = patterns
        self._unmatched = set(patterns)

    def covers(self, names: Collection[str]) -> bool:
        """
        Returns whether any glob pattern of the option `exclude` (the parameters to send uncompressed) matches any of
        `names`, which are the names of one parameter.

        A tied parameter has several names. The patterns that match are recorded, so that the method `warnings` does
        not report them as unused.
        """
        matched = {pattern for pattern in self._patterns if any(_matches(name, pattern) for name in names)}
        self._unmatched -= matched
        return bool(matched)

    def warnings(self) -> Iterator[str]:
        """
        Yields the text of a warning for each pattern of the option `exclude` that has matched no parameter in any call
        of `covers`.
        """
        for pattern in sorted(self._unmatched):
            yield f"The `exclude` pattern {pattern!r} matches no trained parameter. See `model.named_parameters()`."
