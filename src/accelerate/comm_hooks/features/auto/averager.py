"""The averager of `auto`, which hands every bucket to the candidate that the tuner names."""

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from ...averaging.base import Averager, Context, GradientSync
from ...averaging.bucket import Bucket
from ...averaging.codec import CodecAverager, make_averager
from ...averaging.hook_state import HookState
from ...codecs.cast import EXACT
from ...collectives.selection import make_collective
from ...config.engine_options import unrounded
from ...config.schema import SavedValues
from ...config.table import HOOKS, NO_HOOK
from ...runtime.executor import Job
from ..quantization.codecs import Int4Codec
from .tuner import AutoTuner


def _make_candidate(name: str, context: Context) -> Averager:
    """`no` stays exact, and averages whole gradients as plain DDP does: on a fast link that may be best."""
    if name != NO_HOOK.name:
        return make_averager(HOOKS[name], context)
    within_node = unrounded(context.options["within_node"])
    plain = CodecAverager(replace(context, options={"within_node": within_node}), EXACT)
    plain.for_whole = make_collective(context.transport, EXACT, context.stats.timing, "flat")
    return plain


class AutoAverager(Averager):
    """Chooses among the stateless hooks."""

    average_error_bound = Int4Codec.average_error_bound

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tuner = AutoTuner(context.options, self.transport, self.stats, context.device)
        self.has_state = not context.options["pin"]
        self._averagers = {name: _make_candidate(name, context) for name in self._tuner.candidates}
        self.remark = self._averagers[self._tuner.candidates[-1]].remark

    @property
    def stage(self) -> str:
        return f"has chosen {choice}" if (choice := self._tuner.policy.choice) else "has not chosen yet"

    def before_sending(self, bucket: Bucket, sync: GradientSync) -> None:
        if bucket.is_first:
            self._first_jobs = list(self._tuner.begin(sync))
            sync.is_plain = self._tuner.current == NO_HOOK.name

    def begin(self, sync: GradientSync) -> Iterable[Job]:
        return self._first_jobs

    def reduce(self, bucket: Bucket) -> Iterable[Job]:
        return self._averagers[self._tuner.current].reduce(bucket)

    def save(self, parameters: list[Tensor]) -> SavedValues:
        return {"choice": self._tuner.policy.choice, "wait_seconds": self._tuner.policy.wait}

    def load(self, state: HookState, parameters: list[Tensor]) -> list[str]:
        self._tuner.restart()
        if not self.has_state or (choice := state.values["choice"]) is None:
            return []
        if state.world_size != self.transport.size or choice not in self._tuner.candidates:
            return [f"`auto` chose {choice} for other ranks or options, so it searches again"]
        self._tuner.restart(choice, state.values["wait_seconds"])
        return []
