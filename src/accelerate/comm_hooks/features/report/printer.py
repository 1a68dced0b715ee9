"""
Prints the report of `--ddp_comm_report`, which says how much of a step waits for communication. It is printed once
early in training, and again when training ends or the last model's hook is closed.
"""

import time
import weakref
from array import array
from collections import deque
from contextlib import suppress

import torch.distributed as dist

from ...handle import Handle
from ...runtime.gloo import is_gloo, shared_name
from ...runtime.lifetime import at_exit
from ...runtime.notices import Notices
from ...runtime.optimizers import listen_to_steps
from ...runtime.torch_internals import group_store
from ..auto.optimizers import OptimizerWatch
from ..auto.tuner import is_searching
from ..local_steps.options import period_of
from .advice import Setup
from .diagnosis import describe, diagnose
from .network import Network
from .recorder import WARM_UP_STEPS, Step, StepRecorder


# The first report comes after this many measured steps, and a report covers this many of the latest steps. Both
# numbers grow with a long period of local steps.
_FIRST_REPORT, _STEPS_KEPT = 10, 200
# After the first steps, all ranks together write to the store at most this often per second.
_MAX_WRITES_PER_SECOND = 100


# The models of one `Accelerator` share a `Notices` object, so that object serves as the key of their printer.
_printers: "weakref.WeakKeyDictionary[Notices, ReportPrinter]" = weakref.WeakKeyDictionary()


def report_on(handle: Handle) -> None:
    """
    Starts to measure a model's communication, and adds the model to the report that `--ddp_comm_report` prints.
    `handle` is the object that manages the model's communication hook.

    Every rank must call this function, because it may run collectives. The models of one `Accelerator` share one
    report. A model that cannot be measured is left out.
    """
    handle.measure()
    if handle.is_measured:
        # `prepare` replaces the `Notices` of a handle that `attach` made, so the handle itself is looked for first.
        printer = next((each for each in _printers.values() if handle in each.handles), _printers.get(handle.notices))
        if printer is None or not printer.handles:
            printer = ReportPrinter(handle, handle.notices.is_main)
        _printers[handle.notices] = printer
        printer.watch(handle)


def print_last_report(notices: Notices) -> None:
    """
    Prints the final report of `--ddp_comm_report` now, and not at exit, for the models of one `Accelerator`. `notices`
    is that `Accelerator`'s printer of messages, and serves here only to look up its report.

    `Accelerator.end_training` calls this function. Only the main rank prints. The function does nothing if there is no
    report, or if the final report has been printed.
    """
    if notices in _printers:
        _printers[notices].finish()


class ReportPrinter:
    """
    Collects the step timings of all ranks, and prints the report of `--ddp_comm_report`: how much of a step waits for
    communication, and what to try. One printer covers an `Accelerator`'s models, or one model given to `attach`.

    All ranks must construct a printer together, because the constructor agrees on a prefix for its keys in the process
    group's store through a collective. After that, the ranks write their waiting times to that store, and the printing
    rank reads them there. Unlike a collective, that cannot hang when a rank has run out of inputs or has ended.

    Args:
        handle: The object that manages the first model's communication hook. It gives the process group and the
            device.
        prints: Whether this rank is the one that prints.

    Attributes:
        finish: Call it to print the final report. Otherwise it runs when the process exits. It never runs twice.
    """

    def __init__(self, handle: Handle, prints: bool) -> None:
        group = handle.peers
        self._store = dist.PrefixStore(shared_name(group, handle.device), group_store(group))
        self._rank = dist.get_rank()
        self._other_rank_keys = [str(rank) for rank in dist.get_process_group_ranks(group) if rank != self._rank]
        self._prints, self._is_gloo = prints, is_gloo(group, handle.device)
        self.handles: weakref.WeakSet[Handle] = weakref.WeakSet()
        self._steps: deque[Step] = deque(maxlen=max(_STEPS_KEPT, 3 * period_of(handle)))
        self._shared_at, self._has_printed = 0.0, False
        self.recorder = StepRecorder(lambda: self.handles, handle.device, self._on_step)
        listen_to_steps(self.recorder)
        self._optimizers = OptimizerWatch()
        self.finish = at_exit(self._print_last, priority=2)

    def watch(self, handle: Handle) -> None:
        """
        Adds a model to the report of `--ddp_comm_report`, until `handle`, which manages the model's hook, is closed.
        """
        self.handles.add(handle)
        self._note_setup(handle)
        handle.on_close(self._forget_closed)

    def _forget_closed(self) -> None:
        """
        Stops reporting on the models whose communication hooks have been closed with `Handle.close`. If no model is
        left, the printing rank prints the final report of `--ddp_comm_report`.
        """
        self.handles -= {handle for handle in self.handles if not handle.is_open}
        if not self.handles:
            self.finish()

    def _note_setup(self, handle: Handle) -> None:
        """
        Copies a model's communication settings from `handle`, the object that manages its hook, for the advice of
        `--ddp_comm_report`. The model may have been freed by the time of the final report.
        """
        self._setup = Setup.of(handle)

    def _on_step(self, steps: list[Step]) -> None:
        """
        Stores the newly measured training steps `steps` for `--ddp_comm_report`. `StepRecorder` calls this method at
        the end of each training step, on every rank.

        The printing rank prints the first report once it has enough steps. The other ranks write their waiting times
        to the process group's store: at every step until that first report is due, and at a limited rate afterwards.
        The run's first `WARM_UP_STEPS` steps are left out, and the steps so far are dropped while the `auto` hook is
        still trying hooks.
        """
        self._steps.extend(step for step in steps if step.number > WARM_UP_STEPS)
        for handle in self.handles:
            if is_searching(handle.counters):
                self._steps.clear()
            self._note_setup(handle)
        if not self._steps:
            return
        first_report = max(_FIRST_REPORT, self._setup.period)
        if self._prints:
            if len(self._steps) > first_report and not self._has_printed:
                self._has_printed = self._print()
        elif (
            len(self._steps) <= first_report
            or time.monotonic() > self._shared_at + len(self._other_rank_keys) / _MAX_WRITES_PER_SECOND
        ):
            self._shared_at = time.monotonic()
            # The record holds the first step's number, and then `wait` and `script_wait` for each step.
            pairs = (seconds for step in self._steps for seconds in (step.wait, step.script_wait))
            waits = array("d", [self._steps[0].number, *pairs])
            self._store.set(str(self._rank), waits.tobytes())  # type: ignore[arg-type]

    def _print(self) -> bool:
        """
        Reads the other ranks' waiting times from the process group's store, and prints the report of
        `--ddp_comm_report`, without waiting for any rank. Returns whether the report was printed.

        Nothing is printed if the ranks have not yet reported enough steps in common.
        """
        if not self._store.check(self._other_rank_keys):
            return False
        waits = {self._rank: {step.number: step.wait for step in self._steps}}
        script_waits = {self._rank: {step.number: step.script_wait for step in self._steps}}
        for rank, shared in zip(self._other_rank_keys, self._store.multi_get(self._other_rank_keys)):
            first, *values = array("d", shared)
            waits[int(rank)] = dict(enumerate(values[::2], int(first)))
            script_waits[int(rank)] = dict(enumerate(values[1::2], int(first)))
        if found := diagnose(self._steps, waits, self._setup.period, script_waits):
            text = describe(found, self._setup, self._optimizers.tolerate_noise, Network.find(self._is_gloo))
            # The newline ends the line of a progress bar.
            print(f"\n{text}", flush=True)
        return found is not None

    def _print_last(self) -> None:
        """
        Prints the final report of `--ddp_comm_report`, or a note that there were too few steps for a report.

        Only the rank that prints reports does so. Nothing is printed if the process group's store is no longer
        reachable.
        """
        self._steps.extend(step for step in self.recorder.finished() if step.number > WARM_UP_STEPS)
        # The process that hosts the store may have ended already.
        with suppress(dist.DistError):
            if self._prints and not self._print():
                text = (
                    f"Communication report: {self.recorder.count} optimizer steps on averaged gradients were too few "
                    f"to time. It leaves out the first {WARM_UP_STEPS}, and those in which `auto` searches."
                )
                if self._setup.period > 1:
                    text += f" It needs a whole period of {self._setup.period} more."
                print(text, flush=True)
