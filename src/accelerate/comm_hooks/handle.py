"""
Defines `Handle`, the object that owns one model's communication hook. `comm_hooks.attach` returns such an object. DDP
and FSDP2 each have a subclass.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .averaging.base import Stateful
from .averaging.hook_state import HookState, decode, encode, state_for
from .collectives.selection import describe_route
from .config.engine_options import UNROUNDED
from .config.settings import Settings
from .runtime.agreement import require_torch
from .runtime.gloo import describe_interface
from .runtime.notices import Notices
from .runtime.stats import Stats, summarize
from .runtime.topology import Topology


class Handle(ABC):
    """
    Gives access to the communication hook of one model: the hook's statistics, its state, and a way to take it off.

    The hook lives as long as the model does, whether or not you keep the handle. The methods for users are `stats`,
    `step`, `state_dict`, `load_state_dict` and `close`.

    Attributes:
        peers: The process group of the ranks that train the model together, and so wait for each other.
        group: The process group over which gradients are averaged. Under HSDP (FSDP2 on a mesh that both shards and
            replicates) it has fewer ranks than `peers`.
        parameters: The parameters whose gradients are averaged, in the model's order.
        has_hook: Whether anything is compressed, or a hook written by the user has been installed.
        is_measured: Whether statistics are being kept for the model.
        counters: The running totals of bytes and seconds from which `stats` is computed.
        topology: Which ranks of `group` share a machine. It is set only once `is_measured` is true.
        averager: The object that runs a built-in hook under DDP and holds the hook's state, or `None`.
        loss_scale: Returns the factor by which mixed precision currently scales the loss.
        on_step: The function that `step` calls. It does nothing unless the option `sync_every` (local steps between
            exchanges) has replaced it.
    """

    # Words for messages: the kind of parallel training, such as "DDP", and what the ranks send each other.
    parallelism: ClassVar[str]
    traffic: tuple[str, ...] = ("gradients",)
    # Whether the device may go on computing during the time that the statistic `wait_seconds` counts.
    overlaps_waits = False
    # If no hook can make this model send fewer bytes, the reason. Reports quote the reason to the user.
    no_compression_reason: str | None = None
    parameters: Collection[Tensor]
    topology: Topology

    def __init__(self, model: nn.Module, settings: Settings, notices: Notices) -> None:
        # A weak reference, because the handle is kept for as long as the model lives, and must not keep the model
        # alive.
        self.model = weakref.ref(model)
        self.settings = settings
        self.notices = notices
        self.peers, self.device = self.peers_of(model)
        self.group = self.peers
        self.counters = Stats(self.device)
        self.averager: Stateful | None = None
        self.loss_scale: Callable[[], float] = lambda: 1.0
        self.on_step: Callable[[], None] = lambda: None
        self.is_open = True
        self.has_hook = self.is_measured = False
        # Whether the hook's state has been saved on its own, and not as part of an optimizer's state dict.
        self.is_saved_separately = False
        self._undo = ExitStack()

    def stats(self, reset: bool = False) -> dict[str, float]:
        """
        Returns the bytes and the time that communication has cost this rank, under the keys of
        `Accelerator.comm_stats`.

        The call does not communicate, so one rank may make it alone. With `reset=True`, the counts start from zero
        afterwards.
        """
        return summarize([self.counters], reset)

    def step(self) -> None:
        """
        Tells the hook that the loop has updated the weights. Does nothing unless the option `sync_every` is set.

        With `sync_every`, the ranks exchange their progress only every few steps, and each rank trains a private copy
        of the weights in between. This call puts the common weights, which are equal on all ranks, back into the
        model. The step of a torch optimizer does the same, so only a loop that updates the weights by hand needs this
        call.
        """
        self.on_step()

    def state_dict(self) -> dict[str, object]:
        """
        Returns the hook's state, such as the compression errors that PowerSGD carries over to the next step, as plain
        data that `torch.load(weights_only=True)` accepts.

        Call this method between steps. The result is the same on every rank, and one rank may ask for it alone.
        """
        parameters, self.is_saved_separately = list(self.parameters), True
        return encode([self.save(parameters)] if self.has_state else [], parameters)

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """
        Restores the hook's state from what `state_dict` returned. Every rank must call this method.

        The number of ranks may differ from that of the run that saved. Saved state that the current hook cannot use is
        dropped with a warning.
        """
        parameters = list(self.parameters)
        states = decode(state_dict, parameters, "the call of `load_state_dict`")
        if self.has_state:
            self.restore(parameters, states)
        for state in states:
            state.warn_of_dropping()

    def close(self) -> None:
        """
        Takes the hook off the model, and frees the hook's threads and sockets. The model then trains with uncompressed
        gradients.

        Call this method between steps. If one rank calls it, every rank must.
        """
        self.is_open, self.has_hook, self.averager = False, False, None
        self._undo.close()

    def on_close(self, callback: Callable[[], object]) -> None:
        """Registers `callback` to be called by `close`. Callbacks run in the reverse order of their registration."""
        self._undo.callback(callback)

    @classmethod
    @abstractmethod
    def accepts(cls, model: nn.Module) -> bool:
        """
        Returns whether `model` uses the kind of parallelism, such as DDP or FSDP2, for which this subclass installs
        communication hooks.
        """

    @classmethod
    @abstractmethod
    def peers_of(cls, model: nn.Module) -> tuple[dist.ProcessGroup, torch.device]:
        """Returns the process group that trains `model`, and the device on which this rank communicates."""

    @abstractmethod
    def install_hook(self, settings: Settings) -> None:
        """
        Installs on this object's model the communication hook that `settings` name, and prints a line about the hook
        on the main rank. Every rank must call this method.

        Nothing is installed or printed if `settings` ask for no compression. A subclass may also skip a hook that can
        have no effect, as DDP's does for a built-in hook on a single rank.
        """

    @abstractmethod
    def measure(self) -> None:
        """
        Starts to count the bytes and the time that the model's communication takes, whether or not a hook is
        installed. Every rank must call this method.

        Does nothing if the counting has started already. Nothing is counted for a model that cannot be measured, such
        as a DDP model on a single rank.
        """

    def expect_local_steps(self) -> None:
        """
        Declares that optimizers will deliberately step on gradients that have not been averaged over the ranks, as
        under LocalSGD.

        The subclass for DDP then stops warning about such steps. This base method does nothing.
        """
        return

    def check_torch(self, read_names: Callable[[], object]) -> None:
        """
        Raises on every rank if the torch of any rank lacks a private attribute or function that the communication hook
        uses.

        Every rank must call this method. `read_names` accesses any further private attributes that the caller needs,
        and so raises if one is missing.
        """
        require_torch(self.peers, self.device, read_names)

    def _announce(self, *sentences: str) -> None:
        """
        Prints one line on the main rank that names the communication hook and its settings, followed by `sentences`
        and by gloo's network interface if one is set. A line that has been printed before is not repeated.

        Also warns if a built-in hook does not suit the model, as `bf16` does not suit 16-bit gradients.
        """
        settings, interface = self.settings, describe_interface(self.peers, self.device)
        self.notices.say(" ".join(filter(None, [settings.announcement(), *sentences, interface])))
        if settings.built_in and settings.built_in.caveat:
            if caveat := settings.built_in.caveat(settings.all_options, self.device, self._gradient_types()):
                self.notices.warn(caveat)

    def _gradient_types(self) -> set[torch.dtype]:
        return {parameter.dtype for parameter in self.parameters}

    @property
    def runs_own_hook(self) -> bool:
        """Whether the model runs a hook that the user wrote. The bytes that such a hook sends cannot be counted."""
        return False

    @property
    def has_state(self) -> bool:
        """Whether the hook keeps state between steps that belongs in a checkpoint."""
        return self.averager is not None and self.averager.has_state

    @property
    def has_run(self) -> bool:
        """
        Whether this object has counted at least one training step of its model.

        It stays false for a model that runs no backward pass, such as a frozen teacher, and for a model for which no
        statistics are kept.
        """
        return self.counters.totals(reader=self)["steps"] > 0

    def expect_saves(self, count: int) -> None:
        """
        Tells the communication hook that `count` other ranks are about to save its state, and may fetch the part that
        this rank holds.

        If the state is spread over the ranks, as PowerSGD's is, this rank then delays its exit by up to 20 seconds to
        answer them, even after an error. The call does not wait for them. Call it only if `has_state` is true.
        """
        assert self.averager is not None
        self.averager.expect_saves(count)

    def save(self, parameters: list[Tensor]) -> HookState:
        """
        Returns a checkpoint's record of the communication hook: its name, the number of ranks, and the values that the
        hook keeps between steps for `parameters`.

        One rank may call this method alone. Call it only if `has_state` is true.
        """
        assert self.averager is not None
        return HookState(self.settings.name, self.group.size(), parameters, self.averager.save(parameters))

    def restore(self, parameters: list[Tensor], states: list[HookState]) -> None:
        """
        Loads the hook's state for `parameters` from a checkpoint. Every rank must call this method, and only if
        `has_state` is true.

        `states` holds the checkpoint's state of each model. The first entry that covers any of `parameters` is loaded
        and removed from the list, so that the caller sees which entries no model has used. If there is no such entry,
        the hook starts afresh. State that does not fit the current hook is dropped with a warning.
        """
        assert self.averager is not None
        name, notes = self.settings.name, []
        # A new `Notices`, so that a message is shown again even if an earlier load has shown the same message.
        notices = Notices(self.notices.is_main)
        if (state := state_for(parameters, states)) is None:
            notices.say(f"This checkpoint has no communication hook state, so that of {name} starts afresh.")
            state = HookState(name, self.group.size(), parameters)
        states[:] = [other for other in states if other is not state]
        if state.hook != name:
            notes.append(f"it was saved with {state.hook} and the hook is now {name}, so only what fits is kept")
        if notes := notes + self.averager.load(state, parameters):
            notices.warn(f"Resuming the communication hook from a checkpoint: {'; '.join(notes)}.")


def announce_route(settings: Settings, topology: Topology, notices: Notices, by_backend: bool = False) -> str:
    """
    Returns a sentence, for the line printed when a hook is installed, that says how many machines and ranks were
    found. Where there is a choice, the sentence also says whether gradients are averaged within each machine first.

    Also warns if the option `within_node` asks to compress the traffic inside each machine, but cannot take effect.
    That option needs several machines that all have the same number of ranks, above 1.

    Args:
        topology: Says which ranks share a machine.
        notices: Issues the warning, once and on the main rank.
        by_backend: Whether the hook averages with gloo's or NCCL's own all-reduce.
    """
    within_node = settings.option("within_node")
    if within_node not in UNROUNDED and not topology.is_hierarchical:
        reason = f"it needs several machines of equal size, with several ranks each, and found {topology}"
        notices.warn(f"`within_node={within_node}` has no effect: {reason}.")
    return describe_route(topology, within_node, by_backend)
