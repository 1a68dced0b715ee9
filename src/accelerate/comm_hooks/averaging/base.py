"""What an averager is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ..config.schema import Options, SavedValues
from ..runtime.clock import Timestamp
from ..runtime.executor import Job
from ..runtime.stats import Stats
from ..runtime.transport import Transport
from .bucket import Bucket, ParameterSpec
from .codec_policy import CodecPolicy
from .hook_state import HookState
from .loop import LoopWatch


@dataclass(frozen=True)
class Context:
    """
    What an averager is built from.

    Args:
        group: The process group whose ranks are averaged. `transport` has the same ranks, maybe on a private group.
        options: The hook's options, with their defaults.
        wrapper: The value of `comm_wrapper`.
        skips_unused: Whether DDP ignores the result for a parameter that no rank's backward has reached.
        loss_scale: Gives the accelerator's, of which a checkpoint is kept free. Training must not depend on it.
    """

    group: dist.ProcessGroup
    transport: Transport
    device: torch.device
    stats: Stats
    options: Options
    wrapper: str
    specs: Mapping[Tensor, ParameterSpec]
    skips_unused: bool
    loop: LoopWatch
    policy: CodecPolicy
    loss_scale: Callable[[], float]


@dataclass
class GradientSync:
    """
    One backward pass of one model in which the ranks average their gradients.

    Args:
        in_join: Whether it runs under torch's `Join`, for uneven inputs.
        joined: Whether this rank has run out of inputs there, and only sends zeros.

    Attributes:
        start: When its first gradients were ready.
        waits: The start and end of each wait for gradients.
        is_plain: Whether its averager only all-reduces each bucket, as DDP does without a hook.
    """

    in_join: bool = False
    joined: bool = False
    start: Timestamp = field(init=False)
    waits: list[tuple[Timestamp, Timestamp]] = field(default_factory=list)
    end: Timestamp | None = None
    is_plain: bool = False
    taken_out: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def take_out(self, values: Tensor, earlier: Tensor, times: int = 1) -> None:
        """Subtracts `times` an earlier average from values in a bucket. It is added once to their new average."""
        self.taken_out.append((values.sub_(earlier, alpha=times), earlier))

    def add_back(self) -> None:
        while self.taken_out:
            values, earlier = self.taken_out.pop()
            values.add_(earlier)


class BucketListener(Protocol):
    def before_sending(self, bucket: Bucket, sync: GradientSync) -> None:
        """Called in the backward pass, on its thread. It may change the bucket's gradients."""

    def close(self) -> None:
        """Called when the hook is taken off, or its model is gone."""


class Stateful:
    """What a checkpoint asks of the object that averages a model. By default it has no state."""

    has_state = False

    def expect_saves(self, count: int) -> None:
        """Called when `count` other ranks are about to `save`."""
        return

    def save(self, parameters: list[Tensor]) -> SavedValues:
        """What a resumed run needs for `parameters`, under the names of `StateKey`s. One rank may ask alone."""
        return {}

    def load(self, state: HookState, parameters: list[Tensor]) -> list[str]:
        """Replaces the state of `parameters` with what fits of `state`. Returns a note on each thing that did not."""
        return []


class Averager(Stateful, ABC):
    """
    Averages one model's buckets. Every rank must start the same collectives in the same order, whatever its gradients
    hold. `begin`, `reduce` and `finish` may run on a worker thread, while backward goes on.
    """

    # The relative error of an average that the conformance suite holds a hook to, if its row names this class.
    average_error_bound: ClassVar[float]
    # Whether results are written only by `finish`.
    defers_results = False
    # Whether a CUDA graph may replay its work: the host then decides nothing from step to step.
    can_be_captured = False
    # Whether it leaves the way between the nodes to the backend's own all-reduce.
    uses_backend = False
    # A sentence for the start-up line, or nothing.
    remark = ""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.transport = context.transport
        self.stats = context.stats

    @property
    def stage(self) -> str:
        """In words, the part of a checkpoint's state that decides which collectives start. Ranks must agree on it."""
        return ""

    def before_sending(self, bucket: Bucket, sync: GradientSync) -> None:
        """As for any `BucketListener`."""
        return

    def begin(self, sync: GradientSync) -> Iterable[Job]:
        """Called before the first bucket is reduced."""
        return ()

    @abstractmethod
    def reduce(self, bucket: Bucket) -> Iterable[Job]:
        """The jobs that average a dense bucket of real numbers. If its row `scatters`, they honour `bounds`."""

    def reduce_exactly(self, buffer: Tensor) -> Job:
        """The job that averages a sparse or complex bucket."""
        yield self.transport.all_reduce(buffer.div_(self.transport.size))

    def finish(self) -> None:
        """Called once every job of the backward pass is over. State that depends on gradients changes only here."""
        return

    def reorder(self, spec: ParameterSpec, before: tuple[int, ...]) -> None:
        """Called between backward passes, when a parameter's memory order has changed from `before`."""
        return

    def close(self) -> None:
        """Frees any threads and process groups of its own."""
        return
