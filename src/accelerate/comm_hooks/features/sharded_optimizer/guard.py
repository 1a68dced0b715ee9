"""The base class of tensors of which a rank holds only its shard. They raise on any use that needs the rest."""

from collections.abc import Callable, Iterator
from typing import ClassVar, Self

from torch import Tensor

from ...runtime.torch_internals import without_subclasses
from .optim_internals import Operator, alias_as, without_dispatch


class Guard(Tensor):
    """A tensor whose ATen operators all go through `_run`."""

    # The end of every error: the cause, and a way out.
    explanation: ClassVar[str]
    # Python functions to refuse. These read the values without calling an operator.
    refused: ClassVar[set[str]] = {"data_ptr", "numpy", "tolist", "__array__", "__dlpack__", "__reduce_ex__"}
    # Whether it has been overwritten, so that every value is right.
    is_whole = False

    @classmethod
    def refusal(cls, use: str) -> RuntimeError:
        return RuntimeError(f"{use} would give a wrong result: {cls.explanation}")

    @classmethod
    def _run(cls, operator: Operator, args: tuple, kwargs: dict) -> object:
        """Returns the operator's result, or `NotImplemented` to refuse it."""
        raise NotImplementedError

    def _assign(self, data: Tensor) -> None:
        """Runs `self.data = data`."""
        Tensor.data.__set__(self, data)  # type: ignore[attr-defined]

    @classmethod
    def __torch_function__(cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> object:
        if (name := getattr(func, "__name__", "")) in cls.refused and sharded_in(args, *(kwargs or {}).values()):
            raise cls.refusal("Pickling" if name == "__reduce_ex__" else f"`{name}`")
        with without_subclasses():
            if func == Tensor.data.__set__:  # type: ignore[attr-defined]
                return args[0]._assign(args[1])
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
        return f"{type(self).__name__}(size={tuple(self.shape)}; {self.explanation})"

    def __format__(self, format_spec: str) -> str:
        return repr(self)


def without_guard(tensor: Tensor) -> Tensor:
    """An ordinary tensor on the same memory."""
    return alias_as(Tensor, tensor) if isinstance(tensor, Guard) else tensor


def tensors_in(*values: object) -> Iterator[Tensor]:
    """The tensors among `values`, and in those that are lists."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(*value)


def sharded_in(*values: object) -> list:
    """Those of `tensors_in` that are right only in this rank's shard."""
    return [tensor for tensor in tensors_in(*values) if isinstance(tensor, Guard) and not tensor.is_whole]


def calls_in(name: str, args: tuple) -> list[tuple]:
    """The arguments of each call that a `_foreach_` operator stands for, or else just `args`."""
    if not name.startswith("_foreach_"):
        return [args]
    count = next(len(value) for value in args if isinstance(value, list))
    return [tuple(value[index] if isinstance(value, list) else value for value in args) for index in range(count)]
