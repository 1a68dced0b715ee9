"""Times real steps under each candidate, and hands every bucket to the one that the policy names."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

import torch
import torch.distributed as dist

from ..codecs.cast import EXACT
from ..codecs.quantized import Int4Codec
from ..codecs.transfer import to_device
from ..collectives.selection import make_collective
from ..config.table import AUTO_CANDIDATES, HOOKS, NO_HOOK
from ..runtime.clock import HostCopy, Timestamp
from ..runtime.executor import Job
from .auto_policy import AutoPolicy, Timing
from .base import Context, Exchange, Reducer
from .bucket import Bucket, ParameterSpec
from .codec import CodecReducer, make_reducer
from .hook_state import HookState


def _make_candidate(name: str, context: Context) -> Reducer:
    """`no` stays exact, and averages whole gradients as plain DDP does: on a fast link that may be best."""
    if name != NO_HOOK.name:
        return make_reducer(HOOKS[name], context)
    within_node = "flat" if context.options["within_node"] == "flat" else "exact"
    plain = CodecReducer(replace(context, options={"within_node": within_node}), EXACT)
    plain.for_whole = make_collective(context.transport, EXACT, context.stats.timing, "flat")
    return plain


class AutoReducer(Reducer):
    """
    Chooses among the stateless hooks. A step's timing is shared during the next step and acted on in the one after,
    so no step waits for it.
    """

    average_error_bound = Int4Codec.average_error_bound

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pin = context.options["pin"]
        self.has_state = not self._pin
        asked = ["int2"] if context.options["allow_int2"] else []
        allowed = [name for name in AUTO_CANDIDATES if not HOOKS[name].costs_loss or name in asked]
        self._candidates = [self._pin] if self._pin else allowed
        self._reducers: dict[str, Reducer] = {name: _make_candidate(name, context) for name in self._candidates}
        self.remark = self._reducers[self._candidates[-1]].remark
        self._restart()

    def _restart(self) -> None:
        self._policy = AutoPolicy(self._candidates)
        if self._pin:
            self._policy.settle(self._pin, 0.0)
        self._unshared: tuple[str, Exchange, Timestamp | None] | None = None
        self._shared: tuple[str, HostCopy] | None = None
        self._previous: Exchange | None = None
        self._report()

    def _report(self) -> None:
        self.stats.auto_bits = AUTO_CANDIDATES[self._policy.choice] if self._policy.choice else 0

    def begin(self, exchange: Exchange) -> Iterator[Job]:
        if self._shared is not None:
            (candidate, copy), self._shared = self._shared, None
            timing = Timing(candidate, *copy.get().tolist())
            if math.isfinite(timing.span) and self._policy.record(timing):
                self._announce()
            self._report()
        candidate, counts = self._policy.next_candidate()
        self._current = self._reducers[candidate]
        if self._unshared is not None:
            yield self._share(*self._unshared)
        timed = counts and not self._pin
        self._unshared = (candidate, exchange, self._previous.end if self._previous else None) if timed else None
        self._previous = exchange

    def _share(self, candidate: str, exchange: Exchange, earlier_end: Timestamp | None) -> Job:
        """Agrees on an exchange's timing: that of the rank that waited least."""
        seconds = [math.inf] * 3
        if not exchange.joined and exchange.end and exchange.last_bucket and earlier_end:
            seconds = [exchange.end.seconds_since(start) for start in (exchange.first_bucket, exchange.last_bucket)]
            seconds.append(exchange.first_bucket.seconds_since(earlier_end))
        shared = to_device(torch.tensor(seconds, dtype=torch.float32, device="cpu"), self.context.device)
        yield self.transport.all_reduce(shared, dist.ReduceOp.MIN)
        self._shared = (candidate, HostCopy(shared))

    def _announce(self) -> None:
        if self.transport.rank == 0:
            timings = ", ".join(f"{name} {1000 * step:.1f} ms" for name, step in self._policy.step_seconds().items())
            print(f"DDP communication hook: auto chose {self._policy.choice} (a step takes: {timings}).", flush=True)

    def reduce(self, bucket: Bucket) -> Iterable[Job]:
        return self._current.reduce(bucket)

    def save(self, state: HookState, specs: Mapping[ParameterSpec, float]) -> None:
        state.choice, state.wait_seconds = self._policy.choice, self._policy.wait

    def load(self, state: HookState, specs: Collection[ParameterSpec]) -> list[str]:
        self._restart()
        if self._pin or state.choice is None:
            return []
        if state.world_size != self.transport.size or state.choice not in self._candidates:
            return [f"`auto` chose {state.choice} for other ranks or options, so it searches again"]
        self._policy.settle(state.choice, state.wait_seconds)
        self._report()
        return []
