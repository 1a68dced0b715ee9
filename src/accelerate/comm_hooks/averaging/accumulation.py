"""Tells when backward reaches a parameter."""

from collections.abc import Callable

import torch
from torch import Tensor


class AccumulationWatch:
    """Calls `callback` whenever backward is about to add to `parameter.grad`, until `remove` is called."""

    def __init__(self, parameter: Tensor, callback: Callable[[], None]) -> None:
        # A parameter that is frozen for now has no node to ask for. A node lives only while someone holds it.
        trained = parameter.requires_grad
        self._node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
        parameter.requires_grad_(trained)
        self.remove = self._node.register_prehook(lambda gradients: callback()).remove
