"""
Starts and stops a rank's watchdog, which reports stalls and weights that differ between ranks. `PartialState`,
`Accelerator` and `attach` call these functions.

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
    """
    Holds this process's `Monitor`, which reports stalls, and for each model a `Comparer`, which reports weights that
    differ between ranks. `_watchdog()` returns the only instance.
    """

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
        Watches this rank for stalls for as long as `owner` exists, and starts the background threads if none are
        running.

        Returns `True` on success, and `False` if the default process group has no `TCPStore` that this rank can reach.

        Args:
            owner: Any object, which is held weakly. An owner with an `is_open` attribute counts only while that is
                true.
            settings: Supply `stall_timeout`, the seconds of waiting after which the job is ended.
            ranks: The global ranks that are expected to run the watchdog too.
            device: The device on which this rank trains.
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
        """
        Withdraws the request for stall monitoring that `watch_process` made with the environment's `stall_timeout`.

        Settings from Python may have overridden the environment. Monitoring goes on if an `Accelerator` or a model has
        requested it too.
        """
        if self.monitor is not None:
            self.monitor.remove_owner(self)

    def compare(self, handle: Handle) -> None:
        """
        Starts occasional checks that all ranks hold the same weights in the model that `handle` manages.

        Every rank of the model must call this method, because it runs a collective.
        """
        group = handle.settings.option("process_group") or handle.peers
        accelerator = self.accelerators.get(handle.notices, lambda: None)
        self.comparers[handle] = comparer = Comparer(handle, group, self._wake, lambda: _dataset_sizes(accelerator()))
        self._store_tasks[:] = [*(each for each in self._store_tasks if not each.is_finished), comparer]

    def _wake(self) -> None:
        """Makes the background thread that talks to the job's `TCPStore` run now, if there is such a thread."""
        if self.monitor is not None:
            self.monitor.heartbeat.wake()

    def _when_script_ends(self) -> None:
        """
        Tells the other ranks, if this rank is watched for stalls, that the user's script has ended or failed. Runs at
        exit.

        If another rank made the script fail, it prints which ranks are missing. It also issues any pending warnings
        about differences between the ranks' weights or datasets.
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
    Returns the dataset length of each dataloader that `accelerator` has prepared and divides among the ranks.

    These lengths must be the same on all ranks. The list is empty if `accelerator` is `None` or `even_batches` is off,
    and leaves out datasets without a length.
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
    """
    Returns the accelerator's communication settings if they are valid and enable the stall watchdog, else `None`.
    """
    # Invalid settings are ignored here, because `prepare` reports them on every rank.
    with suppress(ValueError):
        return settings if is_enabled(settings := settings_of(accelerator)) else None
    return None


def watch_process(state: "PartialState") -> None:
    """
    Starts to watch this rank for stalls, with the communication settings from the environment variables.

    `PartialState` calls this function after it has opened the process group, because the ranks of a Trainer script
    wait for each other long before they have an `Accelerator`. The environment's settings hold until an `Accelerator`
    or a model brings its own. Nothing starts unless those settings enable the watchdog, and the job has several ranks
    and a `MULTI_*` distributed type.
    """
    if is_enabled() and state.distributed_type.value.startswith("MULTI_") and (size := dist.get_world_size()) > 1:
        settings = Settings.from_layers(read_environment(os.environ))
        _watchdog().watch(_watchdog(), settings, range(size), state.device or torch.device("cpu"))


def before_state(accelerator: "Accelerator") -> None:
    """
    Chooses gloo's network interface and, on several machines, starts a thread that reports ranks that do not join.

    `Accelerator.__init__` calls this function before it opens the process group. It does nothing unless the
    accelerator's communication settings enable the stall watchdog. `PartialState` does the same, but sees only the
    environment, and the settings may come from Python alone.
    """
    if settings := _settings_if_enabled(accelerator):
        before_process_group(settings)


def watch_accelerator(accelerator: "Accelerator") -> None:
    """
    Starts to watch this rank for stalls. `Accelerator.__init__` calls this function once the process group exists.

    Watching starts before any model is prepared, because ranks also wait while one rank loads or tokenizes data. It
    starts only if the accelerator's communication settings enable the watchdog, the job has several ranks, and
    communication hooks support its kind of parallelism. In any case, the accelerator's settings replace those that
    `watch_process` took from the environment.
    """
    settings, size = _settings_if_enabled(accelerator), accelerator.num_processes
    if settings and size > 1 and parallelism_of(accelerator) in PARALLELISMS and dist.is_initialized():
        _watchdog().accelerators[accelerator._comm.notices] = weakref.ref(accelerator)
        _watchdog().watch(accelerator._comm, settings, range(size), accelerator.device)
    _watchdog().drop_environment_settings()


def compare_loaded_weights(accelerator: "Accelerator") -> None:
    """
    Starts a comparison between ranks of the weights of each model that `accelerator` has prepared.

    `Accelerator.load_state` calls this function at its end. It runs no collective, so no rank depends on another to
    call it. A difference later gives a warning on the first rank. Nothing happens unless the accelerator's
    communication settings enable the watchdog.
    """
    if not _settings_if_enabled(accelerator):
        return
    for handle, comparer in list(_watchdog().comparers.items()):
        if handle.notices is accelerator._comm.notices:
            comparer.compare_loaded()


def before_hook(handle: Handle) -> None:
    """
    Starts the stall watchdog, which reports when this rank waits too long for other ranks, for one model.

    `handle` manages that model's communication. This function is called before the model's communication hook is
    installed, and so before the hook opens any process group. It does nothing if the handle's settings do not enable
    the watchdog, or if the model has only one rank.
    """
    if is_enabled(handle.settings) and handle.peers.size() > 1:
        _watch_handle(handle)


def _watch_handle(handle: Handle) -> bool:
    """
    Watches this rank for stalls while `handle` is open. Returns `False` if no `TCPStore` can be reached for that.
    """
    return _watchdog().watch(handle, handle.settings, dist.get_process_group_ranks(handle.peers), handle.device)


def watch_model(handle: Handle) -> None:
    """
    Watches this rank for stalls while `handle` is open, and starts to compare its model's weights between ranks.

    `handle` manages one model's communication. Every rank calls this function once the model's communication hook is
    installed, and again if `prepare` gives the handle other settings. It also warns if `stall_timeout` can have no
    effect. It does nothing if the settings do not enable the watchdog, or if the model has one rank. Weights are not
    compared under a hook that the user wrote.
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
