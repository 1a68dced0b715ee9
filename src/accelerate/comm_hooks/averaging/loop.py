"""Finds out what the training loop has done with the last averaged gradients: used, kept or cleared them."""

from collections.abc import Callable, Iterable
from itertools import islice

from torch import Tensor
from torch.optim import Optimizer

from ..runtime.batched import peaks
from ..runtime.clock import is_capturing
from ..runtime.optimizers import listen_to_steps
from .accumulation import AccumulationWatch
from .bucket import ParameterSpec


class LoopWatch:
    """
    Looks at the gradients before the first backward pass after a sync adds to them. A loop that has stepped on them
    all costs it nothing. Otherwise it reads from the device which are not zero.

    Attributes:
        unstepped: The parameters on which no optimizer has stepped since the last sync.
        observers: Each is called at that look, with those of `unstepped` that still have a gradient.
    """

    def __init__(self, specs: Iterable[ParameterSpec]) -> None:
        self._specs = {id(s.parameter): s for s in specs if s.size and not (s.sparse or s.parameter.is_complex())}
        self._watches = [AccumulationWatch(spec.parameter, self.look) for spec in self._specs.values()]
        self._has_looked = True
        self.unstepped: set[ParameterSpec] = set()
        self.ever_stepped: set[ParameterSpec] = set()
        self.observers: list[Callable[[list[ParameterSpec]], None]] = []
        listen_to_steps(self)

    def after_sync(self) -> None:
        self.unstepped, self._has_looked = set(self._specs.values()), False

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        return

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        stepped = {self._specs[key] for key in self._specs.keys() & map(id, parameters)}
        self.unstepped -= stepped
        self.ever_stepped |= stepped

    def look(self, new_gradients: tuple = ()) -> None:
        if self._has_looked:
            return
        self._has_looked = True
        # A graph is replayed whatever the loop does in between. Taking a gradient as kept is right even if it is zero.
        if is_captured := any(is_capturing(spec.parameter.device) for spec in islice(self._specs.values(), 1)):
            self.unstepped = set(self._specs.values())
        gradients = {spec: spec.parameter.grad for spec in self.unstepped}
        # A subclass of tensor may hold only a part of the values.
        held = {spec: each for spec, each in gradients.items() if type(each) is Tensor and not each.is_sparse}
        are_kept = [True] * len(held)
        if held and not is_captured:
            are_kept = peaks([gradient.detach() for gradient in held.values()]).ne(0).tolist()
        for observer in self.observers:
            observer([spec for spec, is_kept in zip(held, are_kept) if is_kept])

    def close(self) -> None:
        for watch in self._watches:
            watch.remove()
        self.observers.clear()
