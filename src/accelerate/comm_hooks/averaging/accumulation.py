"""Tells when backward reaches a parameter."""

from collections.abc import Callable

import torch
from torch import Tensor


class AccumulationWatch:
    """Calls `callback` with the new gradient whenever backward is about to add that to `parameter.grad`."""

    def __init__(self, parameter: Tensor, callback: Callable[[tuple], None]) -> None:
        # A parameter that is frozen for now has no node to ask for. A node lives only while someone holds it.
        trained = parameter.requires_grad
        self._node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
        parameter.requires_grad_(trained)
        self.remove = self._node.register_prehook(callback).remove
