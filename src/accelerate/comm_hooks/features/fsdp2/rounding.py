"""Decides when `weights=int8` rounds the weights: only in the forward and backward passes of training."""

import torch
from torch import nn

from .fsdp_internals import ParameterGroup, is_root


class WeightRounding:
    """
    Decides, for each all-gather of weights, whether `weights=int8` may round them.

    Weights are rounded for a forward pass in training mode with gradients enabled, and for its backward pass. They
    stay exact for evaluation, for `unshard()`, and for anything else that reads them between steps.
    """

    def __init__(self) -> None:
        self._in_forward = self._in_backward = False
        # The groups whose last all-gather was rounded. FSDP2 keeps some groups gathered after a forward pass, so these
        # may still hold rounded weights.
        self._rounded: set[ParameterGroup] = set()

    @torch.compiler.disable
    def before_forward(self, module: nn.Module, inputs: tuple) -> None:
        """
        Notes whether the forward pass that the root module is starting is a training pass.

        If it is not, this reshards each module that may still hold rounded weights, so that FSDP2 gathers exact ones.
        It is a forward pre-hook, and must run before FSDP2's own pre-hook, which starts the all-gather.
        """
        if not is_root(module):
            return
        self._in_forward = module.training and torch.is_grad_enabled()
        # A pass under `no_grad` has no backward pass, so it leaves the choice for a pending backward pass as it is.
        if torch.is_grad_enabled():
            self._in_backward = self._in_forward
        while self._rounded and not self._in_forward:
            self._rounded.pop().module.reshard()

    def applies_to(self, group: ParameterGroup) -> bool:
        """
        Returns whether to round the all-gather that `group` is starting, and remembers the answer for
        `before_forward`.
        """
        rounds = {"FORWARD": self._in_forward, "PRE_BACKWARD": self._in_backward}.get(group.training_state, False)
        if rounds:
            self._rounded.add(group)
        else:
            self._rounded.discard(group)
        return rounds
