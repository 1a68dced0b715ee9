"""Takes back what error feedback kept of a gradient that the training loop then cleared without a step."""

from collections.abc import Collection, Iterable, Mapping

from torch import Tensor

from ...averaging.bucket import ParameterSpec
from ...averaging.loop import LoopWatch
from .residuals import Residuals


# Undoing a sync exactly takes a copy of the residual. It is kept while discards are fewer steps apart than this.
_MEMORY = 32


class Discards:
    """Tells `residuals`, before each backward pass, which of the last gradients count."""

    def __init__(self, loop: LoopWatch, residuals: Residuals) -> None:
        self._loop, self._residuals = loop, residuals
        # Rises when the loop discards a parameter's gradient, and falls when it uses one.
        self._counts: dict[ParameterSpec, int] = {}
        # Those whose residual has changed since they were last judged.
        self._open: set[ParameterSpec] = set()
        # The last judgement, for a rank that saves while it is slower than this one.
        self._shares: dict[ParameterSpec, float] = {}
        loop.observers.append(self._settle)

    @property
    def undoable(self) -> list[ParameterSpec]:
        """Those that the loop discards again and again, as a GAN does."""
        return [spec for spec, count in self._counts.items() if count > _MEMORY]

    def after_sync(self, changed: Iterable[ParameterSpec]) -> None:
        self._shares = {}
        self._open.update(changed)

    def _judge(self, specs: Iterable[ParameterSpec]) -> tuple[dict[ParameterSpec, float], dict[ParameterSpec, int]]:
        """For each, 1 if it was used and else 0, and its new count. With no optimizer to tell, all are used."""
        discarded = self._loop.unstepped & self._loop.ever_stepped
        shares = {spec: float(spec not in discarded) for spec in specs}
        changed = {spec: self._counts.get(spec, 0) + (-1 if share else _MEMORY) for spec, share in shares.items()}
        return shares, {**self._counts, **{spec: min(max(count, 0), 3 * _MEMORY) for spec, count in changed.items()}}

    def _settle(self, kept: list[ParameterSpec]) -> None:
        # A gradient that is still there is being accumulated, and is judged with the next.
        self._shares, self._counts = self._judge(self._open.difference(kept))
        self._open.intersection_update(kept)
        self._residuals.settle(self._shares)

    def for_checkpoint(
        self, specs: Collection[ParameterSpec]
    ) -> tuple[dict[ParameterSpec, float], dict[Tensor, list]]:
        """The shares and the `habits` that a resumed run starts from, in which `.grad` is gone. Nothing changes."""
        shares, counts = self._judge(self._open)
        habits = {
            spec.parameter: [True, 1.0, counts.get(spec, 0)] for spec in specs if spec in self._loop.ever_stepped
        }
        return {spec: shares.get(spec, self._shares.get(spec, 1.0)) for spec in specs}, habits

    def load(self, habits: Mapping[Tensor, list], specs: Collection[ParameterSpec]) -> None:
        for spec in specs:
            is_stepped, _, self._counts[spec] = habits.get(spec.parameter, (False, 1.0, 0))
            (self._loop.ever_stepped.add if is_stepped else self._loop.ever_stepped.discard)(spec)
            self._open.discard(spec)
            self._shares.pop(spec, None)
