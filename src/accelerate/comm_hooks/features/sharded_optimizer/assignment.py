"""Places an optimizer's parameters on the ranks, and asks their DDP models for the matching gradients."""

from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ...averaging.exclusion import Exclusion
from ...config.settings import Settings
from ...ddp.handle import DDPHandle
from ...ddp.parameters import names_of
from ...handle import Handle
from ...preparation.registry import process_registry
from .gradients import ModelGradients, gradients_of
from .placement import Placement, assign


@dataclass
class Assignment:
    """
    Assigns shards of one optimizer's parameters to ranks, and adds to that as models and groups arrive.

    Args:
        may_cut: Whether the update is elementwise. If not, each rank gets whole parameters.
        scatters: Whether DDP should reduce-scatter the gradients.
        known_to_be_alike: Whether the user vouches that all ranks have the same gradients. If not, a parameter is
            placed only once a DDP model averages it.
    """

    group: dist.ProcessGroup
    settings: Settings
    may_cut: bool
    scatters: bool
    known_to_be_alike: bool

    def __post_init__(self) -> None:
        # Whether to run the engine even with no hook. A plain `ZeroRedundancyOptimizer` leaves DDP as it is.
        self.uses_engine = self.scatters or "shard_optimizer" in self.settings.fields
        self.placements: dict[Tensor, Placement] = {}
        # The parameters whose weights `exclude` keeps exact.
        self.excluded: set[Tensor] = set()
        self._loads = [0] * self.group.size()

    def place(self, parameters: list[Tensor]) -> list[Tensor]:
        """Places those of `parameters` that are ready and have no place yet, and returns them."""
        ready = set(parameters) if self.known_to_be_alike else set()
        for handle, own in process_registry().owners(parameters).items():
            self._require_same_gradients(handle)
            ready.update(own)
            if self.settings.compressing_options and isinstance(model := handle.model(), DistributedDataParallel):
                exclusion = Exclusion(self.settings.option("exclude"))
                self.excluded.update(p for p, names in names_of(model).items() if exclusion.covers(names))
                handle.notices.warn(*exclusion.warnings())
            if isinstance(handle, DDPHandle) and handle.bucket_hook is None and not handle.runs_own_hook:
                if self.uses_engine and self.may_cut and self.group.size() > 1:
                    handle.start_engine(self.settings.without_hook())
        taken = {p: each.hook.specs[p].bounds for each, own in gradients_of(parameters).items() for p in own}
        new = [parameter for parameter in parameters if parameter in ready and parameter not in self.placements]
        # Largest first, so that the small ones even out the rest.
        for parameter in sorted(new, key=lambda parameter: -parameter.numel()):
            self.placements[parameter] = assign(parameter, self._loads, self.may_cut, taken.get(parameter))
        return new

    def _require_same_gradients(self, handle: Handle) -> None:
        ours, theirs = map(dist.get_process_group_ranks, (self.group, handle.group))
        if not set(ours) <= set(theirs):
            raise ValueError(
                f"The optimizer is sharded over ranks {ours}, but DDP averages a model's gradients over {theirs}. "
                "Prepare the model before its optimizer, give models of different process groups an optimizer each, "
                "and pass DDP's `process_group` to a `ZeroRedundancyOptimizer` too."
            )

    def request_gradients(self, parameters: list[Tensor]) -> dict[ModelGradients, list[Tensor]]:
        """Tells the models which shard of each gradient a rank needs, and returns each with its own parameters."""
        found = gradients_of(parameters)
        for gradients, own in found.items():
            scatters = self.scatters and gradients.handle.group is self.group
            for parameter in own:
                gradients.request(parameter, self.placements[parameter].bounds or None if scatters else None)
        return found
