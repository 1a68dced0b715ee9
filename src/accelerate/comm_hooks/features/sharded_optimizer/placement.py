"""Decides which rank steps which shard of a parameter. It follows from the parameters alone, never from buckets."""

from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from ...collectives.memory_order import flatten, memory_order


# Shards of all but small tensors are whole multiples of this, which keeps an optimizer's kernels vectorised.
_GRANULE = 256


@dataclass(frozen=True)
class Placement:
    """
    How one parameter is spread over the ranks: in shards, or whole on one.

    Args:
        bounds: Rank `r` owns elements `bounds[r]:bounds[r + 1]`, in the memory order `order`.
        owner: The rank whose step of the parameter counts, if it is not cut.
        is_held_by_all: Whether every rank keeps state for it: a shard, which may be empty, or a copy.
    """

    order: tuple[int, ...]
    bounds: tuple[int, ...] = ()
    owner: int | None = None
    is_held_by_all: bool = True

    def shard_of(self, tensor: Tensor, rank: int) -> Tensor:
        values = tensor.detach() if tensor.requires_grad else tensor
        return flatten(values, self.order)[self.bounds[rank] : self.bounds[rank + 1]]

    def is_held_by(self, rank: int) -> bool:
        return self.is_held_by_all or rank == self.owner


def assign(parameter: Tensor, loads: list[int], may_cut: bool, bounds: tuple[int, ...] | None) -> Placement:
    """
    Places `parameter`, at `bounds` if another optimizer has cut it there, and adds it to `loads`, the number of values
    that each rank owns. What does not divide evenly goes to the ranks that own least so far.
    """
    size, order = parameter.numel(), memory_order(parameter)
    by_load = sorted(range(len(loads)), key=loads.__getitem__)
    if not (may_cut and size > 1 and parameter.permute(order).is_contiguous()):
        loads[by_load[0]] += size
        return Placement(order, owner=by_load[0], is_held_by_all=may_cut)
    if bounds is None:
        granule = _GRANULE if size >= 4 * _GRANULE else 1
        each, spare = divmod(-(-size // granule), len(loads))
        lucky = set(by_load[:spare])
        sizes = [(each + (rank in lucky)) * granule for rank in range(len(loads))]
        bounds = tuple(min(edge, size) for edge in accumulate(sizes, initial=0))
    loads[:] = [load + bounds[rank + 1] - bounds[rank] for rank, load in enumerate(loads)]
    return Placement(order, bounds)
