"""Prints the report of `--ddp_comm_report`: after some steps, and again at the end or at `close`."""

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


_FIRST_REPORT, _STEPS_KEPT = 10, 200
# The most writes a second that all ranks together make to the store.
_WRITES = 100


# An `Accelerator`'s models share their notices, and so one report.
_printers: "weakref.WeakKeyDictionary[Notices, ReportPrinter]" = weakref.WeakKeyDictionary()


def report_on(handle: Handle) -> None:
    """Has the report cover the handle's model. Every rank must call it."""
    handle.measure()
    if handle.is_measured:
        # `prepare` gives its own notices to a handle that `attach` has made.
        printer = next((each for each in _printers.values() if handle in each.handles), _printers.get(handle.notices))
        if printer is None or not printer.handles:
            printer = ReportPrinter(handle, handle.notices.is_main)
        _printers[handle.notices] = printer
        printer.watch(handle)


def print_last_report(notices: Notices) -> None:
    """Prints the report of the models that share `notices`, which would otherwise wait for the exit."""
    if notices in _printers:
        _printers[notices].finish()


class ReportPrinter:
    """
    Reports on the models of one `Accelerator`, or on one of `attach`. All ranks must construct it together.

    Ranks share their waits through the process group's store. Unlike a collective, that cannot hang when one of them
    has run out of inputs or has ended.
    """

    def __init__(self, handle: Handle, prints: bool) -> None:
        group = handle.peers
        self._store = dist.PrefixStore(shared_name(group, handle.device), group_store(group))
        self._rank = dist.get_rank()
        self._others = [str(rank) for rank in dist.get_process_group_ranks(group) if rank != self._rank]
        self._prints, self._is_gloo = prints, is_gloo(group, handle.device)
        self.handles: weakref.WeakSet[Handle] = weakref.WeakSet()
        self._steps: deque[Step] = deque(maxlen=max(_STEPS_KEPT, 3 * period_of(handle)))
        self._shared_at, self._has_printed = 0.0, False
        self.recorder = StepRecorder(lambda: self.handles, handle.device, self._on_step)
        listen_to_steps(self.recorder)
        self._optimizers = OptimizerWatch()
        # It prints once, whether this or the exit calls it.
        self.finish = at_exit(self._print_last, priority=2)

    def watch(self, handle: Handle) -> None:
        self.handles.add(handle)
        self._note_setup(handle)
        handle.on_close(self._forget_closed)

    def _forget_closed(self) -> None:
        self.handles -= {handle for handle in self.handles if not handle.is_open}
        if not self.handles:
            self.finish()

    def _note_setup(self, handle: Handle) -> None:
        """Keeps what the report says of the model, which may be gone by the end."""
        self._setup = Setup.of(handle)

    def _on_step(self, steps: list[Step]) -> None:
        self._steps.extend(step for step in steps if step.number > WARM_UP_STEPS)
        for handle in self.handles:
            if is_searching(handle.meter):
                self._steps.clear()
            self._note_setup(handle)
        if not self._steps:
            return
        first_report = max(_FIRST_REPORT, self._setup.period)
        if self._prints:
            if len(self._steps) > first_report and not self._has_printed:
                self._has_printed = self._print()
        elif len(self._steps) <= first_report or time.monotonic() > self._shared_at + len(self._others) / _WRITES:
            self._shared_at = time.monotonic()
            pairs = (seconds for step in self._steps for seconds in (step.wait, step.script_wait))
            waits = array("d", [self._steps[0].number, *pairs])
            self._store.set(str(self._rank), waits.tobytes())  # type: ignore[arg-type]

    def _print(self) -> bool:
        """Returns whether there was anything to print."""
        if not self._store.check(self._others):
            return False
        waits = {self._rank: {step.number: step.wait for step in self._steps}}
        script_waits = {self._rank: {step.number: step.script_wait for step in self._steps}}
        for rank, shared in zip(self._others, self._store.multi_get(self._others)):
            first, *values = array("d", shared)
            waits[int(rank)] = dict(enumerate(values[::2], int(first)))
            script_waits[int(rank)] = dict(enumerate(values[1::2], int(first)))
        if found := diagnose(self._steps, waits, self._setup.period, script_waits):
            text = describe(found, self._setup, self._optimizers.tolerate_noise, Network.find(self._is_gloo))
            # A progress bar may have left its line open.
            print(f"\n{text}", flush=True)
        return found is not None

    def _print_last(self) -> None:
        self._steps.extend(step for step in self.recorder.finished() if step.number > WARM_UP_STEPS)
        # The store goes with the process that hosts it.
        with suppress(dist.DistError):
            if self._prints and not self._print():
                print(
                    f"Communication report: {self.recorder.count} optimizer steps on averaged gradients were too few "
                    f"to time. It leaves out the first {WARM_UP_STEPS}, and those in which `auto` searches."
                    + f" It needs a whole period of {self._setup.period} more."
                    * (self._setup.period > 1),
                    flush=True,
                )
