"""Wraps the real torch optimizer that does the arithmetic for a sharded one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from weakref import ref

from torch import Tensor
from torch.optim import Optimizer

from .optim_internals import bare_copy, share_state_dict_hooks
from .state_format import ParameterState


class InnerOptimizer:
    """
    Runs the methods of the user's optimizer class on parameter groups and state that the caller chooses.

    Sharding replaces `step` and `state_dict` on the script's optimizer, so a second instance has to do the real work.
    That instance is empty between calls, and is lent groups and state for each call.

    Attributes that the optimizer class adds to an instance are kept on `optimizer`, where the script can read and set
    them. They are copied to `inner` before each call, and back afterwards.

    Args:
        optimizer: The optimizer that the script holds.
        inner: An instance of the user's optimizer class that has none of the user's step hooks.
    """

    def __init__(self, optimizer: Optimizer, inner: Optimizer) -> None:
        self._optimizer = ref(optimizer)
        self._inner = inner
        share_state_dict_hooks(optimizer, inner)
        shared = {name for name in dir(type(inner)) if not callable(getattr(type(inner), name))} - set(dir(Optimizer))
        # The names that are never copied between the two optimizers.
        self._reserved = {*dir(optimizer), "grad_scale", "found_inf"} - shared
        self._take_back()

    def _own_attributes(self, holder: Optimizer | None) -> dict[str, object]:
        """
        Returns, by name, the instance attributes of `holder` that are kept in step between the script's sharded
        optimizer and the internal optimizer that does its arithmetic. `holder` is either of the two. `state`,
        `param_groups` and the other attributes that the script's optimizer had when it was sharded are left out,
        unless the optimizer's class declares them as data that torch's `Optimizer` lacks.
        """
        return {name: value for name, value in vars(holder).items() if name not in self._reserved}

    def _take_back(self) -> None:
        """
        Clears the `param_groups` and `state` of the internal optimizer that does a sharded optimizer's arithmetic.
        Extra attributes that the internal optimizer has set, such as a counter, are copied to the script's optimizer.
        """
        self._inner.param_groups, self._inner.state = [], defaultdict(dict)
        vars(self._optimizer()).update(self._own_attributes(self._inner))

    def _lend(self, inner: Optimizer, groups: list[dict], state: Mapping[Tensor, ParameterState]) -> Optimizer:
        """
        Sets `groups` and `state` as the `param_groups` and `state` of `inner`, an internal optimizer that works on
        behalf of the script's sharded one, and returns `inner`. Extra attributes of the script's optimizer are copied
        too, except callables that `inner` does not have.
        """
        inner.param_groups, inner.state = groups, defaultdict(dict, state)
        attributes = self._own_attributes(self._optimizer())
        known = (name for name in attributes if name in vars(inner) or not callable(attributes[name]))
        vars(inner).update({name: attributes[name] for name in known})
        return inner

    @contextmanager
    def holding(self, groups: list[dict], state: Mapping[Tensor, ParameterState]) -> Iterator[Optimizer]:
        """
        Returns a context manager that yields the internal torch optimizer that does a sharded optimizer's arithmetic,
        with `groups` as its `param_groups` and `state` as its `state`. Both are taken away again on exit.
        """
        try:
            yield self._lend(self._inner, groups, state)
        finally:
            self._take_back()

    def copy_holding(self, groups: list[dict], state: Mapping[Tensor, ParameterState]) -> Optimizer:
        """
        Returns a shallow copy of the internal torch optimizer that does a sharded optimizer's arithmetic, with
        `groups` as its `param_groups` and `state` as its `state`.

        One thread may build a state dict from the copy while another thread steps the original.
        """
        copy = bare_copy(self._inner)
        share_state_dict_hooks(self._inner, copy)
        return self._lend(copy, groups, state)
