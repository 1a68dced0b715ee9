"""
Times training steps for the communication hook `auto`, and shares the timings among the ranks, so that all ranks
choose the same compression.
"""

import math
from collections.abc import Iterator

import torch
import torch.distributed as dist

from ...averaging.base import GradientSync
from ...codecs.transfer import to_device
from ...config.schema import Options
from ...config.table import HOOKS
from ...runtime.clock import HostCopy, Timestamp
from ...runtime.executor import Job
from ...runtime.stats import Stats
from ...runtime.transport import Peers
from .candidates import AUTO_BITS, CANDIDATES
from .optimizers import FINE_HOOKS, OptimizerWatch
from .policy import AutoPolicy, Timing


class AutoTuner:
    """
    Selects which candidate hook, such as `bf16` or `int8`, the hook `auto` uses in each backward pass that averages
    gradients. It times these passes, and gives the timings to `AutoPolicy`, which makes the choice.

    The timing of step `n` is all-reduced during step `n + 1`, and given to the policy at the start of step `n + 2`. No
    step therefore has to wait for that all-reduce.

    Attributes:
        candidates: The hooks that may be selected, least compressing first.
        current: The hook for the backward pass that is in progress.
    """

    def __init__(self, options: Options, transport: Peers, stats: Stats, device: torch.device) -> None:
        self._transport = transport
        self._stats = stats
        self._device = device
        self._pin = options["pin"]
        asked = ["int2"] if options["allow_int2"] else []
        allowed = [name for name in CANDIDATES if not HOOKS[name].costs_loss or name in asked]
        self.candidates: list[str] = [self._pin] if self._pin else allowed
        self.current = self.candidates[0]
        self._optimizers = OptimizerWatch()
        self.restart()

    def restart(self, choice: str | None = None, wait: float = 0.0) -> None:
        """
        Discards all step timings, and starts `auto`'s search for the best communication hook anew. If `choice` is
        given, or the option `pin` names a hook, that hook is used without a search.

        `wait` is how many seconds a step waited for communication under `choice`, at the time it was chosen.
        """
        self.policy = AutoPolicy(self.candidates)
        if choice := choice or self._pin:
            self.policy.settle(choice, wait)
        self._unshared: tuple[str, GradientSync, Timestamp | None] | None = None
        self._shared: tuple[str, HostCopy] | None = None
        self._previous: GradientSync | None = None
        self._report()

    def _report(self) -> None:
        """
        Sets the figure `auto_bits` of `comm_stats` to the bits per gradient element of the hook that `auto` has
        chosen, or to 0 while `auto` is still trying hooks.
        """
        self._stats.extra_figures[AUTO_BITS] = CANDIDATES[self.policy.choice] if self.policy.choice else 0

    def begin(self, sync: GradientSync) -> Iterator[Job]:
        """
        Sets `self.current` to the hook that `auto` uses in the backward pass that `sync` describes. Yields at most one
        job (a generator of collectives), which all-reduces the previous pass's timing when the caller runs it.

        Every rank calls this method at the first bucket of each pass. No job is yielded if the previous pass was not
        timed. This is a generator, so nothing happens until the caller iterates over it.
        """
        if self._shared is not None:
            (candidate, copy), self._shared = self._shared, None
            span, wait, rest, all_tolerate_noise = copy.get().tolist()
            if not all_tolerate_noise and self.candidates[-1] not in FINE_HOOKS:
                self.candidates = [name for name in self.candidates if name in FINE_HOOKS]
                self.restart(self.policy.choice if self.policy.choice in FINE_HOOKS else None, self.policy.wait)
            elif math.isfinite(span) and self.policy.record(Timing(candidate, span, wait, rest)):
                self._announce()
            self._report()
        self.current, counts = self.policy.next_candidate()
        if self._unshared is not None:
            yield self._share(*self._unshared)
        timed = counts and not self._pin
        self._unshared = (self.current, sync, self._previous.end if self._previous else None) if timed else None
        self._previous = sync

    def _share(self, candidate: str, sync: GradientSync, earlier_end: Timestamp | None) -> Job:
        """
        Returns a job (a generator of collectives) that all-reduces the timing of a finished backward pass for the hook
        `auto`. The job keeps the result for `begin` to read in the next pass.

        Each time becomes its minimum over the ranks. The same all-reduce finds out whether the optimizers of all ranks
        are known to train well on gradients of fewer than 8 bits. An optimizer may step on only one rank, so no rank
        may act on what it alone has seen.

        Args:
            candidate: The hook that the pass used.
            sync: The record of the pass, with its timestamps.
            earlier_end: When the pass before that one ended, or `None` if there was none.
        """
        # A rank that has no timing sends infinity, which never wins the minimum.
        seconds = [math.inf] * 3
        if not sync.joined and sync.end and earlier_end:
            wait = sum(end.seconds_since(start) for start, end in sync.waits)
            seconds = [sync.end.seconds_since(sync.start), wait, sync.start.seconds_since(earlier_end)]
        own = [*seconds, self._optimizers.tolerate_noise]
        shared = to_device(torch.tensor(own, dtype=torch.float32, device="cpu"), self._device)
        yield self._transport.all_reduce(shared, dist.ReduceOp.MIN)
        self._shared = (candidate, HostCopy(shared))

    def _announce(self) -> None:
        if self._transport.rank == 0:
            timings = ", ".join(f"{name} {1000 * step:.1f} ms" for name, step in self.policy.step_seconds().items())
            print(f"DDP communication hook: auto chose {self.policy.choice} (a step takes: {timings}).", flush=True)


def is_searching(stats: Stats) -> bool:
    """
    Returns whether the model that `stats` measures uses the hook `auto`, and `auto` is still timing other hooks to
    choose one.
    """
    return stats.extra_figures.get(AUTO_BITS) == 0
