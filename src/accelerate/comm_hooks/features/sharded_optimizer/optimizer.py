"""
Replaces an optimizer's `step`, `state_dict` and `load_state_dict` with sharded versions.

The optimizer object itself stays the same, so schedulers and gradient scalers that refer to it keep working.
"""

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
from ...runtime.plain_data import broadcast_data
from ...runtime.state_server import StateServer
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
    Shards one optimizer's state across ranks (ZeRO), by replacing methods such as `step` and `state_dict` on the
    optimizer instance. All ranks must construct this object together.

    The optimizer keeps this object alive through those methods. This object refers to the optimizer only weakly, so
    dropping the optimizer frees its state.

    Args:
        optimizer: The optimizer that the script holds.
        inner: A real torch optimizer of the user's class and settings, which does the arithmetic.
        assignment: Records which rank updates which part of each parameter. The method `connect` fills it in.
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
        self._counters: Stats | None = None
        self._gradients: list[tuple[ModelGradients, list[ParameterSpec]]] = []
        # As of the last step: how often each model had averaged its gradients, and each parameter's dtype and device.
        self._last_seen: tuple[list[int], list[tuple]] = ([], [])
        self._known_parameters = 0
        self._unsharded_steps = 0
        vars(optimizer).update(
            step=as_step(self._optimizer, self._step),
            state_dict=lambda: self._state.as_unsharded(self._optimizer()),
            load_state_dict=lambda state_dict: self._state.load(self._optimizer(), state_dict),
            # The next step shards the new group's parameters.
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
        """
        Calls the method named `method`, such as "zero_grad", on the internal torch optimizer that does a sharded
        optimizer's arithmetic. For the call, that optimizer has the script's parameter groups and an empty `state`, so
        the method must not need any optimizer state.
        """
        optimizer = self._optimizer()
        with self._inner.holding(optimizer.param_groups, {}) as inner:
            getattr(inner, method)(*arguments, **keywords)

    def expect_saves(self, count: int) -> None:
        """
        Notes that `count` other ranks are about to ask for this rank's shards of the optimizer state, in order to save
        a checkpoint.

        If this rank exits with an error before it has answered them, it stays up to 20 seconds to do so. The method
        raises if this rank's state cannot be saved, as after an interrupted step.
        """
        self._state.expect_saves(count)

    def _count_bytes(self, within_node: float, between_nodes: float) -> None:
        if self._counters is not None:
            self._counters.count_bytes(within_node, between_nodes)

    def connect(self) -> list[Handle]:
        """
        Shards the optimizer state of each parameter that can be sharded by now, and tells the DDP models which part of
        each gradient each rank needs. A parameter normally waits until its model has been through
        `accelerator.prepare`.

        The method runs when the optimizer or a model is prepared, and in the first step after a parameter group was
        added. All ranks must call it. Returns the `Handle` (this package's record of a prepared model) of each of the
        optimizer's models that runs this package's DDP communication hook.
        """
        parameters = parameters_of(self._optimizer())
        self._known_parameters = len(parameters)
        self._state.keep_own_shards(self._optimizer(), self.assignment.place(parameters))
        found = self.assignment.request_gradients(parameters)
        self._counters = list(found)[-1].handle.counters if found else self._counters
        self._gradients = [(each, [each.hook.specs[p] for p in own]) for each, own in found.items()]
        for each in found:
            each.states.add(self._state)
            each.handle.traffic = ("gradients", "weights")
        return [each.handle for each in found]

    def _check(self, parameters: list[Tensor]) -> None:
        """
        Raises if it finds that the coming sharded step would give other weights than an unsharded optimizer would.

        It looks for parameters that were resized or that share memory, and for gradients of `parameters` that DDP has
        not averaged. The last check may run a collective, so all ranks must call this method.
        """
        placements = self.assignment.placements
        require_unchanged(placements)
        for gradients, specs in self._gradients:
            gradients.require_averaged(specs)
        exchanges, types = [each.hook.syncs for each, _ in self._gradients], [(p.dtype, p.device) for p in parameters]
        exchanges_before, types_before = self._last_seen
        # Comparing the ranks' gradients costs a collective, so it is done only if DDP may not have averaged them. That
        # is so if a model has not synchronised since the last step, or if a parameter has a new dtype or device, which
        # detaches DDP's autograd hook.
        suspect = types != types_before or any(map(operator.eq, exchanges, exchanges_before))
        if suspect and placements and self.assignment.uses_engine:
            require_alike([p for p in parameters if p in placements], self._transport, self._device)
        self._last_seen = (exchanges, types)

    def _step(self, closure: Closure) -> object:
        """
        Runs in place of `optimizer.step`: updates this rank's shards, and then gathers the new weights on all ranks.

        All ranks must call it. It first runs `closure`, if given, and returns the closure's loss. Inside
        `accelerator.join_uneven_inputs` it is an ordinary, unsharded step that sends nothing.
        """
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
        if self._counters is not None:
            for wait in waits:
                self._counters.add_wait(*wait)
        return loss

    @contextmanager
    def joining(self) -> Iterator[None]:
        """
        Returns a context manager that unshards the optimizer for the duration of an `accelerator.join_uneven_inputs`
        block. All ranks must enter the block. Entering raises if the optimizer asks for sharded gradients too.

        Inside the block every rank holds the whole state, so the ranks may take different numbers of steps. At the
        end, all ranks adopt the state and learning rates of the rank that took the most steps, as DDP does with the
        weights. The state is then sharded again.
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
        # The maximum of `steps * size + rank` picks the rank with the most steps, and the highest rank among equals.
        last = torch.tensor([self._unsharded_steps * transport.size + transport.rank], device=self._device)
        transport.all_reduce(last, dist.ReduceOp.MAX).wait()
        own = state.as_unsharded(optimizer)
        rates = [{k: v for k, v in group.items() if type(v) in (float, Tensor)} for group in own["param_groups"]]
        kept, rates = broadcast_data((own["state"], rates), int(last) % transport.size, transport.group, self._device)
        groups = [group | theirs for group, theirs in zip(own["param_groups"], rates)]
        state.is_whole = False
        state.load(optimizer, {**own, "state": kept, "param_groups": groups})
