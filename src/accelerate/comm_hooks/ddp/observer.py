"""Measures a DDP model that runs no built-in hook, without touching its gradients."""

import weakref
from collections.abc import Callable

import torch
from torch.nn.parallel import DistributedDataParallel

from ..averaging.accumulation import AccumulationWatch
from ..runtime.clock import Timestamp
from ..runtime.gloo import is_gloo
from ..runtime.stats import Stats
from ..runtime.topology import Topology
from ..runtime.torch_internals import at_end_of_backward, backward_pass
from ..runtime.transport import all_reduce_bytes
from .registration import stop_watching_forward, watch_forward


class DDPObserver:
    """
    Times how long DDP holds up the end of each backward pass, under plain DDP or the user's own hook.

    DDP waits for its buckets in a callback that it queues with the last gradient. One that is queued with the first
    runs just before it, and can queue another to run just after.

    Args:
        averaged: The parameters that DDP averages, each with whether its gradient is sparse.
        runs_own_hook: Tells whether the user's hook runs, in which case its bytes are unknown.
    """

    def __init__(
        self,
        model: DistributedDataParallel,
        averaged: dict[torch.Tensor, bool],
        topology: Topology,
        stats: Stats,
        runs_own_hook: Callable[[], bool],
    ) -> None:
        self._device, self._world_size = next(iter(averaged)).device, model.process_group.size()
        self._stats = stats
        self._runs_own_hook = runs_own_hook
        self._model = weakref.ref(model)
        self._dense_bytes = sum(all_reduce_bytes(p, self._world_size) for p, sparse in averaged.items() if not sparse)
        self._sparse = [parameter for parameter, sparse in averaged.items() if sparse]
        group = model.process_group
        self._between = topology.all_reduce_fraction(group.rank(), is_gloo(group, self._device))
        self._synchronises = self._is_counted = False
        # A reentrant checkpoint runs a backward pass of its own, and DDP may end in any of them.
        self._passes: set[int] = set()
        self._watches = [AccumulationWatch(parameter, self._on_gradient) for parameter in averaged]
        watch_forward(model, "observer", self._on_forward)

    def _on_forward(self, model: DistributedDataParallel) -> None:
        if torch.is_grad_enabled():
            self._synchronises, self._is_counted = model.require_backward_grad_sync, False

    def _on_gradient(self, new_gradients: tuple) -> None:
        if self._synchronises and (current := backward_pass()) not in self._passes:
            self._passes.add(current)
            first_gradient = Timestamp(self._device)
            at_end_of_backward(lambda: self._before_ddp(first_gradient))

    def _before_ddp(self, first_gradient: Timestamp) -> None:
        self._passes.discard(backward_pass())
        start = Timestamp(self._device)
        at_end_of_backward(lambda: self._after_ddp(start, first_gradient))

    def _after_ddp(self, start: Timestamp, first_gradient: Timestamp) -> None:
        self._stats.add_wait(start, Timestamp(self._device), first_gradient)
        if not self._is_counted:
            self._is_counted = True
            # Of sparse gradients only the average is left to count, which has every rank's rows.
            rows = sum(all_reduce_bytes(p.grad, self._world_size) for p in self._sparse if p.grad is not None)
            amount = self._dense_bytes + rows / self._world_size
            self._stats.count_plain(amount, self._between)
            if not self._runs_own_hook():
                self._stats.count_bytes(amount * (1 - self._between), amount * self._between)
            self._stats.end_step()

    def close(self) -> None:
        """Takes its hooks off the parameters, which may outlive the model."""
        for watch in self._watches:
            watch.remove()
        self._watches.clear()
        if (model := self._model()) is not None:
            stop_watching_forward(model, "observer")
