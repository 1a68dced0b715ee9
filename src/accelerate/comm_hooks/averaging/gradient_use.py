"""
Finds out what the training loop has done with the last averaged gradients: stepped on them, kept them or cleared them.

A lossy hook needs to know. A gradient that is kept for accumulation must not be compressed a second time, and error
feedback must forget a gradient that was cleared without a step.
"""

from collections.abc import Callable, Iterable
from itertools import islice

from torch import Tensor
from torch.optim import Optimizer

from ..runtime.batched import peaks
from ..runtime.clock import is_capturing
from ..runtime.optimizers import listen_to_steps
from .accumulation import AccumulationWatch
from .bucket import ParameterSpec


class GradientUseTracker:
    """
    Tracks what the training loop does with the averaged gradients, and so detects accumulation without `no_sync`.

    After each sync (a backward pass that averages gradients), the tracker notes which parameters an optimizer steps.
    When the next backward pass starts, it checks the remaining parameters for a `.grad` that is still nonzero. That
    check waits for the GPU. A loop that steps all parameters after each sync leaves nothing to check, and so never
    waits.

    Sparse, complex and empty parameters are not tracked.

    Attributes:
        unstepped: The parameters that no optimizer has stepped since the last sync.
        ever_stepped: The parameters that an optimizer has stepped at least once.
        observers: Functions that are called after each check, with the parameters whose gradient was kept.
    """

    def __init__(self, specs: Iterable[ParameterSpec]) -> None:
        self._specs = {id(s.parameter): s for s in specs if s.size and not (s.sparse or s.parameter.is_complex())}
        self._watches = [AccumulationWatch(spec.parameter, self.inspect_gradients) for spec in self._specs.values()]
        self._has_inspected = True
        self.unstepped: set[ParameterSpec] = set()
        self.ever_stepped: set[ParameterSpec] = set()
        self.observers: list[Callable[[list[ParameterSpec]], None]] = []
        listen_to_steps(self)

    def after_sync(self) -> None:
        """
        Marks all tracked parameters as not yet stepped by an optimizer, and makes the next call of `inspect_gradients`
        check for gradients that were kept. Called with the last bucket of each backward pass that averages gradients.
        """
        self.unstepped, self._has_inspected = set(self._specs.values()), False

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        return

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """Marks the tracked parameters among `parameters` as stepped. Called after the step of any optimizer."""
        stepped = {self._specs[key] for key in self._specs.keys() & map(id, parameters)}
        self.unstepped -= stepped
        self.ever_stepped |= stepped

    def inspect_gradients(self, new_gradients: tuple = ()) -> None:
        """
        Finds the parameters that no optimizer has stepped since the last averaging and whose `.grad` is still nonzero,
        as under gradient accumulation. Calls each function in `self.observers` with the list of their
        `ParameterSpec`s.

        During a CUDA graph capture, every tracked parameter with a `.grad` is listed. Sparse gradients and tensor
        subclasses are never listed.

        Autograd calls this method before it accumulates any gradient. Only the first call after the gradients were
        averaged does anything. That call waits for the GPU if there is a gradient to check. `new_gradients` is
        autograd's argument, and is not used.
        """
        if self._has_inspected:
            return
        self._has_inspected = True
        # A CUDA graph is replayed whatever the loop does between steps, so during a capture every gradient counts as
        # kept. That is correct even for a gradient that is zero. Only the first parameter's device is asked.
        if is_captured := any(is_capturing(spec.parameter.device) for spec in islice(self._specs.values(), 1)):
            self.unstepped = set(self._specs.values())
        gradients = {spec: spec.parameter.grad for spec in self.unstepped}
        # A tensor subclass, such as a sharded gradient, may hold only a part of the values, so it is left out.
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
