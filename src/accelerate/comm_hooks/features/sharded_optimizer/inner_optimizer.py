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
        """Returns the instance attributes of `holder` that are to be copied between the two optimizers."""
        return {name: value for name, value in vars(holder).items() if name not in self._reserved}

    def _take_back(self) -> None:
        """Empties the inner optimizer, and copies its attributes back to the script's optimizer."""
        self._inner.param_groups, self._inner.state = [], defaultdict(dict)
        vars(self._optimizer()).update(self._own_attributes(self._inner))

    def _lend(self, inner: Optimizer, groups: list[dict], state: Mapping[Tensor, ParameterState]) -> Optimizer:
        """Gives `groups`, `state` and the attributes of the script's optimizer to `inner`, and returns `inner`."""
        inner.param_groups, inner.state = groups, defaultdict(dict, state)
        attributes = self._own_attributes(self._optimizer())
        known = (name for name in attributes if name in vars(inner) or not callable(attributes[name]))
        vars(inner).update({name: attributes[name] for name in known})
        return inner

    @contextmanager
    def holding(self, groups: list[dict], state: Mapping[Tensor, ParameterState]) -> Iterator[Optimizer]:
        """Yields the inner optimizer with `groups` as its `param_groups` and `state` as its state, then empties it."""
        try:
            yield self._lend(self._inner, groups, state)
        finally:
            self._take_back()

    def copy_holding(self, groups: list[dict], state: Mapping[Tensor, ParameterState]) -> Optimizer:
        """
        Returns a new copy of the inner optimizer that has `groups` and `state`.

        Unlike with `holding`, one thread may go on using the copy while another thread steps the optimizer.
        """
        copy = bare_copy(self._inner)
        share_state_dict_hooks(self._inner, copy)
        return self._lend(copy, groups, state)
