"""Defines `CommStatsCallback` for transformers' Trainer. No other module of this package imports transformers."""

import inspect
import warnings

from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler

from ...preparation.registry import process_registry
from ...runtime.stats import Stats, summarize


def _stats_of(model: nn.Module) -> list[Stats]:
    """
    Returns the running totals of bytes and seconds of communication, one `Stats` for each measured DDP or FSDP2 model
    that is `model` or part of it. The list is empty if none is measured, as in a run with one process.
    """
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
        Moves this callback to the front of Trainer's callbacks, so that the trackers see the figures that it adds to
        the logs. Also restarts this callback's communication statistics from zero.

        The main process warns if no statistics are kept for `model`, as when neither a communication hook nor
        `--ddp_comm_report` is set.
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
        """
        Adds the communication statistics since the previous training log to `logs`, and to the last entry of
        `state.log_history`, as `comm/<key>`.

        Does nothing if `logs` has no key "loss", as for an evaluation, or if no statistics are kept for `model`.
        """
        # Only training logs have the key `loss`. Evaluations and the closing summary get no figures.
        if "loss" in logs and (stats := _stats_of(model)):
            figures = {f"comm/{key}": value for key, value in summarize(stats, reset=True, reader=self).items()}
            logs.update(figures)
            state.log_history[-1].update(figures)
