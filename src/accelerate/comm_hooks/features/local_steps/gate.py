"""Decides when steps may be local, for `start_localSGD_iter=auto`."""

import torch
from torch import Tensor, nn

from ...codecs.transfer import to_device
from ...runtime.batched import norms
from .fragments import Chunk


# The largest movement at which steps are local. Movement that is mostly jitter averages better, and may be larger.
_SLOW, _SLOW_JITTER, _JITTER_STEADINESS = 0.046, 0.065, 0.16
# Adam's first steps are large at any rate, and a warm-up hides how large the later ones will be.
_FIRST_STEPS = 32


class Gate:
    """
    Tells whether the weights move slowly enough for local steps.

    Replicas that train apart while the weights move fast learn different features, which do not average well. The
    *movement* is each matrix's change in a period over the matrix's norm, averaged by the matrices' sizes. Frozen
    matrices count as standing still, so a small adapter may move fast. Vectors and embeddings are left out: their
    values often start at zero or near one, and would swamp the measure.

    Attributes:
        movement: This period's movement so far.
    """

    def __init__(self, module: nn.Module, device: torch.device, period: int) -> None:
        embeddings = {each.weight for each in module.modules() if isinstance(each, (nn.Embedding, nn.EmbeddingBag))}
        matrices = {each for each in module.parameters() if each.dim() > 1 and each not in embeddings}
        self._counted = matrices or set(module.parameters())
        self._size = sum(each.numel() for each in self._counted)
        # The first period ends before every fragment has moved for a whole period, so it never opens the gate.
        self.movement, self._periods_to_wait = torch.zeros(1, device=device), max(_FIRST_STEPS / period, 2)

    def add(self, chunk: Chunk, change: Tensor) -> None:
        """Adds a chunk's `change` over the last period to `movement`, relative to the weights in its buffer."""
        ratios = norms(change.split(chunk.sizes), 2) / norms(chunk.buffer.split(chunk.sizes), 2)
        sizes = [size * (piece.spec.parameter in self._counted) for piece, size in zip(chunk.pieces, chunk.sizes)]
        shares = to_device(torch.tensor(sizes, device="cpu"), change.device) / self._size
        self.movement += (ratios.nan_to_num_(0).clamp_(max=1) * shares).sum().to(self.movement)

    def end_period(self, agreed_movement: float, steadiness: float) -> bool:
        """Returns whether the next period may be local. `momentum.py` explains the steadiness."""
        self.movement.zero_()
        self._periods_to_wait -= 1
        limit = _SLOW_JITTER if steadiness < _JITTER_STEADINESS else _SLOW
        return self._periods_to_wait <= 0 and agreed_movement < limit
