"""Finds where a training step starts and ends, and swaps the replica's own weights in and out there."""

import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from ...ddp.registration import TransientHook
from .ddp_internals import tensors_in
from .fragments import Chunk
from .swap import swap


class StepWatch:
    """
    Keeps the replica's own weights in the model while a step needs them, and the shared weights at all other times.

    Three things need the own weights: a forward pass with gradients, a backward pass and an optimizer's step. Each
    swaps them in if they are not there. So putting the shared weights back is never wrong, and happens at every sign
    that a step is over or has been abandoned. No swap communicates, so ranks need not agree on any of this.

    Args:
        may_put_back: Called before each swap to the shared weights, which happens only if the result is true.

    Attributes:
        has_parted: Whether the replicas have weights of their own. Until then, nothing is swapped.
        open_steps: The optimizer steps that are running. An optimizer may call another, or its parent class.
    """

    has_parted = False

    def __init__(self, chunks: list[Chunk], may_put_back: Callable[[], bool]) -> None:
        self._chunks, self._may_put_back = chunks, may_put_back
        pieces = (piece for chunk in chunks for piece in chunk.pieces)
        # Parameters are keyed by `id`, since a tensor's own hash is a slow call in Python.
        self._pieces = {id(spec.parameter): list(own) for spec, own in groupby(pieces, lambda piece: piece.spec)}
        self._holding_own: set[int] = set()
        self._awaited: set[weakref.ref] = set()
        self.open_steps: list[Optimizer] = []

    def swap_in(self, parameters: Iterable[Tensor] | None = None) -> None:
        """Gives `parameters`, or all parameters, the replica's own weights."""
        self._awaited = set()
        due = self._pieces.keys() & (self._pieces if parameters is None else map(id, parameters))
        self._swap(due - self._holding_own if self.has_parted else set(), to_own=True)

    def put_back(self) -> None:
        """Gives all parameters the shared weights, unless an optimizer is at work on them."""
        self.forget_failed_steps()
        if self._holding_own and not self.open_steps and self._may_put_back():
            self._swap(self._holding_own, to_own=False)

    def forget_failed_steps(self) -> None:
        """
        Removes from `open_steps` each optimizer whose `step` has raised.

        torch calls no hook after a step that raises, so only the call stack tells such a step from a running one.
        """
        if self.open_steps:
            running = {id(frame.f_locals.get("self")) for frame, _ in traceback.walk_stack(None)}
            self.open_steps = [optimizer for optimizer in self.open_steps if id(optimizer) in running]

    def _swap(self, due: set[int], to_own: bool) -> None:
        self._holding_own = self._holding_own ^ due
        swap((piece for key, own in self._pieces.items() if key in due for piece in own), to_own)

    def end_step(self) -> None:
        """
        Puts the shared weights back, and moves the replica's weights to the result of the latest exchange.

        The own weights do not move earlier in the step, because an optimizer such as SAM restores a copy of them.
        """
        self.put_back()
        for chunk in self._chunks:
            if chunk.correction is not None and not self._holding_own:
                chunk.buffer += chunk.correction
                chunk.correction = None

    def drop_pending(self) -> None:
        """Makes the replica's weights equal to the shared weights."""
        self.put_back()
        for chunk in self._chunks:
            chunk.buffer, chunk.correction = chunk.buffer.zero_(), None

    def watch_saves_and_loads(self, root: Module) -> Iterator[RemovableHandle]:
        """Has `state_dict` and `load_state_dict` of `root`, or of any part of it, act on the shared weights."""
        for module in (each for each in root.modules() if next(each.parameters(recurse=False), None) is not None):
            yield module.register_state_dict_pre_hook(TransientHook(lambda *_: self.put_back()))
            yield module.register_load_state_dict_pre_hook(TransientHook(self._before_load))

    def _before_load(self, module: Module, *_: object) -> None:
        self.put_back()
        # A run that has diverged must be able to go on from the weights that it loads.
        for parameter in module.parameters(recurse=False) if self.has_parted and not self._holding_own else ():
            for piece in self._pieces.get(id(parameter), ()):
                piece.buffer.nan_to_num_(0, 0, 0)

    def put_back_after(self, objects: Iterable[object]) -> None:
        """Puts the shared weights back once all of `objects` have been freed, unless the step has gone on by then."""
        self._awaited = {weakref.ref(each, self._on_freed) for each in objects}

    def _on_freed(self, reference: weakref.ref) -> None:
        self._awaited.discard(reference)
        # The garbage collector may run on any thread, while the training thread uses the weights.
        if not self._awaited and threading.current_thread() is threading.main_thread():
            self.put_back()

    def after_forward(self, model: DistributedDataParallel, inputs: tuple, output: object) -> None:
        """Called after each forward pass, also one that has raised. A backward pass may or may not follow."""
        nodes = [tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn and self.has_parted]
        if torch.is_grad_enabled() and nodes:
            # Only the autograd graph holds this hook, so the hook is freed when no backward pass can follow any more.
            before_backward = partial(lambda gradients: self.swap_in())
            for node in nodes:
                node.register_prehook(before_backward)
            self.put_back_after([before_backward])
        # In evaluation mode the script has probably just left out `no_grad`.
        if (nodes and not model.module.training) or (output is None and sys.exc_info()[0]):
            self.put_back()
