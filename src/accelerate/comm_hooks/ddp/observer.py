"""
Measures the waiting time and the bytes of gradient averaging for a DDP model that runs no built-in hook, without
touching the model's gradients.
"""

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
    Measures how long each backward pass waits for DDP's all-reduces, under plain DDP or a hook that the user wrote.

    DDP waits for its buckets in an autograd callback, which it queues when the last gradient is ready. Autograd runs
    such callbacks in order, at the end of the pass. The observer queues a callback at the first gradient, which
    therefore runs before DDP's. That callback queues a second one, which runs after DDP's. The time between the two is
    the wait.

    The bytes are computed from the sizes of the gradients.

    Args:
        averaged: Maps each parameter that DDP averages to whether its gradient is sparse.
        topology: Which ranks share a machine, to tell the bytes within machines from those between machines.
        stats: Receives the measurements.
        runs_own_hook: Returns whether a user's hook runs. If so, the bytes sent are unknown and are not counted.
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
        # The ids of the running backward passes that have our callback queued. Reentrant activation checkpointing runs
        # nested backward passes, and DDP may finish in any of them.
        self._passes: set[int] = set()
        self._watches = [AccumulationWatch(parameter, self._on_gradient) for parameter in averaged]
        watch_forward(model, "observer", self._on_forward)

    def _on_forward(self, model: DistributedDataParallel) -> None:
        """
        Notes, before a forward pass with gradients enabled, whether DDP will average in the following backward pass.
        """
        if torch.is_grad_enabled():
            self._synchronises, self._is_counted = model.require_backward_grad_sync, False

    def _on_gradient(self, new_gradients: tuple) -> None:
        """
        Queues `_before_ddp` to run at the end of this backward pass, if DDP averages in this pass and the call is not
        queued yet.

        Autograd calls this method for each parameter's gradient. `new_gradients` is autograd's argument, and is not
        used.
        """
        if self._synchronises and (current := backward_pass()) not in self._passes:
            self._passes.add(current)
            first_gradient = Timestamp(self._device)
            at_end_of_backward(lambda: self._before_ddp(first_gradient))

    def _before_ddp(self, first_gradient: Timestamp) -> None:
        """
        Notes the time at which the backward pass has computed everything, just before DDP waits for its buckets, and
        queues `_after_ddp` to run after that wait.

        `first_gradient` is the time of the pass's first gradient, and is only passed on.
        """
        self._passes.discard(backward_pass())
        start = Timestamp(self._device)
        at_end_of_backward(lambda: self._after_ddp(start, first_gradient))

    def _after_ddp(self, start: Timestamp, first_gradient: Timestamp) -> None:
        """
        Records in the statistics how long DDP has waited for its all-reduces, which is the time from `start` until
        now.

        `first_gradient` is the time of the backward pass's first gradient. The first call after each forward pass also
        counts one step and the bytes of a plain all-reduce. Those bytes count as sent unless a user's own hook runs.
        """
        self._stats.add_wait(start, Timestamp(self._device), first_gradient)
        if not self._is_counted:
            self._is_counted = True
            # A sparse gradient has been replaced by the average, which holds the rows of all ranks. So this rank's
            # part is estimated as an equal share.
            rows = sum(all_reduce_bytes(p.grad, self._world_size) for p in self._sparse if p.grad is not None)
            amount = self._dense_bytes + rows / self._world_size
            self._stats.count_plain(amount, self._between)
            if not self._runs_own_hook():
                self._stats.count_bytes(amount * (1 - self._between), amount * self._between)
            self._stats.end_step()

    def close(self) -> None:
        """
        Stops measuring, and removes the observer's hooks from the model and its parameters, which may outlive the
        model.
        """
        for watch in self._watches:
            watch.remove()
        self._watches.clear()
        if (model := self._model()) is not None:
            stop_watching_forward(model, "observer")
