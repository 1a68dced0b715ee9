"""What a script finds in a sharded `optimizer.state`: this rank's shard of a tensor, flat."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count

import torch
from torch import Tensor

from ...runtime.clock import Timestamp
from .guard import Guard, calls_in, sharded_in, tensors_in, without_guard
from .optim_internals import Operator, alias_as


# Elementwise, though not every version of torch tags them so.
_UNTAGGED = {"_to_copy", "clone", "copy", "fill", "floor_divide", "lerp", "masked_fill", "where", "zero"}
_FILLS = {"empty_like", "full_like", "ones_like", "zeros_like"}


@dataclass
class History:
    """
    Says how a shard came about, so that a rank which saves alone can ask its peers for the same revision.

    Args:
        cut: Takes this rank's shard of a tensor of the parameter's shape.
        lock: Held while a copy is made for a peer.
        origin: Names the tensor that a step or a load left, from which this one derives.
        before_change: Called before the memory is changed or may be dropped.
        edits: The number of the operator that last changed the values. `counter` numbers all that share an origin.
    """

    parameter: Tensor
    cut: Callable[[Tensor], Tensor]
    lock: AbstractContextManager
    origin: str
    before_change: Callable[[], None]
    edits: int = 0
    counter: Iterator[int] = field(default_factory=lambda: count(1))
    edited_at: Timestamp | None = None

    def restart(self, origin: str, before_change: Callable[[], None]) -> None:
        """Called when a step has updated the shard in place. Making a new object for every shard would be slow."""
        self.origin, self.before_change = origin, before_change
        self.edits, self.counter, self.edited_at = 0, count(1), None


class StateShard(Guard):
    """A shard of optimizer state. It allows elementwise operators, and cuts an operand of the parameter's shape."""

    explanation = (
        "the optimizer is sharded, and `optimizer.state` holds only this rank's shard of this tensor. You may edit it "
        "elementwise, or assign a tensor of the parameter's shape. For anything else, read `optimizer.state_dict()`, "
        "which is whole, and load it back on every rank."
    )
    history: History
    # An ordinary tensor on the same memory, for the optimizer to step on.
    plain: Tensor

    @classmethod
    def of(cls, tensor: Tensor, history: History) -> "StateShard":
        guarded = alias_as(cls, tensor)
        guarded.history, guarded.plain = history, without_guard(tensor)
        return guarded

    def _assign(self, data: Tensor) -> None:
        if not isinstance(data, StateShard):
            raise self.refusal("Assigning to `data`")
        with self.history.lock:
            self.history.before_change()
            super()._assign(data)
            self.history, self.plain = data.history, without_guard(data)

    @classmethod
    def _run(cls, operator: Operator, args: tuple, kwargs: dict) -> object:
        name = operator.overloadpacket.__name__
        if name in ("detach", "alias"):
            return cls.of(operator(*args), args[0].history)
        if not _is_elementwise(name) or list(tensors_in(*kwargs.values())):
            return NotImplemented
        calls, writes, many = calls_in(name, args), name.endswith("_"), name.startswith("_foreach_")
        if not all(_fits(call, writes) for call in calls):
            return NotImplemented

        def on_one(call: list) -> Tensor:
            result = operator(*([new] if isinstance(old, list) else new for old, new in zip(args, call)), **kwargs)
            return call[0] if writes else next(tensors_in(result))

        results = [_apply(on_one, call, writes, copies=name in ("_to_copy", "clone")) for call in calls]
        return results[0] if not many else None if writes else results


@cache
def _is_elementwise(name: str) -> bool:
    name = name.removeprefix("_foreach_").removesuffix("_")
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    is_tagged = any(torch.Tag.pointwise in each.tags for each in overloads)
    return name in _UNTAGGED | _FILLS or (is_tagged and name != "equal")


def _fits(call: tuple, writes: bool) -> bool:
    """Whether all shards are of one parameter, other operands broadcast to its shape, and only a shard is written."""
    parameters = {shard.history.parameter for shard in sharded_in(call)}
    if len(parameters) != 1:
        return not parameters
    shape = parameters.pop().shape
    return (isinstance(call[0], StateShard) or not writes) and all(
        tensor.dim() <= len(shape) and all(size in (1, full) for size, full in zip(tensor.shape[::-1], shape[::-1]))
        for tensor in tensors_in(call)
        if not isinstance(tensor, StateShard)
    )


def _apply(function: Callable[[list], Tensor], call: tuple, writes: bool, copies: bool) -> Tensor:
    """Runs `function` on this rank's shards of the operands, and counts the edit."""
    if not (shards := sharded_in(call)):
        return function(list(call))
    history = shards[0].history

    def local(value: object) -> object:
        if isinstance(value, Tensor) and not isinstance(value, StateShard) and value.dim() > 0:
            return history.cut(value.expand(history.parameter.shape))
        return without_guard(value) if isinstance(value, Tensor) else value

    with history.lock:
        if writes or copies:
            history.before_change()
        result = function([local(value) for value in call])
        history = history if writes else replace(history, before_change=lambda: None)
        history.edited_at = Timestamp(shards[0].device)
        if not copies or result.dtype != shards[0].dtype:
            history.edits = next(history.counter)
    return call[0] if writes else StateShard.of(result, history)
