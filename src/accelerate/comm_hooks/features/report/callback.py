"""The callback for transformers' Trainer. Only this module imports transformers."""

import inspect
import warnings

from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from ...preparation.registry import process_registry
from ...runtime.stats import Stats, summarize


def _stats_of(model: nn.Module) -> list[Stats]:
    return [handle.meter for handle in process_registry().measuring(model)]


class CommStatsCallback(TrainerCallback):
    """
    Adds the figures of [`~Accelerator.comm_stats`] to Trainer's logs, and so to TensorBoard and the other trackers.
    Each is named `comm/<key>`, and covers the steps since the last log.

    Example:

    ```python
    >>> from accelerate import CommStatsCallback

    >>> trainer = Trainer(model, args, train_dataset=dataset, callbacks=[CommStatsCallback()])
    ```
    """

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, *, model: nn.Module, **_: object
    ) -> None:
        # Trainer calls its trackers before the user's callbacks, and tells a callback nothing of that list.
        for caller in inspect.stack(0):
            if isinstance(handler := caller.frame.f_locals.get("self"), CallbackHandler):
                handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)
                break
        summarize(stats := _stats_of(model), reset=True, reader=self)
        if not stats and state.is_world_process_zero:
            warnings.warn(
                "`CommStatsCallback` has nothing to log. Launch two or more processes, with `--ddp_comm_hook` or, to "
                "measure plain DDP or FSDP2, with `--ddp_comm_report`.",
                stacklevel=2,
            )

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        *,
        model: nn.Module,
        logs: dict[str, float],
        **_: object,
    ) -> None:
        # Evaluations and the closing summary have no `loss`.
        if "loss" in logs and (stats := _stats_of(model)):
            figures = {f"comm/{key}": value for key, value in summarize(stats, reset=True, reader=self).items()}
            logs.update(figures)
            state.log_history[-1].update(figures)
