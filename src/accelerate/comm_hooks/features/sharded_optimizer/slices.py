"""What the tensors share of which a rank holds only its slice: each allows what is known to be right, and no more."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Self

import torch
from torch import Tensor

from ...runtime.torch_internals import without_subclasses
from .optim_internals import Operator, alias_as, without_dispatch


# These read the values without calling an operator.
_RAW_READS = {"data_ptr", "numpy", "tolist", "__array__", "__dlpack__", "__reduce_ex__"}
# Elementwise, though not every version of torch tags them so.
_UNTAGGED = {"_to_copy", "clone", "copy", "fill", "floor_divide", "lerp", "masked_fill", "where", "zero"}


@cache
def is_elementwise(name: str) -> bool:
    """Whether each value that the ATen operator `name` writes depends on the values at the same place alone."""
    name = name.removeprefix("_foreach_").removesuffix("_")
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return name in _UNTAGGED or (name != "equal" and any(torch.Tag.pointwise in each.tags for each in overloads))


def tensors_in(*values: object) -> Iterator[Tensor]:
    """The tensors among `values`, and in those that are lists."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(*value)


def map_tensors(function: Callable[[Tensor], object], value: object) -> object:
    """`value`, with `function` applied to each tensor in it."""
    if isinstance(value, (list, tuple)):
        return type(value)(map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def without_guard(tensor: Tensor) -> Tensor:
    """An ordinary tensor on the same memory."""
    return alias_as(Tensor, tensor) if isinstance(tensor, Slice) else tensor


class Slice(Tensor):
    """A tensor whose operators all go through `_run`, which refuses those that would need other ranks' values."""

    @classmethod
    def refusal(cls, use: str) -> RuntimeError:
        """The error for `use`, with the cause and a way out."""
        raise NotImplementedError

    @classmethod
    def _run(cls, operator: Operator, args: tuple, kwargs: dict) -> object:
        """The operator's result, or `NotImplemented` if it is not known to be right."""
        raise NotImplementedError

    def _assign(self, data: Tensor) -> None:
        """Called before `self.data = data`."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> object:
        if (name := getattr(func, "__name__", "")) in _RAW_READS:
            raise cls.refusal("Pickling" if name == "__reduce_ex__" else f"`{name}`")
        with without_subclasses():
            if func == Tensor.data.__set__:  # type: ignore[attr-defined]
                args[0]._assign(args[1])
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Operator, types: tuple, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        with without_subclasses():
            # Under `inference_mode`, operators such as `reshape` arrive before torch has broken them up.
            result = operator.decompose(*args, **kwargs)
            if result is NotImplemented and len(types) == 1:
                with without_dispatch():
                    result = cls._run(operator, args, kwargs)
        if result is NotImplemented:
            raise cls.refusal("`item`" if name == "_local_scalar_dense" else f"`{name}`")
        return result

    def __deepcopy__(self, memo: dict) -> Self:
        return self.clone()  # type: ignore[return-value]

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(only this rank's slice of {without_guard(self)!r})"

    def __format__(self, format_spec: str) -> str:
        return repr(self)


def calls_in(name: str, args: tuple) -> list[tuple]:
    """The arguments of each call that a `_foreach_` operator stands for, or else just `args`."""
    if not name.startswith("_foreach_"):
        return [args]
    count = next(len(value) for value in args if isinstance(value, list))
    return [tuple(value[index] if isinstance(value, list) else value for value in args) for index in range(count)]
