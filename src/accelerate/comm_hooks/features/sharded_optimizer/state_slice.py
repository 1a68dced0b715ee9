"""
What a script finds in a sharded `optimizer.state`: this rank's slice of a tensor, flat.

A script may edit it value by value. Each edit is also recorded, so that a rank that saves alone can repeat it on what
its peers held after the last step, whether they have made that edit yet or not.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .optim_internals import Operator, alias_as
from .slices import Slice, calls_in, is_elementwise, tensors_in, without_guard


# Gives a whole tensor as a step left it, by the step's number, the parameter and the name.
Fetch = Callable[[int, Tensor, str], Tensor]
_FILLS = {"empty_like", "full_like", "ones_like", "zeros_like"}
_ABOUT_DEVICES = {"device", "non_blocking", "pin_memory"}


@dataclass
class Source:
    """
    Where the values in a slice's memory come from.

    Args:
        cut: Takes this rank's slice of a tensor of the parameter's shape.
        whole: Computes the whole tensor, on the CPU.
        before_change: Called before the memory is changed or may be dropped.
    """

    parameter: Tensor
    cut: Callable[[Tensor], Tensor]
    whole: Callable[[Fetch], Tensor]
    before_change: Callable[[], None] = lambda: None


class StateSlice(Slice):
    """This rank's slice of a tensor of the optimizer's state. An operand in the parameter's shape is cut to fit."""

    source: Source

    @classmethod
    def of(cls, tensor: Tensor, source: Source) -> "StateSlice":
        guarded = alias_as(cls, tensor)
        guarded.source = source
        return guarded

    @classmethod
    def refusal(cls, use: str) -> RuntimeError:
        return RuntimeError(
            f"{use} would give a wrong result: the optimizer is sharded, and `optimizer.state` holds only this rank's "
            "slice of this tensor. You may edit it value by value, or assign a tensor of the parameter's shape. For "
            "anything else, read `optimizer.state_dict()`, which is whole, and load it back on every rank."
        )

    def _assign(self, data: Tensor) -> None:
        if not isinstance(data, StateSlice):
            raise self.refusal("Assigning to `data`")
        self.source.before_change()
        self.source = data.source

    @classmethod
    def _run(cls, operator: Operator, args: tuple, kwargs: dict) -> object:
        name = operator.overloadpacket.__name__
        if name in ("detach", "alias"):
            return cls.of(operator(*args), args[0].source)
        if not (is_elementwise(name) or name in _FILLS) or list(tensors_in(*kwargs.values())):
            return NotImplemented
        calls = calls_in(name, args)
        if not all(_fits(call, writes=name.endswith("_")) for call in calls):
            return NotImplemented
        if not name.startswith("_foreach_"):
            return _apply(operator, args, kwargs, name.endswith("_"))
        listed = [isinstance(value, list) for value in args]

        def on_one(*call: object, **keywords: object) -> Tensor:
            results = operator(*([value] if many else value for value, many in zip(call, listed)), **keywords)
            return results[0] if results else call[0]  # type: ignore[return-value]

        results = [_apply(on_one, call, kwargs, name.endswith("_")) for call in calls]
        return None if name.endswith("_") else results


def _fits(call: tuple, writes: bool) -> bool:
    """Whether all slices are of one parameter, other operands broadcast to its shape, and no other is written."""
    tensors = list(tensors_in(call))
    parameters = {tensor.source.parameter for tensor in tensors if isinstance(tensor, StateSlice)}
    if len(parameters) != 1:
        return not parameters
    shape = parameters.pop().shape
    return (isinstance(call[0], StateSlice) or not writes) and all(
        tensor.dim() <= len(shape) and all(size in (1, full) for size, full in zip(tensor.shape[::-1], shape[::-1]))
        for tensor in tensors
        if not isinstance(tensor, StateSlice)
    )


def _apply(function: Callable[..., Tensor], call: tuple, kwargs: dict, writes: bool) -> Tensor:
    """Runs `function` on this rank's slices, and records how to run it on whole tensors."""
    slices = [value for value in call if isinstance(value, StateSlice)]
    if not slices:
        return function(*call, **kwargs)
    source = slices[0].source
    recorded = [_record(value) for value in call]
    on_host = {name: value for name, value in kwargs.items() if name not in _ABOUT_DEVICES}

    def whole(fetch: Fetch) -> Tensor:
        return function(*(operand(fetch) for operand in recorded), **on_host)

    def local(value: object) -> object:
        if isinstance(value, Tensor) and not isinstance(value, StateSlice) and value.dim() > 0:
            return source.cut(value.expand(source.parameter.shape))
        return without_guard(value) if isinstance(value, Tensor) else value

    if writes or "device" in kwargs:
        source.before_change()
    result = function(*map(local, call), **kwargs)
    if not writes:
        return StateSlice.of(result, Source(source.parameter, source.cut, whole))
    source.whole = whole
    return call[0]


def _record(value: object) -> Callable[[Fetch], object]:
    """How to get an operand again, as it is now."""
    if isinstance(value, StateSlice):
        return value.source.whole
    kept = value.to("cpu", copy=True) if isinstance(value, torch.Tensor) else value
    return lambda fetch: kept
