"""
Trains a DDP model as replicas that the script never sees. A replica is a machine, or on one machine a rank.

Between steps the model holds the *shared* weights, which have the same bits on all ranks. Each replica also has a
*pending change*: what the replica has learned and not yet sent. With `sync_every=N`, a step has these stages:

1. The first forward pass swaps in the replica's own weights, which are the shared weights plus the pending change.
2. DDP's first bucket starts the exchange of one Nth of the weights, a *fragment*, which runs beside the backward pass.
   The replicas' mean pending change, lengthened by a momentum, is added to the fragment's shared weights. Fragments
   take turns, as in Streaming DiLoCo (https://arxiv.org/abs/2501.18512).
3. Gradients are averaged within the replica. While the weights move fast, the hook averages them over all ranks.
4. The backward pass ends by waiting for the exchange, so nothing is in flight between steps.
5. The optimizer steps. The shared weights are swapped back, and the update becomes part of the pending change.

Only stages 2 to 4 communicate, and all lie in a backward pass that DDP synchronises. Every rank takes the same number
of those, whatever the script skips, evaluates or saves.
"""

from collections.abc import Iterable
from functools import partial
from itertools import islice

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ...averaging.base import Stateful
from ...averaging.hook_state import HookState
from ...codecs.transfer import to_device
from ...config.schema import SavedValues
from ...ddp.bypass import BypassWatch
from ...ddp.handle import DDPHandle
from ...ddp.parameters import shared_buffers
from ...ddp.pipeline import BucketPipeline
from ...ddp.registration import TransientHook, slot_of
from ...ddp.start_up import broadcast_differing
from ...handle import Handle
from ...preparation.registry import process_registry
from ...runtime.batched import write_change
from ...runtime.clock import Timestamp, refuse_capture
from ...runtime.lifetime import close_with
from ...runtime.optimizers import listen_to_steps, parameters_of
from ...runtime.subgroups import open_subgroup
from ...runtime.torch_internals import after_backward, broadcast_from_first, is_in_join
from ...runtime.transport import Transport, all_reduce_bytes
from .ddp_internals import find_unused_parameters_over, read_private_names
from .exchange import WeightExchange
from .fragments import Chunk
from .gate import Gate
from .momentum import OuterMomentum
from .optimizers import OptimizerWatch
from .options import COUNT, MOMENTUM, START, SYNC_EVERY, VELOCITIES, review
from .refusals import refuse
from .step_watch import StepWatch
from .swap import swap


def local_steps_of(parameters: Iterable[Tensor]) -> list["LocalSteps"]:
    """Returns the `LocalSteps` of each model that has `sync_every` and holds any of `parameters`."""
    handles = process_registry().with_state(parameters)
    return [handle.averager for handle in handles if isinstance(handle.averager, LocalSteps)]


def after_prepared_step(optimizer: Optimizer) -> None:
    """
    Puts the shared weights back into the optimizer's models. Called at the end of `AcceleratedOptimizer.step`.

    That method skips the real optimizer during accumulation and after an overflow, so torch's step hooks may not run.
    """
    for steps in local_steps_of(parameters_of(optimizer)):
        steps.watch.put_back()


def start_local_steps(handle: Handle) -> None:
    """Turns local steps on for a model. Called on every rank when the model gets a handle with `sync_every`."""
    if not isinstance(handle, DDPHandle):
        raise ValueError(
            f"`sync_every` works with DDP only, and this model is under {handle.parallelism}. Turn it off."
        )
    if handle.peers.size() == 1:
        handle.notices.say("`ddp_sync_every` is idle, as the model has only one rank.")
    elif not isinstance(handle.averager, LocalSteps):
        # `prepare` may have added the field to a handle that `attach` made.
        handle.settings = review(handle.settings)
        handle.averager = LocalSteps(handle)


class LocalSteps(Stateful):
    """
    The local steps of one model. All ranks must construct it together.

    Attributes:
        count: The synchronised backward passes so far, including those before a resume. A load sets it.
        sends_at_close: Whether `handle.close()` sends the pending changes, or throws them away.
    """

    has_state = sends_at_close = True
    count = 0
    # Like `count`, but the same on all ranks even if only some have loaded a checkpoint. It chooses the fragment.
    _clock: int | None = None
    _has_run_forward = False
    _in_flight: torch.futures.Future | None = None

    def __init__(self, handle: DDPHandle) -> None:
        model, settings = handle.model(), handle.settings
        assert isinstance(model, DistributedDataParallel)
        handle.check_torch(lambda: read_private_names(model))
        self._handle, self._hook = handle, handle.bucket_hook or handle.start_engine(settings)
        self._start, self._period = settings.option(START.name), settings.fields[SYNC_EVERY.name]
        by_machine = len(handle.topology.nodes) > 1 and settings.option("within_node") != "flat"
        replicas = handle.topology.nodes if by_machine else [[rank] for rank in range(handle.group.size())]
        members = next(ranks for ranks in replicas if handle.group.rank() in ranks)
        self._replica = open_subgroup(handle.group, members, handle.device)
        self._exchange = WeightExchange(handle, settings, self._hook, self._period)
        self._momentum = OuterMomentum(
            self._exchange.chunks, settings.option(MOMENTUM.name), len(replicas), handle.device
        )
        devices = list(dict.fromkeys(parameter.device for parameter in handle.parameters))
        self._pipeline = BucketPipeline(settings.name, self._exchange.transport, devices)
        self._gate = Gate(model.module, handle.device, self._period) if self._start == "auto" else None
        self.watch = StepWatch(self._exchange.chunks, self._may_put_back)
        self._is_local = self.watch.has_parted = self._start == 0
        self._optimizers = OptimizerWatch(handle, self.watch, self._part_if_due)
        handle.on_step = self._optimizers.after_update_by_hand
        # This watch sees local steps too, and so replaces the hook's own.
        self._bypass = BypassWatch("of `sync_every`", self._on_bucket, handle.parameters, handle.notices.is_main)
        handle.expect_local_steps()
        slot_of(model).callback = self._bypass
        listen_to_steps(self._bypass)
        self._module_hooks = [
            model.register_forward_pre_hook(TransientHook(self._before_forward)),
            model.register_forward_hook(TransientHook(self.watch.after_forward), always_call=True),
            *self.watch.watch_saves_and_loads(model.module),
        ]
        handle.on_close(close_with(model, self._close))
        handle.on_close(self._send_the_rest)
        handle.notices.say(
            f"Local steps: {len(replicas)} replicas, each a {'machine' if by_machine else 'rank'}, average each "
            f"weight once in {self._period} steps, "
            + ("as soon as the weights move slowly." if self._gate else f"after {self._start} steps of ordinary DDP.")
        )

    def _before_forward(self, model: DistributedDataParallel, inputs: tuple) -> None:
        if is_in_join(model):
            refuse("uneven inputs", "Give every rank as many batches and leave out `join_uneven_inputs`")
        self.watch.forget_failed_steps()
        if torch.is_grad_enabled():
            self._has_run_forward = True
            self.watch.swap_in()
            self._optimizers.updates.before_forward()
        elif not model.module.training:
            self.watch.put_back()
        if self._is_local and model.will_sync_module_buffers():
            # DDP would broadcast the buffers to all ranks. It sets this flag anew after each forward pass.
            model.require_forward_param_sync = False
            if self._replica.size() > 1:
                broadcast_from_first([buffer.data for buffer in shared_buffers(model).values()], self._replica)

    def _on_bucket(self, bucket: dist.GradBucket) -> torch.futures.Future:
        if bucket.index() == 0:
            self._start_exchange(bucket.buffer())
        if bucket.is_last():
            after_backward(partial(self._end_backward, Timestamp(self._handle.device)))
        if not self._is_local:
            return self._hook(bucket)
        buffer, size, counters = bucket.buffer(), self._replica.size(), self._handle.counters
        counters.count_plain(
            all_reduce_bytes(buffer, self._handle.group.size()), self._exchange.transport.all_reduce_fraction
        )
        counters.count_bytes(all_reduce_bytes(buffer, size), 0)
        if size == 1:
            return noop_hook(None, bucket)
        return self._replica.allreduce([buffer.div_(size)]).get_future().then(lambda future: future.value()[0])

    def _start_exchange(self, first_bucket: Tensor) -> None:
        device = self._handle.device
        refuse_capture(device, "A backward pass under `sync_every`")
        if not self._has_run_forward:
            refuse("`model.forward(...)`, which skips the model's hooks", "Call `model(...)`")
        if self._clock is None:
            self._clock = self._start_clock()
        self._part_if_due()
        self.watch.swap_in()
        self._started = Timestamp(device)
        if self.watch.has_parted:
            self._pipeline.begin()
            jobs = self._exchange.jobs(self._clock % self._period, self._on_mean_change)
            self._in_flight = self._pipeline.submit(first_bucket, jobs, self._started, lambda: None)

    def _start_clock(self) -> int:
        """
        Returns the step count that all ranks go on from, which is the highest `count` of any rank.

        Called in the first backward pass, because a script that resumes has loaded its checkpoint by then.
        """
        count = to_device(torch.tensor([self.count], device="cpu"), self._handle.device)
        self._exchange.transport.all_reduce(count, dist.ReduceOp.MAX).wait()
        self._is_local = self._gate is None and int(count) >= self._start
        for chunk in self._exchange.chunks if self._gate else ():
            chunk.buffer.copy_(chunk.copy_weights())
        return int(count)

    def _part_if_due(self) -> None:
        """
        Lets the replicas start to differ, if the next step is the first local one. Until then nothing is swapped.

        Called after an optimizer's step, when the script is not perturbing the weights as SAM does. It is called again
        when a backward pass starts, in case the step was skipped.
        """
        if self._is_local and not self.watch.has_parted:
            self.watch.drop_pending()
            self.watch.has_parted = True

    def _on_mean_change(self, chunk: Chunk, change: Tensor) -> None:
        self._momentum.lengthen(chunk, change)
        if self._gate:
            self._gate.add(chunk, change)

    def _wait_for_exchange(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is not None:
            in_flight.wait()

    def _end_backward(self, last_bucket: Timestamp) -> None:
        """Called once DDP has written the gradients. Waits for the exchange, and chooses the kind of the next step."""
        handle, model = self._handle, self._handle.model()
        assert self._clock is not None and isinstance(model, DistributedDataParallel)
        # The hook has counted its own wait for gradients.
        waiting_since, was_local = last_bucket if self._is_local else Timestamp(handle.device), self._is_local
        self._wait_for_exchange()
        fragment = self._exchange.fragments[self._clock % self._period]
        if self.watch.has_parted:
            self.watch.swap_in()
            # Own weights are rounded by their first swap against new shared weights, and by no later one. Swapping
            # now keeps a save before the optimizer's step from changing a bit of training.
            for to_own in (False, True):
                swap((piece for chunk in fragment for piece in chunk.pieces), to_own)
        elif self._gate:
            # Until the replicas part, the buffers hold the weights of one period ago. The change since then tells the
            # gate how fast the weights move, and gives the momentum a running start.
            for chunk in fragment:
                weights = chunk.copy_weights()
                self._on_mean_change(chunk, write_change(torch.empty_like(weights), weights, chunk.buffer))
                chunk.buffer.copy_(weights)
        self.count, self._clock = self.count + 1, self._clock + 1
        if self._clock % self._period == 0:
            self._end_period(model)
        self._is_local |= self._gate is None and self._clock >= self._start
        find_unused_parameters_over(model, self._replica if self._is_local else model.process_group)
        handle.counters.add_wait(waiting_since, Timestamp(handle.device), self._started if was_local else None)
        if was_local:
            handle.counters.end_step(is_local=True)
        self._optimizers.updates.after_backward()
        # A loop that skips the optimizer's step still clears the gradients.
        self.watch.put_back_after(each.grad for each in handle.parameters if each.grad is not None)

    def _end_period(self, model: DistributedDataParallel) -> None:
        """The blocking part of every Nth step: compares the ranks' shared weights and buffers, and asks the gate."""
        handle, figures = self._handle, [self._momentum.products, *([self._gate.movement] if self._gate else [])]
        agreed = self._exchange.end_period(self.watch.has_parted, *figures)
        if any(chunk.has_drifted for chunk in self._exchange.chunks):
            handle.notices.warn(
                "The ranks' weights differ between steps, so local steps replace those weights by their average. Edit "
                "weights on all ranks alike, and not by `.grad`, which differs between replicas."
            )
        steadiness = self._momentum.end_period(agreed[:3])
        if self._is_local and model.broadcast_buffers and (buffers := shared_buffers(model)):
            everyone = Transport(handle.group, handle.topology, handle.counters.count_bytes, handle.device)
            broadcast_differing({name: buffer.data for name, buffer in buffers.items()}, everyone)
        if self._gate and self._gate.end_period(agreed[3], steadiness) != self._is_local:
            self._is_local = not self._is_local
            now = "slowly, so steps are local" if self._is_local else "fast, so gradients are averaged as well"
            handle.notices.say(f"Local steps: after step {self._clock} the weights move {now}.")
        # Replicas that average their gradients move as far as DDP does, and need no push.
        if self._gate and not self._is_local:
            self._momentum.gain = 0.0

    def _may_put_back(self) -> bool:
        """Called before the shared weights are swapped back in. Returns whether that swap may go ahead."""
        # A backward pass that has raised leaves its exchange in flight.
        self._wait_for_exchange()
        # If the module has been wrapped again since, its weights belong to the new wrapper.
        return process_registry().owners(islice(self._handle.parameters, 1)).keys() <= {self._handle}

    def save(self, parameters: list[Tensor]) -> SavedValues:
        return {COUNT.name: self.count, VELOCITIES.name: self._momentum.save(parameters)}

    def load(self, state: HookState, parameters: list[Tensor]) -> list[str]:
        # The pending change belongs to the weights that a checkpoint of another step replaces.
        if self.watch.has_parted and self.count != state.values[COUNT.name]:
            self.watch.drop_pending()
        self.count, saved = state.values[COUNT.name], state.values[VELOCITIES.name]
        self._momentum.load(saved, parameters)
        is_dropped = saved and not self._momentum.decay
        return [f"its outer momentum is dropped, as `{MOMENTUM.name}` is now 0"] if is_dropped else []

    def _send_the_rest(self) -> None:
        """Called by `handle.close()`. Leaves all ranks with one model and one optimizer state, as plain DDP needs."""
        self._part_if_due()
        if self.watch.has_parted and self.sends_at_close:
            self.watch.swap_in()
            self._exchange.average_everything()
            self._optimizers.share_state()

    def _close(self) -> None:
        """
        Puts the shared weights back, and removes all hooks of local steps. It does not communicate.

        `handle.close()` calls this after `_send_the_rest`. It is also called when the model is collected, and at exit.
        """
        self._pipeline.close()
        self._in_flight, self._bypass.is_silent, self._handle.on_step = None, True, lambda: None
        # A hook of an optimizer's step may close the handle, and that step then ends unseen.
        self.watch.open_steps.clear()
        self.watch.put_back()
        self._optimizers.close()
        for hook in self._module_hooks:
            hook.remove()
        if isinstance(model := self._handle.model(), DistributedDataParallel):
            find_unused_parameters_over(model, model.process_group)
