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
        device: The device on which `figures` is kept.

    Attributes:
        figures: Two sums since the last verdict: the movement that `add` has found, and the number of updates.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        embeddings = {each.weight for each in module.modules() if isinstance(each, (nn.Embedding, nn.EmbeddingBag))}
        matrices = {each for each in module.parameters() if each.dim() > 1 and each not in embeddings}
        self._counted = matrices or set(module.parameters())
        self._size = sum(each.numel() for each in self._counted)
        # The first period ends before every fragment has moved for a whole period, so it never opens the gate.
        self._periods_to_wait = 2
        # The update of the current step has not been made when its period ends.
        self._updates_to_wait: float = _FIRST_STEPS - 1
        self.figures = torch.zeros(2, device=device)

    def add(self, chunk: Chunk, change: Tensor) -> None:
        """
        Adds the contribution of the weights in `chunk` to the movement, the measure of how fast weights change.

        `change` is a flat tensor of how far those weights have moved in the last `sync_every` steps. For each
        parameter slice that the measure counts, the contribution is `min(norm(change) / norm(weights), 1)` times the
        slice's share of all counted weights. The weights are read from `chunk.buffer`.
        """
        ratios = norms(change.split(chunk.sizes), 2) / norms(chunk.buffer.split(chunk.sizes), 2)
        sizes = [piece.weights.numel() if piece.spec.parameter in self._counted else 0 for piece in chunk.pieces]
        shares = to_device(torch.tensor(sizes, device="cpu"), change.device) / self._size
        self.figures[0].add_((ratios.nan_to_num_(0).clamp_(max=1) * shares).sum().to(self.figures))

    def count_update(self) -> None:
        """Records that the weights have been updated since the last backward pass that DDP synchronised."""
        self.figures[1].add_(1)

    def keep_closed(self) -> None:
        """Makes the next verdict `False` on all ranks, by reporting a large movement from this rank."""
        self.figures[0].add_(1)

    def end_period(self, agreed_figures: list[float], steadiness: float) -> bool | None:
        """
        Returns whether the next `sync_every` steps may be local, that is, skip averaging gradients between machines.

        It is called once in `sync_every` backward passes. A loop that accumulates without `no_sync` may make no
        update in that time, and its weights seem to rest. The result is then `None`, for no verdict, and the sums go
        on. The first verdict is `False`, and so is any before the 32nd update.

        Args:
            agreed_figures: The maximum of `self.figures` over the ranks. The verdict is `False` unless the movement in
                it is below a limit.
            steadiness: The cosine between the latest change of the weights and their earlier changes. A low value
                means that the weights mostly jitter, and raises the limit.
        """
        movement, updates = agreed_figures
        if not updates:
            return None
        self.figures.zero_()
        self._periods_to_wait, self._updates_to_wait = self._periods_to_wait - 1, self._updates_to_wait - updates
        limit = _SLOW_JITTER if steadiness < _JITTER_STEADINESS else _SLOW
        return max(self._periods_to_wait, self._updates_to_wait) <= 0 and movement < limit
