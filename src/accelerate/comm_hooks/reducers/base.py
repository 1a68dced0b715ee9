"""What a reducer is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..clock import Mark
from ..executor import Job
from ..hook_state import HookState
from ..layout import Bucket, Slot
from ..link import Link
from ..stats import Stats


@dataclass(frozen=True)
class Context:
    """
    Args:
        group: The group whose ranks are averaged. Collectives go through `link`, which has the same ranks.
    """

    group: Any
    link: Link
    device: torch.device
    stats: Stats
    options: Mapping[str, Any]
    wrapper: str


@dataclass
class Exchange:
    """
    One synchronised backward pass of one model.

    Args:
        joined: Whether this rank has run out of inputs, and only sends zeros.
    """

    joined: bool
    loss_scale: Callable[[], float]
    first_bucket: Mark
    last_bucket: Mark | None = None
    end: Mark | None = None


class Reducer(ABC):
    """Every rank must start the same collectives in the same order, whatever its gradients hold."""

    # Whether it honours `Slot.bounds`, leaving zeros in what other ranks own.
    scatters = True
    # Whether results are written only by `finish`.
    defers_results = False
    # Whether it needs `Bucket.unused`.
    tracks_unused = False
    # Whether it runs the quantized codecs' kernels.
    uses_kernels = False

    def __init__(self, context: Context) -> None:
        self.context = context
        self.link = context.link
        self.stats = context.stats
        # A reducer with state sets this to a list in `begin`, to gather flags on whether the results are finite.
        self.finite: list[torch.Tensor] | None = None

    def begin(self, exchange: Exchange) -> Iterable[Job]:
        """Called before the first bucket."""
        return ()

    @abstractmethod
    def reduce(self, bucket: Bucket) -> Iterable[Job]:
        """The jobs that average a dense bucket of real numbers."""

    def reduce_exactly(self, buffer: torch.Tensor) -> Job:
        """The job that averages a sparse or complex bucket."""
        yield self.link.all_reduce(buffer.div_(self.link.size))
        if self.finite is not None:
            self.finite.append((buffer.coalesce().values() if buffer.is_sparse else buffer).isfinite().all())

    def all_finite(self) -> torch.Tensor:
        flags = [flag.to(self.context.device) for flag in self.finite or ()]
        return torch.stack(flags).all() if flags else torch.ones((), dtype=torch.bool, device="cpu")

    def finish(self) -> None:
        """Called once every job of the exchange is over. This is the one place to change lasting state."""
        return

    def save(self, state: HookState, slots: Collection[Slot]) -> None:
        """Adds to `state` what a resumed run needs. One rank may call it alone."""
        return

    def load(self, state: HookState, slots: Collection[Slot]) -> list[str]:
        """Replaces the state of `slots` with what fits of `state`. Returns a note on each thing that did not."""
        return []

    def close(self) -> None:
        return
