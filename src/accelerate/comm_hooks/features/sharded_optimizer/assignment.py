"""
Decides which rank updates which part of a sharded optimizer's parameters, and tells the DDP models whether to
reduce-scatter or all-reduce each gradient.
"""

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
    Records which rank updates which shard (slice) of each parameter of one sharded optimizer.

    The record grows when a model is prepared after its optimizer, or when a parameter group is added.

    Args:
        group: The ranks that the optimizer is sharded over.
        settings: The user's communication settings, such as the hook and its options.
        is_elementwise: Whether the optimizer updates each element independently of the others, so that a parameter can
            be cut into shards. If not, each rank gets whole parameters.
        scatters: Whether DDP should reduce-scatter the gradients instead of all-reducing them.
        assumes_equal_gradients: Whether the user vouches that all ranks have the same gradients, as by choosing a
            `ZeroRedundancyOptimizer`. If not, a parameter is sharded only once a prepared DDP model averages its
            gradient.
    """

    group: dist.ProcessGroup
    settings: Settings
    is_elementwise: bool
    scatters: bool
    assumes_equal_gradients: bool

    def __post_init__(self) -> None:
        # Whether our `BucketHook` should average the gradients even if the user chose no compression. With a plain
        # `ZeroRedundancyOptimizer`, DDP keeps its own all-reduce.
        self.uses_engine = self.scatters or "shard_optimizer" in self.settings.fields
        self.placements: dict[Tensor, Placement] = {}
        # The parameters that the option `exclude` names. Their new weights are gathered without rounding.
        self.excluded: set[Tensor] = set()
        # How many values each rank owns so far.
        self._loads = [0] * self.group.size()

    def place(self, parameters: list[Tensor]) -> list[Tensor]:
        """
        Decides which ranks update which part of each of `parameters`, and records that in `self.placements`. Returns
        the parameters that were newly recorded.

        Parameters that are recorded already are skipped. So are those of a model that has not been through
        `accelerator.prepare`, unless the user vouches that all ranks have the same gradients
        (`assumes_equal_gradients`). All ranks must call this method, because it may register this package's DDP
        communication hook on a model that has none.
        """
        ready = set(parameters) if self.assumes_equal_gradients else set()
        for handle, own in process_registry().owners(parameters).items():
            self._require_same_gradients(handle)
            ready.update(own)
            if self.settings.compressing_options and isinstance(model := handle.model(), DistributedDataParallel):
                exclusion = Exclusion(self.settings.option("exclude"))
                self.excluded.update(p for p, names in names_of(model).items() if exclusion.covers(names))
                handle.notices.warn(*exclusion.warnings())
            if isinstance(handle, DDPHandle) and handle.bucket_hook is None and not handle.runs_own_hook:
                if self.uses_engine and self.is_elementwise and self.group.size() > 1:
                    handle.start_engine(self.settings.without_hook())
        # Another optimizer of the same parameter may have had its gradient cut already. Both then use those bounds.
        taken = {p: each.hook.specs[p].bounds for each, own in gradients_of(parameters).items() for p in own}
        new = [parameter for parameter in parameters if parameter in ready and parameter not in self.placements]
        # The largest parameters go first, so that the small ones can even out the ranks' loads.
        for parameter in sorted(new, key=lambda parameter: -parameter.numel()):
            self.placements[parameter] = assign(parameter, self._loads, self.is_elementwise, taken.get(parameter))
        return new

    def _require_same_gradients(self, handle: Handle) -> None:
        """
        Raises unless a model averages its gradients over every rank that the optimizer is sharded over. `handle` is
        this package's record of that prepared model, and holds the model's process group.
        """
        ours, theirs = map(dist.get_process_group_ranks, (self.group, handle.group))
        if not set(ours) <= set(theirs):
            raise ValueError(
                f"The optimizer is sharded over ranks {ours}, but DDP averages a model's gradients over {theirs}. "
                "Prepare the model before its optimizer, give models of different process groups an optimizer each, "
                "and pass DDP's `process_group` to a `ZeroRedundancyOptimizer` too."
            )

    def request_gradients(self, parameters: list[Tensor]) -> dict[ModelGradients, list[Tensor]]:
        """
        Tells each DDP model where to cut the gradients of `parameters` in a reduce-scatter, or to leave them whole.

        Returns a dictionary from each model's `ModelGradients` (the manager of its sharded gradients) to those of
        `parameters` that belong to that model. Models that do not run this package's DDP communication hook are
        skipped.
        """
        found = gradients_of(parameters)
        for gradients, own in found.items():
            scatters = self.scatters and gradients.handle.group is self.group
            for parameter in own:
                bounds = self.placements[parameter].bounds if scatters else ()
                gradients.request(parameter, bounds or None)
        return found
