"""Finds, from the error samples, the tensors of which a quantizer gives most values no gradient."""

import torch
from torch import Tensor

from ..runtime.clock import HostCopy
from ..runtime.executor import Job
from ..runtime.transport import Peers
from .routes import Routes


# A value is starved if nothing of it arrives from other ranks, or its error is this many times its size.
DROWNED = 4
# A tensor is judged each time that this many of its values have been sampled, which keeps chance out of it.
_FEWEST_VALUES = 100
_MOST_STARVED = 0.6


class StarvationWatch:
    """
    Sums the ranks' counts during the next sampled sync, and reads them in the one after, by when they have long
    arrived.

    Attributes:
        counts: By `Segment.key`, this rank's starved values and its sampled ones, since they were last shared.
    """

    def __init__(self, routes: Routes, transport: Peers, device: torch.device) -> None:
        self._routes, self._transport = routes, transport
        self.counts = torch.zeros(2, len(routes.names), dtype=torch.float32, device=device)
        self._totals = torch.zeros(2, len(routes.names), dtype=torch.float32, device="cpu")
        self._shared: HostCopy | None = None

    def share(self) -> Job:
        """The job for the start of a sampled sync. It may change the routes before it yields."""
        if self._shared is not None:
            self._judge(self._shared.get())
        shared = self.counts.clone()
        self.counts.zero_()
        yield self._transport.all_reduce(shared)
        self._shared = HostCopy(shared)

    def _judge(self, counts: Tensor) -> None:
        starved, sampled = self._totals.add_(counts)
        is_due = sampled >= _FEWEST_VALUES
        self._routes.add_starved(set((is_due & (starved > _MOST_STARVED * sampled)).nonzero().flatten().tolist()))
        self._totals.mul_(~is_due)
