"""
Decides, for `start_localSGD_iter=auto`, when training steps may be *local*: when the machines may skip the averaging
of gradients, and average only their weights.
"""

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
    Tells whether the weights move slowly enough for local steps, in which machines do not average their gradients.

    Copies of a model that train apart while the weights move fast learn different features, which do not average well.
    The *movement* is the norm of each weight matrix's change in a period over the matrix's norm, averaged by the
    matrices' sizes. Frozen matrices count as standing still, so a small adapter may move fast. Vectors and embeddings
    are left out, unless the model has nothing else: their values often start at zero or near one, and would swamp the
    measure.

    Args:
        module: The model, without its DDP wrapper.
        device: The device on which `movement` is kept.
        period: The value of `sync_every`: the number of steps in which each weight is averaged once.

    Attributes:
        movement: The movement that `add` has summed so far in the current period.
    """

    def __init__(self, module: nn.Module, device: torch.device, period: int) -> None:
        embeddings = {each.weight for each in module.modules() if isinstance(each, (nn.Embedding, nn.EmbeddingBag))}
        matrices = {each for each in module.parameters() if each.dim() > 1 and each not in embeddings}
        self._counted = matrices or set(module.parameters())
        self._size = sum(each.numel() for each in self._counted)
        # The first period ends before every fragment has moved for a whole period, so it never opens the gate.
        self.movement, self._periods_to_wait = torch.zeros(1, device=device), max(_FIRST_STEPS / period, 2)

    def add(self, chunk: Chunk, change: Tensor) -> None:
        """
        Adds the contribution of the weights in `chunk` to `self.movement`, the measure of how fast weights change.

        `change` is a flat tensor of how far those weights have moved in the last `sync_every` steps. For each
        parameter slice that the measure counts, the contribution is `min(norm(change) / norm(weights), 1)` times the
        slice's share of all counted weights. The weights are read from `chunk.buffer`.
        """
        ratios = norms(change.split(chunk.sizes), 2) / norms(chunk.buffer.split(chunk.sizes), 2)
        sizes = [piece.weights.numel() if piece.spec.parameter in self._counted else 0 for piece in chunk.pieces]
        shares = to_device(torch.tensor(sizes, device="cpu"), change.device) / self._size
        self.movement += (ratios.nan_to_num_(0).clamp_(max=1) * shares).sum().to(self.movement)

    def end_period(self, agreed_movement: float, steadiness: float) -> bool:
        """
        Returns whether the next `sync_every` steps may be local, that is, skip averaging gradients between machines.

        It is called once in `sync_every` steps, and resets `self.movement`. The result is `False` at the first call,
        and until 32 steps have passed.

        Args:
            agreed_movement: The relative change of the weights in the last `sync_every` steps, equal on all ranks. The
                result is `False` unless this change is below a limit.
            steadiness: The cosine between the latest change of the weights and their earlier changes. A low value
                means that the weights mostly jitter, and raises the limit.
        """
        self.movement.zero_()
        self._periods_to_wait -= 1
        limit = _SLOW_JITTER if steadiness < _JITTER_STEADINESS else _SLOW
        return self._periods_to_wait <= 0 and agreed_movement < limit
