"""Defines `Averager`, the interface of a built-in hook under DDP, and the objects that an averager is given."""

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
from .gradient_use import GradientUseTracker
from .hook_state import HookState


@dataclass(frozen=True)
class Context:
    """
    Everything that an `Averager`, the algorithm of a built-in hook, needs to know about its model and the ranks. The
    averager's constructor receives this object.

    Args:
        group: The process group over which gradients are averaged.
        transport: Sends tensors between the ranks of `group`, and counts the bytes. On gloo it uses a separate process
            group of the same ranks.
        stats: Collects the model's statistics.
        options: The hook's `comm_state_option`, with the defaults filled in.
        wrapper: The setting `comm_wrapper`: "no", "fp16" or "bf16".
        specs: A description of each parameter whose gradient is averaged.
        skips_unused: Whether DDP ignores the hook's result for a parameter that no rank has used in the backward pass.
        gradient_use: Tells whether the training loop has stepped on, kept or cleared the last averaged gradients.
        policy: Lists the tensors that need a more precise codec than the hook's.
        loss_scale: Returns the accelerator's current loss scale. Use it only to convert state to and from a
            checkpoint, which holds unscaled values. Training must not depend on it.
    """

    group: dist.ProcessGroup
    transport: Transport
    device: torch.device
    stats: Stats
    options: Options
    wrapper: str
    specs: Mapping[Tensor, ParameterSpec]
    skips_unused: bool
    gradient_use: GradientUseTracker
    policy: CodecPolicy
    loss_scale: Callable[[], float]


@dataclass
class GradientSync:
    """
    The record of one sync, which is one backward pass of one model in which the ranks average their gradients.

    Args:
        in_join: Whether the pass runs under torch's `Join`, which lets the ranks have different numbers of batches.
        joined: Whether this rank has run out of batches under `Join`, and so contributes only zeros.

    Attributes:
        start: When the first bucket of gradients was ready.
        waits: The start and the end of each interval in which training waited for the averages.
        end: When all averages were complete, or `None` until then.
        is_plain: Whether the hook just all-reduces each bucket in this pass, as DDP does without a hook.
        taken_out: The pairs of a bucket's values and an earlier average that `take_out` has recorded for `add_back`.
    """

    in_join: bool = False
    joined: bool = False
    start: Timestamp = field(init=False)
    waits: list[tuple[Timestamp, Timestamp]] = field(default_factory=list)
    end: Timestamp | None = None
    is_plain: bool = False
    taken_out: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def take_out(self, values: Tensor, earlier: Tensor, times: int = 1) -> None:
        """
        Subtracts `times * earlier` from `values` in place, before the values are sent. `add_back` later adds `earlier`
        once.

        With gradient accumulation, a bucket holds an earlier average plus a new gradient. Taking the earlier average
        out keeps a lossy codec from rounding it again.

        Args:
            values: A view of a part of a bucket.
            earlier: The average from an earlier backward pass.
            times: How many times `values` contain `earlier`. That is the world size if this rank alone holds the
                earlier average, and has multiplied it to make up for the other ranks' zeros.
        """
        self.taken_out.append((values.sub_(earlier, alpha=times), earlier))

    def add_back(self) -> None:
        """
        Adds each earlier average, which `take_out` has subtracted from a bucket before sending, back to the same part
        of that bucket, in place. Call it once all buckets are averaged.

        Under gradient accumulation, the bucket then holds the earlier average plus the average of the new gradients.
        """
        while self.taken_out:
            values, earlier = self.taken_out.pop()
            values.add_(earlier)


class BucketListener(Protocol):
    """An object that is shown DDP's buckets of gradients before they are averaged, and may change them."""

    def before_sending(self, bucket: Bucket, sync: GradientSync) -> None:
        """
        Called before a bucket is averaged, on the thread of the backward pass. The listener may change the bucket's
        gradients. `sync` is the record of this backward pass.

        In a pass that compresses nothing, only the first and the last bucket may be shown.
        """

    def close(self) -> None:
        """Called when the hook is taken off the model, or when the model is garbage-collected."""


class Stateful:
    """
    The methods through which a checkpoint saves and loads a hook's state. The defaults suit a hook that has no state.
    """

    has_state = False

    def expect_saves(self, count: int) -> None:
        """
        Called when `count` other ranks are about to call `save`, and so may ask this rank for its part of the state.
        The default does nothing.
        """
        return

    def save(self, parameters: list[Tensor]) -> SavedValues:
        """
        Returns the state that a resumed run needs for `parameters`, keyed by the names of the entries that the hook
        declares as saved (its `StateKey`s). The default returns an empty dictionary.

        One rank may call this method alone, so it must not start a collective.
        """
        return {}

    def load(self, state: HookState, parameters: list[Tensor]) -> list[str]:
        """
        Replaces the hook's state for `parameters` with the saved `state`, as far as the saved state fits this run.

        Returns one message for the user about each part that did not fit. The default, for a hook without state, loads
        nothing and returns an empty list.
        """
        return []


class Averager(Stateful, ABC):
    """
    The algorithm of a built-in hook: averages the buckets of gradients of one DDP model over the ranks.

    In each backward pass that averages gradients, `begin` is called once, then `reduce` for each bucket, and then
    `finish`. `begin` and `reduce` return jobs, which are generators that yield each collective that they start. The
    caller runs the jobs. All three methods may run on a worker thread while the backward pass goes on.

    Every rank must start the same collectives in the same order, whatever values its gradients have. In a pass for
    which the averager sets `GradientSync.is_plain`, the caller may all-reduce buckets itself, without `reduce`. Sparse
    and complex buckets go to `reduce_exactly`.
    """

    # The relative error that an average may have. The conformance tests check this bound for each hook whose
    # `implementation` is this class.
    average_error_bound: ClassVar[float]
    # Whether the averages reach the buckets only in `finish`. If so, DDP gets no bucket back before then.
    defers_results = False
    # Whether the averager can be captured in a CUDA graph. For that, its Python code must do the same in every step.
    can_be_captured = False
    # Whether the averager uses the backend's own all-reduce even on several machines. The start-up line says so.
    uses_backend = False
    # A sentence to add to the start-up line, such as which kernels run. It may be empty.
    startup_note = ""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.transport = context.transport
        self.stats = context.stats

    @property
    def state_summary(self) -> str:
        """
        A short text on the part of the hook's state that decides which collectives start, such as "has chosen int4".
        The default is empty.

        The ranks compare this text in the first backward pass, to catch ranks that have loaded different checkpoints.
        """
        return ""

    def before_sending(self, bucket: Bucket, sync: GradientSync) -> None:
        """
        Called for a bucket before `reduce`, on the thread of the backward pass. A subclass may change the bucket's
        gradients here. `sync` is the record of this backward pass. The default does nothing.
        """
        return

    def begin(self, sync: GradientSync) -> Iterable[Job]:
        """
        Returns any jobs (generators of collectives) to start ahead of the first bucket of this backward pass. `sync`
        is the record of this pass. The default returns no jobs.
        """
        return ()

    @abstractmethod
    def reduce(self, bucket: Bucket) -> Iterable[Job]:
        """
        Returns the jobs (generators of collectives) that replace `bucket.buffer` with its average over the ranks.

        The bucket is dense and holds real numbers. If the hook declares `supports_reduce_scatter`, a parameter whose
        `ParameterSpec.bounds` are set is reduce-scattered: each rank gets only its own slice of that average.
        """

    def reduce_exactly(self, buffer: Tensor) -> Job:
        """
        Returns a job (a generator of collectives) that averages `buffer` over the ranks, in place, with one
        uncompressed all-reduce. Sparse and complex buckets go this way.
        """
        yield self.transport.all_reduce(buffer.div_(self.transport.size))

    def finish(self) -> None:
        """
        Called once all collectives of the backward pass have finished.

        A subclass may change state that depends on the gradients only in this method. The default does nothing.
        """
        return

    def reorder(self, spec: ParameterSpec, before: tuple[int, ...]) -> None:
        """
        Called before a backward pass averages anything, if the memory layout of the parameter that `spec` describes
        has changed, such as to `channels_last`. The default does nothing.

        An averager that keeps state in the parameter's memory order must rearrange that state. `before` is the old
        order of the dimensions, and `spec.order` is the new order.
        """
        return

    def close(self) -> None:
        """Frees any threads and process groups that the averager has opened. The default does nothing."""
        return
