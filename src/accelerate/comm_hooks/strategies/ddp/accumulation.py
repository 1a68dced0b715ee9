"""Tells when backward reaches a parameter."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from torch import Tensor

from ...reducers.bucket import Layout, ParameterSpec


class AccumulationWatch:
    """Calls `callback` whenever backward is about to add to `parameter.grad`, until `remove` is called."""

    def __init__(self, parameter: Tensor, callback: Callable[[], None]) -> None:
        # A parameter that is frozen for now has no node to ask for. A node lives only while someone holds it.
        trained = parameter.requires_grad
        self._node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
        parameter.requires_grad_(trained)
        self.remove = self._node.register_prehook(lambda gradients: callback()).remove


class UsedParameters:
    """Notes which of `specs` this rank's backward passes have reached since the last exchange."""

    def __init__(self, specs: Collection[ParameterSpec]) -> None:
        self._used: set[ParameterSpec] = set()
        self._watches = [AccumulationWatch(spec.parameter, partial(self._used.add, spec)) for spec in specs]

    def unused_in(self, layout: Layout) -> Collection[ParameterSpec]:
        """The bucket's parameters that were not reached, or none if nothing is watched."""
        return set(layout.specs) - self._used if self._watches else ()

    def reset(self) -> None:
        self._used.clear()

    def close(self) -> None:
        for watch in self._watches:
            watch.remove()
