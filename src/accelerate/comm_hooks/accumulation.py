"""Tells when backward reaches a parameter."""

from collections.abc import Callable

import torch
from torch import Tensor


class AccumulationWatch:
    """Calls `callback` whenever backward is about to add to `parameter.grad`, until `remove` is called."""

    def __init__(self, parameter: Tensor, callback: Callable[[], None]) -> None:
        # A node lives only as long as someone holds it.
        self._node = torch.autograd.graph.get_gradient_edge(parameter).node
        self.remove = self._node.register_prehook(lambda gradients: callback()).remove
