"""The handle that `attach` returns. Each kind of parallel training has a subclass."""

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
    The communication hook of one model, with its statistics and its state. The hook lives as long as the model does,
    whether or not you keep the handle.

    Attributes:
        peers: The ranks that wait for each other.
        group: The ranks whose gradients are averaged. Under HSDP they are fewer than `peers`.
        parameters: Those whose gradients are averaged, in the model's order.
        has_hook: Whether anything is compressed, or the user's own hook has been installed.
        topology: The machines of `group`, known once the model `is_measured`.
        averager: What runs a hook that may have state.
        loss_scale: Gives the factor by which the loss is scaled.
    """

    # For messages: the kind of parallel training, and what it sends.
    parallelism: ClassVar[str]
    traffic: tuple[str, ...] = ("gradients",)
    # Whether the device may compute during the time that `wait_seconds` counts.
    overlaps_waits = False
    # For advice: why no hook can make this model send less, if that is so.
    obstacle: str | None = None
    parameters: Collection[Tensor]
    topology: Topology

    def __init__(self, model: nn.Module, settings: Settings, notices: Notices) -> None:
        # Weakly, since the model owns the handle.
        self.model = weakref.ref(model)
        self.settings = settings
        self.notices = notices
        self.peers, self.device = self.peers_of(model)
        self.group = self.peers
        self.meter = Stats(self.device)
        self.averager: Stateful | None = None
        self.loss_scale: Callable[[], float] = lambda: 1.0
        self.on_step: Callable[[], None] = lambda: None
        self.is_open = True
        self.has_hook = self.is_measured = False
        # Whether its state has been saved other than in an optimizer's state dict.
        self.is_saved_separately = False
        self._undo = ExitStack()

    def stats(self, reset: bool = False) -> dict[str, float]:
        """
        Returns what communication has cost this rank, under the keys of `Accelerator.comm_stats`. One rank may call it
        alone. With `reset`, it counts from zero afterwards.
        """
        return summarize([self.meter], reset)

    def step(self) -> None:
        """
        Ends a training step under `sync_every`, which puts the weights that all ranks share back into the model. The
        step of a torch optimizer does the same, so only a loop that updates the weights by hand needs this call.
        """
        self.on_step()

    def state_dict(self) -> dict[str, object]:
        """
        Returns the hook's state, as plain data that `torch.load(weights_only=True)` accepts. It is the same on every
        rank, and one rank may ask for it alone. Call it between steps.
        """
        parameters, self.is_saved_separately = list(self.parameters), True
        return encode([self.save(parameters)] if self.has_state else [], parameters)

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Resumes from what `state_dict` returned, on any number of ranks. Every rank must call it."""
        parameters = list(self.parameters)
        states = decode(state_dict, parameters, "the call of `load_state_dict`")
        if self.has_state:
            self.restore(parameters, states)
        for state in states:
            state.warn_of_dropping()

    def close(self) -> None:
        """
        Takes the hook off, and frees its threads and sockets. The model then trains with exact gradients. Every rank
        must call it between steps, or none.
        """
        self.is_open, self.has_hook, self.averager = False, False, None
        self._undo.close()

    def on_close(self, callback: Callable[[], object]) -> None:
        """Has `close` call `callback`."""
        self._undo.callback(callback)

    @classmethod
    @abstractmethod
    def accepts(cls, model: nn.Module) -> bool:
        """Whether `model` is of this kind."""

    @classmethod
    @abstractmethod
    def peers_of(cls, model: nn.Module) -> tuple[dist.ProcessGroup, torch.device]:
        """The ranks that train `model` together, and the device on which they communicate."""

    @abstractmethod
    def install_hook(self, settings: Settings) -> None:
        """Starts the hook that `settings` name, and says so. Every rank must call it."""

    @abstractmethod
    def measure(self) -> None:
        """Keeps statistics even if no built-in hook runs. Every rank must call it."""

    def expect_local_steps(self) -> None:
        """Notes that optimizers will step on gradients that have not been averaged, as under LocalSGD."""
        return

    def check_torch(self, read_names: Callable[[], object]) -> None:
        require_torch(self.peers, self.device, read_names)

    def _announce(self, *sentences: str) -> None:
        """Prints the start-up line of a built-in hook, with `sentences` after the first, and the hook's caveat."""
        settings, interface = self.settings, describe_interface(self.peers, self.device)
        self.notices.say(" ".join(filter(None, [settings.announcement(), *sentences, interface])))
        if settings.built_in and settings.built_in.caveat:
            if caveat := settings.built_in.caveat(settings.all_options, self.device, self._gradient_types()):
                self.notices.warn(caveat)

    def _gradient_types(self) -> set[torch.dtype]:
        return {parameter.dtype for parameter in self.parameters}

    @property
    def runs_own_hook(self) -> bool:
        """Whether the hook is the user's, whose bytes are unknown."""
        return False

    @property
    def has_state(self) -> bool:
        return self.averager is not None and self.averager.has_state

    @property
    def has_run(self) -> bool:
        """Whether it has averaged any gradients, which that of a teacher model never does."""
        return self.meter.totals(reader=self)["steps"] > 0

    def expect_saves(self, count: int) -> None:
        """Notes that `count` other ranks are about to `save`."""
        assert self.averager is not None
        self.averager.expect_saves(count)

    def save(self, parameters: list[Tensor]) -> HookState:
        """The hook's state, as far as it concerns `parameters`. One rank may call it alone."""
        assert self.averager is not None
        return HookState(self.settings.name, self.group.size(), parameters, self.averager.save(parameters))

    def restore(self, parameters: list[Tensor], states: list[HookState]) -> None:
        """Loads the one of `states` that concerns `parameters`, and takes it out of the list."""
        assert self.averager is not None
        name, notes = self.settings.name, []
        # Each load has its own messages, also if they repeat an earlier load's.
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
    """Returns a sentence on the machines that were found, and warns if `within_node` has nothing to act on."""
    within_node = settings.option("within_node")
    if within_node not in UNROUNDED and not topology.is_hierarchical:
        reason = f"it needs several machines of equal size, with several ranks each, and found {topology}"
        notices.warn(f"`within_node={within_node}` has no effect: {reason}.")
    return describe_route(topology, within_node, by_backend)
