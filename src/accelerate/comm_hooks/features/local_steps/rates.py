"""Scales learning rates for the length of an optimizer's step, so that schedulers and logs see the user's own."""

import math
from collections.abc import Callable
from functools import cache
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from ...runtime.optimizers import listen_to_steps


# That of four replicas. A larger one has not been measured.
_LARGEST_SCALE = 2.0


def default_scale(group: dict, replicas: int) -> float:
    """
    Adam and its like divide a gradient by its size, which is mostly noise. On one replica's batch, they therefore move
    less far along the signal, by the root of the number of replicas. SGD moves as far.
    """
    is_adaptive = "betas" in group or "eps" in group
    return min(math.sqrt(replicas), _LARGEST_SCALE) if is_adaptive else 1.0


class _RateScaler:
    def __init__(self, scale_of: Callable[[dict], float]) -> None:
        self._scale_of = scale_of
        # Each group, a key, the user's value and ours.
        self._changes: WeakKeyDictionary[Optimizer, list[tuple[dict, str, object, object]]] = WeakKeyDictionary()
        listen_to_steps(self)

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        # A subclass's `step` may call its parent's, and a step that raised has not been undone.
        self.after_step(optimizer, parameters)
        for group in optimizer.param_groups:
            if group.get("lr") is not None and (scale := self._scale_of(group)) != 1:
                # AdamW multiplies its decay by the rate.
                decay = {"weight_decay": 1 / scale} if group.get("decoupled_weight_decay") else {}
                for name, factor in {"lr": scale, **decay}.items():
                    own, group[name] = group[name], group[name] * factor
                    self._changes.setdefault(optimizer, []).append((group, name, own, group[name]))

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        for group, name, own, scaled in self._changes.pop(optimizer, ()):
            if group[name] is scaled:
                group[name] = own


@cache
def scale_rates(scale_of: Callable[[dict], float]) -> _RateScaler:
    """From the first call on, every optimizer's groups step at `scale_of(group)` times their rates."""
    return _RateScaler(scale_of)
