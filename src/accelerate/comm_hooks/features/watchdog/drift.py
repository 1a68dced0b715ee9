"""
Warns if ranks that should hold the same weights do not.

1. After steps 1, 2, 4, 8 and so on, and after weights were loaded, each rank hashes its parameters on their device.
2. Once the hashes have reached the host, the training thread queues them as a `Fingerprint`.
3. The watchdog's background thread (`Heartbeat`) writes the fingerprint to the job's `TCPStore`.
4. The first rank of the process group compares the fingerprints when all other ranks have written theirs.
5. The training thread of the first rank issues a warning for each kind of difference, once.

A comparison uses no collective and never waits for a GPU, so it cannot hang a job. If a rank misses a comparison, only
that comparison is left undone.
"""

import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ...handle import Handle
from ...runtime.clock import HostCopy, is_capturing
from ...runtime.digests import digests, has_digest
from ...runtime.gloo import shared_name
from ...runtime.optimizers import listen_to_steps
from ...runtime.torch_internals import forward_pre_hooks, is_in_join
from ..local_steps.options import period_of
from .connection import Connection
from .differences import Fingerprint, differences
from .watchdog_internals import load_pre_hooks


# A loop that updates the weights without an optimizer is compared from this step on. Before this step, the loop may
# have an optimizer that has not stepped yet.
_FIRST_STEP_WITHOUT_OPTIMIZER = 4
_MAX_PENDING = 16
_MAX_WAIT_SECONDS = 0.5
_HOOK_KEY = "comm_hook_drift"


class _WeakHook:
    """
    A module hook that calls a bound method without arguments, and does nothing once the method's object has gone.
    `Comparer`, which compares weights between ranks, uses it.

    Like `TransientHook` in `ddp/registration.py`, it leaves nothing of accelerate in a copy or a pickle of the model.
    It differs in two ways. It holds the method weakly, so the hook does not keep the comparer alive. And
    `torch.compile` is disabled for the whole of `__call__`, not only for the callback, so Dynamo traces no part of a
    hook that is on every compared model.

    Args:
        method: The bound method to call.
        stand_in: An object and the name of a harmless method of that object. That method takes the hook's place in a
            copy or a pickle of the model, which therefore loads without accelerate.
    """

    def __init__(self, method: Callable[[], None], stand_in: tuple) -> None:
        self._method, self._stand_in = weakref.WeakMethod(method), stand_in

    @torch.compiler.disable
    def __call__(self, *arguments: object) -> None:
        if (method := self._method()) is not None:
            method()

    def __reduce__(self) -> tuple:
        return getattr, self._stand_in


class _Snapshot(NamedTuple):
    """
    One rank's data for a comparison of weights between ranks, while the device may still be computing the hashes.

    Args:
        when: Words such as "after step 4". They appear in the warning, and are also part of the key in the job's
            `TCPStore`.
        fingerprint: The rank's number, learning rates and dataset lengths, with an empty list in place of the hashes.
        hashes: A hash of each parameter, on its way to the host.
        names: The names of the parameters, in the order of the hashes.
        time: The value of `time.monotonic()` when the snapshot was taken.
        is_sharded: Whether each rank updates only a shard of the weights.
    """

    when: str
    fingerprint: Fingerprint
    hashes: HostCopy
    names: list[str]
    time: float
    is_sharded: bool


def _replicated_part(parameter: Tensor) -> Tensor | None:
    """
    Returns the local values of `parameter` if other ranks are meant to hold the same values, or else `None`.

    An ordinary tensor is returned whole. Under FSDP2, the local shard is returned only if the device mesh replicates
    the shard, as in HSDP.
    """
    if not isinstance(parameter, DTensor):
        return parameter
    has_replicas = any(each.is_replicate() for each in parameter.placements)
    return parameter.to_local().detach() if has_replicas else None


def _shard_of(parameter: DTensor) -> str:
    """
    Returns, as text, this rank's coordinates along the dimensions of the device mesh that shard `parameter`.

    Ranks that hold the same shard of the parameter get equal text.
    """
    place = zip(parameter.device_mesh.get_coordinate() or (), parameter.placements)
    return str([index for index, placement in place if not placement.is_replicate()])


class Comparer:
    """
    Checks now and then that all ranks hold the same weights of one model, and warns on the first rank if they do not.

    All ranks of `group` must construct a comparer together, because the constructor runs a collective to agree on
    their keys in the job's `TCPStore`, through which they exchange hashes. The comparer then drives itself through
    hooks on the model and on the optimizers.

    The weights are hashed after steps 1, 2, 4, 8 and so on, at the start of the next training forward pass, and after
    a load. At other times the ranks may differ by design: within a step under SAM (sharpness-aware minimization) or
    `sync_every`, and in the step hooks of a sharded optimizer.

    Args:
        handle: The object that manages the model's communication, and gives access to the model.
        group: The ranks whose weights are compared.
        wake: Makes the watchdog's background thread call `exchange` soon.
        dataset_sizes: Returns the lengths of the datasets that are divided among the ranks. It is called only for the
            first comparison.
    """

    def __init__(
        self,
        handle: Handle,
        group: dist.ProcessGroup,
        wake: Callable[[], None],
        dataset_sizes: Callable[[], list[int]],
    ) -> None:
        model = handle.model()
        assert model is not None
        self._handle, self._wake, self._dataset_sizes = weakref.ref(handle), wake, dataset_sizes
        self._key_prefix = shared_name(group, handle.device)
        self._is_first, self._other_rank_count = group.rank() == 0, group.size() - 1
        self._parameter_ids = set(map(id, handle.parameters))
        self._rates: list[float] = []
        self._has_optimizer = self._has_stepped = self._is_stepping = self._is_loaded = self._was_loaded = False
        self._updates = self._last_step = self._loads = 0
        self._next_due_step, self._last_pass_synced = 1, True
        self._on_device: deque[_Snapshot] = deque()
        # The training thread fills this queue, and the heartbeat's thread empties it.
        self._ready: deque[tuple[_Snapshot, Fingerprint]] = deque(maxlen=_MAX_PENDING)
        # On the first rank, its own fingerprints for which it still awaits those of the other ranks.
        self._posted: deque[tuple[_Snapshot, Fingerprint]] = deque(maxlen=_MAX_PENDING)
        self._warnings: deque[str] = deque()
        self._kinds_found: set[str] = set()
        listen_to_steps(self)
        # This hook must run first, because the hook of local steps swaps in weights that differ between replicas.
        hooks = forward_pre_hooks(model)
        hooks[_HOOK_KEY] = _WeakHook(self._before_forward, ({}, "get"))
        hooks.move_to_end(_HOOK_KEY, last=False)  # type: ignore[attr-defined]
        inner = model.module if isinstance(model, DistributedDataParallel) else model
        load_pre_hooks(inner)[_HOOK_KEY] = _WeakHook(self._before_load, ("", "format"))
        handle.on_close(self.warn)

    @property
    def is_finished(self) -> bool:
        """
        Whether this comparer can be dropped: its model's `Handle` is closed or gone, and no work or warning is left.
        """
        handle = self._handle()
        return (handle is None or not handle.is_open) and not (
            self._ready or self._warnings or self._expects_fingerprints()
        )

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """
        Records the learning rates and that a step has begun, if the optimizer's `parameters` include the model's.
        """
        if not self._parameter_ids.isdisjoint(map(id, parameters)):
            self._has_optimizer = self._is_stepping = True
            self._rates = [group["lr"] for group in optimizer.param_groups if isinstance(group.get("lr"), float)]

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """Records that the model's weights have been updated, if the optimizer's `parameters` include any of them."""
        if not self._parameter_ids.isdisjoint(map(id, parameters)):
            self._has_stepped, self._is_stepping = True, False

    def _before_forward(self) -> None:
        """
        Hashes the weights if a comparison between ranks is due, and warns of differences that have been found.

        It runs before each forward pass. A comparison is due after steps 1, 2, 4, 8 and so on, and after the step that
        follows a load, but not after an update from gradients that were not averaged. The method does nothing in a
        pass without gradients, during the capture of a CUDA graph, inside an optimizer's step under `sync_every`, or
        once the model's `Handle` is closed.
        """
        handle = self._handle()
        if handle is None or not handle.is_open or not torch.is_grad_enabled() or is_capturing(handle.device):
            return
        # Under local steps, a forward pass in an optimizer's closure sees weights that differ between replicas.
        if self._is_stepping and period_of(handle) > 1:
            return
        if self._has_stepped or (not self._has_optimizer and period_of(handle) == 1):
            self._updates += self._has_stepped
            self._has_stepped = False
            # The count of synchronized backward passes is preferred, as it agrees even if a rank skips an update.
            step = round(handle.counters.totals(reader=self)["steps"]) if handle.is_measured else self._updates
            # After `no_sync`, as in `LocalSGD`, the update used only this rank's gradients, so the ranks may differ.
            used_averaged_gradients = self._last_pass_synced and step > self._last_step
            if used_averaged_gradients and (self._has_optimizer or step >= _FIRST_STEP_WITHOUT_OPTIMIZER):
                self._last_step = step
                # A loop that loads weights at every step is compared only the first time.
                if step >= self._next_due_step or (self._is_loaded and not self._was_loaded):
                    self._next_due_step = 2 ** step.bit_length()
                    self._take(handle, f"after step {step}", with_frozen=self._is_loaded)
                self._is_loaded, self._was_loaded = False, self._is_loaded
        self._last_pass_synced = getattr(handle.model(), "require_backward_grad_sync", True)
        self.warn()

    def _before_load(self) -> None:
        """
        Requests a comparison of the ranks' weights after the next step. Runs before each `load_state_dict`.

        A loop that loads weights at every step gets this extra comparison only the first time.
        """
        self._is_loaded = True

    def compare_loaded(self) -> None:
        """
        Starts a comparison of the model's weights between ranks, frozen weights included, without any collective.

        Called at the end of `Accelerator.load_state`. It does nothing if the model's `Handle` is closed or gone.
        """
        if (handle := self._handle()) is not None and handle.is_open:
            self._loads += 1
            self._take(handle, f"after call {self._loads} of `load_state`", with_frozen=True)
            self.warn()

    def _take(self, handle: Handle, when: str, with_frozen: bool) -> None:
        """
        Starts to hash this rank's weights, and queues the hashes for a comparison with those of the other ranks.

        It does not wait for the device, but the first rank may wait half a second for the first comparison. The method
        does nothing inside DDP's `join`, or if the model that `handle` manages has gone.

        Args:
            when: Words such as "after step 4". Hashes of different ranks are compared if these words are equal.
            with_frozen: Whether to hash the parameters that are not trained too.
        """
        model = handle.model()
        is_ddp = isinstance(model, DistributedDataParallel)
        # Inside DDP's `join`, ranks that run out of inputs stop counting steps.
        if model is None or (is_ddp and is_in_join(model)):  # type: ignore[arg-type]
            return
        named = dict(_named_parameters(model))
        parts = [
            _replicated_part(each) if with_frozen or each.requires_grad or id(each) in self._parameter_ids else None
            for each in named.values()
        ]
        parts = [each if each is not None and has_digest(each) and not each.is_meta else None for each in parts]
        # This can differ from the handle's device, because weights that are offloaded to the CPU are hashed there.
        device = next((each.device for each in parts if each is not None), torch.device("cpu"))
        shards = sorted({_shard_of(each) for each in named.values() if isinstance(each, DTensor)})
        sizes = self._dataset_sizes()
        # Only the first fingerprint carries the sizes. From now on, the call returns an empty list.
        self._dataset_sizes = list
        fingerprint = Fingerprint(dist.get_rank(), "".join(shards), [], self._rates, sizes, self._loads)
        hashes = HostCopy(digests(parts, device))
        is_sharded = "weights" in handle.traffic
        self._on_device.append(_Snapshot(when, fingerprint, hashes, list(named), time.monotonic(), is_sharded))
        if sizes and self._is_first:
            self._await_comparison()

    def _await_comparison(self) -> None:
        """
        Blocks the first rank for at most half a second, so that the first comparison of the ranks' weights and dataset
        lengths can finish.

        With unequal datasets and a short epoch, the process could otherwise abort before the warning is printed.
        Hashes that are still on a GPU are not waited for.
        """
        self._queue_finished_hashes()
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        while (self._ready or self._posted) and time.monotonic() < deadline:
            time.sleep(0.005)

    def _queue_finished_hashes(self) -> None:
        """Passes the weight hashes that have reached the host to the background thread that exchanges them."""
        while self._on_device and self._on_device[0].hashes.arrival.has_passed():
            taken = self._on_device.popleft()
            self._ready.append((taken, taken.fingerprint._replace(hashes=taken.hashes.get().tolist())))
            self._wake()

    def warn(self) -> None:
        """
        Issues a Python warning for each difference between ranks that has been found and not yet reported.

        It also queues the weight hashes that the device has finished, for the next comparison. It does not block. It
        is called before forward passes, after a load, when the model's `Handle` closes, and at exit.
        """
        self._queue_finished_hashes()
        while self._warnings:
            warnings.warn(self._warnings.popleft(), stacklevel=1)

    def exchange(self, connection: Connection) -> bool:
        """
        Writes this rank's queued weight hashes to the job's `TCPStore` or, on the first rank, compares them with
        others'.

        The watchdog's background thread calls this method regularly. The first rank compares a step's hashes only once
        all other ranks have written theirs, and does not wait for that. Differences are queued for `warn`. Returns
        whether the method should be called again soon, because recent hashes of other ranks are still missing.
        """
        while self._ready:
            taken, own = self._ready[0]
            if self._is_first:
                self._posted.append((taken, own))
            else:
                connection.append(f"{self._key_prefix}/{taken.when}", own)
                connection.store.add(f"{self._key_prefix}/{taken.when}/count", 1)
            self._ready.popleft()
        for taken, own in list(self._posted):
            key = f"{self._key_prefix}/{taken.when}"
            if connection.store.add(f"{key}/count", 0) >= self._other_rank_count:
                # A record of another shape raises `TypeError`, and the comparison is then skipped.
                with suppress(TypeError):
                    everyone = [own, *(Fingerprint(*each) for each in connection.read_appended(key))]
                    found = differences(everyone, taken.names, taken.when, taken.is_sharded)
                    self._warnings += [text for kind, text in found.items() if kind not in self._kinds_found]
                    self._kinds_found |= found.keys()
                connection.store.delete_key(key)
                self._posted.remove((taken, own))
        return self._expects_fingerprints()

    def _expects_fingerprints(self) -> bool:
        """
        Returns whether this is the first rank, and awaits the others' weight hashes for a comparison under a second
        old.
        """
        return any(time.monotonic() < taken.time + 1 for taken, _ in list(self._posted))


def _named_parameters(model: nn.Module) -> list[tuple[str, Tensor]]:
    """Returns the names and parameters that DDP or FSDP2 manages, without those that it was told to ignore."""
    if isinstance(model, DistributedDataParallel):
        return [
            (name, each) for name, each in model.module.named_parameters() if name not in model.parameters_to_ignore
        ]
    return [(name, each) for name, each in model.named_parameters() if isinstance(each, DTensor)]
