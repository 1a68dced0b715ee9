"""The real optimizer behind a sharded one."""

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
    Lends groups and state to `inner`, an optimizer of the user's class that has none of the user's step hooks.

    The class's own attributes live on `optimizer`, where the script can read and set them.
    """

    def __init__(self, optimizer: Optimizer, inner: Optimizer) -> None:
        self._optimizer = ref(optimizer)
        self._inner = inner
        share_state_dict_hooks(optimizer, inner)
        shared = {name for name in dir(type(inner)) if not callable(getattr(type(inner), name))} - set(dir(Optimizer))
        self._reserved = {*dir(optimizer), "grad_scale", "found_inf"} - shared
        self._take_back()

    def _own_attributes(self, holder: Optimizer | None) -> dict[str, object]:
        return {name: value for name, value in vars(holder).items() if name not in self._reserved}

    def _take_back(self) -> None:
        self._inner.param_groups, self._inner.state = [], defaultdict(dict)
        vars(self._optimizer()).update(self._own_attributes(self._inner))

    def _lend(self, inner: Optimizer, groups: list[dict], state: Mapping[Tensor, ParameterState]) -> Optimizer:
        inner.param_groups, inner.state = groups, defaultdict(dict, state)
        attributes = self._own_attributes(self._optimizer())
        known = (name for name in attributes if name in vars(inner) or not callable(attributes[name]))
        vars(inner).update({name: attributes[name] for name in known})
        return inner

    @contextmanager
    def holding(self, groups: list[dict], state: Mapping[Tensor, ParameterState]) -> Iterator[Optimizer]:
        """The optimizer, which holds `groups` and `state` within the block."""
        try:
            yield self._lend(self._inner, groups, state)
        finally:
            self._take_back()

    def copy_holding(self, groups: list[dict], state: Mapping[Tensor, ParameterState]) -> Optimizer:
        """A copy of the optimizer, which another thread may go on using while this one steps."""
        copy = bare_copy(self._inner)
        share_state_dict_hooks(self._inner, copy)
        return self._lend(copy, groups, state)
