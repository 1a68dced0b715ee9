"""Takes over an optimizer's `step` and state dict in place, so that schedulers and scalers keep working."""

import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from ..attachment import Attachment
from ..executor import Job, run_overlapped
from ..lifetime import close_with
from ..link import Link
from ..partial_gradients import PartialGradients
from ..peers import Peers
from ..registration import attach
from ..registry import attachments_of, parameters_of, replicas_of
from ..settings import Settings
from ..torch_internals import as_step, bare_step, has_comm_hook, share_state_dict_hooks
from .gather import broadcast_whole, gather_slices, in_chunks
from .ownership import Ownership, Shard
from .state import cut, paste, to_cpu


class Sharder:
    """
    `optimizer.state[parameter]` holds this rank's slice of each state tensor.

    Args:
        stepper: A real torch optimizer, which is lent the groups and the state that it is to work on.
        may_slice: Whether its update is elementwise. If not, each rank gets whole parameters.
        scatters: Whether DDP should average each slice for its owner alone.
        known_to_be_alike: Whether the user vouches that all ranks have the same gradients. If not, a parameter is
            sharded only once a DDP model averages it.
    """

    def __init__(
        self,
        optimizer: Any,
        stepper: Optimizer,
        group: Any,
        device: torch.device,
        may_slice: bool,
        scatters: bool,
        known_to_be_alike: bool,
    ) -> None:
        self._reference = weakref.ref(optimizer)
        self._stepper = stepper
        self._device = device
        self._may_slice, self._scatters, self._known_to_be_alike = may_slice, scatters, known_to_be_alike
        self._link = Link(group, self._count_bytes)
        self._meter: Callable[[float], None] | None = None
        self._ownership = Ownership(self._link.size, may_slice)
        self._shards: dict[Tensor, Shard] = {}
        self._claimed_count = 0
        self._partials: list[PartialGradients] = []
        self._suspended = False
        # The whole state from the last load, until the next step: a peer may not have loaded it yet.
        self._loaded: dict[Tensor, dict] | None = None
        self._peers = Peers(group, device, "the sharded optimizer's state")
        close_with(optimizer, self._peers.release)
        share_state_dict_hooks(optimizer, stepper)
        vars(optimizer).update(
            step=as_step(self._reference, self.step),
            state_dict=partial(self._as_unsharded, "state_dict"),
            load_state_dict=self.load_state_dict,
            add_param_group=partial(_add_param_group, self._reference),
            consolidate_state_dict=lambda to=0: None,
            # A copy or a pickle of the optimizer is an unsharded one.
            __getstate__=partial(self._as_unsharded, "__getstate__"),
        )

    @property
    def _optimizer(self) -> Any:
        return self._reference()

    def _count_bytes(self, amount: float) -> None:
        if self._meter is not None:
            self._meter(amount)

    def _lend(self, groups: list[dict], state: dict) -> Any:
        self._stepper.param_groups, self._stepper.state = groups, defaultdict(dict, state)
        return self._stepper

    def _publish(self) -> None:
        state, parameters = self._optimizer.state, parameters_of(self._optimizer)
        self._peers.publish(lambda wanted: {index: to_cpu(state.get(parameters[index], {})) for index in wanted})

    def claim(self) -> list[Attachment]:
        """Shards the parameters that are ready for it, and tells their models. Every rank must call it."""
        parameters = parameters_of(self._optimizer)
        self._claimed_count = len(parameters)
        ready = set(parameters) if self._known_to_be_alike else set()
        for model, share in replicas_of(parameters).items():
            ready.update(share)
            if self._scatters and self._may_slice and self._link.size > 1 and not has_comm_hook(model):
                attach(model, Settings())
        attachments = attachments_of(parameters)
        taken = {p: attachment.slots[p].bounds for attachment, share in attachments.items() for p in share}
        new = [parameter for parameter in parameters if parameter in ready and parameter not in self._shards]
        # Largest first, so that the small ones even out the rest.
        for parameter in sorted(new, key=lambda parameter: -parameter.numel()):
            self._shards[parameter] = self._ownership.assign(parameter, taken.get(parameter))
        self._cut_state(new)
        for attachment, share in attachments.items():
            self._meter = attachment.count_bytes
            scatters = self._scatters and attachment.group is self._link.group
            for parameter in share:
                attachment.claim(parameter, self._shards[parameter].bounds or None if scatters else None)
        self._partials = [attachment.partial for attachment in attachments]
        return list(attachments)

    def _cut_state(self, parameters: list[Tensor]) -> None:
        """Keeps this rank's share of the whole state of `parameters`, and puts all state on the right device."""
        state = dict(self._optimizer.state)
        for parameter in parameters:
            if kept := cut(state.pop(parameter, {}), parameter, self._shards[parameter], self._link.rank):
                state[parameter] = kept
        stepper = self._lend(self._optimizer.param_groups, state)
        stepper.load_state_dict(stepper.state_dict())
        self._peers.fence()
        with self._peers.changing():
            self._optimizer.state, self._loaded = stepper.state, None
            self._publish()

    def step(self, closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        parameters = parameters_of(self._optimizer)
        if self._suspended:
            self._local_steps += 1
            with torch.no_grad():
                self._step(parameters, {})
            return loss
        if len(parameters) != self._claimed_count:
            self.claim()
        for gradients in self._partials:
            gradients.require_exchanged(self._shards)
        if not self._shards and self._link.rank == 0:
            warnings.warn("`shard_optimizer` has no effect: no model of these parameters was prepared.", stacklevel=1)
        # A rank that is still saving must find its peers' state as it was.
        self._peers.fence()
        with self._peers.changing(), torch.no_grad():
            run_overlapped(self._jobs([p for p in parameters if p.requires_grad or p.grad is not None]))
            self._loaded = None
            self._publish()
        return loss

    def _jobs(self, parameters: list[Tensor]) -> Iterator[Job]:
        # An optimizer that we do not know may count its calls, so it gets one.
        for chunk in in_chunks(parameters) if self._may_slice else [parameters]:
            shards = {parameter: self._shards[parameter] for parameter in chunk if parameter in self._shards}
            self._step(chunk, shards)
            if sliced := {parameter: shard for parameter, shard in shards.items() if shard.owner is None}:
                yield gather_slices(self._link, sliced)
            for parameter, shard in shards.items():
                if shard.owner is not None and parameter.numel():
                    yield broadcast_whole(self._link, parameter, shard.owner)

    def _step(self, parameters: list[Tensor], shards: dict[Tensor, Shard]) -> None:
        optimizer, rank = self._optimizer, self._link.rank
        stand_ins = {}
        for parameter in parameters:
            shard = shards.get(parameter)
            if parameter.grad is not None and (shard is None or shard.is_held_by(rank)):
                stand_ins[parameter] = parameter
                if shard is not None and shard.owner is None:
                    stand_ins[parameter] = shard.slice_of(parameter, rank)
                    stand_ins[parameter].grad = shard.slice_of(parameter.grad.to_dense(), rank)
        groups = [
            {**group, "params": [stand_ins[p] for p in group["params"] if p in stand_ins]}
            for group in optimizer.param_groups
        ]
        stepper = self._lend(groups, {stand_ins[p]: optimizer.state[p] for p in stand_ins if p in optimizer.state})
        # What GradScaler hands to a fused optimizer.
        vars(stepper).update({name: getattr(optimizer, name, None) for name in ("grad_scale", "found_inf")})
        bare_step(stepper)
        optimizer.state.update({p: stepper.state[s] for p, s in stand_ins.items() if stepper.state.get(s)})
        for group, stepped in zip(optimizer.param_groups, groups):
            group.update(stepped, params=group["params"])
        self._lend([], {})

    def _whole_state(self) -> dict[Tensor, dict]:
        if self._loaded is not None:
            return {parameter: to_cpu(values) for parameter, values in self._loaded.items()}
        parameters = parameters_of(self._optimizer)
        shards = {} if self._suspended else self._shards
        whole = {p: {} if p in shards else to_cpu(self._optimizer.state.get(p, {})) for p in parameters}
        if wanted := [index for index, parameter in enumerate(parameters) if parameter in shards]:
            for rank, part in enumerate(self._peers.collect(wanted)):
                for index, values in part.items():
                    paste(whole[parameters[index]], values, parameters[index], shards[parameters[index]], rank)
        return {parameter: values for parameter, values in whole.items() if values}

    def _as_unsharded(self, method: str) -> dict[str, Any]:
        try:
            return getattr(self._lend(self._optimizer.param_groups, self._whole_state()), method)()
        finally:
            self._lend([], {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        optimizer = self._optimizer
        saved = [index for group in state_dict["param_groups"] for index in group["params"]]
        parameters = dict(zip(saved, parameters_of(optimizer)))
        shards = {} if self._suspended else self._shards
        whole = {index: values for index, values in state_dict["state"].items() if index in parameters and values}
        kept = {i: cut(v, parameters[i], shards.get(parameters[i]), self._link.rank) for i, v in whole.items()}
        stepper = self._lend(optimizer.param_groups, {})
        stepper.load_state_dict({**state_dict, "state": {index: values for index, values in kept.items() if values}})
        # The published state stays as it is, since a slower rank may yet ask for it.
        optimizer.param_groups, optimizer.state = stepper.param_groups, stepper.state
        self._loaded = None if self._suspended else {parameters[i]: to_cpu(v) for i, v in whole.items()}

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """Gives every rank the whole state for a while, so that ranks may take different numbers of steps."""
        if self._scatters:
            raise ValueError(
                "`join_uneven_inputs` cannot be used with `shard_optimizer` or `overlap_with_ddp=True`: a rank that "
                "has joined never steps its slices. Keep `even_batches=True`, or use an unsharded optimizer."
            )
        state_dict = self._as_unsharded("state_dict")
        self._suspended, self._local_steps = True, 0
        self.load_state_dict(state_dict)
        yield
        # As DDP does with the weights, keep the state of the last rank to finish.
        group, size = self._link.group, self._link.size
        last = torch.tensor([self._local_steps * size + self._link.rank], device=self._device)
        self._link.all_reduce(last, dist.ReduceOp.MAX).wait()
        box = [self._as_unsharded("state_dict")]
        dist.broadcast_object_list(box, dist.get_global_rank(group, int(last) % size), group, self._device)
        self._suspended = False
        self.load_state_dict(box[0])


def _add_param_group(reference: Callable[[], Any], param_group: dict[str, Any]) -> None:
    """The next step shards it."""
    Optimizer.add_param_group(reference(), param_group)
