"""Replays a recorded step under each hook, inside the user's script, and makes a row of each."""

import gc
import json
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ...api import attach
from ...config.settings import PYTHON
from ...config.table import NO_HOOK
from ...ddp.arguments import ddp_arguments
from ...handle import Handle
from ...preparation.registry import process_registry
from ...runtime.stats import summarize
from ...runtime.topology import Topology
from ...runtime.torch_internals import default_group, group_store
from ..auto.optimizers import tolerates_noise
from ..auto.tuner import is_searching
from ..fsdp2 import WEIGHTS
from ..fsdp2.comms import AllGather, AllReduce, ReduceScatter, Replacement
from ..fsdp2.fsdp_internals import parameter_groups_of
from ..local_steps.options import START, period_of
from ..local_steps.replicas import LocalSteps
from ..report.advice import Setup
from ..report.recorder import WARM_UP_STEPS
from ..sharded_optimizer.optimizer import OptimizerSharding
from .link import largest, measure_link, seconds_of
from .recording import Recording
from .replay_internals import arguments_of, construct_again
from .rows import FEWEST_STEPS, FLOOR_NAME, WITH_WEIGHTS, Plan, Row, failed_row, options_for, timed_row
from .status import stop, write_status


NOT_PREPARED = (
    "The script steps an optimizer, but no model from `Accelerator.prepare` has averaged any gradients under DDP or "
    "FSDP2. Call `prepare` on the model, and train the one that it returns."
)
_WITH_WEIGHTS = ("int8", "int4")
# The most steps that `auto` may search for.
_SEARCH_STEPS = 60
_WAIT_FOR_FAILURES = timedelta(seconds=15)


def _silence_collectives(model: nn.Module) -> None:
    """FSDP2 then finds zeros for gradients, and its own shard of the weights for everyone's."""

    def reduce_scatter(output: Tensor, *_: object) -> None:
        output.zero_()

    def all_gather(output: Tensor, own: Tensor, *_: object) -> None:
        output.view(-1, len(own)).copy_(own.clone())

    silent: dict[type, Callable] = {ReduceScatter: reduce_scatter, AllGather: all_gather, AllReduce: lambda *_: None}
    for comm in (comm for group in parameter_groups_of(model) for comm in group.comms):
        if isinstance(comm, Replacement):
            comm.send_exact = silent[type(comm)]


class Comparison:
    """Times every row of the plan in `folder`, and reports there. All ranks must run it together."""

    def __init__(self, recording: Recording, folder: Path) -> None:
        self._recording, self._folder = recording, folder
        self._plan = Plan(*json.loads((folder / "plan").read_text()))
        self._optimizers = [event for event in recording.events if isinstance(event, Optimizer)]
        self._handles = process_registry().handles()
        # Each model, with the handle that the script's own settings gave it.
        self._models = {model: handle for handle in self._handles if (model := handle.model()) is not None}
        self._arguments = {m: arguments_of(m) for m in self._models if isinstance(m, DistributedDataParallel)}
        self._device, self._period = self._handles[0].device, max(map(period_of, self._handles))
        found = map(process_registry().spread_states.get, self._optimizers)
        self._shardings = [each for each in found if isinstance(each, OptimizerSharding)]

    def _cases(self) -> Iterator[tuple[str, str, dict]]:
        """Each row's name, hook and options."""
        yield NO_HOOK.name, NO_HOOK.name, {}
        yield FLOOR_NAME, NO_HOOK.name, {}
        rounds_weights = self._shardings or any(Setup.of(handle).can_round_weights for handle in self._handles)
        for hook in self._plan.hooks:
            yield hook, hook, (options := options_for(hook, self._plan.within_node))
            if hook in _WITH_WEIGHTS and rounds_weights:
                yield hook + WITH_WEIGHTS, hook, {**options, WEIGHTS.name: hook if self._shardings else "int8"}

    def run(self) -> NoReturn:
        topology, handles = Topology.discover(default_group(), self._device), self._handles
        for handle in handles:
            handle.measure()
        results: dict = {
            "period": self._period,
            "could_step_locally": not self._shardings and all(Setup.of(each).could_step_locally for each in handles),
            "link": measure_link(self._device),
            "nodes": topology.nodes,
            "machines": f"{topology} on {self._device.type}",
            "plain": f"plain {' and '.join(dict.fromkeys(handle.parallelism for handle in handles))}",
            "tolerates_noise": all(map(tolerates_noise, self._optimizers)),
            "sets_hook": any(
                each.runs_own_hook or (each.has_hook and each.settings.source == PYTHON) for each in handles
            ),
        }
        # A step then costs what it did, and every row meets the same weights.
        for group in (group for optimizer in self._optimizers for group in optimizer.param_groups):
            group["lr"] = group.get("lr") and 0 * group["lr"]
        cases, rows = list(self._cases()), list[Row]()
        for name, hook, options in cases:
            write_status(self._folder, progress=[name, len(rows), len(cases)])
            try:
                rows.append(self._time(name, hook, options))
            except Exception as error:
                rows.append(self._failure(name, options, error))
        stop(self._folder, results={**results, "rows": [rows[1], rows[0], *rows[2:]]})

    def _failure(self, name: str, options: Mapping, error: Exception) -> Row:
        """The next rows can be timed only if all ranks have failed. If not, some still wait in a collective."""
        traceback.print_exc()
        if name == NO_HOOK.name:
            print("That was comm-bench's replay of the script's first step. Time the model with `--workload` instead.")
            stop(self._folder, has_crashed=True)
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        store = dist.PrefixStore(f"comm_bench {name}", group_store(default_group()))
        store.set(str(dist.get_rank()), "")
        try:
            store.wait([str(rank) for rank in range(dist.get_world_size())], _WAIT_FOR_FAILURES)
        except dist.DistError:
            stop(
                self._folder, refusal=f"{name} failed on rank {dist.get_rank()} ({reason}). Leave it out of `--hooks`."
            )
        return failed_row(name, options, reason)

    def _attach(self, model: nn.Module, first: Handle, hook: str, options: dict, is_floor: bool) -> Handle:
        """Gives a model what `prepare` would give it under this hook."""
        if isinstance(model, DistributedDataParallel):
            # The sizes of its buckets, which depend on the hook, are fixed when it is constructed.
            buckets = ddp_arguments(None, replace(first.settings, hook=hook), first.peers, first.device)
            for parameter in first.parameters:
                parameter.requires_grad_()
            construct_again(model, self._arguments[model] | buckets)
            # Dynamo cuts its graphs where the buckets end.
            torch.compiler.reset()
            if is_floor:
                return attach(model, noop_hook, sync_every=1)
            options = {name: value for name, value in options.items() if name != WEIGHTS.name}
        period = 1 if hook == NO_HOOK.name else self._period
        # The row is that of local steps, so it skips the ordinary steps that would come first.
        options = {**options, START.name: 0} if period > 1 else options
        handle = attach(model, hook, comm_state_option=options, sync_every=period)
        if is_floor:
            _silence_collectives(model)
        return handle

    def _step(self) -> float:
        """The slowest rank's seconds."""
        return largest([seconds_of(self._recording.prepare_replay(), self._device)], self._device)[0]

    def _time(self, name: str, hook: str, options: dict) -> Row:
        for handle in self._handles:
            if isinstance(handle.averager, LocalSteps):
                # The replicas' work is thrown away, so closing need not send it over the slow link.
                handle.averager.sends_at_close = False
            handle.close()
        for model in self._models:
            model.zero_grad()
        gc.collect()
        self._handles = handles = [
            self._attach(*each, hook, options, name == FLOOR_NAME) for each in self._models.items()
        ]
        if hook != NO_HOOK.name and not any(handle.has_hook for handle in handles):
            return failed_row(name, options, handles[0].obstacle or f"it does not work under {handles[0].parallelism}")
        for sharding in self._shardings:
            sharding.connect()
            sharding.stepper.round_updates(options.get(WEIGHTS.name, WEIGHTS.default))
        meters = [handle.meter for handle in handles]
        for step in range(WARM_UP_STEPS + _SEARCH_STEPS):
            # The meter of a model that is never trained, such as a teacher, stays at "searching".
            if step < WARM_UP_STEPS or any(each.has_run and is_searching(each.meter) for each in handles):
                self._step()
        if not summarize(meters, reset=True)["steps"] and name == NO_HOOK.name:
            stop(self._folder, refusal=NOT_PREPARED)
        times: list[float] = []
        while len(times) < (
            min(FEWEST_STEPS, self._plan.steps) if sum(times) > self._plan.seconds else self._plan.steps
        ):
            times.append(self._step())
        is_counted = name != FLOOR_NAME and not any(handle.runs_own_hook for handle in handles)
        stats = summarize(meters) if is_counted else {}
        if any(period_of(handle) > 1 for handle in handles):
            # Local steps send changes of the weights, and at the replay's learning rate of zero there are none.
            stats.pop("relative_error", None)
            stats.pop("worst_tensor_error", None)
        return timed_row(name, options, times, stats, len(times))
