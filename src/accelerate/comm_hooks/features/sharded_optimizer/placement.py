"""
Decides which rank updates which shard of a parameter. The choice never depends on DDP's buckets, which can change.
"""

from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from ...collectives.memory_order import flatten, memory_order


# Shards of all but small tensors are whole multiples of this, which keeps an optimizer's kernels vectorised.
_GRANULE = 256


@dataclass(frozen=True)
class Placement:
    """
    Says how a sharded optimizer divides one parameter among the ranks. The parameter is either cut into shards, one
    for each rank to update, or owned whole by one rank.

    Args:
        order: The parameter's dimensions in memory order, outermost first. The parameter is flattened in this order.
        bounds: Rank `r` owns the elements `bounds[r]:bounds[r + 1]` of the flattened parameter. The tuple is empty if
            the parameter is not cut.
        owner: If the parameter is not cut, the rank that sends the new weights to the others.
        is_held_by_all: Whether every rank keeps optimizer state for the parameter. That state is a shard, which may be
            empty, or a full copy if the parameter is not cut. If false, only `owner` keeps state.
    """

    order: tuple[int, ...]
    bounds: tuple[int, ...] = ()
    owner: int | None = None
    is_held_by_all: bool = True

    def shard_of(self, tensor: Tensor, rank: int) -> Tensor:
        """
        Returns `rank`'s shard of `tensor`, which has the shape of the parameter that this object divides. The shard is
        a slice of the flattened tensor, and is a view if the strides allow. The parameter must be one that is cut into
        shards, and not owned whole by one rank.
        """
        values = tensor.detach() if tensor.requires_grad else tensor
        return flatten(values, self.order)[self.bounds[rank] : self.bounds[rank + 1]]

    def is_held_by(self, rank: int) -> bool:
        """Returns whether `rank` keeps optimizer state for the parameter, and steps it."""
        return self.is_held_by_all or rank == self.owner


def assign(parameter: Tensor, loads: list[int], is_elementwise: bool, bounds: tuple[int, ...] | None) -> Placement:
    """
    Decides how a sharded optimizer divides `parameter` among the ranks, and returns that as a `Placement`. Each rank's
    number of elements is added to `loads`.

    The parameter is cut into nearly equal shards, and the remainder goes to the ranks that own least so far. It goes
    whole to the rank that owns least if the optimizer is not elementwise, if it has at most one element, or if its
    memory has gaps or overlaps.

    Args:
        loads: How many values each rank owns so far. The list is updated in place.
        is_elementwise: Whether the optimizer updates each element independently of the others.
        bounds: The edges of the shards, if another optimizer has already cut this parameter. Rank `r` then gets the
            elements `bounds[r]:bounds[r + 1]`.
    """
    size, order = parameter.numel(), memory_order(parameter)
    by_load = sorted(range(len(loads)), key=loads.__getitem__)
    if not (is_elementwise and size > 1 and parameter.permute(order).is_contiguous()):
        loads[by_load[0]] += size
        return Placement(order, owner=by_load[0], is_held_by_all=is_elementwise)
    if bounds is None:
        granule = _GRANULE if size >= 4 * _GRANULE else 1
        each, spare = divmod(-(-size // granule), len(loads))
        ranks_with_extra = set(by_load[:spare])
        sizes = [(each + (rank in ranks_with_extra)) * granule for rank in range(len(loads))]
        bounds = tuple(min(edge, size) for edge in accumulate(sizes, initial=0))
    loads[:] = [load + bounds[rank + 1] - bounds[rank] for rank, load in enumerate(loads)]
    return Placement(order, bounds)
