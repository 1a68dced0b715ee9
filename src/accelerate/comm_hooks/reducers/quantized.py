"""The INT hooks: a block codec, averaged in two phases."""

from collections.abc import Collection, Iterable, Iterator

from ..clock import Readout
from ..codecs.base import Codec
from ..codecs.rotated import Int2Codec
from ..codecs.uniform import Int4Codec, Int8Codec
from ..executor import Job
from ..hook_state import HookState
from ..layout import SMALL_TENSOR, Bucket, Slot
from .base import Context, Exchange, Reducer
from .two_phase import TwoPhase


class _QuantizedReducer(Reducer):
    codec: Codec

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._two_phase = TwoPhase(context, exact_below=SMALL_TENSOR)

    def reduce(self, bucket: Bucket) -> Iterator[Job]:
        yield from self._two_phase.all_reduce(bucket, self.codec, self.finite)
        yield from self._two_phase.scatter(bucket, self.codec, self.finite)


class Int8Reducer(_QuantizedReducer):
    codec = Int8Codec()


class Int4Reducer(_QuantizedReducer):
    codec = Int4Codec()


class Int2Reducer(_QuantizedReducer):
    """Its only state is the count of finite steps, which picks the rotations."""

    _steps = 0
    _was_finite: Readout | None = None

    def _count_steps(self) -> int:
        if self._was_finite is not None:
            self._steps += bool(self._was_finite.get())
            self._was_finite = None
        return self._steps

    def begin(self, exchange: Exchange) -> Iterable[Job]:
        seed = self.context.options.get("random_seed", 0)
        self.codec = Int2Codec(seed, self._count_steps(), self.link.size + 1, self.context.device)
        self.finite = []
        return ()

    def finish(self) -> None:
        self._was_finite = Readout(self.all_finite())

    def save(self, state: HookState, slots: Collection[Slot]) -> None:
        state.steps = self._count_steps()

    def load(self, state: HookState, slots: Collection[Slot]) -> list[str]:
        self._steps, self._was_finite = state.steps, None
        return []
