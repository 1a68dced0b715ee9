"""
Watches what the training loop does with each averaged gradient: uses it, clips it, or throws it away.

Error feedback sends later what it leaves out now. That is right only for as much of a gradient as the loop used.
"""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from ...averaging.bucket import ParameterSpec
from ...ddp.accumulation import AccumulationWatch
from ...runtime.batched import norms
from ...runtime.clock import HostCopy
from ...runtime.torch_internals import after_backward


# Steady clipping or scaling acts like a learning rate, so only a factor this far below the usual one counts.
_CLIPPED = 2
# Where no optimizer shows what the loop does, a gradient this many times the usual size is taken for a spike.
_SPIKE = 4
# Undoing a step exactly takes a copy of the residual. It is kept while discards are fewer steps apart than this.
_DISCARD_MEMORY = 32


class Habit(NamedTuple):
    """
    How the training loop has lately treated one parameter's gradient.

    Args:
        is_stepped: Whether an optimizer has stepped on it.
        usual_factor: What the loop multiplies it by before that. If not `is_stepped`, one over the total norm.
        discards: Rises when the loop throws it away, and falls otherwise.
    """

    is_stepped: bool = False
    usual_factor: float = 0.0
    discards: int = 0


class _Norms:
    """The norms of some gradients as they are now, over `scale`. They are read from the device only when asked for."""

    def __init__(self, specs: Iterable[ParameterSpec], scale: float | Tensor) -> None:
        gradients = {spec: spec.parameter.grad for spec in specs if spec.parameter.grad is not None}
        self._specs = list(gradients)
        self._copy = (
            HostCopy(norms([each.to_dense() for each in gradients.values()], 2) / scale) if gradients else None
        )
        self._values: dict[ParameterSpec, float] | None = None

    def __getitem__(self, spec: ParameterSpec) -> float:
        if self._values is None:
            self._values = dict(zip(self._specs, self._copy.get().tolist() if self._copy else ()))
        return self._values.get(spec, 0.0)


@dataclass
class _Open:
    """A gradient whose use is not yet settled, with its norm as DDP wrote it and as an optimizer found it."""

    delivered: _Norms
    applied: _Norms | None = None
    is_stepped: bool = False


class GradientUse:
    """
    Tells the residuals, before each backward pass, what share of the last gradients counts.

    Args:
        settle: Called with those shares.
    """

    def __init__(self, specs: Collection[ParameterSpec], settle: Callable[[dict[ParameterSpec, float]], None]) -> None:
        self._specs = {
            spec.parameter: spec for spec in specs if spec.size and not (spec.sparse or spec.parameter.is_complex())
        }
        self._settle = settle
        self._watches = [AccumulationWatch(parameter, self.before_backward) for parameter in self._specs]
        self.habits: dict[ParameterSpec, Habit] = {}
        self._open: dict[ParameterSpec, _Open] = {}
        # As last settled, for a rank that is slower than this one.
        self._shares: dict[ParameterSpec, float] = {}
        self._has_looked = True

    @property
    def undoable(self) -> list[ParameterSpec]:
        """Those that the loop throws away again and again, as a GAN does."""
        return [spec for spec, habit in self.habits.items() if habit.discards > _DISCARD_MEMORY]

    def after_sync(self, loss_scale: Callable[[], float], was_finite: Callable[[], bool]) -> None:
        """Notes the gradients once DDP has written them."""

        def note() -> None:
            self._shares, self._has_looked = {}, False
            # An overflow has changed no state.
            if was_finite():
                delivered = _Norms(self._specs.values(), loss_scale())
                self._open = {spec: _Open(delivered) for spec in self._specs.values()}

        after_backward(note)

    def before_step(self, optimizer: Optimizer, parameters: Iterable[Tensor]) -> None:
        entries = self._waiting(parameters)
        # A fused optimizer unscales by itself.
        scale = getattr(optimizer, "grad_scale", None)
        applied = _Norms(entries, 1.0 if scale is None else scale)
        for entry in entries.values():
            entry.applied = applied

    def after_step(self, optimizer: Optimizer, parameters: Iterable[Tensor]) -> None:
        # What a closure's backward has delivered within the step has no `applied`.
        for entry in self._waiting(parameters).values():
            entry.is_stepped = True

    def _waiting(self, parameters: Iterable[Tensor]) -> dict[ParameterSpec, _Open]:
        specs = (self._specs[parameter] for parameter in parameters if parameter in self._specs)
        return {spec: self._open[spec] for spec in specs if spec in self._open and not self._open[spec].is_stepped}

    def before_backward(self) -> None:
        if not self._has_looked:
            self._has_looked = True
            self._shares, habits = self._judge(keeps_gradients=True)
            self.habits.update(habits)
            self._open = {spec: entry for spec, entry in self._open.items() if spec not in self._shares}
            self._settle(self._shares)

    def for_checkpoint(self) -> tuple[dict[ParameterSpec, float], dict[ParameterSpec, Habit]]:
        """The shares and habits that a resumed run starts from, in which `.grad` is gone. Nothing changes."""
        shares, habits = self._judge(keeps_gradients=False)
        return {**self._shares, **shares}, {**self.habits, **habits}

    def load(self, habits: dict[Tensor, Habit], specs: Collection[ParameterSpec]) -> None:
        for spec in specs:
            for table in (self._open, self._shares, self.habits):
                table.pop(spec, None)
            if spec.parameter in habits:
                self.habits[spec] = habits[spec.parameter]

    def _judge(self, keeps_gradients: bool) -> tuple[dict[ParameterSpec, float], dict[ParameterSpec, Habit]]:
        entries, shares, habits = dict(self._open), {}, {}
        left = _Norms((spec for spec, entry in entries.items() if keeps_gradients and not entry.is_stepped), 1.0)
        # One tensor's norm swings too widely to tell a spike by.
        total = math.hypot(*(entry.delivered[spec] for spec, entry in entries.items()))
        for spec, entry in entries.items():
            habit, delivered = self.habits.get(spec, Habit()), entry.delivered[spec]
            if not 0 < delivered < math.inf:
                shares[spec] = 1.0
            elif entry.is_stepped and entry.applied is not None:
                shares[spec], habits[spec] = _after_use(habit, entry.applied[spec] / delivered, is_stepped=True)
            elif entry.is_stepped or not habit.is_stepped:
                shares[spec], habits[spec] = _after_use(habit, 1 / total, is_stepped=False)
            # A gradient that is still there is being accumulated, and is judged with the next.
            elif not left[spec] > 0:
                shares[spec], habits[spec] = _after_use(habit, 0.0, is_stepped=True)
        return shares, habits

    def close(self) -> None:
        for watch in self._watches:
            watch.remove()


def _after_use(habit: Habit, factor: float, is_stepped: bool) -> tuple[float, Habit]:
    """The share that counts of a gradient that was multiplied by `factor`, and the new habit."""
    # Until an optimizer shows otherwise, it is taken to use gradients as they are.
    usual = habit.usual_factor if habit.is_stepped == is_stepped else float(is_stepped)
    if not 0 < factor < math.inf:
        return 0.0, Habit(is_stepped, usual, min(habit.discards + _DISCARD_MEMORY, 3 * _DISCARD_MEMORY))
    slack = _CLIPPED if is_stepped else _SPIKE
    share = 1.0 if factor * slack >= usual else factor / usual
    return share, Habit(is_stepped, max(factor, usual / slack), max(habit.discards - 1, 0))
