"""Times the optimizer steps of the user's script from inside it, and stops it."""

import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from torch.optim import Optimizer

from ....config.settings import PYTHON
from ....handle import Handle
from ....registry import process_registry
from ....runtime.clock import synchronize
from ....runtime.topology import Topology
from ....runtime.torch_internals import compiled_frames, default_group
from ....stats import summarize
from ...report.recorder import WARM_UP_STEPS, Step, StepRecorder
from ..link import largest, measure_link
from ..rows import FEWEST_STEPS, FLOOR_NAME, failed_row, timed_row
from .floor import silence_fsdp2
from .messages import Plan, Status


_SECONDS = 20
# The most steps that may be spent on compiling, and on the search of `auto`.
_COMPILING_STEPS, _SEARCH_STEPS = 10, 40
_NOT_PREPARED = (
    "The script steps an optimizer, but no model from `Accelerator.prepare` has averaged any gradients under DDP or "
    "FSDP2. Call `prepare` on the model, and train the one that it returns."
)
_FIXED = (
    "The script sets its own communication hook in Python, which beats those that are to be compared. Remove its "
    "`comm_hook` or `register_comm_hook`. To time a hook of your own, name it in `--hooks`."
)


class Probe:
    """Follows the `Plan` in `folder`, and keeps the `Status` there up to date."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._plan = Plan.read(folder)
        self._status = Status.read(folder)
        self._registry = process_registry()
        self._recorder = StepRecorder(self._measured, self._on_step)
        self._last_step = self._plan.last_step or WARM_UP_STEPS + self._plan.steps + _COMPILING_STEPS
        self._last_step += _SEARCH_STEPS * (self._plan.hook == "auto")
        self._calls = self._frames = self._counted_from = 0
        self._start = 0.0
        self._times: list[float] = []

    def _measured(self) -> list[Handle]:
        return [handle for handle in self._registry.handles() if handle.is_measured]

    def after_step(self, optimizer: Optimizer) -> None:
        self._calls += 1
        self._recorder.after_step(optimizer, [])
        if not self._recorder.count and self._calls >= WARM_UP_STEPS + FEWEST_STEPS:
            self.stop(refusal=_NOT_PREPARED)

    def stop(self, **outcome: object) -> NoReturn:
        """Reports, and waits to be killed: an exit would run the script's `finally` blocks, which may save."""
        sys.stdout.flush()
        replace(self._status, **outcome).write(self._folder)  # type: ignore[arg-type]
        while True:
            threading.Event().wait()

    def _begin(self, handles: list[Handle]) -> None:
        device, is_fsdp2 = handles[0].device, any(handle.parallelism == "FSDP2" for handle in handles)
        for each in handles:
            has_own_hook = each.runs_own_hook and each.settings.built_in is not None
            if has_own_hook or each.settings.source == PYTHON or each.settings.name != self._plan.hook:
                self.stop(refusal=_FIXED)
        if self._plan.name == FLOOR_NAME and is_fsdp2:
            silence_fsdp2(filter(None, (each.model() for each in handles)))
        if self._plan.last_step is None:
            topology = Topology.discover(default_group(), device)
            machines = {"nodes": topology.nodes, "machines": str(topology), "device": device.type}
            self._status.setup = {**machines, "link": measure_link(device), "is_fsdp2": is_fsdp2}

    def _on_step(self, recorded: list[Step]) -> None:
        handles, plan = self._measured(), self._plan
        self._status.step = step = self._recorder.count
        if step == 1:
            self._begin(handles)
        synchronize(device := handles[0].device)
        own = [time.perf_counter() - self._start, compiled_frames() != self._frames]
        # All ranks then stop at the same step.
        seconds, has_compiled = largest(own, device)
        stats = [handle.meter for handle in handles]
        if step <= WARM_UP_STEPS or any(each.auto_bits == 0 for each in stats):
            self._counted_from, self._times = step, []
            summarize(stats, reset=True, reader=self)
        elif not has_compiled:
            self._times.append(seconds)
        is_enough = len(self._times) >= (FEWEST_STEPS if sum(self._times) > _SECONDS else plan.steps)
        if not self._times and step >= self._last_step:
            self.stop(row=failed_row(plan.name, plan.options, f"it was still warming up at step {step}"))
        if is_enough or step >= self._last_step:
            is_counted = plan.name != FLOOR_NAME and not any(each.runs_own_hook for each in handles)
            figures = summarize(stats, reader=self) if is_counted else {}
            self.stop(row=timed_row(plan.name, plan.options, self._times, figures, step - self._counted_from))
        self._status.write(self._folder)
        self._frames, self._start = compiled_frames(), time.perf_counter()
