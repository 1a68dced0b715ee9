"""Waits inside the user's script for its first whole training step, and has the hooks compared on that."""

import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from torch.optim import Optimizer

from ...preparation.registry import process_registry
from ...runtime.optimizers import parameters_of
from .comparison import NOT_PREPARED, Comparison
from .recording import Recording
from .status import stop
from .variables import FOLDER_VARIABLE


# Loading a checkpoint may step an optimizer too, to make it create its state.
_MOST_STRAY_STEPS = 10


class Probe:
    """
    Records from its creation on, until the optimizers of every prepared model have stepped.

    Args:
        on_recorded: Called then, before the last step returns.
        on_unprepared: Called if the script keeps training something else.
    """

    def __init__(self, on_recorded: Callable[[Recording], None], on_unprepared: Callable[[], None]) -> None:
        self._on_recorded, self._on_unprepared = on_recorded, on_unprepared
        self._recording = Recording(self._scaler_step)
        self._steps = self._stray_steps = 0
        self._is_over = False

    def _scaler_step(self, step: Callable, *arguments: object, **keywords: object) -> object:
        """A `GradScaler` skips its first steps, whose gradients overflow. The recording then starts again."""
        before, result = self._steps, step(*arguments, **keywords)
        if self._steps == before:
            self._recording.clear()
        return result

    def after_step(self, optimizer: Optimizer) -> None:
        # A scaler calls a fused optimizer even on an overflow, and leaves the skipping to it.
        if self._is_over or getattr(optimizer, "found_inf", None):
            return
        self._steps += 1
        registry, events = process_registry(), self._recording.events
        if not (self._recording.has_backward and registry.owners(parameters_of(optimizer))):
            self._stray_steps += 1
            if self._stray_steps > _MOST_STRAY_STEPS:
                self._on_unprepared()
        elif optimizer not in events:
            events.append(optimizer)
            stepped = {p for event in events if isinstance(event, Optimizer) for p in parameters_of(event)}
            self._is_over = all(p in stepped or not p.requires_grad for h in registry.handles() for p in h.parameters)
        # A subclass's `step` that calls its parent's is reported twice.
        elif events[-1] is not optimizer:
            # The loop has come round, so no optimizer steps the other parameters.
            while not isinstance(events[-1], Optimizer):
                events.pop()
            self._is_over = True
        if self._is_over:
            self._recording.stop()
            self._on_recorded(self._recording)


@cache
def process_probe() -> Probe:
    folder = Path(os.environ[FOLDER_VARIABLE])
    return Probe(lambda recording: Comparison(recording, folder).run(), partial(stop, folder, refusal=NOT_PREPARED))
