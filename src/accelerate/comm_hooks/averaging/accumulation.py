"""Calls a function whenever the backward pass reaches a parameter."""

from collections.abc import Callable

import torch
from torch import Tensor


class AccumulationWatch:
    """
    Calls `callback` each time that autograd is about to add a new gradient to `parameter.grad`.

    The callback gets a tuple that holds the new gradient, while `parameter.grad` still has its old value. The calls go
    on until `remove()` is called. The owner must keep a reference to this object.
    """

    def __init__(self, parameter: Tensor, callback: Callable[[tuple], None]) -> None:
        # A frozen parameter has no `AccumulateGrad` node, and may be unfrozen later, so it is unfrozen for a moment to
        # get the node. Autograd holds that node only weakly, so this object keeps it alive.
        trained = parameter.requires_grad
        self._node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
        parameter.requires_grad_(trained)
        self.remove = self._node.register_prehook(callback).remove
