"""Takes over an optimizer's `step` and state dict in place, so that schedulers and scalers keep working."""

import operator
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ...averaging.bucket import ParameterSpec
from ...handle import Handle
from ...runtime.clock import refuse_capture
from ...runtime.lifetime import close_with
from ...runtime.optimizers import parameters_of
from ...runtime.state_server import StateServer, broadcast_data
from ...runtime.stats import Stats
from ...runtime.topology import Topology
from ...runtime.transport import Transport
from .assignment import Assignment
from .checks import require_alike, require_unchanged
from .gradients import ModelGradients
from .inner_optimizer import InnerOptimizer
from .optim_internals import Closure, as_step, check_torch_for_sharding
from .state import ShardedState
from .stepping import Stepper


class OptimizerSharding:
    """
    Shards one optimizer, which holds it. It holds the optimizer only weakly, so that dropping that frees the state.

    Args:
        inner: A real torch optimizer of the same class and settings, to do the work.
    """

    def __init__(self, optimizer: Optimizer, inner: Optimizer, assignment: Assignment, device: torch.device) -> None:
        check_torch_for_sharding()
        self._reference = weakref.ref(optimizer)
        self.assignment = assignment
        self._device = device
        self.topology = Topology.discover(assignment.group, device)
        self._transport = Transport(assignment.group, self.topology, self._count_bytes, device)
        self._inner = InnerOptimizer(optimizer, inner)
        self.stepper = Stepper(self._inner, self._transport, assignment)
        server = StateServer(assignment.group, device, "the sharded optimizer's state")
        close_with(optimizer, server.release)
        self._state = ShardedState(self._inner, assignment.placements, server)
        self._meter: Stats | None = None
        self._gradients: list[tuple[ModelGradients, list[ParameterSpec]]] = []
        # What the last step saw of the models' exchanges, and of the parameters' types.
        self._last_seen: tuple[list[int], list[tuple]] = ([], [])
        self._known_parameters = 0
        self._unsharded_steps = 0
        vars(optimizer).update(
            step=as_step(self._optimizer, self._step),
            state_dict=lambda: self._state.as_unsharded(self._optimizer()),
            load_state_dict=lambda state_dict: self._state.load(self._optimizer(), state_dict),
            # The next step shards it.
            add_param_group=lambda param_group: self._forward("add_param_group", param_group),
            consolidate_state_dict=lambda to=0: None,
            # A copy or a pickle of the optimizer is an unsharded one.
            __getstate__=lambda: self._state.as_unsharded(self._optimizer(), "__getstate__"),
        )
        if type(inner).zero_grad is not type(optimizer).zero_grad:
            vars(optimizer)["zero_grad"] = wraps(inner.zero_grad)(partial(self._forward, "zero_grad"))

    def _optimizer(self) -> Optimizer:
        optimizer = self._reference()
        assert optimizer is not None
        return optimizer

    def _forward(self, method: str, *arguments: object, **keywords: object) -> None:
        """Calls a method that touches no state, as the user's class defines it."""
        optimizer = self._optimizer()
        with self._inner.holding(optimizer.param_groups, {}) as inner:
            getattr(inner, method)(*arguments, **keywords)

    def expect_saves(self, count: int) -> None:
        """Notes that `count` other ranks are saving. It raises if this rank could not serve them."""
        self._state.expect_saves(count)

    def _count_bytes(self, within_node: float, between_nodes: float) -> None:
        if self._meter is not None:
            self._meter.count_bytes(within_node, between_nodes)

    def connect(self) -> list[Handle]:
        """Shards the parameters that are ready for it, and returns their models' handles. All ranks call it."""
        parameters = parameters_of(self._optimizer())
        self._known_parameters = len(parameters)
        self._state.keep_own_shards(self._optimizer(), self.assignment.place(parameters))
        found = self.assignment.request_gradients(parameters)
        self._meter = list(found)[-1].handle.meter if found else self._meter
        self._gradients = [(each, [each.hook.specs[p] for p in own]) for each, own in found.items()]
        for each in found:
            each.states.add(self._state)
            each.handle.traffic = ("gradients", "weights")
        return [each.handle for each in found]

    def _check(self, parameters: list[Tensor]) -> None:
        """Raises before a step that would not be the unsharded optimizer's."""
        placements = self.assignment.placements
        require_unchanged(placements)
        for gradients, specs in self._gradients:
            gradients.require_averaged(specs)
        exchanges, types = [each.hook.syncs for each, _ in self._gradients], [(p.dtype, p.device) for p in parameters]
        exchanges_before, types_before = self._last_seen
        # Comparing costs a collective, so only if DDP may not have run. A new type or device detaches its hooks.
        suspect = types != types_before or any(map(operator.eq, exchanges, exchanges_before))
        if suspect and placements and self.assignment.uses_engine:
            require_alike([p for p in parameters if p in placements], self._transport, self._device)
        self._last_seen = (exchanges, types)

    def _step(self, closure: Closure) -> object:
        refuse_capture(self._device, "A sharded optimizer's step")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        optimizer = self._optimizer()
        parameters = parameters_of(optimizer)
        if self._state.is_whole:
            self._unsharded_steps += 1
            with torch.no_grad():
                self.stepper.step_whole(optimizer)
            return loss
        if len(parameters) != self._known_parameters:
            self.connect()
        self._check(parameters)
        if not self.assignment.placements and self._transport.rank == 0:
            warnings.warn("`shard_optimizer` has no effect: no model of these parameters was prepared.", stacklevel=1)
        with self._state.updating(optimizer), torch.no_grad():
            waits = self.stepper.step_and_gather(optimizer)
        if self._meter is not None:
            for wait in waits:
                self._meter.add_wait(*wait)
        return loss

    @contextmanager
    def joining(self) -> Iterator[None]:
        """
        A block in which ranks may take different numbers of steps, as each holds the whole state. As DDP does with the
        weights, it then keeps the state and learning rates of the last rank to finish.
        """
        if self.assignment.scatters:
            raise ValueError(
                "`join_uneven_inputs` cannot be used with `shard_gradients` or `overlap_with_ddp=True`: a rank that "
                "has joined never steps its shards. Keep `even_batches=True`, or use `shard_optimizer` alone."
            )
        optimizer, state, transport = self._optimizer(), self._state, self._transport
        state_dict = state.as_unsharded(optimizer)
        state.is_whole, self._unsharded_steps = True, 0
        state.load(optimizer, state_dict)
        yield
        last = torch.tensor([self._unsharded_steps * transport.size + transport.rank], device=self._device)
        transport.all_reduce(last, dist.ReduceOp.MAX).wait()
        own = state.as_unsharded(optimizer)
        rates = [{k: v for k, v in group.items() if type(v) in (float, Tensor)} for group in own["param_groups"]]
        kept, rates = broadcast_data((own["state"], rates), int(last) % transport.size, transport.group, self._device)
        groups = [group | theirs for group, theirs in zip(own["param_groups"], rates)]
        state.is_whole = False
        state.load(optimizer, {**own, "state": kept, "param_groups": groups})
