"""
Runs inside the user's script for `comm-bench`. It decides when one whole training step has been recorded, and then
starts to time replays of that step under each communication hook.
"""

import os
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from torch.optim import Optimizer

from ...preparation.registry import process_registry
from ...runtime.optimizers import parameters_of
from .comparison import NOT_PREPARED, Comparison
from .recording import Recording
from .status import report_and_wait_for_kill
from .variables import FOLDER_VARIABLE


# A step is unrelated if no backward pass came before it, or if its optimizer holds no parameter of a prepared model. A
# few are tolerated, because loading a checkpoint may step an optimizer to make it create its state.
_MAX_UNRELATED_STEPS = 10


class Probe:
    """
    Records a script's forward passes, backward passes and optimizer steps, so that `comm-bench` can replay them.
    Recording starts when this object is created, and ends when one whole training step is complete.

    The step is complete when every trainable parameter of the models from `Accelerator.prepare` has been stepped by an
    optimizer. It is also complete when the training loop comes round to an optimizer that has stepped already. The
    caller must call `after_step` after every optimizer step.

    Args:
        on_recorded: Called with the recording when the step is complete, from inside the last `optimizer.step()`.
        on_unprepared: Called if more than 10 optimizer steps train no prepared model.
    """

    def __init__(self, on_recorded: Callable[[Recording], None], on_unprepared: Callable[[], None]) -> None:
        self._on_recorded, self._on_unprepared = on_recorded, on_unprepared
        self._recording = Recording(self._scaler_step)
        self._steps = self._unrelated_steps = 0
        self._is_recorded = False

    def _scaler_step(self, step: Callable, *arguments: object, **keywords: object) -> object:
        """
        Runs `step`, the original `GradScaler.step`, and returns its result. If the scaler skipped the optimizer's
        step, discards the forward and backward passes that `comm-bench` has recorded so far.

        A scaler often skips its first steps because their gradients overflow. The next iteration is then recorded
        instead.
        """
        steps_before = self._steps
        result = step(*arguments, **keywords)
        if self._steps == steps_before:
            self._recording.clear()
        return result

    def after_step(self, optimizer: Optimizer) -> None:
        """
        Adds a step of `optimizer` to `comm-bench`'s recording of one training step. If the training step is now
        complete, stops recording and passes the recording to the constructor's callback `on_recorded`.

        A step is ignored if a `GradScaler` skips it, if it trains no model from `Accelerator.prepare`, or if the
        recording is complete already.
        """
        # A `GradScaler` calls a fused optimizer even after an overflow, and sets `found_inf` to make it skip the step.
        if self._is_recorded or getattr(optimizer, "found_inf", None):
            return
        self._steps += 1
        registry, events = process_registry(), self._recording.events
        if not (self._recording.has_backward and registry.owners(parameters_of(optimizer))):
            self._unrelated_steps += 1
            if self._unrelated_steps > _MAX_UNRELATED_STEPS:
                self._on_unprepared()
        elif optimizer not in events:
            events.append(optimizer)
            stepped = {p for event in events if isinstance(event, Optimizer) for p in parameters_of(event)}
            self._is_recorded = all(
                parameter in stepped or not parameter.requires_grad
                for handle in registry.handles()
                for parameter in handle.parameters
            )
        # The same optimizer twice in a row is one step: a subclass's `step` that calls its parent's is reported twice.
        elif events[-1] is not optimizer:
            # The second iteration has begun, so no optimizer steps the remaining parameters. Drop what was recorded
            # since the last optimizer step of the first iteration.
            while not isinstance(events[-1], Optimizer):
                events.pop()
            self._is_recorded = True
        if self._is_recorded:
            self._recording.stop()
            self._on_recorded(self._recording)


@cache
def process_probe() -> Probe:
    """
    Returns this process's one `Probe`, the object that records a training step of the user's script for `comm-bench`.

    The first call creates the `Probe`, which patches torch to record forward and backward passes. Once a whole step is
    recorded, the `Probe` times replays of it under each communication hook, and the script never resumes. Call this
    only in a process that `comm-bench` has started, because it reads an environment variable that the command sets.
    """
    folder = Path(os.environ[FOLDER_VARIABLE])
    return Probe(
        lambda recording: Comparison(recording, folder).run(),
        partial(report_and_wait_for_kill, folder, refusal=NOT_PREPARED),
    )
