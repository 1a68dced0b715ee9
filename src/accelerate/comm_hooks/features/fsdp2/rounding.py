"""Decides when `weights=int8` rounds: only in the forward and backward passes of training."""

import torch
from torch import nn

from .fsdp_internals import ParameterGroup, is_root


class WeightRounding:
    """Leaves the weights exact for evaluation, `unshard` and whatever reads them between steps."""

    def __init__(self) -> None:
        self._in_forward = self._in_backward = False
        # The groups whose last all-gather was rounded. FSDP2 keeps some gathered after a forward pass.
        self._rounded: set[ParameterGroup] = set()

    @torch.compiler.disable
    def before_forward(self, module: nn.Module, inputs: tuple) -> None:
        """A forward pre-hook, which must run before FSDP2's own."""
        if not is_root(module):
            return
        self._in_forward = module.training and torch.is_grad_enabled()
        if torch.is_grad_enabled():
            self._in_backward = self._in_forward
        while self._rounded and not self._in_forward:
            self._rounded.pop().module.reshard()

    def applies_to(self, group: ParameterGroup) -> bool:
        """Whether to round the all-gather that `group` is starting."""
        rounds = {"FORWARD": self._in_forward, "PRE_BACKWARD": self._in_backward}.get(group.training_state, False)
        (self._rounded.add if rounds else self._rounded.discard)(group)
        return rounds
