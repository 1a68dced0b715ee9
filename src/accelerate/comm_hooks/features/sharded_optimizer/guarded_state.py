"""Defines `StateShard`, the tensor that a script finds in a sharded `optimizer.state`, and tracks edits to it."""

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


# These operators are elementwise, though not every version of torch tags them as `pointwise`.
_UNTAGGED = {"_to_copy", "clone", "copy", "fill", "floor_divide", "lerp", "masked_fill", "where", "zero"}
_FILLS = {"empty_like", "full_like", "ones_like", "zeros_like"}


@dataclass
class EditHistory:
    """
    Tracks the training script's edits to this rank's shard of one tensor of optimizer state, such as Adam's `exp_avg`.
    The pair `(origin, edits)` identifies a version of the values, and is called the shard's revision.

    Revisions exist because one rank may call `state_dict()` alone. That rank asks its peers for their shards, and a
    background thread of each peer answers, wherever the peer's script has got to. Suppose that the script runs
    `exp_avg.mul_(0.5)` on every rank, and rank 0 then saves. A slower peer has not halved its shard yet, and a faster
    peer may have made the next edit. Without revisions, the checkpoint would silently mix these values.

    All ranks run the same script, so the same edits lead to the same revision on every rank. The saving rank sends its
    revision with the request. The answer of a peer that is behind waits until the peer has caught up. If a peer is
    ahead, the save raises. If the saving rank has made no edit, each peer serves the values that the last step left.

    Args:
        cut: Returns this rank's shard of a tensor that has the parameter's shape.
        lock: Held during an edit, and while the shard is copied for a peer, so that no peer gets half an edit.
        origin: Names the state tensor that this shard derives from, and the step or load that left that tensor. An
            example is "7/exp_avg".
        before_change: Called before the shard's memory is changed or may be dropped. It keeps a copy of the unedited
            values for peers.
        edits: The serial number of the operator that last changed the values, or 0 if none has.
        counter: Hands out those serial numbers. All tensors that derive from one origin share the counter.
        edited_at: Marks the last edit on the device's stream. The thread that serves peers waits for that mark.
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
        """
        Clears the record of the script's edits to a shard of optimizer state, after an optimizer step has updated the
        shard in place. The object is reused, because making a new one for every shard in every step would be slow.

        Args:
            origin: A label for the values that the step left: a count of steps and loads, and the tensor's name, as in
                "7/exp_avg".
            before_change: The function to call before the script changes those values. It keeps a copy for other ranks
                that are saving a checkpoint.
        """
        self.origin, self.before_change = origin, before_change
        self.edits, self.counter, self.edited_at = 0, count(1), None


class StateShard(Guard):
    """
    This rank's shard of a tensor of optimizer state, such as Adam's `exp_avg`. The shard is flat.

    Elementwise operators are allowed. An operand that has the parameter's shape, or broadcasts to it, is first cut
    down to this rank's shard. Any other operator, such as indexing or a sum, raises.
    """

    explanation = (
        "the optimizer is sharded, and `optimizer.state` holds only this rank's shard of this tensor. You may edit it "
        "elementwise, or assign a tensor of the parameter's shape. For anything else, read `optimizer.state_dict()`, "
        "which is whole, and load it back on every rank."
    )
    history: EditHistory
    # An ordinary tensor on the same memory, for the optimizer to step on.
    plain: Tensor

    @classmethod
    def of(cls, tensor: Tensor, history: EditHistory) -> "StateShard":
        """
        Returns a `StateShard` (a tensor subclass that allows only elementwise operators on a shard of optimizer state)
        on the memory of `tensor`. The script's edits to the result are recorded in `history`.
        """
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
        calls, writes, is_foreach = calls_in(name, args), name.endswith("_"), name.startswith("_foreach_")
        if not all(_can_run_on_shards(call, writes) for call in calls):
            return NotImplemented

        def on_one(call: list) -> Tensor:
            result = operator(*([new] if isinstance(old, list) else new for old, new in zip(args, call)), **kwargs)
            return call[0] if writes else next(tensors_in(result))

        results = [_apply(on_one, call, writes, copies=name in ("_to_copy", "clone")) for call in calls]
        if not is_foreach:
            return results[0]
        # An in-place `_foreach_` operator returns nothing.
        return None if writes else results


@cache
def _is_elementwise(name: str) -> bool:
    """
    Returns whether the ATen operator `name` is elementwise. In-place and `_foreach_` forms, such as "mul_" and
    "_foreach_mul", get the same answer as the plain operator. Copies and fills, such as "clone" and "zeros_like",
    count.
    """
    name = name.removeprefix("_foreach_").removesuffix("_")
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    is_tagged = any(torch.Tag.pointwise in each.tags for each in overloads)
    return name in _UNTAGGED | _FILLS or (is_tagged and name != "equal")


def _can_run_on_shards(call: tuple, writes: bool) -> bool:
    """
    Returns whether an elementwise operator with the positional arguments `call` can run on this rank's shards of
    optimizer state alone. The answer is yes if no argument is such a shard.

    All shards must belong to one parameter, and all other tensors must broadcast to that parameter's shape. If the
    operator is in place (`writes`), its target must be a shard.
    """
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
    """
    Runs `function`, an elementwise operator that takes its arguments as one list, on this rank's shard of the
    arguments in `call`. If no argument is a shard of optimizer state, the arguments are passed unchanged.

    Otherwise, ordinary tensors are first broadcast to the parameter's shape and cut to this rank's shard, and the
    result is a `StateShard`. The result's edit number is advanced, so that a save can check that all ranks have made
    the same edits.

    Args:
        writes: Whether the operator changes its first argument in place. That argument is then returned.
        copies: Whether the operator is `clone` or `to`. A copy that keeps the dtype does not count as an edit.
    """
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
