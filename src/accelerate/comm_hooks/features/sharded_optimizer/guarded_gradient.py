"""
Defines `ShardedGradient`, the tensor that a script finds in `.grad` under `shard_gradients`.

The tensor has the parameter's shape, and holds NaN outside this rank's shard. torch does not report every use to a
tensor subclass: `other.data = gradient` is an example. Such a use then reads NaN, and not a plausible wrong number.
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
# An "accumulated" gradient has yet to be averaged. Scaling it before the average gives the same result as scaling it
# afterwards, but clamping does not.
_LINEAR, _CLAMPS = {"mul", "div", "zero", "fill"}, {"clamp", "clamp_min", "clamp_max"}
_ALLOWED = {"averaged": _LINEAR | _CLAMPS, "accumulated": _LINEAR}


@dataclass
class GradientContents:
    """
    Says which values are valid at present in a gradient that DDP has reduce-scattered, so that each rank got the
    average of only its shard. All tensors that alias the gradient share one such object.

    Args:
        parameter: The parameter that the gradient belongs to.
        placement: Says which elements form each rank's shard.
        transport: Runs collectives among the ranks that share the gradient.
        state: "averaged" after the reduce-scatter, when this rank's shard holds the average. "accumulated" once
            another backward pass has added to the gradient, when no value is valid until the next reduce-scatter.
            "whole" once the gradient has been overwritten, as by `zero_()`, when all values are valid.
        moved_to: If DDP has rebuilt its buckets, the view of a new bucket that DDP has copied the gradient to.
    """

    parameter: Tensor
    placement: Placement
    transport: Transport
    state: Literal["averaged", "accumulated", "whole"] = "averaged"
    moved_to: Tensor | None = None


class ShardedGradient(Guard):
    """
    A gradient after a reduce-scatter. It has the parameter's shape, but only this rank's shard holds the average.

    A script may scale, clamp or zero the entire tensor, unscale it with `GradScaler`, and run further backward passes.
    Any other use of its values raises. Once a further backward pass has added to the gradient, clamping and unscaling
    raise too, until the next reduce-scatter. After `zero_()` or `fill_()`, every use is allowed.
    """

    explanation = (
        "under `shard_gradients` or `overlap_with_ddp=True`, each rank holds only a shard of this gradient. You may "
        "scale, clamp or zero all of it. For its norm, call `accelerator.clip_grad_norm_` on every rank, with "
        "`max_norm=float('inf')` to only measure. To update weights, pass the optimizer to `accelerator.prepare`. For "
        "anything else, use `shard_optimizer` alone or a plain `ZeroRedundancyOptimizer`, which keep gradients whole."
    )
    # `_run` lets `add_` and `copy_` through in a backward pass, for autograd and DDP, which call them from C++.
    # Refusing the Python methods keeps a script's own backward hook from doing the same.
    refused = Guard.refused | {"add_", "__iadd__", "copy_", "__setitem__"}
    contents: GradientContents
    # A cached view of this rank's shard, set by `ModelGradients._guard`. It saves the step from making another view.
    own: Tensor | None = None

    @classmethod
    def of(cls, tensor: Tensor, contents: GradientContents) -> "ShardedGradient":
        """
        Returns a `ShardedGradient` (a tensor subclass that refuses uses that need other ranks' shards) on the memory
        of `tensor`. `contents` says which of the values are valid, and is kept by reference.
        """
        guarded = alias_as(cls, tensor)
        guarded.contents = contents
        return guarded

    @property
    def is_whole(self) -> bool:  # type: ignore[override]
        return self.contents.state == "whole"

    def shard(self) -> Tensor:
        """Returns this rank's shard of the gradient as an ordinary, flat tensor."""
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
        # Autograd accumulates into the gradient, and DDP copies it to and from its bucket.
        if is_in_backward() and (name == "copy_" or (name == "add_" and sharded[0].contents.state == "accumulated")):
            return operator(*args, **kwargs)
        # DDP is moving the gradient into a rebuilt bucket. `ModelGradients.sharded` guards the new tensor later.
        if name == "copy_" and is_before_ddp_forward():
            args[1].contents.moved_to = args[0]
            return operator(*args, **kwargs)
        if name == _UNSCALE and all(gradient.contents.state == "averaged" for gradient in sharded):
            _unscale(operator, *args)
            return None
        # `factor * gradient` is treated as `gradient * factor`.
        if name == "mul" and not sharded_in(args[0]):
            args = args[::-1]
        kind, calls = name.removeprefix("_foreach_").removesuffix("_"), calls_in(name, args)
        if any(value is not None for value in kwargs.values()) or not all(_is_allowed(kind, *call) for call in calls):
            return NotImplemented
        result = operator(*args, **kwargs)
        if name.endswith(("zero_", "fill_")):
            for gradient in sharded:
                gradient.contents.state = "whole"
        if name.endswith("_"):
            return result
        # A new tensor that was computed from a sharded gradient is sharded too.
        pairs = zip(tensors_in(result), calls)
        results = [cls.of(new, replace(old.contents)) if sharded_in(old) else new for new, (old, *_) in pairs]
        return results[0] if isinstance(result, Tensor) else results


def _is_allowed(kind: str, target: object, *operands: object) -> bool:
    """
    Returns whether the operator named `kind`, such as "mul", is safe on `target` (its first argument) and `operands`
    (the rest), when some may be gradients that are valid only in this rank's shard.

    If `target` is such a gradient, it may be multiplied, divided, zeroed or filled. It may also be clamped, unless a
    backward pass has added to it since its reduce-scatter. Each operand must then be a single number. If `target` is
    anything else, no argument may be sharded.
    """
    if not isinstance(target, ShardedGradient) or target.is_whole:
        return not sharded_in(target, operands)
    return kind in _ALLOWED[target.contents.state] and all(tensor.numel() == 1 for tensor in tensors_in(operands))


def _unscale(operator: Operator, gradients: list, found_inf: Tensor, inverse_scale: Tensor) -> None:
    """
    Runs `operator`, which is `GradScaler`'s operator that unscales gradients in place and sets `found_inf` on an inf
    or NaN. Of each sharded gradient in `gradients`, only this rank's shard is passed to the operator.

    `found_inf` is then all-reduced, so that all ranks skip the step if any shard has overflowed. This blocks.
    """
    shards = [each.shard() if sharded_in(each) else each for each in gradients]
    operator([shard for shard in shards if shard.numel()], found_inf, inverse_scale)
    for transport in dict.fromkeys(each.contents.transport for each in sharded_in(gradients)):
        transport.all_reduce(found_inf, dist.ReduceOp.MAX).wait()
