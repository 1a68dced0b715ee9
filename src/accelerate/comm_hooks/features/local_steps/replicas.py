"""Runs a DDP model as replicas that average their gradients within themselves, and meet every few steps."""

import weakref
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ...agreement import require_agreement
from ...averaging.base import Stateful
from ...averaging.hook_state import HookState
from ...config.schema import SavedValues
from ...ddp.handle import DDPHandle
from ...ddp.parameters import names_of, shared_buffers
from ...ddp.registration import slot_of, stop_watching_forward, watch_forward
from ...ddp.start_up import send_differing
from ...handle import Handle
from ...registry import process_registry
from ...runtime.clock import Timestamp, refuse_capture
from ...runtime.digests import differ
from ...runtime.lifetime import close_with
from ...runtime.optimizers import listen_to_steps
from ...runtime.subgroups import open_subgroup
from ...runtime.torch_internals import after_backward, broadcast_from_first, is_in_join
from ...runtime.transport import all_reduce_bytes
from ..sharded_optimizer.entry import is_zero
from . import COUNT, MOMENTUM, START, SYNC_EVERY, VELOCITIES, review
from .ddp_internals import read_reducer_names, reduce_over
from .momentum import OuterMomentum
from .weight_average import WeightAverage


UNEVEN_INPUTS = (
    "`sync_every` needs every rank to take as many steps, so it cannot go with uneven inputs. Keep "
    "`even_batches=True` and leave out `join_uneven_inputs`, or turn `sync_every` off."
)
SHARDED = "`sync_every` needs every rank to step the whole model. Use a plain optimizer, or turn `sync_every` off."
# Some methods, such as SAM, step twice for one step of the loop.
_MOST_UNCOUNTED = 2

# All that are open in this process.
running: set["LocalSteps"] = set()


def local_steps_of(parameters: Iterable[Tensor]) -> list["LocalSteps"]:
    handles = process_registry().owners(parameters) if running else ()
    return [handle.averager for handle in handles if isinstance(handle.averager, LocalSteps)]


def start_local_steps(handle: Handle) -> None:
    """Every rank must call it."""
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
    The local steps of one model. A replica is a machine, or on one machine a rank. All ranks must construct it.

    Attributes:
        count: The optimizer steps so far.
        is_local: Whether the steps of ordinary DDP are over.
    """

    has_state = True

    def __init__(self, handle: DDPHandle) -> None:
        model, settings = handle.model(), handle.settings
        assert isinstance(model, DistributedDataParallel)
        handle.check_torch(lambda: read_reducer_names(model))
        hook = handle.bucket_hook or handle.start_engine(settings)
        self._handle, self.model, self._meter = handle, weakref.ref(model), handle.meter
        self._slot, self._ordinary = slot_of(model), slot_of(model).callback
        self._between = hook.averager.transport.all_reduce_fraction
        self._start, handle.period = settings.option(START.name), settings.fields[SYNC_EVERY.name]
        by_machine = len(handle.topology.nodes) > 1 and settings.option("within_node") != "flat"
        replicas = handle.topology.nodes if by_machine else [[rank] for rank in range(handle.group.size())]
        members = next(ranks for ranks in replicas if handle.group.rank() in ranks)
        self._replica = open_subgroup(handle.group, members, handle.device)
        names = {p: own for p, own in names_of(model).items() if p in handle.parameters}
        self._weights = WeightAverage(handle, settings, names)
        decay = settings.option(MOMENTUM.name)
        self._momentum = OuterMomentum(decay, len(replicas)) if decay else None
        # The optimizers that have taken the present step, and those that took the one before.
        self._stepped: set[int] = set()
        self._expected: set[int] = set()
        self._uncounted, self._has_trained, self._plain_bytes = 0, False, 0.0
        self._go_to(0)
        watch_forward(model, "local_steps", self._before_forward)
        listen_to_steps(self)
        running.add(self)
        handle.on_step = self.step
        handle.expect_local_steps()
        handle.on_close(close_with(model, self._close))
        handle.on_close(lambda: self.meet() if self.is_pending else None)
        handle.notices.say(
            f"Local steps: from step {self._start}, {len(replicas)} replicas, each a "
            f"{'machine' if by_machine else 'rank'}, average their weights every {handle.period} steps."
        )

    def _go_to(self, count: int) -> None:
        """Goes on from `count` steps, with weights that all replicas share."""
        self.count = self._met_at = count
        self._weights.forget()
        self._set_local(count >= self._start)

    def _set_local(self, is_local: bool) -> None:
        self.is_local = self._weights.is_watching = is_local
        self._slot.callback = self._average_in_replica if is_local else self._ordinary
        if (model := self.model()) is not None:
            reduce_over(model, self._replica if is_local else model.process_group)

    @property
    def is_pending(self) -> bool:
        """Whether the replicas have stepped since they last met."""
        return self.count > self._met_at

    def owns(self, parameters: list[Tensor]) -> bool:
        return self in local_steps_of(parameters)

    def _before_forward(self, model: DistributedDataParallel) -> None:
        if is_in_join(model):
            raise ValueError(UNEVEN_INPUTS)
        if torch.is_grad_enabled():
            self._has_trained = True
            self._weights.before_training()
        if self.is_local and model.will_sync_module_buffers():
            # DDP would broadcast them to all ranks. It sets this flag anew after each forward pass.
            model.require_forward_param_sync = False
            if self._replica.size() > 1:
                broadcast_from_first([buffer.data for buffer in shared_buffers(model).values()], self._replica)

    def _average_in_replica(self, bucket: dist.GradBucket) -> torch.futures.Future:
        buffer, size, device = bucket.buffer(), self._replica.size(), self._handle.device
        self._plain_bytes += all_reduce_bytes(buffer, self._handle.group.size())
        self._meter.count_bytes(all_reduce_bytes(buffer, size), 0)
        if bucket.is_last():
            refuse_capture(device, "A backward pass under `sync_every`")
            self._meter.end_step()
            if size > 1:
                ready = Timestamp(device)
                after_backward(lambda: self._meter.add_wait(ready, Timestamp(device)))
        work = self._replica.allreduce([buffer.div_(size) if size > 1 else buffer])
        return work.get_future().then(lambda future: future.value()[0])

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        if is_zero(optimizer) and self.owns(parameters):
            raise ValueError(SHARDED)

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        if self._has_trained and self.owns(parameters):
            self._uncounted, self._has_trained = self._uncounted + 1, False
            if self._uncounted > _MOST_UNCOUNTED:
                raise RuntimeError(
                    "`sync_every` cannot count these steps, so the replicas would never meet. Pass the optimizer to "
                    "`prepare` and step the one that it returns, or after `attach` call `handle.step()` after each."
                )

    def step(self, optimizer: object = None) -> None:
        """Counts a step, and meets if that is due. The model's optimizers take a step together, one after another."""
        if not self._stepped or id(optimizer) in self._stepped:
            self.count, self._expected, self._stepped = self.count + 1, self._stepped, set()
        self._stepped.add(id(optimizer))
        self._uncounted = 0
        self._weights.after_training()
        if self.count <= self._start:
            if self.count < self._start or self.has_all_steps:
                self._go_to(self.count)
        elif not self.is_local:
            self._go_to(self.count)
        elif self._period_end > self._met_at and (self.count > self._period_end or self.has_all_steps):
            self.meet()

    @property
    def _period_end(self) -> int:
        """The count at which the latest whole period ended."""
        return self.count - (self.count - self._start) % self._handle.period

    @property
    def has_all_steps(self) -> bool:
        """Whether every optimizer that took the last step has taken this one."""
        return self._stepped >= self._expected

    def meet(self) -> None:
        """Averages the weights, if there have been steps since the last time. Every rank must call it."""
        transport, device, model = self._weights.transport, self._handle.device, self.model()
        start, is_due = Timestamp(device), self.is_local and self.is_pending
        if differ(torch.tensor([self.count, is_due], device=device), transport).any():
            message = (
                "The replicas have taken different numbers of steps. {}. Under `sync_every`, step on every rank "
                "alike, and leave it to the accelerator's scaler to skip a step."
            )
            steps = f"{self.count}, of which {self.count - self._met_at} since they met"
            require_agreement(lambda: steps, lambda *_: steps, transport.group, device, message)
        if is_due:
            # Any other meeting is for an evaluation or a save, which gets the plain average.
            self._weights.average(self._momentum if self._period_end > self._met_at else None)
            self._met_at = self.count
            if model is not None and model.broadcast_buffers and (buffers := shared_buffers(model)):
                send_differing({name: buffer.data for name, buffer in buffers.items()}, transport)
            # Only now, so that the ratios of `comm_stats` are those of whole periods.
            self._meter.count_plain(self._plain_bytes, self._between)
            self._meter.add_wait(start, Timestamp(device))
            self._plain_bytes = 0.0

    def save(self, parameters: list[Tensor]) -> SavedValues:
        velocities = self._momentum.velocities if self._momentum else {}
        copies = {p: velocities[p].to("cpu", copy=True) for p in parameters if p in velocities}
        return {COUNT.name: self.count, VELOCITIES.name: copies}

    def load(self, state: HookState, parameters: list[Tensor]) -> list[str]:
        self._stepped = set()
        self._go_to(state.values[COUNT.name])
        saved = state.values[VELOCITIES.name]
        if self._momentum is None:
            return [f"its outer momentum is dropped, as `{MOMENTUM.name}` is now 0"] if saved else []
        for parameter in parameters:
            self._momentum.velocities.pop(parameter, None)
            if parameter in saved:
                self._momentum.velocities[parameter] = saved[parameter].to(parameter.device, torch.bfloat16, copy=True)
        return []

    def _close(self) -> None:
        running.discard(self)
        self._weights.forget()
        self._set_local(False)
        self._handle.on_step, self._handle.period = lambda: None, 1
        if (model := self.model()) is not None:
            stop_watching_forward(model, "local_steps")
