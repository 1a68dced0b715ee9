"""Defines `CommStatsCallback` for transformers' Trainer. No other module of this package imports transformers."""

import inspect
import warnings

from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from ...preparation.registry import process_registry
from ...runtime.stats import Stats, summarize


def _stats_of(model: nn.Module) -> list[Stats]:
    """Returns the communication counters of each measured handle that belongs to `model`."""
    return [handle.counters for handle in process_registry().measuring(model)]


class CommStatsCallback(TrainerCallback):
    """
    Adds the figures of [`~Accelerator.comm_stats`] to Trainer's logs, and so to TensorBoard and the other trackers.
    Each figure is named `comm/<key>`, and covers the steps since the previous log.

    Example:

    ```python
    >>> from accelerate import CommStatsCallback

    >>> trainer = Trainer(model, args, train_dataset=dataset, callbacks=[CommStatsCallback()])
    ```
    """

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, *, model: nn.Module, **_: object
    ) -> None:
        """
        Moves this callback to the front of Trainer's callbacks, resets its counts, and warns if nothing is measured.
        """
        # Trainer calls its trackers before the user's callbacks, so the trackers would miss the added figures unless
        # this callback comes first. Trainer gives a callback no reference to itself or to its list of callbacks, so
        # the call stack is the only way to reach that list.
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
        """Adds the statistics since the previous training log to `logs`, and to the last entry of the log history."""
        # Only training logs have the key `loss`. Evaluations and the closing summary get no figures.
        if "loss" in logs and (stats := _stats_of(model)):
            figures = {f"comm/{key}": value for key, value in summarize(stats, reset=True, reader=self).items()}
            logs.update(figures)
            state.log_history[-1].update(figures)
