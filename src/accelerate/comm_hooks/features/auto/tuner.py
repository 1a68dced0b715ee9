"""Times real steps under each of `auto`'s candidates, and tells the policy what all ranks have agreed on."""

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
    Names the hook for each sync. A step's timing is shared during the next step and acted on in the one after, so
    no step waits for it.

    Attributes:
        candidates: The hooks that it may name, most exact first.
        current: The one for the sync that has begun.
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
        """Forgets all timings. With `choice`, goes on as if a search had just ended there."""
        self.policy = AutoPolicy(self.candidates)
        if choice := choice or self._pin:
            self.policy.settle(choice, wait)
        self._unshared: tuple[str, GradientSync, Timestamp | None] | None = None
        self._shared: tuple[str, HostCopy] | None = None
        self._previous: GradientSync | None = None
        self._report()

    def _report(self) -> None:
        self._stats.extra_figures[AUTO_BITS] = CANDIDATES[self.policy.choice] if self.policy.choice else 0

    def begin(self, sync: GradientSync) -> Iterator[Job]:
        """The job that shares the last timing, if there is one. `current` is set once this has been iterated."""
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
        Agrees on a sync's timing, which is that of the rank that waited least, and on whether the optimizers of all
        ranks tolerate noise. One rank alone may step an optimizer, so no rank may act on what only it has seen.
        """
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
    """Whether the model that `stats` measures runs `auto`, and `auto` has not chosen a hook yet."""
    return stats.extra_figures.get(AUTO_BITS) == 0
