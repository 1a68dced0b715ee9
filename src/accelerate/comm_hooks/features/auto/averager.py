"""Averages gradients for the hook `auto`, by passing each bucket to the candidate hook that `AutoTuner` selects."""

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
    """
    Returns the object that averages gradient buckets as the hook `name` does, for the hook `auto` to try. `context`
    holds the process group, the device and the user's options.

    The candidate `no` never compresses, even if the option `within_node` asks for compression inside a machine. For
    unsharded gradients it uses one all-reduce over all ranks, as plain DDP does, because that may be the fastest
    choice on a fast network.
    """
    if name != NO_HOOK.name:
        return make_averager(HOOKS[name], context)
    within_node = unrounded(context.options["within_node"])
    plain = CodecAverager(replace(context, options={"within_node": within_node}), EXACT)
    plain.for_whole = make_collective(context.transport, EXACT, context.stats.timing, "flat")
    return plain


class AutoAverager(Averager):
    """
    Implements the communication hook `auto`. It averages the gradients of each backward pass with one of several
    candidate hooks, such as `bf16` or `int8`. `AutoTuner` times the candidates in turn, and then chooses one.

    The candidates keep no state between steps, so `auto` can switch among them freely. A checkpoint holds only the
    chosen hook, and how long a step waited for communication under that hook. A resumed run searches again if the
    number of ranks has changed, or if the saved choice is no longer a candidate. A checkpoint that is loaded after the
    first backward pass leaves the choice as it is.
    """

    average_error_bound = Int4Codec.average_error_bound
    _has_begun = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tuner = AutoTuner(context.options, self.transport, self.stats, context.device)
        self.has_state = not context.options["pin"]
        self._averagers = {name: _make_candidate(name, context) for name in self._tuner.candidates}
        self.startup_note = self._averagers[self._tuner.candidates[-1]].startup_note

    @property
    def state_summary(self) -> str:
        # The wait decides in which step the next search starts, so the ranks must agree on the wait too.
        policy = self._tuner.policy
        return f"has chosen {policy.choice}, at a wait of {policy.wait} s" if policy.choice else "has not chosen yet"

    def before_sending(self, bucket: Bucket, sync: GradientSync) -> None:
        if bucket.is_first:
            self._has_begun = True
            self._first_jobs = list(self._tuner.begin(sync))
            sync.is_plain = self._tuner.current == NO_HOOK.name

    def begin(self, sync: GradientSync) -> Iterable[Job]:
        return self._first_jobs

    def reduce(self, bucket: Bucket) -> Iterable[Job]:
        return self._averagers[self._tuner.current].reduce(bucket)

    def save(self, parameters: list[Tensor]) -> SavedValues:
        return {"choice": self._tuner.policy.choice, "wait_seconds": self._tuner.policy.wait}

    def load(self, state: HookState, parameters: list[Tensor]) -> list[str]:
        # The ranks compare their states only in the first pass. Later, a load on one rank alone would change that
        # rank's collectives. Besides, this run's own timings say more about its link than a checkpoint does.
        if self._has_begun:
            return []
        self._tuner.restart()
        if not self.has_state or (choice := state.values["choice"]) is None:
            return []
        if state.world_size != self.transport.size or choice not in self._tuner.candidates:
            return [f"`auto` chose {choice} for other ranks or options, so it searches again"]
        self._tuner.restart(choice, state.values["wait_seconds"])
        return []
