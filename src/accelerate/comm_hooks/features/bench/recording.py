"""Records what a training step asks of its modules, of autograd and of its optimizers, and replays that."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .replay_internals import check_torch_for_replay, next_sequence_number, sequence_number


# How a loop steers FSDP2, as in `no_sync`.
_FSDP_CALLS = "set_requires_gradient_sync set_requires_all_reduce set_reshard_after_backward set_is_last_backward"
# Where the loss is computed outside the model, each batch has a gradient of the logits' size.
_GRADIENT_BYTES = 2**28


def _contents(value: object, seen: set[int]) -> Iterator[object]:
    """The tensors and callables in containers and objects, such as a `ModelOutput` or a KV cache, in a fixed order."""
    if isinstance(value, Tensor) or callable(value):
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        parts = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {})
        parts = value if isinstance(value, dict) else parts
        for part in parts.values() if isinstance(parts, Mapping) else parts:
            yield from _contents(part, seen)


def _tensors(value: object) -> list[Tensor]:
    return [each for each in _contents(value, set()) if isinstance(each, Tensor)]


def _detached_copy(value: object) -> object:
    """A copy that a forward pass may change, as it does a KV cache. Parameters and callables stay themselves."""
    copies = {id(each): each for each in _contents(value, set())}
    for key, each in copies.items():
        if isinstance(each, Tensor) and not isinstance(each, nn.Parameter):
            with torch.inference_mode(False), torch.enable_grad():
                copies[key] = each.detach().requires_grad_(each.requires_grad).clone()
    with suppress(TypeError, RuntimeError):
        return copy.deepcopy(value, copies)
    return value


class _Forward:
    """One call of an outermost module, with the modes that it ran in."""

    def __init__(self, module: nn.Module, arguments: tuple, keywords: dict) -> None:
        self.module, self.has_grad, self.is_training = module, torch.is_grad_enabled(), module.training
        self._inputs = dict(enumerate(arguments)) | keywords
        self._inputs = self.copy_inputs()
        self.shapes = {tensor.shape for tensor in _tensors(self._inputs) if not tensor.is_nested}
        self._trained = {parameter: parameter.requires_grad for parameter in module.parameters()}
        replicas = (each for each in module.modules() if isinstance(each, DistributedDataParallel))
        self._syncs = {replica: replica.require_backward_grad_sync for replica in replicas}
        kind = next(iter(self._trained)).device.type
        # FSDP2 may keep on the CPU the parameters of a module that runs on the accelerator.
        kind = next((each.device.type for each in _tensors(self._inputs) if not each.is_cpu), kind)
        self._autocast = partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        # The sequence numbers of its autograd nodes, and the last backward pass that starts from its outputs.
        self.nodes = range(0)
        self.last_use: object = None

    def copy_inputs(self) -> dict:
        return {key: _detached_copy(value) for key, value in self._inputs.items()}

    def run(self, inputs: dict) -> list[Tensor]:
        for parameter, is_trained in self._trained.items():
            if parameter.requires_grad != is_trained:
                parameter.requires_grad_(is_trained)
        for replica, syncs in self._syncs.items():
            replica.require_backward_grad_sync = syncs
        arguments = [inputs.pop(key) for key in list(inputs) if isinstance(key, int)]
        with torch.set_grad_enabled(self.has_grad), self._autocast():
            output = self.module(*arguments, **inputs)
        return _tensors(output) if self.last_use else []


class _Backward:
    """One backward pass: the gradients that came from outside the modules, for their outputs and for parameters."""

    def __init__(self, retains_graph: bool) -> None:
        self.gradients: list[tuple[tuple[_Forward, int] | Tensor, Tensor]] = []
        self._retains_graph = retains_graph

    def run(self, outputs: dict[_Forward, list[Tensor]]) -> None:
        roots = [root if isinstance(root, Tensor) else outputs[root[0]][root[1]] for root, _ in self.gradients]
        for forward in [forward for forward in outputs if forward.last_use is self]:
            del outputs[forward]
        torch.autograd.backward(roots, [gradient for _, gradient in self.gradients], self._retains_graph)


class Recording:
    """
    One training step. Code between the modules, such as a loss, is not replayed: the gradients that it gave are.

    Args:
        on_scaler_step: Runs a `GradScaler`'s step, which may skip the optimizer's.
    """

    def __init__(self, on_scaler_step: Callable) -> None:
        check_torch_for_replay()
        self.clear()
        handlers: dict[tuple[object, str], Callable] = {
            (nn.Module, "__call__"): self._forward,
            (DistributedDataParallel, "forward"): self._forward,
            (torch.autograd, "backward"): self._backward,
            (torch.amp.GradScaler, "step"): on_scaler_step,
            **{(FSDPModule, name): self._call for name in _FSDP_CALLS.split()},
        }
        self._originals = {key: getattr(*key) for key in handlers}
        self._wrappers = {key: self._wrapper(self._originals[key], handlers[key]) for key in handlers}
        self._switch(self._wrappers)

    def clear(self) -> None:
        self.events: list[_Forward | _Backward | Optimizer | Callable] = []
        # By the autograd edge that leads to it, each output's call and place.
        self._outputs: dict[tuple[int, int], tuple[_Forward, int]] = {}
        self._gradient_bytes = 0

    @property
    def has_backward(self) -> bool:
        return any(isinstance(event, _Backward) for event in self.events)

    def _wrapper(self, original: Callable, handler: Callable) -> Callable:
        @torch.compiler.disable
        def wrapper(*arguments: object, **keywords: object) -> object:
            if threading.current_thread() is not threading.main_thread():
                return original(*arguments, **keywords)
            with self._paused():
                return handler(original, *arguments, **keywords)

        return wrapper

    def _switch(self, functions: dict) -> None:
        self._functions = functions
        for (owner, name), function in functions.items():
            setattr(owner, name, function)

    def stop(self) -> None:
        self._switch(self._originals)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """Gives torch its own functions back, so that neither inner modules nor Dynamo meet the wrappers."""
        before = self._functions
        self.stop()
        try:
            yield
        finally:
            self._switch(before)

    def _call(self, function: Callable, /, *arguments: object, **keywords: object) -> object:
        self.events.append(call := partial(function, *arguments, **keywords))
        return call()

    def _forward(self, function: Callable, module: nn.Module, /, *arguments: object, **keywords: object) -> object:
        if next(module.parameters(), None) is None:
            return function(module, *arguments, **keywords)
        forward, first = _Forward(module, arguments, keywords), next_sequence_number()
        output = function(module, *arguments, **keywords)
        forward.nodes = range(first, next_sequence_number())
        for index, tensor in enumerate(_tensors(output)):
            if tensor.grad_fn is not None and sequence_number(tensor.grad_fn) in forward.nodes:
                self._outputs[sequence_number(tensor.grad_fn), tensor.output_nr] = forward, index
        self._drop_inference(forward)
        self.events.append(forward)
        return output

    def _drop_inference(self, new: _Forward) -> None:
        """
        Drops an evaluation before training, and all but the last call of a run such as generation makes. A reference
        pass stays: that is one without gradients, in the mode and on the shapes of the training pass that follows.
        """
        for event in reversed(self.events):
            if not isinstance(event, _Forward) or event.has_grad:
                return
            is_same = not set(event.module.modules()).isdisjoint(new.module.modules())
            is_reference = new.has_grad and event.is_training == new.is_training and event.shapes <= new.shapes
            if is_same and not is_reference:
                return self.events.remove(event)

    def _backward(
        self,
        function: Callable,
        tensors: object,
        grad_tensors: object = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        **keywords: object,
    ) -> None:
        backward = _Backward(bool(retain_graph or create_graph))
        # Views, so that a loss that a module returned also gets its gradient from a node outside the module.
        with torch.enable_grad():
            roots = [tensor.view_as(tensor) for tensor in _tensors(tensors)]
        forwards = [event for event in self.events if isinstance(event, _Forward)]
        waiting, hooks = [root.grad_fn for root in roots if root.grad_fn], []
        seen = set(waiting)
        while waiting:
            number = sequence_number(node := waiting.pop())
            owner = next((forward for forward in forwards if number in forward.nodes), None)
            for position, (following, slot) in enumerate(node.next_functions):
                if following is None:
                    continue
                output = self._outputs.get((sequence_number(following), slot))
                leaf = getattr(following, "variable", None)
                if output and output[0] is not owner:
                    hooks.append(self._keep_gradient(node, position, output, backward))
                elif isinstance(leaf, nn.Parameter) and owner is None:
                    hooks.append(self._keep_gradient(node, position, leaf, backward))
                if following not in seen:
                    seen.add(following)
                    waiting.append(following)
        function(roots, grad_tensors, retain_graph, create_graph, **keywords)
        for hook in hooks:
            hook.remove()
        self.events.append(backward)

    def _keep_gradient(
        self, node: Node, position: int, root: tuple[_Forward, int] | Tensor, backward: _Backward
    ) -> RemovableHandle:
        def keep(gradients: tuple[Tensor | None, ...], _: object) -> None:
            if (gradient := gradients[position]) is None:
                return
            self._gradient_bytes += gradient.nbytes
            # Past the limit, the first row stands for all.
            is_whole = self._gradient_bytes <= _GRADIENT_BYTES or isinstance(root, Tensor) or gradient.dim() < 2
            kept = gradient if is_whole else gradient.flatten(0, -2)[0]
            backward.gradients.append((root, kept.detach().clone().expand_as(gradient)))
            if not isinstance(root, Tensor):
                root[0].last_use = backward

        return node.register_hook(keep)

    def prepare_replay(self) -> Callable[[], None]:
        """Copies the inputs, which should not be timed, and returns a function that replays the step once."""
        inputs = {event: event.copy_inputs() for event in self.events if isinstance(event, _Forward)}

        def replay() -> None:
            outputs: dict[_Forward, list[Tensor]] = {}
            for event in self.events:
                if isinstance(event, _Forward):
                    outputs[event] = event.run(inputs.pop(event))
                elif isinstance(event, _Backward):
                    event.run(outputs)
                elif isinstance(event, Optimizer):
                    event.step()
                    event.zero_grad()
                else:
                    event()

        return replay
