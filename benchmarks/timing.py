"""Times real training steps of several ways of communicating, in turns, in one process."""

import gc
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from io import StringIO
from typing import Protocol

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.optim import Optimizer

from accelerate.comm_hooks.config.table import HOOKS, WITHIN_NODE
from accelerate.comm_hooks.features.bench.link import largest, seconds_of
from accelerate.comm_hooks.features.bench.rows import FEWEST_STEPS, FLOOR_NAME, Row, options_for, timed_row
from accelerate.comm_hooks.features.bench.workload import Workload
from accelerate.comm_hooks.features.report.recorder import WARM_UP_STEPS
from accelerate.comm_hooks.runtime.topology import Topology
from accelerate.comm_hooks.runtime.torch_internals import default_group
from accelerate.comm_hooks.runtime.transport import all_reduce_bytes


class AcceleratorView(Protocol):
    """What a measurement uses of an `Accelerator`."""

    @property
    def device(self) -> torch.device: ...

    @property
    def prepare(self) -> Callable: ...

    def backward(self, loss: torch.Tensor) -> None: ...

    def wait_for_everyone(self) -> None: ...

    def comm_stats(self, *, reset: bool = False) -> dict[str, float]: ...


@dataclass(frozen=True)
class Case:
    """
    One way of communicating.

    Args:
        fields: Those of `DistributedDataParallelKwargs`.
        wrap_optimizer: Replaces the optimizer. The result is used as it is, unprepared.
    """

    name: str
    fields: Mapping = field(default_factory=dict)
    wrap_optimizer: Callable[[Optimizer], Optimizer] | None = None


FLOOR = Case(FLOOR_NAME, {"comm_hook": noop_hook})
PLAIN = Case("no")


def hook_case(name: str) -> Case:
    """The case of a hook, with the options that `comm-bench` gives it."""
    options = options_for(name, WITHIN_NODE.default)
    return Case(name, {"comm_hook": name, **({"comm_state_option": options} if options else {})})


class TrainingLoop:
    """One case, prepared and ready to step. `make_accelerator` takes the case's fields."""

    def __init__(self, case: Case, workload: Workload, make_accelerator: Callable[[dict], AcceleratorView]) -> None:
        self.accelerator = make_accelerator(dict(case.fields))
        torch.manual_seed(0)
        model, optimizer, self._compute_loss = workload(self.accelerator.device)
        if case.wrap_optimizer is None:
            self.model, self.optimizer = self.accelerator.prepare(model, optimizer)
        else:
            self.model, self.optimizer = self.accelerator.prepare(model), case.wrap_optimizer(optimizer)

    def _step(self) -> None:
        self.accelerator.backward(self._compute_loss(self.model))
        self.optimizer.step()
        self.optimizer.zero_grad()

    def step(self) -> float:
        """This rank's seconds."""
        return seconds_of(self._step, self.accelerator.device)


class Measurement:
    """
    The timings of one case. Every rank must make the same calls.

    Args:
        count_bytes: Reads a counter of bytes sent, to use instead of the hook's own count.
    """

    def __init__(
        self,
        case: Case,
        workload: Workload,
        make_accelerator: Callable[[dict], AcceleratorView],
        count_bytes: Callable[[], int] | None = None,
    ) -> None:
        self._case = case
        self._count_bytes = count_bytes
        self._times: list[float] = []
        self._counted = 0
        gc.collect()
        # Each hook announces itself.
        with redirect_stdout(StringIO()):
            self._loop = TrainingLoop(case, workload, make_accelerator)
            self._device = self._loop.accelerator.device
            self._topology = Topology.discover(default_group(), self._device)
            steps = 0
            while steps < WARM_UP_STEPS or self._stats().get("auto_bits") == 0:
                self._step()
                steps += 1
        self._stats(reset=True)

    def _stats(self, reset: bool = False) -> dict[str, float]:
        measured = self._case.fields.get("comm_hook") in HOOKS or any(
            name.startswith("shard_") for name in self._case.fields
        )
        return self._loop.accelerator.comm_stats(reset=reset) if measured else {}

    def _step(self) -> float:
        """The slowest rank's seconds."""
        return largest([self._loop.step()], self._device)[0]

    def take_step(self, most_steps: int, most_seconds: float) -> bool:
        """Times one more step, unless there are enough. Returns whether it did."""
        in_time = len(self._times) < FEWEST_STEPS or sum(self._times) < most_seconds
        if len(self._times) >= most_steps or not in_time:
            return False
        before = self._count_bytes() if self._count_bytes else 0
        self._times.append(self._step())
        self._counted += self._count_bytes() - before if self._count_bytes else 0
        return True

    def _plain_bytes(self) -> Row:
        """What plain DDP's ring sends, which is not measured here."""
        gradients = [parameter for parameter in self._loop.model.parameters() if parameter.requires_grad]
        sent = sum(all_reduce_bytes(parameter, dist.get_world_size()) for parameter in gradients)
        between = sent * self._topology.all_reduce_fraction(dist.get_rank(), is_gloo=True)
        return Row(
            bytes_per_step=sent, bytes_within_node=sent - between, bytes_between_nodes=between, gradient_error=0
        )

    def row(self) -> Row:
        case, times = self._case, self._times
        options = case.fields.get("comm_state_option", {})
        row = timed_row(case.name, options, times, self._stats(), len(times))
        if case.name == PLAIN.name and not row["stats"]:
            row.update(self._plain_bytes())
        if self._count_bytes:
            row["bytes_per_step"] = self._counted / len(times)
        return row


def take_turns(measurements: list[Measurement], most_steps: int, most_seconds: float) -> list[Row]:
    """Times the cases a step each in turn, so that any drift of the machine falls on all. Returns their rows."""
    while any([measurement.take_step(most_steps, most_seconds) for measurement in measurements]):
        pass
    return [measurement.row() for measurement in measurements]
