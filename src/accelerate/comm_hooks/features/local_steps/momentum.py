"""
Momentum on the replicas' mean change, after SlowMo (Wang et al., 2020, https://arxiv.org/abs/1910.00643).

Adam divides a gradient by its size, which is mostly noise, so a replica moves less far on its batch than DDP would. A
higher rate would make up for that, but also drives the replicas apart. Momentum adds only what their mean keeps doing.
"""

import torch
from torch import Tensor


# The gain grows with the replicas, and has not been measured with more.
_MOST_REPLICAS = 4


class OuterMomentum:
    """
    Extends each change by a part of the earlier ones, but by no more than its own size. So a weight never moves
    against its training or more than twice as far. One that has not changed stays, as under a mask or a rate of zero.

    Attributes:
        velocities: By parameter, the decayed sum of its changes. bfloat16 is fine enough for what only extends a step.
    """

    def __init__(self, decay: float, replicas: int) -> None:
        self.decay, self._gain = decay, min(replicas, _MOST_REPLICAS) / 5
        self.velocities: dict[Tensor, Tensor] = {}

    def velocity_of(self, parameter: Tensor, weights: Tensor) -> Tensor:
        """`weights` are the parameter's values as real numbers."""
        if parameter not in self.velocities:
            self.velocities[parameter] = torch.zeros(weights.shape, dtype=torch.bfloat16, device=weights.device)
        return self.velocities[parameter]

    def extend(self, change: Tensor, velocity: Tensor) -> None:
        """Updates both in place. No operation sums or fuses, so ranks on any hardware get the same bits."""
        earlier, limit = velocity.to(change.dtype).mul_(self.decay), change.abs()
        # Otherwise one overflow would spoil any weights that the script loads later.
        velocity.copy_(earlier + change).nan_to_num_(0, 0, 0)
        change.add_(earlier.mul_(self._gain).clamp_(max=limit).clamp_(min=limit.neg_()))
