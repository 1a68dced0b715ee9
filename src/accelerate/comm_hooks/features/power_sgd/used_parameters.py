"""Tracks which parameters have received a gradient on this rank, for DDP's `find_unused_parameters`."""

from collections.abc import Collection
from functools import partial

from ...averaging.accumulation import AccumulationWatch
from ...averaging.bucket import Layout, ParameterSpec


class UsedParameters:
    """
    Records which of the parameters `specs` this rank's backward passes have reached since the last `reset`.

    DDP ignores a hook's result for a parameter that no rank has used, but the bucket may still hold an old gradient
    for that parameter. PowerSGD must not update its error feedback from such a gradient. `specs` is empty if DDP does
    not look for unused parameters.
    """

    def __init__(self, specs: Collection[ParameterSpec]) -> None:
        self._used: set[ParameterSpec] = set()
        self._watches = [AccumulationWatch(spec.parameter, partial(self._note_use, spec)) for spec in specs]

    def _note_use(self, spec: ParameterSpec, new_gradients: tuple) -> None:
        self._used.add(spec)

    def unused_in(self, layout: Layout) -> Collection[ParameterSpec]:
        """
        Returns the parameters of the bucket `layout` that have received no gradient on this rank since the last
        `reset`.

        The result is empty if this object watches no parameters, which is the case unless DDP looks for unused
        parameters.
        """
        return set(layout.specs) - self._used if self._watches else ()

    def reset(self) -> None:
        self._used.clear()

    def close(self) -> None:
        """Removes the autograd hooks through which this object learns that a parameter has received a gradient."""
        for watch in self._watches:
            watch.remove()
