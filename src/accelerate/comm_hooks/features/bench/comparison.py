"""
Runs inside the user's script for `comm-bench`: replays one recorded training step under each communication hook, and
makes one row of the table of results for each hook.
"""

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
from .status import report_and_wait_for_kill, write_status


NOT_PREPARED = (
    "The script steps an optimizer, but no model from `Accelerator.prepare` has averaged any gradients under DDP or "
    "FSDP2. Call `prepare` on the model, and train the one that it returns."
)
_HOOKS_WITH_A_WEIGHTS_ROW = ("int8", "int4")
# The most steps that the `auto` hook may take, after the warm-up, to choose a hook before its timing starts.
_MAX_AUTO_SEARCH_STEPS = 60
_WAIT_FOR_FAILURES = timedelta(seconds=15)


def _disable_fsdp_collectives(model: nn.Module) -> None:
    """
    Replaces the collectives that accelerate has installed on an FSDP2 model with local stand-ins that send nothing.
    `comm-bench` uses this to time a step without communication, which is the best that any hook could reach.

    The reduce-scatter then gives zero gradients, and the all-reduce does nothing. The all-gather repeats this rank's
    shard of the weights in place of every other rank's shard. The model's results are wrong from then on.
    """

    def reduce_scatter(output: Tensor, *_: object) -> None:
        output.zero_()

    def all_gather(output: Tensor, shard: Tensor, *_: object) -> None:
        output.view(-1, len(shard)).copy_(shard.clone())

    local_stand_ins: dict[type, Callable] = {
        ReduceScatter: reduce_scatter,
        AllGather: all_gather,
        AllReduce: lambda *_: None,
    }
    for comm in (comm for group in parameter_groups_of(model) for comm in group.comms):
        if isinstance(comm, Replacement):
            comm.send_exact = local_stand_ins[type(comm)]


class Comparison:
    """
    Times a recorded training step for `comm-bench`: with no communication hook, with no communication at all, and
    under each hook that the user has asked for.

    Every rank must create a `Comparison` and call `run`. The user's script cannot train after `run`, because its hooks
    have been replaced and its learning rates are zero.

    Args:
        recording: The training step to replay.
        folder: The folder that holds the file "plan", a `Plan` that names the hooks and limits the timing. Progress
            and results are written to the file "status" there.
    """

    def __init__(self, recording: Recording, folder: Path) -> None:
        self._recording, self._folder = recording, folder
        self._plan = Plan(*json.loads((folder / "plan").read_text()))
        self._optimizers = [event for event in recording.events if isinstance(event, Optimizer)]
        self._handles = process_registry().handles()
        # Maps each prepared model to the handle that it got from the script's own settings.
        self._models = {model: handle for handle in self._handles if (model := handle.model()) is not None}
        self._arguments = {m: arguments_of(m) for m in self._models if isinstance(m, DistributedDataParallel)}
        self._device, self._period = self._handles[0].device, max(map(period_of, self._handles))
        found = map(process_registry().spread_states.get, self._optimizers)
        self._shardings = [each for each in found if isinstance(each, OptimizerSharding)]

    def _cases(self) -> Iterator[tuple[str, str, dict]]:
        """
        Yields (name in the table of results, hook's name, hook's options) for each configuration that `comm-bench`
        times: training without a hook, then `floor` (a run that sends nothing), and then the requested hooks.

        Where the ranks also send weights that can be compressed, as they may under FSDP2 or a sharded optimizer,
        `int8` and `int4` are each yielded a second time, with an option that also compresses the weights.
        """
        yield NO_HOOK.name, NO_HOOK.name, {}
        yield FLOOR_NAME, NO_HOOK.name, {}
        can_compress_weights = self._shardings or any(Setup.of(handle).can_round_weights for handle in self._handles)
        for hook in self._plan.hooks:
            options = options_for(hook, self._plan.within_node)
            yield hook, hook, options
            if hook in _HOOKS_WITH_A_WEIGHTS_ROW and can_compress_weights:
                yield hook + WITH_WEIGHTS, hook, {**options, WEIGHTS.name: hook if self._shardings else "int8"}

    def run(self) -> NoReturn:
        """
        Times the recorded training step under each hook, writes the results to the status file that the parent
        `comm-bench` process reads, and blocks until that process kills this one. Every rank must call this.

        1. Measure the network, and note the facts about the script that the recommendation depends on.
        2. Set every learning rate to zero, so that replays do not change the weights.
        3. For each row of the table of results, replace the models' hooks, warm up, and time replays of the step.
        4. Report the rows, first `floor` (a run that sends nothing), then training without a hook, and then the hooks.
        """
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
        # At a learning rate of zero, a step costs as much as before, and every row starts from the same weights.
        # Multiplying by zero keeps a learning rate that is a tensor a tensor.
        for group in (group for optimizer in self._optimizers for group in optimizer.param_groups):
            if group.get("lr") is not None:
                group["lr"] = 0 * group["lr"]
        cases, rows = list(self._cases()), list[Row]()
        for name, hook, options in cases:
            write_status(self._folder, progress=[name, len(rows), len(cases)])
            try:
                rows.append(self._time_row(name, hook, options))
            except Exception as error:
                rows.append(self._agree_on_failure(name, options, error))
        plain_row, floor_row, *hook_rows = rows
        report_and_wait_for_kill(self._folder, results={**results, "rows": [floor_row, plain_row, *hook_rows]})

    def _agree_on_failure(self, name: str, options: Mapping, error: Exception) -> Row:
        """
        Handles the exception `error` from timing the `comm-bench` configuration `name` with the hook options
        `options`. If every rank has failed on that configuration, returns a row for the table of results that holds
        the error in place of timings.

        If some rank has not failed within 15 seconds, that rank may still be waiting in a collective, so nothing
        further can be timed. The whole run then ends with a message, and this method does not return. The run also
        ends if the configuration without a hook fails, because then replaying the recorded training step does not work
        at all.
        """
        traceback.print_exc()
        if name == NO_HOOK.name:
            print("That was comm-bench's replay of the script's first step. Time the model with `--workload` instead.")
            report_and_wait_for_kill(self._folder, has_crashed=True)
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        store = dist.PrefixStore(f"comm_bench {name}", group_store(default_group()))
        store.set(str(dist.get_rank()), "")
        try:
            store.wait([str(rank) for rank in range(dist.get_world_size())], _WAIT_FOR_FAILURES)
        except dist.DistError:
            report_and_wait_for_kill(
                self._folder, refusal=f"{name} failed on rank {dist.get_rank()} ({reason}). Leave it out of `--hooks`."
            )
        return failed_row(name, options, reason)

    def _attach(self, model: nn.Module, original: Handle, hook: str, options: dict, is_floor: bool) -> Handle:
        """
        Installs the communication hook called `hook` on `model` with `options`, as `Accelerator.prepare` would, and
        returns the new `Handle` (the object that manages the model's hook). A DDP model is first constructed again in
        place.

        `original` is the `Handle` that the script's own settings gave the model. If `is_floor` is true, the model's
        communication is turned off instead, to time a step that sends nothing.
        """
        if isinstance(model, DistributedDataParallel):
            # The bucket size depends on the hook, and DDP fixes the buckets in its constructor.
            buckets = ddp_arguments(None, replace(original.settings, hook=hook), original.peers, original.device)
            for parameter in original.parameters:
                parameter.requires_grad_()
            construct_again(model, self._arguments[model] | buckets)
            # Dynamo splits its graphs at the ends of DDP's buckets, so new buckets need a new compilation.
            torch.compiler.reset()
            if is_floor:
                return attach(model, noop_hook, sync_every=1)
            options = {name: value for name, value in options.items() if name != WEIGHTS.name}
        period = 1 if hook == NO_HOOK.name else self._period
        # This row is to time local steps, so skip the ordinary DDP steps with which a real run would begin.
        options = {**options, START.name: 0} if period > 1 else options
        handle = attach(model, hook, comm_state_option=options, sync_every=period)
        if is_floor:
            _disable_fsdp_collectives(model)
        return handle

    def _time_one_step(self) -> float:
        """
        Replays the recorded training step once, and returns the seconds that the slowest rank took. Every rank must
        call this, because it runs blocking collectives.
        """
        return largest([seconds_of(self._recording.prepare_replay(), self._device)], self._device)[0]

    def _time_row(self, name: str, hook: str, options: dict) -> Row:
        """
        Gives every prepared model the communication hook `hook` with `options`, warms up, and times replays of the
        recorded training step. Returns the timings as the row `name` of `comm-bench`'s table of results.

        Every rank must call this. The name "floor" turns communication off. If none of the models can use the hook,
        the row holds the reason in place of timings. If no gradients are averaged in the run without a hook, this
        reports that the script cannot be timed, and never returns.
        """
        for handle in self._handles:
            if isinstance(handle.averager, LocalSteps):
                # Closing would send each replica's pending weight changes over the slow link. A replay needs none.
                handle.averager.sends_at_close = False
            handle.close()
        for model in self._models:
            model.zero_grad()
        gc.collect()
        self._handles = handles = [
            self._attach(model, original, hook, options, is_floor=name == FLOOR_NAME)
            for model, original in self._models.items()
        ]
        if hook != NO_HOOK.name and not any(handle.has_hook for handle in handles):
            return failed_row(
                name, options, handles[0].no_compression_reason or f"it does not work under {handles[0].parallelism}"
            )
        for sharding in self._shardings:
            sharding.connect()
            sharding.stepper.round_updates(options.get(WEIGHTS.name, WEIGHTS.default))
        counters = [handle.counters for handle in handles]
        for step in range(WARM_UP_STEPS + _MAX_AUTO_SEARCH_STEPS):
            # The counters of a model that is never trained, such as a teacher, stay at "searching".
            if step < WARM_UP_STEPS or any(each.has_run and is_searching(each.counters) for each in handles):
                self._time_one_step()
        if not summarize(counters, reset=True)["steps"] and name == NO_HOOK.name:
            report_and_wait_for_kill(self._folder, refusal=NOT_PREPARED)
        times: list[float] = []
        # All ranks see the same times, so they leave this loop together.
        while len(times) < self._plan.steps:
            if len(times) >= FEWEST_STEPS and sum(times) > self._plan.seconds:
                break
            times.append(self._time_one_step())
        is_counted = name != FLOOR_NAME and not any(handle.runs_own_hook for handle in handles)
        stats = summarize(counters) if is_counted else {}
        if any(period_of(handle) > 1 for handle in handles):
            # Local steps send changes of the weights, and at the replay's learning rate of zero there are none.
            stats.pop("relative_error", None)
            stats.pop("worst_tensor_error", None)
        return timed_row(name, options, times, stats, len(times))
