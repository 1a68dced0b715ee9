"""
Implements local steps: trains a DDP model as several *replicas* that average their weights now and then, unseen by the
user's script. A replica is the ranks of one machine. On one machine, or with `within_node=flat`, each rank is a
replica.

Between steps the model holds the *shared* weights, which have the same bits on all ranks. Each replica also has a
*pending change*: what the replica has learned and not yet sent. With `sync_every=N`, a step has these stages:

1. The first forward pass swaps in the replica's own weights, which are the shared weights plus the pending change.
2. DDP's first bucket starts the exchange of one Nth of the weights, a *fragment*, which runs beside the backward pass.
   The replicas' mean pending change, plus a momentum term, is added to the fragment's shared weights. Fragments take
   turns, as in Streaming DiLoCo (https://arxiv.org/abs/2501.18512).
3. Gradients are averaged within the replica. While the weights move fast, the model's communication hook averages them
   over all ranks instead.
4. The backward pass ends by waiting for the exchange, so nothing is in flight between steps.
5. The optimizer steps. The shared weights are swapped back, and the update becomes part of the pending change.

Until `start_localSGD_iter` allows the first local step, training is ordinary DDP, and no weights are swapped or sent.

Weights and gradients are sent only in stages 2 to 4, which all lie in a backward pass that DDP synchronises. Every
rank takes the same number of those passes, whatever the script skips, evaluates or saves.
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
from .refusals import RestoreCheck, refuse
from .step_watch import StepWatch
from .swap import swap


def local_steps_of(parameters: Iterable[Tensor]) -> list["LocalSteps"]:
    """
    Returns the `LocalSteps` object of each model that is training with `sync_every` and holds any of `parameters`.
    """
    handles = process_registry().with_state(parameters)
    return [handle.averager for handle in handles if isinstance(handle.averager, LocalSteps)]


def after_prepared_step(optimizer: Optimizer) -> None:
    """
    Restores the weights that all ranks share in each model that `optimizer` trains with `sync_every`.

    During a step, such a model holds this rank's locally trained weights. `AcceleratedOptimizer.step` calls this
    function at its end. That method skips the real optimizer during gradient accumulation and after an overflow, so
    torch's step hooks, which normally restore the weights, may not run.
    """
    for steps in local_steps_of(parameters_of(optimizer)):
        steps.watch.put_back()


def start_local_steps(handle: Handle) -> None:
    """
    Makes the model that `handle` manages take local steps, which average weights in place of gradients.

    Called on every rank if the handle's settings include `sync_every`. It raises `ValueError` unless the model is
    under DDP. With one rank it only prints a message, and it does nothing if local steps are on already.
    """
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
    Trains one DDP model with `sync_every=N`: replicas of the model train apart, and average each weight once in N
    steps.

    A replica is normally the ranks of one machine, or a single rank if the job has one machine. The constructor takes
    over DDP's communication hook and adds hooks to the model and the optimizers, which then drive everything. All
    ranks must construct it together. `handle` manages the model's communication, and supplies the settings.

    Attributes:
        count: The number of backward passes outside `no_sync` so far. Loading a checkpoint sets it.
        sends_at_close: Whether `handle.close()` averages what the replicas have learned and not yet sent, or discards
            it.
        watch: Swaps the model between the replica's own weights and the weights that all ranks share.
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
        self._gate = Gate(model.module, handle.device) if self._start == "auto" else None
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
        """
        Gives the model the right weights for a forward pass under local steps. This is a forward pre-hook.

        A pass that trains gets this rank's locally trained weights. Any other pass in evaluation mode gets the weights
        that all ranks share. In a local step, DDP's broadcast of module buffers is confined to the ranks that average
        their gradients with this rank, so that one replica may evaluate alone. The method raises `ValueError` inside
        DDP's `join`, and if weights are being updated without an optimizer.
        """
        if is_in_join(model):
            refuse("uneven inputs", "Give every rank as many batches and leave out `join_uneven_inputs`")
        self.watch.forget_failed_steps()
        if self.watch.is_training_pass():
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
        """
        Averages one bucket of gradients, and returns a future of the result. This is DDP's hook under `sync_every`.

        In a local step, the bucket is averaged uncompressed within this rank's replica: its machine, or this rank
        alone. In any other step, the model's communication hook averages the bucket over all ranks. The first bucket
        also calls `_start_exchange`, and the last bucket schedules `_end_backward`.
        """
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
        """
        Starts to average the fragment (one of `sync_every` parts of the weights) whose turn it is, without waiting for
        it.

        Called on all ranks with the gradients of DDP's first bucket, which are not changed. No weights are sent before
        local steps have begun. The first call blocks while the ranks agree on the step count. The method raises during
        the capture of a CUDA graph, and if the script has bypassed the model's hooks by calling `model.forward`.
        """
        device = self._handle.device
        refuse_capture(device, "A backward pass under `sync_every`")
        if not self._has_run_forward:
            refuse("`model.forward(...)`, which skips the model's hooks", "Call `model(...)`")
        if self._clock is None:
            self._refuse_shared_parameters()
            self._clock = self._start_clock()
        if self._gate and self.watch.has_stepped:
            self._gate.count_update()
        self.watch.count_synced_pass()
        self._part_if_due()
        self.watch.swap_in()
        self._started = Timestamp(device)
        if self.watch.has_parted:
            self._pipeline.begin()
            jobs = self._exchange.jobs(self._clock % self._period, self._on_mean_change)
            self._in_flight = self._pipeline.submit(first_bucket, jobs, self._started, lambda: None)

    def _refuse_shared_parameters(self) -> None:
        """Raises `ValueError` if a model that was wrapped later has some of this model's parameters too."""
        if process_registry().owners(self._handle.parameters).keys() - {self._handle}:
            refuse("two wrapped models that share parameters", "Prepare one module that holds both")

    def _start_clock(self) -> int:
        """
        Returns the step count that all ranks go on from, which is the highest `self.count` of any rank.

        All ranks call this method in the first backward pass, because a script that resumes has loaded its checkpoint
        by then. It blocks for an all-reduce. It also decides whether this step is local, that is, skips the averaging
        of gradients between machines. With `start_localSGD_iter=auto`, it copies the weights, to measure how fast they
        move.
        """
        count = to_device(torch.tensor([self.count], device="cpu"), self._handle.device)
        self._exchange.transport.all_reduce(count, dist.ReduceOp.MAX).wait()
        self._is_local = self._gate is None and int(count) >= self._start
        for chunk in self._exchange.chunks if self._gate else ():
            chunk.buffer.copy_(chunk.copy_weights())
        return int(count)

    def _part_if_due(self) -> None:
        """
        Starts to keep this rank's own weights apart from those that all ranks share, if the first local step is due.

        Until then, training is ordinary DDP with one set of weights. The method is called after an optimizer's step,
        when the script is not perturbing the weights as SAM (sharpness-aware minimization) does. In case that step was
        skipped, it is called again when a backward pass starts, and when local steps are closed.
        """
        if self._is_local and not self.watch.has_parted:
            self.watch.drop_pending()
            self.watch.has_parted = True
            self._optimizers.restores = RestoreCheck(self._handle.parameters, self._handle.device)

    def _on_mean_change(self, chunk: Chunk, change: Tensor) -> None:
        """
        Adds momentum in place to `change`, the ranks' mean change of the weights in `chunk` over `sync_every` steps.

        With `start_localSGD_iter=auto`, the result also counts towards the measure of how fast the weights move.
        """
        self._momentum.lengthen(chunk, change)
        if self._gate:
            self._gate.add(chunk, change)

    def _wait_for_exchange(self) -> None:
        """Waits for the averaging of weights that `_start_exchange` has started, if any is still in flight."""
        in_flight, self._in_flight = self._in_flight, None
        if in_flight is not None:
            in_flight.wait()

    def _end_backward(self, last_bucket: Timestamp) -> None:
        """
        Finishes a backward pass under `sync_every`. Called on all ranks once DDP has written the gradients.

        It waits for any averaging of weights that the pass has started, and counts the step. Once in `sync_every`
        steps it calls `_end_period`. It then settles whether the next step is local, that is, skips the averaging of
        gradients between machines. `last_bucket` is the time at which DDP handed over its last bucket, for the
        statistics.
        """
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
        self._optimizers.restores.after_backward()
        # A loop that skips the optimizer's step still clears the gradients.
        self.watch.put_back_after(each.grad for each in handle.parameters if each.grad is not None)

    def _end_period(self, model: DistributedDataParallel) -> None:
        """
        Runs the checks that are due on all ranks once in `sync_every` steps. It communicates, and blocks.

        1. Once local steps have begun, it warns if weights that should be equal on all ranks differ.
        2. It sets the strength of the momentum on the averaged weight changes.
        3. If steps are local and DDP has `broadcast_buffers`, it gives all ranks the first rank's module buffers.
        4. With `start_localSGD_iter=auto`, it decides from how fast the weights move whether the next steps are local,
           that is, skip the averaging of gradients between machines. They never are if any rank's loop has been seen
           to restore a copy of the weights within a step.
        """
        handle, figures = self._handle, [self._momentum.products, *([self._gate.figures] if self._gate else [])]
        if self._gate and self._optimizers.has_seen_restores:
            self._gate.keep_closed()
            handle.notices.warn(
                "`sync_every` takes no local steps, because this loop changes the weights for a pass and then "
                "restores them. Training goes on as ordinary DDP under the hook."
            )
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
        if self._gate and self._gate.end_period(agreed[3:], steadiness) not in (None, self._is_local):
            self._is_local = not self._is_local
            now = "slowly, so steps are local" if self._is_local else "fast, so gradients are averaged as well"
            handle.notices.say(f"Local steps: after step {self._clock} the weights move {now}.")
        # Replicas that average their gradients move as far as DDP does, and need no push.
        if self._gate and not self._is_local:
            self._momentum.gain = 0.0

    def _may_put_back(self) -> bool:
        """
        Returns whether the weights that all ranks share may now be swapped back into the model.

        The result is `False` if the module has since been wrapped again and has a newer handle. The method first waits
        for any averaging of weights that is in flight.
        """
        # A backward pass that has raised leaves its exchange in flight.
        self._wait_for_exchange()
        # If the module has been wrapped again since, its weights belong to the new wrapper.
        return process_registry().owners(islice(self._handle.parameters, 1)).keys() <= {self._handle}

    def save(self, parameters: list[Tensor]) -> SavedValues:
        """
        Returns the state of local steps for a checkpoint: the step count, and the momentum buffers of `parameters`.

        What this rank has learned and not yet averaged is not saved. The method does not communicate.
        """
        return {COUNT.name: self.count, VELOCITIES.name: self._momentum.save(parameters)}

    def load(self, state: HookState, parameters: list[Tensor]) -> list[str]:
        """
        Restores the step count of local steps, and the momentum buffers of `parameters`, from a checkpoint's `state`.

        If the checkpoint is of another step, what this rank has learned and not yet averaged is discarded. Returns
        texts for warnings: one if saved momentum is dropped because `outer_momentum` is now 0, and otherwise none.
        """
        # The pending change belongs to the weights that a checkpoint of another step replaces.
        if self.watch.has_parted and self.count != state.values[COUNT.name]:
            self.watch.drop_pending()
        self.count, saved = state.values[COUNT.name], state.values[VELOCITIES.name]
        self._momentum.load(saved, parameters)
        is_dropped = saved and not self._momentum.decay
        return [f"its outer momentum is dropped, as `{MOMENTUM.name}` is now 0"] if is_dropped else []

    def _send_the_rest(self) -> None:
        """
        Averages what the ranks have learned and not yet sent, and gives all ranks the first rank's optimizer state.

        Plain DDP can then go on. All ranks call this method when the model's `Handle` is closed, and it blocks.
        Nothing is sent if local steps never began, or if `sends_at_close` is off.
        """
        self._part_if_due()
        if self.watch.has_parted and self.sends_at_close:
            self.watch.swap_in()
            self._exchange.average_everything()
            self._optimizers.share_state()

    def _close(self) -> None:
        """
        Restores the weights that all ranks share, and removes the hooks that local steps put on modules and
        optimizers.

        It starts no communication. Closing the model's `Handle` calls this method after `_send_the_rest`. It is also
        called when the model is garbage-collected, and at exit.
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
