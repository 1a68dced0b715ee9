"""
Decides when the option `weights=int8` quantizes the weights that FSDP2 all-gathers: only in the forward and backward
passes of training.
"""

import torch
from torch import nn

from .fsdp_internals import ParameterGroup, is_root


class WeightRounding:
    """
    Decides, for each of FSDP2's all-gathers of weights, whether the option `weights=int8` may round them to 8 bits.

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
        Notes whether the forward pass that `module` is starting is a training pass (training mode, gradients enabled),
        in which FSDP2 may all-gather weights rounded to 8 bits. It does nothing unless `module` is FSDP2's root
        module.

        If the pass is not for training, this reshards each module that may still hold rounded weights, so that FSDP2
        gathers exact ones. It is a forward pre-hook, and must run before FSDP2's own pre-hook, which starts the
        all-gather.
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
        Returns whether the weights that `group` (the parameters of one `fully_shard` call) is about to all-gather may
        be rounded to 8 bits. That is so in the forward and backward passes of training.

        The answer is remembered, so that rounded weights can be discarded before an evaluation pass.
        """
        rounds = {"FORWARD": self._in_forward, "PRE_BACKWARD": self._in_backward}.get(group.training_state, False)
        if rounds:
            self._rounded.add(group)
        else:
            self._rounded.discard(group)
        return rounds
