"""Starts and stops the watchdog of a rank. `Accelerator` and `attach` call these once the process group exists."""

import os
import sys
import weakref
from collections.abc import Iterable, Sized
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from ...config.environment import read_environment
from ...config.settings import Settings
from ...config.table import PARALLELISMS
from ...handle import Handle
from ...preparation.idle import parallelism_of, settings_of
from ...runtime import peer_failures
from ...runtime.exit_status import last_error
from ...runtime.gloo import describe_interface
from ...runtime.lifetime import at_exit
from ...runtime.notices import Notices
from ...runtime.torch_internals import default_group, group_store, group_timeout
from .connection import Connection
from .drift import Comparer
from .interface import choose_gloo_interface
from .launch import before_process_group, is_chosen
from .messages import tell
from .monitor import Monitor
from .options import STALL_TIMEOUT


if TYPE_CHECKING:
    from ....accelerator import Accelerator
    from ....state import PartialState


_CONNECT_SECONDS = 20


class _Watchdog:
    """This process's monitor, and the comparer of each model."""

    def __init__(self) -> None:
        self.monitor: Monitor | None = None
        self.comparers: weakref.WeakKeyDictionary[Handle, Comparer] = weakref.WeakKeyDictionary()
        # A handle shares its notices with the accelerator that has prepared its model.
        self.accelerators: weakref.WeakKeyDictionary[Notices, weakref.ref[Accelerator]] = weakref.WeakKeyDictionary()
        self._errands: list[Comparer] = []
        peer_failures.explainers.append(lambda error: self.monitor.explain(error) if self.monitor else "")
        # Before the hooks close their groups, and after a rank has stayed on for another's checkpoint.
        at_exit(self._when_script_ends, priority=3)
        at_exit(self._when_process_ends, priority=-1)

    def watch(self, owner: object, settings: Settings, ranks: Iterable[int], device: torch.device) -> bool:
        """Monitors this rank for as long as `owner` exists. Returns `False` if there is no store to do it through."""
        terms = (owner, settings.fields.get(STALL_TIMEOUT.name), ranks, device)
        if self.monitor is not None and self.monitor.add_owner(*terms):
            return True
        if self.monitor is not None:
            self.monitor.stop()
        store = group_store(default_group())
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        if isinstance(store, dist.TCPStore):
            choose_gloo_interface(store.host, store.port)
            with suppress(OSError, RuntimeError):
                self.monitor = Monitor(Connection(store.host, store.port, _CONNECT_SECONDS), owner, self._errands)
                return self.monitor.add_owner(*terms)
        return False

    def forget_the_environment(self) -> None:
        """Undoes `watch_process`, as settings from Python may have overridden those of the environment."""
        if self.monitor is not None:
            self.monitor.remove_owner(self)

    def compare(self, handle: Handle) -> None:
        """Compares the weights of the handle's model from now on. Every rank must call it."""
        group = handle.settings.option("process_group") or handle.peers
        accelerator = self.accelerators.get(handle.notices, lambda: None)
        self.comparers[handle] = comparer = Comparer(handle, group, self._wake, lambda: _dataset_sizes(accelerator()))
        self._errands[:] = [*(each for each in self._errands if not each.is_finished), comparer]

    def _wake(self) -> None:
        if self.monitor is not None:
            self.monitor.heartbeat.wake()

    def _when_script_ends(self) -> None:
        if self.monitor is not None:
            # Under `multiprocessing`, exit handlers run while the exception is being handled.
            error = sys.exc_info()[1] or last_error()
            if error is not None and not isinstance(error, SystemExit) and (missing := self.monitor.explain(error)):
                tell(f"Rank {self.monitor.rank} has failed in a collective because of other ranks:\n{missing}")
            self.monitor.note_the_end()
        self._warn()

    def _when_process_ends(self) -> None:
        if self.monitor is not None:
            self.monitor.stop()
        self._warn()

    def _warn(self) -> None:
        for comparer in self._errands:
            comparer.warn()


_watchdog = cache(_Watchdog)


def _dataset_sizes(accelerator: "Accelerator | None") -> list[int]:
    """The lengths of the datasets of which each rank takes its share, and which must therefore be the same."""
    from ....data_loader import DataLoaderShard

    sizes = []
    for loader in accelerator._dataloaders if accelerator is not None and accelerator.even_batches else ():
        # An iterable dataset may have a `__len__` that raises.
        with suppress(TypeError, NotImplementedError):
            if isinstance(loader, DataLoaderShard) and isinstance(loader.dataset, Sized):
                sizes.append(len(loader.dataset))
    return sizes


def _chosen_by(accelerator: "Accelerator") -> Settings | None:
    # `prepare` reports bad settings, on every rank.
    with suppress(ValueError):
        return settings if is_chosen(settings := settings_of(accelerator)) else None
    return None


def watch_process(state: "PartialState") -> None:
    """
    Called by a `PartialState` that has opened the process group. Trainer's scripts wait for each other long before
    they have an `Accelerator`, so the environment's settings hold until one, or a handle, takes over.
    """
    if is_chosen() and state.distributed_type.value.startswith("MULTI_") and (size := dist.get_world_size()) > 1:
        settings = Settings.from_layers(read_environment(os.environ))
        _watchdog().watch(_watchdog(), settings, range(size), state.device or torch.device("cpu"))


def before_state(accelerator: "Accelerator") -> None:
    """Called by an `Accelerator` that is about to open the process group. Its settings may come from Python alone."""
    if settings := _chosen_by(accelerator):
        before_process_group(settings)


def watch_accelerator(accelerator: "Accelerator") -> None:
    """Starts to monitor before any model is prepared, as ranks also wait while one of them loads or tokenizes."""
    settings, size = _chosen_by(accelerator), accelerator.num_processes
    if settings and size > 1 and parallelism_of(accelerator) in PARALLELISMS and dist.is_initialized():
        _watchdog().accelerators[accelerator._comm.notices] = weakref.ref(accelerator)
        _watchdog().watch(accelerator._comm, settings, range(size), accelerator.device)
    _watchdog().forget_the_environment()


def release_accelerator(accelerator: "Accelerator") -> None:
    """For `free_memory`. The watchdog's threads end once the models have gone too, and `prepare` starts them again."""
    if _chosen_by(accelerator) and (monitor := _watchdog().monitor) is not None:
        monitor.remove_owner(accelerator._comm)


def compare_loaded_weights(accelerator: "Accelerator") -> None:
    """For the end of `load_state`. No rank waits for another."""
    for handle, comparer in list(_watchdog().comparers.items()) if _chosen_by(accelerator) else ():
        if handle.notices is accelerator._comm.notices:
            comparer.compare_loaded()


def before_hook(handle: Handle) -> None:
    """Called with each new handle, before its hook opens any group."""
    if is_chosen(handle.settings) and handle.peers.size() > 1:
        _watch_handle(handle)


def _watch_handle(handle: Handle) -> bool:
    return _watchdog().watch(handle, handle.settings, dist.get_process_group_ranks(handle.peers), handle.device)


def watch_model(handle: Handle) -> None:
    """Called with each handle once its hook is installed, and again if `prepare` gives it other settings."""
    if not is_chosen(handle.settings) or handle.peers.size() == 1:
        return
    watchdog, timeout = _watchdog(), handle.settings.fields.get(STALL_TIMEOUT.name)
    watchdog.forget_the_environment()
    if not _watch_handle(handle) and timeout:
        handle.notices.warn(
            "`stall_timeout` has no effect, as the process group has no TCP store that this rank can reach. Open it "
            "with `env://` or `tcp://`."
        )
    elif timeout and timeout > (limit := group_timeout(handle.peers, handle.device).total_seconds()):
        handle.notices.warn(
            f"`stall_timeout={timeout}` has no effect, as the process group's own timeout ends a wait after {limit:g} "
            "seconds. Raise that too, with `InitProcessGroupKwargs(timeout=...)` or Trainer's `ddp_timeout`."
        )
    # A hook's start-up line has named it already.
    if not handle.has_hook and (sentence := describe_interface(handle.peers, handle.device)):
        handle.notices.say(sentence)
    # A hook of the user's own may let the replicas part on purpose, as torch's post-local SGD does.
    if handle not in watchdog.comparers and not handle.runs_own_hook:
        watchdog.compare(handle)
