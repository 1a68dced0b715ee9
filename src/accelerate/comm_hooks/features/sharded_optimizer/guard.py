"""
Defines `Guard`, the base class of tensors that hold only this rank's shard of a gradient or of optimizer state, and
that raise on any use that needs the other shards. The file also has helpers for its subclasses.
"""

from collections.abc import Callable, Iterator
from typing import ClassVar, Self

from torch import Tensor

from ...runtime.torch_internals import without_subclasses
from .optim_internals import Operator, alias_as, without_dispatch


class Guard(Tensor):
    """
    The base class of the tensors that a script finds in `.grad` and in `optimizer.state` when these are sharded across
    ranks. Such a tensor holds valid values for only this rank's shard (its slice of the elements).

    The class stops a script from silently getting a wrong number, as it would from the norm of a sharded gradient. It
    intercepts ATen operators through `__torch_dispatch__`, and passes them to the method `_run`. A subclass implements
    `_run` to say which operators are safe on a shard, and the others raise `RuntimeError`. Methods that read the
    memory without an operator, such as `numpy` and pickling, raise too. That ends if the subclass sets `is_whole`,
    which says that all values have been overwritten and are valid again.
    """

    # The text that ends each of the subclass's error messages. It gives the cause and a way out.
    explanation: ClassVar[str]
    # The names of Python methods to refuse. They read the values without an ATen operator, so `_run` never sees them.
    refused: ClassVar[set[str]] = {"data_ptr", "numpy", "tolist", "__array__", "__dlpack__", "__reduce_ex__"}
    # Whether the whole tensor has been overwritten, so that all of its values are valid again.
    is_whole = False

    @classmethod
    def refusal(cls, use: str) -> RuntimeError:
        """
        Returns, and does not raise, the `RuntimeError` for a forbidden use of a sharded tensor. `use` names that use,
        such as "Pickling". The message says that the use would give a wrong result, and then gives the cause and a way
        out.
        """
        return RuntimeError(f"{use} would give a wrong result: {cls.explanation}")

    @classmethod
    def _run(cls, operator: Operator, args: tuple, kwargs: dict) -> object:
        """
        Runs an ATen operator whose arguments include this tensor subclass, and returns the result. Subclasses
        implement this method, and return `NotImplemented` to refuse an operator that would be wrong on one rank's
        shard.
        """
        raise NotImplementedError

    def _assign(self, data: Tensor) -> None:
        """
        Carries out `self.data = data`. `__torch_dispatch__` never sees that assignment, so subclasses override this
        method to update their record of what the tensor holds.
        """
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
            # Under `inference_mode`, composite operators such as `reshape` arrive before torch has decomposed them.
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
    """
    Returns an ordinary tensor that shares the memory of `tensor`, if `tensor` is a `Guard` (the tensor subclass that
    refuses unsafe operators on sharded values). Any other tensor is returned as it is.
    """
    return alias_as(Tensor, tensor) if isinstance(tensor, Guard) else tensor


def tensors_in(*values: object) -> Iterator[Tensor]:
    """Yields the tensors among `values`, including those in nested lists and tuples."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(*value)


def sharded_in(*values: object) -> list:
    """
    Returns the tensors among `values`, also in nested lists and tuples, that hold valid values for only this rank's
    shard. These are the instances of the tensor subclass `Guard` that have not been overwritten in full.
    """
    return [tensor for tensor in tensors_in(*values) if isinstance(tensor, Guard) and not tensor.is_whole]


def calls_in(name: str, args: tuple) -> list[tuple]:
    """
    Splits the arguments of the `_foreach_` operator `name` into those of the single calls that it stands for.

    For example, `([a, b], 2)` becomes `[(a, 2), (b, 2)]`. For any other operator, the result is `[args]`.
    """
    if not name.startswith("_foreach_"):
        return [args]
    count = next(len(value) for value in args if isinstance(value, list))
    return [tuple(value[index] if isinstance(value, list) else value for value in args) for index in range(count)]
