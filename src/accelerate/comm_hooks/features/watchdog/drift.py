"""
Warns if ranks that should hold the same weights do not.

Each rank hashes its weights at steps 1, 2, 4, 8 and so on, and after a load. The hashes travel through the store, and
the first rank compares them. There is no collective and no wait for a GPU, so a comparison cannot hang a job. A rank
that misses a comparison only leaves that one undone.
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


# A loop with no optimizer is compared from this step on. Until then, its optimizer may just not have stepped yet.
_FIRST_STEP_BY_HAND = 4
_MOST_PENDING = 16
_MOST_WAIT_SECONDS = 0.5
_HOOK_KEY = "comm_hook_drift"


class _Hook:
    """
    A hook of a module, which holds its comparer weakly.

    Args:
        inert: An object and the name of a harmless method of it. That method takes the hook's place in a copy or a
            pickle of the model, which then loads without accelerate.
    """

    def __init__(self, method: Callable[[], None], inert: tuple) -> None:
        self._method, self._inert = weakref.WeakMethod(method), inert

    @torch.compiler.disable
    def __call__(self, *arguments: object) -> None:
        if (method := self._method()) is not None:
            method()

    def __reduce__(self) -> tuple:
        return getattr, self._inert


class _Taken(NamedTuple):
    """A fingerprint whose hashes the device may still be computing. `when` is its key, and the words for it."""

    when: str
    fingerprint: Fingerprint
    hashes: HostCopy
    names: list[str]
    time: float


def _replicated_part(parameter: Tensor) -> Tensor | None:
    """What some other rank holds too, or `None` for a parameter that FSDP2 has only sharded."""
    if not isinstance(parameter, DTensor):
        return parameter
    has_replicas = any(each.is_replicate() for each in parameter.placements)
    return parameter.to_local().detach() if has_replicas else None


def _shard_of(parameter: DTensor) -> str:
    place = zip(parameter.device_mesh.get_coordinate() or (), parameter.placements)
    return str([index for index, placement in place if not placement.is_replicate()])


class Comparer:
    """
    Compares one model's weights. All ranks of `group` must construct it together.

    The weights are read when the first training forward pass after an optimizer's step begins. Ranks may differ by
    design at other times: within a step under SAM or local steps, and in a sharded optimizer's own step hooks.

    Args:
        wake: Has the heartbeat's thread call `exchange` soon.
        dataset_sizes: Returns the lengths of the datasets that the ranks are to share. It is asked once.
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
        self._name = shared_name(group, handle.device)
        self._is_first, self._others = group.rank() == 0, group.size() - 1
        self._identities = set(map(id, handle.parameters))
        self._rates: list[float] = []
        self._has_optimizer = self._has_stepped = self._is_stepping = self._is_loaded = self._was_loaded = False
        self._updates = self._last_step = self._loads = 0
        self._due, self._last_pass_synced = 1, True
        self._on_device: deque[_Taken] = deque()
        # Filled by the training thread, and emptied by the heartbeat's.
        self._ready: deque[tuple[_Taken, Fingerprint]] = deque(maxlen=_MOST_PENDING)
        self._posted: deque[tuple[_Taken, Fingerprint]] = deque(maxlen=_MOST_PENDING)
        self._warnings: deque[str] = deque()
        self._kinds_found: set[str] = set()
        listen_to_steps(self)
        # Before all other hooks, as that of local steps swaps the replica's own weights in.
        hooks = forward_pre_hooks(model)
        hooks[_HOOK_KEY] = _Hook(self._before_forward, ({}, "get"))
        hooks.move_to_end(_HOOK_KEY, last=False)  # type: ignore[attr-defined]
        inner = model.module if isinstance(model, DistributedDataParallel) else model
        load_pre_hooks(inner)[_HOOK_KEY] = _Hook(self._before_load, ("", "format"))
        handle.on_close(self.warn)

    @property
    def is_finished(self) -> bool:
        """Whether its model has gone, and it has nothing left to say."""
        handle = self._handle()
        return (handle is None or not handle.is_open) and not (self._ready or self._warnings or self._is_hurried())

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        if not self._identities.isdisjoint(map(id, parameters)):
            self._has_optimizer = self._is_stepping = True
            self._rates = [group["lr"] for group in optimizer.param_groups if isinstance(group.get("lr"), float)]

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        if not self._identities.isdisjoint(map(id, parameters)):
            self._has_stepped, self._is_stepping = True, False

    def _before_forward(self) -> None:
        handle = self._handle()
        if handle is None or not handle.is_open or not torch.is_grad_enabled() or is_capturing(handle.device):
            return
        # Under local steps, an optimizer's closure finds the replica's own weights in the model.
        if self._is_stepping and period_of(handle) > 1:
            return
        if self._has_stepped or (not self._has_optimizer and period_of(handle) == 1):
            self._updates += self._has_stepped
            self._has_stepped = False
            # Synchronised backward passes are the better clock: it stays the same on a rank that skips an update.
            step = round(handle.meter.totals(reader=self)["steps"]) if handle.is_measured else self._updates
            # Under `no_sync`, the update was made from this rank's own gradients, as `LocalSGD` means it to be.
            is_shared = self._last_pass_synced and step > self._last_step
            if is_shared and (self._has_optimizer or step >= _FIRST_STEP_BY_HAND):
                self._last_step = step
                # A loop that loads weights at every step is compared only the first time.
                if step >= self._due or (self._is_loaded and not self._was_loaded):
                    self._due = 2 ** step.bit_length()
                    self._take(handle, f"after step {step}", with_frozen=self._is_loaded)
                self._is_loaded, self._was_loaded = False, self._is_loaded
        self._last_pass_synced = getattr(handle.model(), "require_backward_grad_sync", True)
        self.warn()

    def _before_load(self) -> None:
        """Has the weights compared after the next step, whatever its number."""
        self._is_loaded = True

    def compare_loaded(self) -> None:
        """Compares the weights now. Called when `load_state` has loaded them."""
        if (handle := self._handle()) is not None and handle.is_open:
            self._loads += 1
            self._take(handle, f"after call {self._loads} of `load_state`", with_frozen=True)
            self.warn()

    def _take(self, handle: Handle, when: str, with_frozen: bool) -> None:
        model = handle.model()
        is_ddp = isinstance(model, DistributedDataParallel)
        # Ranks that run out of inputs stop counting steps.
        if model is None or len(self._kinds_found) > 2 or (is_ddp and is_in_join(model)):  # type: ignore[arg-type]
            return
        named = dict(_named_parameters(model))
        parts = [
            _replicated_part(each) if with_frozen or each.requires_grad or id(each) in self._identities else None
            for each in named.values()
        ]
        parts = [each if each is not None and has_digest(each) and not each.is_meta else None for each in parts]
        # Not the handle's device: weights that are offloaded to the CPU are hashed there.
        device = next((each.device for each in parts if each is not None), torch.device("cpu"))
        shards = sorted({_shard_of(each) for each in named.values() if isinstance(each, DTensor)})
        sizes, self._dataset_sizes = self._dataset_sizes(), list
        fingerprint = Fingerprint(dist.get_rank(), "".join(shards), [], self._rates, sizes)
        hashes = HostCopy(digests(parts, device))
        self._on_device.append(_Taken(when, fingerprint, hashes, list(named), time.monotonic()))
        if sizes and self._is_first:
            self._await_comparison()

    def _await_comparison(self) -> None:
        """
        Gives the first comparison a moment to finish. A short epoch with unequal datasets can otherwise abort the
        process before the warning is out. Hashes that are still on a GPU are not waited for.
        """
        self._pass_on_hashes()
        deadline = time.monotonic() + _MOST_WAIT_SECONDS
        while (self._ready or self._posted) and time.monotonic() < deadline:
            time.sleep(0.005)

    def _pass_on_hashes(self) -> None:
        while self._on_device and self._on_device[0].hashes.arrival.has_passed():
            taken = self._on_device.popleft()
            self._ready.append((taken, taken.fingerprint._replace(hashes=taken.hashes.get().tolist())))
            self._wake()

    def warn(self) -> None:
        """Passes on the hashes that the device has finished, and gives the warnings that have come back."""
        self._pass_on_hashes()
        while self._warnings:
            warnings.warn(self._warnings.popleft(), stacklevel=1)

    def exchange(self, connection: Connection) -> bool:
        """Posts this rank's fingerprints or, on the first rank, compares those that all ranks have posted."""
        while self._ready:
            taken, own = self._ready[0]
            if self._is_first:
                self._posted.append((taken, own))
            else:
                connection.append(f"{self._name}/{taken.when}", own)
                connection.store.add(f"{self._name}/{taken.when}/count", 1)
            self._ready.popleft()
        for taken, own in list(self._posted):
            key = f"{self._name}/{taken.when}"
            if connection.store.add(f"{key}/count", 0) >= self._others:
                with suppress(TypeError):
                    everyone = [own, *(Fingerprint(*each) for each in connection.read_appended(key))]
                    found = differences(everyone, taken.names, taken.when)
                    self._warnings += [text for kind, text in found.items() if kind not in self._kinds_found]
                    self._kinds_found |= found.keys()
                connection.store.delete_key(key)
                self._posted.remove((taken, own))
        return self._is_hurried()

    def _is_hurried(self) -> bool:
        """Whether the other ranks are likely to post at any moment."""
        return any(time.monotonic() < taken.time + 1 for taken, _ in list(self._posted))


def _named_parameters(model: nn.Module) -> list[tuple[str, Tensor]]:
    """The parameters that the wrapper is to keep alike, as opposed to those that it was told to ignore."""
    if isinstance(model, DistributedDataParallel):
        return [
            (name, each) for name, each in model.module.named_parameters() if name not in model.parameters_to_ignore
        ]
    return [(name, each) for name, each in model.named_parameters() if isinstance(each, DTensor)]
