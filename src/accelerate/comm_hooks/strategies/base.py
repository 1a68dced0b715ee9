"""The interfaces of a strategy."""

from abc import ABC, abstractmethod

import torch
import torch.distributed as dist
from torch import Tensor

from ..config.settings import Settings
from ..reducers.hook_state import HookState
from ..runtime.topology import Topology
from ..stats import Stats


class Strategy:
    """
    Joins a hook to one model under one kind of parallel training. `comm_stats` and the report need only this of it.

    Args:
        group: The ranks whose gradients are averaged.

    Attributes:
        peers: The ranks that wait for each other. Under HSDP they are more than `group`.
    """

    topology: Topology
    is_fsdp2 = has_own_hook = False

    def __init__(self, settings: Settings, device: torch.device, group: dist.ProcessGroup) -> None:
        self.settings = settings
        self.device = device
        self.group = self.peers = group
        self.world_size = group.size()
        self.stats = Stats(device)


class ResumableStrategy(Strategy, ABC):
    """A strategy whose hook may have state. Checkpoints need only this of it."""

    # Whether `save_state` has written its state to a file of its own, for want of an optimizer to carry it.
    has_own_file = False

    @property
    @abstractmethod
    def has_state(self) -> bool:
        """Whether there is anything to `save`."""

    @property
    @abstractmethod
    def has_run(self) -> bool:
        """Whether it has averaged any gradients, which that of a teacher model never does."""

    @abstractmethod
    def expect_saves(self, count: int) -> None:
        """Notes that `count` other ranks are about to `save`."""

    @abstractmethod
    def save(self, parameters: list[Tensor]) -> HookState:
        """The hook's state, as far as it concerns `parameters`. One rank may call it alone."""

    @abstractmethod
    def load(self, state: HookState, parameters: list[Tensor]) -> list[str]:
        """Replaces the hook's state for `parameters`. Returns a note on each thing in `state` that did not fit."""

    @abstractmethod
    def close(self) -> None:
        """Frees its threads and process groups."""
