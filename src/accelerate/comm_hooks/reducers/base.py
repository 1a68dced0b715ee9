"""What a reducer is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import torch
import torch.distributed as dist

from ..config.table import Options
from ..runtime.clock import Timestamp
from ..runtime.executor import Job
from ..runtime.transport import Transport
from ..stats import Stats
from .bucket import Bucket, ParameterSpec
from .hook_state import HookState


@dataclass(frozen=True)
class Context:
    """
    What a reducer is built from.

    Args:
        group: The process group whose ranks are averaged. `transport` has the same ranks, maybe on a private group.
        options: The hook's options, with their defaults.
        wrapper: The value of `comm_wrapper`.
    """

    group: dist.ProcessGroup
    transport: Transport
    device: torch.device
    stats: Stats
    options: Options
    wrapper: str


@dataclass
class Exchange:
    """
    One synchronised backward pass of one model.

    Args:
        start: When its first gradients were ready.
        joined: Whether this rank has run out of inputs, and only sends zeros.
        undoable: Parameters whose gradient the loop may well throw away.
        waits: The start and end of each wait for gradients.
    """

    start: Timestamp
    joined: bool = False
    loss_scale: Callable[[], float] = field(default=lambda: 1.0)
    undoable: Collection[ParameterSpec] = ()
    waits: list[tuple[Timestamp, Timestamp]] = field(default_factory=list)
    end: Timestamp | None = None


class Reducer(ABC):
    """
    Averages one model's buckets. Every rank must start the same collectives in the same order, whatever its gradients
    hold.
    """

    # The relative error of an average that the conformance suite holds a hook to, if its row names this class.
    average_error_bound: ClassVar[float]
    # Whether it honours `ParameterSpec.bounds`, leaving zeros in what other ranks own.
    scatters = True
    # Whether results are written only by `finish`.
    defers_results = False
    # Whether it needs `Bucket.unused`.
    tracks_unused = False
    # Whether it keeps state that a checkpoint must hold.
    has_state = False
    # Whether it adds what it has left out to later gradients, and so needs to `settle` what the loop did with them.
    feeds_back = False
    # A sentence for the start-up line, or nothing.
    remark = ""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.transport = context.transport
        self.stats = context.stats
        # A reducer with state sets this to a list in `begin`, to gather values that are finite if the results are.
        self.finite: list[torch.Tensor] | None = None
        # Whether the last `finish` changed the state.
        self.has_committed = False

    def begin(self, exchange: Exchange) -> Iterable[Job]:
        """Called before the first bucket."""
        return ()

    @abstractmethod
    def reduce(self, bucket: Bucket) -> Iterable[Job]:
        """The jobs that average a dense bucket of real numbers."""

    def reduce_exactly(self, buffer: torch.Tensor) -> Job:
        """The job that averages a sparse or complex bucket."""
        yield self.transport.all_reduce(buffer.div_(self.transport.size))
        if self.finite is not None:
            values = buffer.coalesce().values() if buffer.is_sparse else buffer
            self.finite.append(torch.where(values.isfinite().all(), 0.0, torch.nan).view(1))

    def all_finite(self) -> torch.Tensor:
        """Whether every value in `finite` is."""
        device = self.context.device
        return (
            torch.cat([values.to(device) for values in self.finite or [torch.zeros(1, device=device)]])
            .isfinite()
            .all()
        )

    def finish(self) -> None:
        """Called once every job of the exchange is over. State that depends on gradients changes only here."""
        return

    def settle(self, shares: Mapping[ParameterSpec, float]) -> None:
        """Called between exchanges, with the share of each parameter's last gradient that the loop used."""
        return

    def reorder(self, spec: ParameterSpec, before: tuple[int, ...]) -> None:
        """Called between exchanges, when a parameter's memory order has changed from `before`."""
        return

    def expect_saves(self, count: int) -> None:
        """Called when `count` other ranks are about to `save`."""
        return

    def save(self, state: HookState, specs: Mapping[ParameterSpec, float]) -> None:
        """Adds to `state` what a resumed run needs. One rank may call it alone. `specs` is as for `settle`."""
        return

    def load(self, state: HookState, specs: Collection[ParameterSpec]) -> list[str]:
        """Replaces the state of `specs` with what fits of `state`. Returns a note on each thing that did not."""
        return []

    def close(self) -> None:
        """Frees any threads and process groups of its own."""
        return
