"""Tells which parameters a rank's backward passes have reached."""

from collections.abc import Collection
from functools import partial

from ...averaging.accumulation import AccumulationWatch
from ...averaging.bucket import Layout, ParameterSpec


class UsedParameters:
    """Notes which of `specs` this rank's backward passes have reached since the last sync."""

    def __init__(self, specs: Collection[ParameterSpec]) -> None:
        self._used: set[ParameterSpec] = set()
        self._watches = [AccumulationWatch(spec.parameter, partial(self._note_use, spec)) for spec in specs]

    def _note_use(self, spec: ParameterSpec, new_gradients: tuple) -> None:
        self._used.add(spec)

    def unused_in(self, layout: Layout) -> Collection[ParameterSpec]:
        """The bucket's parameters that were not reached, or none if nothing is watched."""
        return set(layout.specs) - self._used if self._watches else ()

    def reset(self) -> None:
        self._used.clear()

    def close(self) -> None:
        for watch in self._watches:
            watch.remove()
