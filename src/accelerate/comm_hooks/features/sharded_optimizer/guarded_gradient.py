"""
What a script finds in `.grad` under `shard_gradients`. It has the parameter's shape, and NaN outside this rank's
shard, so that a route which torch hides from a subclass, such as `other.data = gradient`, gives no plausible number.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch.distributed as dist
from torch import Tensor

from ...runtime.torch_internals import is_in_backward
from ...runtime.transport import Transport
from .guard import Guard, calls_in, sharded_in, tensors_in, without_guard
from .optim_internals import Operator, alias_as, is_before_ddp_forward
from .placement import Placement


_READS_NO_VALUES = ("is_pinned", "is_same_size", "record_stream", "new_")
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
# Only a linear operator commutes with an average that is still to come.
_LINEAR, _CLAMPS = {"mul", "div", "zero", "fill"}, {"clamp", "clamp_min", "clamp_max"}
_ALLOWED = {"averaged": _LINEAR | _CLAMPS, "accumulated": _LINEAR}


@dataclass
class Contents:
    """
    Describes a gradient's memory, for all tensors on it.

    Args:
        state: "averaged" after the reduce-scatter. "accumulated" once another backward has added to it, when no value
            is right until the next reduce-scatter. "whole" once it has been overwritten.
        moved_to: The view of a rebuilt bucket that DDP has put in the gradient's place.
    """

    parameter: Tensor
    placement: Placement
    transport: Transport
    state: Literal["averaged", "accumulated", "whole"] = "averaged"
    moved_to: Tensor | None = None


class ShardedGradient(Guard):
    """A reduce-scattered gradient. It can be scaled, clamped, zeroed, unscaled and accumulated into, as a whole."""

    explanation = (
        "under `shard_gradients` or `overlap_with_ddp=True`, each rank holds only a shard of this gradient. You may "
        "scale, clamp or zero all of it. For its norm, call `accelerator.clip_grad_norm_` on every rank, with "
        "`max_norm=float('inf')` to only measure. To update weights, pass the optimizer to `accelerator.prepare`. For "
        "anything else, use `shard_optimizer` alone or a plain `ZeroRedundancyOptimizer`, which keep gradients whole."
    )
    # Autograd and DDP add and copy from C++. A script's own hook must not.
    refused = Guard.refused | {"add_", "__iadd__", "copy_", "__setitem__"}
    contents: Contents
    # A view of this rank's shard, if the guard had one at hand.
    own: Tensor | None = None

    @classmethod
    def of(cls, tensor: Tensor, contents: Contents) -> "ShardedGradient":
        guarded = alias_as(cls, tensor)
        guarded.contents = contents
        return guarded

    @property
    def is_whole(self) -> bool:  # type: ignore[override]
        return self.contents.state == "whole"

    def shard(self) -> Tensor:
        if self.own is not None and not self.is_whole:
            return self.own
        return self.contents.placement.shard_of(without_guard(self), self.contents.transport.rank)

    def _assign(self, data: Tensor) -> None:
        super()._assign(data)
        self.own = None
        self.contents = data.contents if isinstance(data, ShardedGradient) else replace(self.contents, state="whole")

    @classmethod
    def _run(cls, operator: Operator, args: tuple, kwargs: dict) -> object:
        name, sharded = operator.overloadpacket.__name__, sharded_in(args, *kwargs.values())
        if name in ("detach", "alias"):
            return cls.of(operator(*args), args[0].contents)
        if not sharded or name.startswith(_READS_NO_VALUES) or name.endswith("_like"):
            return operator(*args, **kwargs)
        if is_in_backward() and (name == "copy_" or name == "add_" and sharded[0].contents.state == "accumulated"):
            return operator(*args, **kwargs)
        if name == "copy_" and is_before_ddp_forward():
            args[1].contents.moved_to = args[0]
            return operator(*args, **kwargs)
        if name == _UNSCALE and all(gradient.contents.state == "averaged" for gradient in sharded):
            _unscale(operator, *args)
            return None
        args = args[::-1] if name == "mul" and not sharded_in(args[0]) else args
        kind, calls = name.removeprefix("_foreach_").removesuffix("_"), calls_in(name, args)
        if any(value is not None for value in kwargs.values()) or not all(_is_allowed(kind, *call) for call in calls):
            return NotImplemented
        result = operator(*args, **kwargs)
        for gradient in sharded if name.endswith(("zero_", "fill_")) else ():
            gradient.contents.state = "whole"
        if name.endswith("_"):
            return result
        pairs = zip(tensors_in(result), calls)
        results = [cls.of(new, replace(old.contents)) if sharded_in(old) else new for new, (old, *_) in pairs]
        return results[0] if isinstance(result, Tensor) else results


def _is_allowed(kind: str, target: object, *operands: object) -> bool:
    """Whether the operator is on the list, and its other operands are single numbers."""
    if not isinstance(target, ShardedGradient) or target.is_whole:
        return not sharded_in(target, operands)
    return kind in _ALLOWED[target.contents.state] and all(tensor.numel() == 1 for tensor in tensors_in(operands))


def _unscale(operator: Operator, gradients: list, found_inf: Tensor, inverse_scale: Tensor) -> None:
    """GradScaler's check of this rank's shards. The ranks then agree on an overflow, so that all skip the step."""
    shards = [each.shard() if sharded_in(each) else each for each in gradients]
    operator([shard for shard in shards if shard.numel()], found_inf, inverse_scale)
    for transport in dict.fromkeys(each.contents.transport for each in sharded_in(gradients)):
        transport.all_reduce(found_inf, dist.ReduceOp.MAX).wait()
