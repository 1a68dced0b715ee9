"""
Finds where a training step starts and ends under local steps. During a step the model holds the weights that this rank
has trained, and between steps it holds the weights that all ranks share.
"""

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
from ...runtime.torch_internals import after_backward
from .ddp_internals import tensors_in
from .fragments import Chunk
from .swap import swap


class _Graph:
    """
    Describes the autograd graph of one forward pass of the DDP model `model` on the positional arguments `inputs`.

    Attributes:
        is_evaluation: Whether the model was in evaluation mode.
        may_train_nothing: Whether a backward pass may want only the gradients of the inputs. That is never assumed
            under `no_sync`.
        synced_passes: The number of backward passes that DDP had synchronised before this forward pass.
    """

    def __init__(self, model: DistributedDataParallel, inputs: tuple, synced_passes: int) -> None:
        self.is_evaluation, self.synced_passes = not model.module.training, synced_passes
        has_input_gradients = any(tensor.requires_grad for tensor in tensors_in(inputs))
        self.may_train_nothing = model.require_backward_grad_sync and (self.is_evaluation or has_input_gradients)


class StepWatch:
    """
    Swaps a model between two sets of weights under local steps, in which replicas of the model train apart.

    The *own* weights are those that this rank's replica has trained. The *shared* weights are equal on all ranks.
    Three things need the own weights: a forward pass with gradients, a backward pass and an optimizer's step. Each
    swaps them in if they are not there. So putting the shared weights back is never wrong, and happens at every sign
    that a step is over or has been abandoned. No swap communicates, so ranks need not agree on any of this.

    Args:
        chunks: The trained weights in flat groups, each with a buffer from which the absent set is restored.
        may_put_back: Called before each swap to the shared weights, which happens only if the result is true.

    Attributes:
        has_parted: Whether the replicas have begun to train apart. Until then, nothing is swapped.
        open_steps: The optimizers whose `step` is running. An optimizer may call another, or its parent class.
        synced_passes: The number of backward passes that DDP has synchronised.
        has_stepped: Whether a step has ended since the last of those passes.
    """

    has_parted = has_stepped = False
    synced_passes = 0

    def __init__(self, chunks: list[Chunk], may_put_back: Callable[[], bool]) -> None:
        self._chunks, self._may_put_back = chunks, may_put_back
        pieces = (piece for chunk in chunks for piece in chunk.pieces)
        # Parameters are keyed by `id`, since a tensor's own hash is a slow call in Python.
        self._pieces = {id(spec.parameter): list(own) for spec, own in groupby(pieces, lambda piece: piece.spec)}
        self._holding_own: set[int] = set()
        self._awaited: set[weakref.ref] = set()
        self.open_steps: list[Optimizer] = []
        # The first two graphs that backward passes have entered since the last step ended.
        self._graphs_entered: set[_Graph] = set()
        self._loaded: set[str] = set()

    def count_synced_pass(self) -> None:
        """Records that a backward pass has begun which DDP synchronises."""
        self.synced_passes, self.has_stepped, self._loaded = self.synced_passes + 1, False, set()

    def swap_in(self, parameters: Iterable[Tensor] | None = None) -> None:
        """
        Puts this rank's locally trained weights into `parameters`, or into all trained parameters if that is `None`.

        They replace the weights that all ranks share. A parameter that holds the local weights already is skipped, and
        nothing is swapped before local steps have begun. The call also cancels an earlier `put_back_after`.
        """
        self._awaited = set()
        due = self._pieces.keys() & (self._pieces if parameters is None else map(id, parameters))
        self._swap(due - self._holding_own if self.has_parted else set(), to_own=True)

    def put_back(self) -> None:
        """
        Puts the weights that all ranks share back into each parameter that holds this rank's locally trained weights.

        The local weights are kept, for the next `swap_in`. Nothing is swapped while an optimizer's step is running, or
        if the constructor's `may_put_back` returns `False`.
        """
        self.forget_failed_steps()
        if self._holding_own and not self.open_steps and self._may_put_back():
            self._swap(self._holding_own, to_own=False)

    def before_other_models_step(self) -> None:
        """
        Puts the weights that all ranks share back, because the optimizer of another model is about to step.

        A discriminator or a teacher takes part in that model's pass, and gets no step of its own from it. The own
        weights stay after two backward passes, as SAM (sharpness-aware minimization) may yet restore a copy of them.
        """
        if len(self._graphs_entered) < 2:
            self.put_back()
            self._graphs_entered.clear()

    def forget_failed_steps(self) -> None:
        """
        Removes each optimizer whose `step` has raised from `open_steps`, the list of optimizers that are stepping.

        torch calls no hook after a step that raises, so only the call stack tells such a step from a running one.
        """
        if self.open_steps:
            running = {id(frame.f_locals.get("self")) for frame, _ in traceback.walk_stack(None)}
            self.open_steps = [optimizer for optimizer in self.open_steps if id(optimizer) in running]

    def _swap(self, due: set[int], to_own: bool) -> None:
        """
        Switches the parameters whose `id` is in `due` to the other set of weights, and records that.

        They get this rank's locally trained weights if `to_own`, or else the weights that all ranks share.
        """
        self._holding_own = self._holding_own ^ due
        swap((piece for key, own in self._pieces.items() if key in due for piece in own), to_own)

    def end_step(self) -> None:
        """
        Ends a training step: restores the weights that all ranks share, and applies the latest average to the local
        ones.

        The local weights are those that this rank trains. They do not take the average earlier in the step, because an
        optimizer such as SAM (sharpness-aware minimization) restores a copy of them. If the shared weights cannot be
        restored now, as inside an optimizer's step, the average is not applied yet either.
        """
        self.put_back()
        self.has_stepped = True
        self._graphs_entered.clear()
        for chunk in self._chunks:
            if chunk.correction is not None and not self._holding_own:
                chunk.buffer += chunk.correction
                chunk.correction = None

    def drop_pending(self) -> None:
        """
        Discards what this rank has learned and not yet averaged, so that it goes on from the weights that all ranks
        share.
        """
        self.put_back()
        # Inside an optimizer's step, the buffers still hold the shared weights.
        for chunk in () if self._holding_own else self._chunks:
            chunk.buffer, chunk.correction = chunk.buffer.zero_(), None

    def note_load(self, what: str) -> None:
        """
        Records that the script has loaded the state of `what`, which is "model" or "optimizer".

        A script that loads both between two backward passes has rolled back, so what this rank has learned and not yet
        sent is discarded. Either load alone is no roll-back: it may try other weights, or reset the optimizer.
        """
        self._loaded.add(what)
        if self.has_parted and len(self._loaded) == 2:
            self._loaded.clear()
            self.drop_pending()

    def watch_saves_and_loads(self, root: Module) -> Iterator[RemovableHandle]:
        """
        Registers hooks that make `state_dict` and `load_state_dict` act on the weights that all ranks share.

        Without the hooks, those calls could meet this rank's locally trained weights. Each module in `root` that has
        parameters of its own gets the hooks. This generator registers them as it is iterated, and yields their
        handles.
        """
        for module in (each for each in root.modules() if next(each.parameters(recurse=False), None) is not None):
            yield module.register_state_dict_pre_hook(TransientHook(lambda *_: self.put_back()))
            yield module.register_load_state_dict_pre_hook(TransientHook(self._before_load))

    def _before_load(self, module: Module, *_: object) -> None:
        """
        Restores the weights that all ranks share, before `load_state_dict` overwrites those of `module`.

        Unless the optimizer is loaded too, what this rank has learned and not yet averaged is kept. Its NaNs and
        infinities for `module` become zero.
        """
        self.put_back()
        self.note_load("model")
        # A run that has diverged must be able to go on from the weights that it loads.
        for parameter in module.parameters(recurse=False) if self.has_parted and not self._holding_own else ():
            for piece in self._pieces.get(id(parameter), ()):
                piece.buffer.nan_to_num_(0, 0, 0)

    def put_back_after(self, objects: Iterable[object]) -> None:
        """
        Arranges for the weights that all ranks share to be swapped back into the model once all `objects` are freed.

        The objects are things that a training step still needs, such as gradients, and are held weakly. A later
        `swap_in` or `put_back_after` cancels the request. Nothing happens if `objects` is empty, or if the last object
        is freed outside the main thread.
        """
        self._awaited = {weakref.ref(each, self._on_freed) for each in objects}

    def _on_freed(self, reference: weakref.ref) -> None:
        """
        Calls `put_back` if the last object given to `put_back_after` has been freed, and this is the main thread.
        """
        self._awaited.discard(reference)
        # The garbage collector may run on any thread, while the training thread uses the weights.
        if not self._awaited and threading.current_thread() is threading.main_thread():
            self.put_back()

    def is_training_pass(self) -> bool:
        """
        Returns whether a forward pass that runs now can give the model's own parameters gradients.

        It cannot under `no_grad`, or while the script has frozen the whole model, as it freezes a GAN's discriminator
        to train the generator.
        """
        return torch.is_grad_enabled() and any(own[0].spec.parameter.requires_grad for own in self._pieces.values())

    def _before_backward(self, graph: _Graph, gradients: object) -> None:
        """
        Swaps this rank's locally trained weights in when a backward pass enters `graph`, at the model's output.

        The pass may ask only for the gradients of the inputs, as a saliency map or an adversarial attack does. DDP
        then gets no gradient, and no step follows. So the shared weights still return when such a graph is freed.
        After a forward pass in evaluation mode, they return as soon as the backward pass has ended.
        """
        awaited = self._awaited
        self.swap_in()
        if len(self._graphs_entered) < 2:
            self._graphs_entered.add(graph)
        if graph.may_train_nothing and graph.synced_passes == self.synced_passes:
            self._awaited = awaited
            # With `create_graph=True`, gradients are enabled here, and a second backward pass will need these weights.
            if graph.is_evaluation and not torch.is_grad_enabled():
                after_backward(lambda: self.put_back() if graph.synced_passes == self.synced_passes else None)

    def after_forward(self, model: DistributedDataParallel, inputs: tuple, output: object) -> None:
        """
        Chooses when the model goes back from this rank's locally trained weights to the weights that all ranks share.

        This forward hook runs after each forward pass, also one that has raised. If local steps have begun and
        `output` has an autograd graph, a backward pass through the graph will swap the local weights in, and freeing
        the graph without one will swap them out. The shared weights return at once if the pass has raised, or if it
        has built a graph in evaluation mode.
        """
        nodes = [tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn and self.has_parted]
        if nodes and self.is_training_pass():
            # Only the autograd graph holds this hook, so the hook is freed when no backward pass can follow any more.
            before_backward = partial(self._before_backward, _Graph(model, inputs, self.synced_passes))
            for node in nodes:
                node.register_prehook(before_backward)
            self.put_back_after([before_backward])
        # In evaluation mode the script has probably just left out `no_grad`.
        if (nodes and not model.module.training) or (output is None and sys.exc_info()[0]):
            self.put_back()
