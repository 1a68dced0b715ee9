"""
Applies momentum to the averaged change of the weights under local steps, after SlowMo (Wang et al., 2020,
https://arxiv.org/abs/1910.00643).
"""

import math
from collections.abc import Container, Iterator, Mapping

import torch
from torch import Tensor

from .fragments import Chunk, Piece, as_real


# Below this steadiness the changes are mostly noise and get no push. From the second figure on, they get all of it.
_NOISY, _STEADY = 0.1, 0.3


class OuterMomentum:
    """
    Adds momentum to each weight average under local steps, where replicas (copies of the model) train apart.

    `change` is the replicas' mean change of a weight since its last average, and `velocity` is the decayed sum of
    earlier changes. With `R` for the number of replicas, counted up to four:

        push = clamp(gain * decay * velocity, -R / 2 * |change|, R / 2 * |change|)
        change, velocity = change + push, change + decay * velocity

    Adam divides a gradient by its size, which is mostly noise, so a replica moves less far on its own batch than DDP
    would on all batches. A higher learning rate would make up for that, but would also drive the replicas apart.
    Momentum adds only what the replicas' mean keeps doing. Because of the clamp, a masked or frozen weight stays put.

    `gain` goes from 0 to `R / 4` with the *steadiness*, which is the cosine between all changes and all velocities in
    the last period of `sync_every` steps. A run that only jitters, as at the end of a schedule with a high learning
    rate, would lose by a push.

    Args:
        chunks: The flat groups of weights that are averaged. Each gets a velocity tensor.
        decay: The option `outer_momentum`. With 0, no velocity is stored and no change is modified.
        replicas: The number of replicas.
        device: The device on which `products` is kept.

    Attributes:
        products: With `v = decay * velocity`, this period's sums of `change * v`, of `change**2` and of `v**2`.
    """

    gain = 0.0

    def __init__(self, chunks: list[Chunk], decay: float, replicas: int, device: torch.device) -> None:
        # No more than four replicas have been measured.
        self.decay, self._replicas, self.products = decay, min(replicas, 4), torch.zeros(3, device=device)
        # bfloat16 is fine enough for a value that only lengthens a step.
        self._velocities = {chunk: torch.zeros_like(chunk.buffer, dtype=torch.bfloat16) for chunk in chunks if decay}

    def lengthen(self, chunk: Chunk, change: Tensor) -> None:
        """
        Adds a momentum term in place to `change`, the averaged change of the weights in `chunk`.

        The term is a clamped multiple of the chunk's velocity, the decayed sum of its earlier changes. The method also
        updates that velocity, and the dot products in `self.products`. It does nothing if `decay` is 0. All hardware
        gives the same bits for `change` and the velocity.
        """
        if (velocity := self._velocities.get(chunk)) is not None:
            earlier = velocity.to(change.dtype).mul_(self.decay)
            products = torch.stack([change.dot(earlier), change.dot(change), earlier.dot(earlier)])
            self.products += products.to(self.products)
            # Otherwise one overflow would spoil any weights that the script loads later.
            velocity.copy_(scratch := earlier + change).nan_to_num_(0, 0, 0)
            # On a CPU, new memory costs more than the arithmetic, so the sum's memory is used again.
            limit = torch.abs(change, out=scratch).mul_(self._replicas / 2)
            change.add_(earlier.mul_(self.gain).clamp_(max=limit).clamp_(min=limit.neg_()))

    def end_period(self, agreed_products: list[float]) -> float:
        """
        Sets `self.gain`, the strength of the momentum for the next `sync_every` steps, and resets `self.products`.

        `agreed_products` holds the dot products `[change . velocity, change . change, velocity . velocity]` of the
        last `sync_every` steps, and must be equal on all ranks. Returns the cosine between the weights' change and
        their velocity, or 1 if either is zero. The gain is 0 up to a cosine of 0.1, and is largest from 0.3 on.
        """
        both, changes, velocities = agreed_products
        steadiness = both / math.sqrt(changes * velocities) if changes * velocities else 1.0
        self.gain = self._replicas / 4 * min(max((steadiness - _NOISY) / (_STEADY - _NOISY), 0), 1)
        self.products.zero_()
        return steadiness

    def save(self, parameters: list[Tensor]) -> dict[Tensor, Tensor]:
        """
        Returns `{parameter: velocity}` for a checkpoint, or an empty dictionary if `decay` is 0.

        A velocity is the momentum buffer of a parameter's averaged changes, as a bfloat16 tensor on the CPU. It has
        the shape of `as_real(parameter)`, so that a run with another `sync_every`, which slices parameters
        differently, can load it.
        """
        shapes = {parameter: as_real(parameter).shape for parameter in parameters if self.decay}
        saved = {key: torch.zeros(shape, dtype=torch.bfloat16, device="cpu") for key, shape in shapes.items()}
        for piece, velocity in self._pieces_of(saved):
            piece.within(saved[piece.spec.parameter]).copy_(velocity)
        return saved

    def load(self, saved: Mapping[Tensor, Tensor], parameters: list[Tensor]) -> None:
        """
        Restores the velocities (momentum buffers) of `parameters` from `saved`, a result of `save`.

        A parameter that `saved` lacks gets a velocity of zero. Nothing happens if `decay` is 0.
        """
        for piece, velocity in self._pieces_of(set(parameters)):
            whole = saved.get(piece.spec.parameter)
            velocity[...] = 0 if whole is None else piece.within(whole).to(velocity.device)

    def _pieces_of(self, parameters: Container[Tensor]) -> Iterator[tuple[Piece, Tensor]]:
        """
        Yields each slice (`Piece`) of `parameters` with a view of its momentum buffer, or nothing if `decay` is 0.
        """
        for chunk, velocity in self._velocities.items():
            yield from (pair for pair in chunk.split(velocity) if pair[0].spec.parameter in parameters)
