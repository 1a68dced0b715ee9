"""The reducer of `auto`, which hands every bucket to the candidate that the tuner names."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from ..codecs.cast import EXACT
from ..codecs.quantized import Int4Codec
from ..collectives.selection import make_collective
from ..config.table import HOOKS, NO_HOOK
from ..runtime.executor import Job
from .auto_tuner import AutoTuner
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
    """Chooses among the stateless hooks."""

    average_error_bound = Int4Codec.average_error_bound

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tuner = AutoTuner(context.options, self.transport, self.stats, context.device)
        self.has_state = not context.options["pin"]
        self._reducers = {name: _make_candidate(name, context) for name in self._tuner.candidates}
        self.remark = self._reducers[self._tuner.candidates[-1]].remark

    def begin(self, exchange: Exchange) -> Iterator[Job]:
        return self._tuner.begin(exchange)

    def reduce(self, bucket: Bucket) -> Iterable[Job]:
        return self._reducers[self._tuner.current].reduce(bucket)

    def save(self, state: HookState, specs: Mapping[ParameterSpec, float]) -> None:
        state.choice, state.wait_seconds = self._tuner.policy.choice, self._tuner.policy.wait

    def load(self, state: HookState, specs: Collection[ParameterSpec]) -> list[str]:
        self._tuner.restart()
        if not self.has_state or state.choice is None:
            return []
        if state.world_size != self.transport.size or state.choice not in self._tuner.candidates:
            return [f"`auto` chose {state.choice} for other ranks or options, so it searches again"]
        self._tuner.restart(state.choice, state.wait_seconds)
        return []
