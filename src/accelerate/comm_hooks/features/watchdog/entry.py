"""
Starts and stops the watchdog of a rank. `PartialState`, `Accelerator` and `attach` call these functions.

All but `before_state` are called once the process group exists. They do not start the watchdog in a job that has no
`ddp_*` setting or only one rank.
"""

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
from .launch import before_process_group, is_enabled
from .messages import print_message
from .monitor import Monitor
from .options import STALL_TIMEOUT


if TYPE_CHECKING:
    from ....accelerator import Accelerator
    from ....state import PartialState


_CONNECT_SECONDS = 20


class _Watchdog:
    """Holds this process's `Monitor`, and a `Comparer` for each model. `_watchdog()` returns the only instance."""

    def __init__(self) -> None:
        self.monitor: Monitor | None = None
        self.comparers: weakref.WeakKeyDictionary[Handle, Comparer] = weakref.WeakKeyDictionary()
        # Finds the accelerator that prepared a handle's model, through the `Notices` object that the two share.
        self.accelerators: weakref.WeakKeyDictionary[Notices, weakref.ref[Accelerator]] = weakref.WeakKeyDictionary()
        self._store_tasks: list[Comparer] = []
        peer_failures.explainers.append(lambda error: self.monitor.explain(error) if self.monitor else "")
        # The first handler runs before the hooks close their process groups. The second runs after this rank has
        # stayed alive to serve its state for another rank's checkpoint.
        at_exit(self._when_script_ends, priority=3)
        at_exit(self._when_process_ends, priority=-1)

    def watch(self, owner: object, settings: Settings, ranks: Iterable[int], device: torch.device) -> bool:
        """
        Monitors this rank for stalls for as long as `owner` exists, and starts a `Monitor` if none is running.

        Returns `False` if the default process group has no `TCPStore` that this rank can reach. `ranks` are the ranks
        that are expected to run a monitor too.
        """
        owner_arguments = (owner, settings.fields.get(STALL_TIMEOUT.name), ranks, device)
        if self.monitor is not None and self.monitor.add_owner(*owner_arguments):
            return True
        if self.monitor is not None:
            self.monitor.stop()
        store = group_store(default_group())
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        if isinstance(store, dist.TCPStore):
            choose_gloo_interface(store.host, store.port)
            with suppress(OSError, RuntimeError):
                self.monitor = Monitor(Connection(store.host, store.port, _CONNECT_SECONDS), owner, self._store_tasks)
                return self.monitor.add_owner(*owner_arguments)
        return False

    def drop_environment_settings(self) -> None:
        """Undoes `watch_process`, because settings from Python may have overridden the environment's settings."""
        if self.monitor is not None:
            self.monitor.remove_owner(self)

    def compare(self, handle: Handle) -> None:
        """Starts to compare the weights of the handle's model between ranks. Every rank must call this method."""
        group = handle.settings.option("process_group") or handle.peers
        accelerator = self.accelerators.get(handle.notices, lambda: None)
        self.comparers[handle] = comparer = Comparer(handle, group, self._wake, lambda: _dataset_sizes(accelerator()))
        self._store_tasks[:] = [*(each for each in self._store_tasks if not each.is_finished), comparer]

    def _wake(self) -> None:
        if self.monitor is not None:
            self.monitor.heartbeat.wake()

    def _when_script_ends(self) -> None:
        """
        Tells the other ranks how the script ended. If a peer made the script fail, prints which ranks are missing.
        """
        if self.monitor is not None:
            # Under `multiprocessing`, exit handlers run while the exception is being handled.
            error = sys.exc_info()[1] or last_error()
            if error is not None and not isinstance(error, SystemExit) and (missing := self.monitor.explain(error)):
                print_message(
                    f"Rank {self.monitor.rank} has failed in a collective because of other ranks:\n{missing}"
                )
            self.monitor.mark_script_ended()
        self._warn()

    def _when_process_ends(self) -> None:
        if self.monitor is not None:
            self.monitor.stop()
        self._warn()

    def _warn(self) -> None:
        for comparer in self._store_tasks:
            comparer.warn()


_watchdog = cache(_Watchdog)


def _dataset_sizes(accelerator: "Accelerator | None") -> list[int]:
    """
    Returns the length of each prepared dataloader's dataset that is divided among the ranks.

    These lengths must be the same on all ranks. The list is empty if `even_batches` is off, and leaves out datasets
    without a length.
    """
    from ....data_loader import DataLoaderShard

    if accelerator is None or not accelerator.even_batches:
        return []
    sizes = []
    for loader in accelerator._dataloaders:
        # An iterable dataset may have a `__len__` that raises.
        with suppress(TypeError, NotImplementedError):
            if isinstance(loader, DataLoaderShard) and isinstance(loader.dataset, Sized):
                sizes.append(len(loader.dataset))
    return sizes


def _settings_if_enabled(accelerator: "Accelerator") -> Settings | None:
    """Returns the accelerator's settings if they are valid and turn the watchdog on, or else `None`."""
    # Invalid settings are ignored here, because `prepare` reports them on every rank.
    with suppress(ValueError):
        return settings if is_enabled(settings := settings_of(accelerator)) else None
    return None


def watch_process(state: "PartialState") -> None:
    """
    Starts to monitor this rank with the settings from the environment variables.

    `PartialState` calls this function after it has opened the process group. The ranks of a Trainer script wait for
    each other long before they have an `Accelerator`. The environment's settings hold until an `Accelerator` or a
    model's handle takes over.
    """
    if is_enabled() and state.distributed_type.value.startswith("MULTI_") and (size := dist.get_world_size()) > 1:
        settings = Settings.from_layers(read_environment(os.environ))
        _watchdog().watch(_watchdog(), settings, range(size), state.device or torch.device("cpu"))


def before_state(accelerator: "Accelerator") -> None:
    """
    Chooses gloo's interface and watches the job's start, with the settings of `accelerator`.

    `Accelerator.__init__` calls this function before it opens the process group. `PartialState` does the same, but
    sees only the environment, and the settings may come from Python alone.
    """
    if settings := _settings_if_enabled(accelerator):
        before_process_group(settings)


def watch_accelerator(accelerator: "Accelerator") -> None:
    """
    Starts to monitor this rank for stalls. `Accelerator.__init__` calls it once the process group exists.

    Monitoring starts before any model is prepared, because ranks also wait while one rank loads or tokenizes data.
    """
    settings, size = _settings_if_enabled(accelerator), accelerator.num_processes
    if settings and size > 1 and parallelism_of(accelerator) in PARALLELISMS and dist.is_initialized():
        _watchdog().accelerators[accelerator._comm.notices] = weakref.ref(accelerator)
        _watchdog().watch(accelerator._comm, settings, range(size), accelerator.device)
    _watchdog().drop_environment_settings()


def release_accelerator(accelerator: "Accelerator") -> None:
    """
    Stops monitoring on behalf of `accelerator`. `Accelerator.free_memory` calls this function.

    The watchdog's threads end once the models have gone too. A later `prepare` starts the threads again.
    """
    if _settings_if_enabled(accelerator) and (monitor := _watchdog().monitor) is not None:
        monitor.remove_owner(accelerator._comm)


def compare_loaded_weights(accelerator: "Accelerator") -> None:
    """
    Starts a comparison between ranks of the weights of each model that `accelerator` has prepared.

    `Accelerator.load_state` calls this function at its end. It runs no collective, so no rank depends on another to
    call it.
    """
    if not _settings_if_enabled(accelerator):
        return
    for handle, comparer in list(_watchdog().comparers.items()):
        if handle.notices is accelerator._comm.notices:
            comparer.compare_loaded()


def before_hook(handle: Handle) -> None:
    """Starts to monitor this rank for a new handle, before the handle's hook opens any process group."""
    if is_enabled(handle.settings) and handle.peers.size() > 1:
        _watch_handle(handle)


def _watch_handle(handle: Handle) -> bool:
    return _watchdog().watch(handle, handle.settings, dist.get_process_group_ranks(handle.peers), handle.device)


def watch_model(handle: Handle) -> None:
    """
    Monitors this rank for as long as the handle is open, and starts to compare the model's weights between ranks.

    Every rank calls this function once the handle's hook is installed, and again if `prepare` gives the handle other
    settings. It also warns if `stall_timeout` can have no effect.
    """
    if not is_enabled(handle.settings) or handle.peers.size() == 1:
        return
    watchdog, timeout = _watchdog(), handle.settings.fields.get(STALL_TIMEOUT.name)
    watchdog.drop_environment_settings()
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
    # With a hook, the line that is printed at start-up has already named the network interface.
    if not handle.has_hook and (sentence := describe_interface(handle.peers, handle.device)):
        handle.notices.say(sentence)
    # A hook that the user wrote may let the replicas diverge on purpose, as torch's post-local SGD does.
    if handle not in watchdog.comparers and not handle.runs_own_hook:
        watchdog.compare(handle)
