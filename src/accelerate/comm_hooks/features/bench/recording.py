"""
Records one training step of a script for `comm-bench`, and replays the step without the script's training loop.

1. While recording, wrappers replace `nn.Module.__call__`, DDP's `forward` and `torch.autograd.backward`.
2. For each call of an outermost module, the recording stores a copy of the inputs and the grad, autocast and `no_sync`
   modes in force.
3. For each backward pass, it stores the gradients that enter the modules from outside, such as the gradient of the
   loss with respect to the logits.
4. `probe.py` appends each optimizer to the recording when that optimizer steps.
5. A replay calls the modules on the stored inputs, starts backward from their outputs with the stored gradients, and
   steps the optimizers, all in the recorded order.

So a replay needs neither the data loader nor the code between the modules, such as a loss function.
"""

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


# The methods by which a training loop controls FSDP2's communication, as `no_sync` does. They are replayed too.
_FSDP_SETTERS = "set_requires_gradient_sync set_requires_all_reduce set_reshard_after_backward set_is_last_backward"
# Limits the memory of the stored gradients. If the loss is computed outside the model, the recording stores a gradient
# as large as the logits for each micro-batch.
_MAX_STORED_GRADIENT_BYTES = 2**28


def _tensors_and_callables(value: object, seen: set[int]) -> Iterator[object]:
    """
    Yields the tensors and callables inside `value`, in a fixed order.

    The search goes through lists, tuples, dicts and the attributes of objects, such as a `ModelOutput` or a KV cache.
    It does not look inside a callable. `seen` collects the ids of the visited containers, so that cycles end.
    """
    if isinstance(value, Tensor) or callable(value):
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        parts = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", {})
        for part in parts.values() if isinstance(parts, Mapping) else parts:
            yield from _tensors_and_callables(part, seen)


def _tensors(value: object) -> list[Tensor]:
    """Returns the tensors inside `value`, which may be a tensor, a nested container or an object, in a fixed order."""
    return [each for each in _tensors_and_callables(value, set()) if isinstance(each, Tensor)]


def _detached_copy(value: object) -> object:
    """
    Returns a deep copy of `value` whose tensors are cut off from the autograd graph but keep their `requires_grad`.

    A forward pass may change its inputs, as it does a KV cache, so each replay of a recorded forward pass needs a
    fresh copy. Parameters and callables are shared with the original. If `value` cannot be deep-copied, `value` itself
    is returned.
    """
    copies = {id(each): each for each in _tensors_and_callables(value, set())}
    for key, each in copies.items():
        if isinstance(each, Tensor) and not isinstance(each, nn.Parameter):
            with torch.inference_mode(False), torch.enable_grad():
                copies[key] = each.detach().requires_grad_(each.requires_grad).clone()
    with suppress(TypeError, RuntimeError):
        return copy.deepcopy(value, copies)
    return value


class _Forward:
    """
    One recorded call of an outermost module, which `comm-bench` replays. A module is outermost if no other module's
    call was in progress when it was called.

    It stores a copy of the inputs, and the state that decides what the call does: grad mode, autocast, each
    parameter's `requires_grad`, and whether DDP was under `no_sync`.
    """

    def __init__(self, module: nn.Module, arguments: tuple, keywords: dict) -> None:
        self.module, self.has_grad, self.is_training = module, torch.is_grad_enabled(), module.training
        self._inputs = dict(enumerate(arguments)) | keywords
        self._inputs = self.copy_inputs()
        self.shapes = {tensor.shape for tensor in _tensors(self._inputs) if not tensor.is_nested}
        self._requires_grad = {parameter: parameter.requires_grad for parameter in module.parameters()}
        replicas = (each for each in module.modules() if isinstance(each, DistributedDataParallel))
        self._ddp_sync_flags = {replica: replica.require_backward_grad_sync for replica in replicas}
        kind = next(iter(self._requires_grad)).device.type
        # FSDP2 may keep on the CPU the parameters of a module that runs on the accelerator.
        kind = next((each.device.type for each in _tensors(self._inputs) if not each.is_cpu), kind)
        self._autocast = partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        # The sequence numbers of the autograd nodes that this call created.
        self.nodes = range(0)
        # The last `_Backward` that starts from this call's outputs, or `None` if no backward pass does.
        self.last_use: object = None

    def copy_inputs(self) -> dict:
        """
        Returns a fresh copy of the arguments of the recorded module call, for one replay. Positional arguments are
        keyed by their index, and the others by name.
        """
        return {key: _detached_copy(value) for key, value in self._inputs.items()}

    def run(self, inputs: dict) -> list[Tensor]:
        """
        Replays the recorded module call on `inputs`, which must come from `copy_inputs`. It uses the grad mode,
        autocast, `requires_grad` flags and DDP `no_sync` state of the original call.

        Returns the output tensors if a recorded backward pass will start from them, and otherwise an empty list.
        """
        for parameter, is_trained in self._requires_grad.items():
            if parameter.requires_grad != is_trained:
                parameter.requires_grad_(is_trained)
        for replica, syncs in self._ddp_sync_flags.items():
            replica.require_backward_grad_sync = syncs
        arguments = [inputs.pop(key) for key in list(inputs) if isinstance(key, int)]
        with torch.set_grad_enabled(self.has_grad), self._autocast():
            output = self.module(*arguments, **inputs)
        return _tensors(output) if self.last_use else []


class _Backward:
    """
    One backward pass that `comm-bench` has recorded in order to replay it. It is stored as the gradients that entered
    the model from code outside the model, such as a loss function.

    Such a gradient belongs to an output of a module, or to a parameter that the loss uses directly, as an L2 penalty
    does. `retains_graph` says whether the original pass kept the autograd graph.
    """

    def __init__(self, retains_graph: bool) -> None:
        # Pairs of a starting point and its gradient. A starting point is a parameter, or (forward call, output index).
        self.gradients: list[tuple[tuple[_Forward, int] | Tensor, Tensor]] = []
        self._retains_graph = retains_graph

    def run(self, outputs: dict[_Forward, list[Tensor]]) -> None:
        """
        Replays the recorded backward pass, starting from the gradients that were stored then. `outputs` maps each
        replayed forward call to its output tensors.

        Outputs that no later backward pass needs are removed from `outputs`, so that their memory can be freed.
        """
        roots = [root if isinstance(root, Tensor) else outputs[root[0]][root[1]] for root, _ in self.gradients]
        for forward in [forward for forward in outputs if forward.last_use is self]:
            del outputs[forward]
        torch.autograd.backward(roots, [gradient for _, gradient in self.gradients], self._retains_graph)


class Recording:
    """
    Records the forward calls and backward passes of one training step, and can replay them for `comm-bench`. The
    caller adds the optimizer steps, by appending each optimizer to `events` when it steps.

    Creating a `Recording` patches torch for the whole process, until `stop` is called. Only the main thread's calls
    are recorded. Code between the modules, such as a loss function, is not replayed. The gradients that such code
    produced are stored and used again.

    Args:
        on_scaler_step: Called in place of `GradScaler.step`, with the original function and then its arguments. This
            lets the caller notice that the scaler has skipped the optimizer's step.
    """

    def __init__(self, on_scaler_step: Callable) -> None:
        check_torch_for_replay()
        self.clear()
        handlers: dict[tuple[object, str], Callable] = {
            (nn.Module, "__call__"): self._record_forward,
            (DistributedDataParallel, "forward"): self._record_forward,
            (torch.autograd, "backward"): self._record_backward,
            (torch.amp.GradScaler, "step"): on_scaler_step,
            **{(FSDPModule, name): self._record_call for name in _FSDP_SETTERS.split()},
        }
        self._originals = {key: getattr(*key) for key in handlers}
        self._wrappers = {key: self._wrapper(self._originals[key], handlers[key]) for key in handlers}
        self._install(self._wrappers)

    def clear(self) -> None:
        """Discards the forward calls, backward passes and optimizer steps recorded so far. Recording does not stop."""
        # The step in order. An optimizer stands for its `step` and `zero_grad`, and a callable for an FSDP2 setter.
        self.events: list[_Forward | _Backward | Optimizer | Callable] = []
        # Maps an autograd edge, as (node's sequence number, output number), to (forward call, output index).
        self._outputs: dict[tuple[int, int], tuple[_Forward, int]] = {}
        self._gradient_bytes = 0

    @property
    def has_backward(self) -> bool:
        return any(isinstance(event, _Backward) for event in self.events)

    def _wrapper(self, original: Callable, handler: Callable) -> Callable:
        """
        Returns a replacement for the torch function `original` that calls `handler(original, ...)`.

        `handler` records the call for `comm-bench`. All of torch's original functions are put back while `handler`
        runs, so nested calls are not recorded. Calls from any thread but the main thread go straight to `original`.
        """

        @torch.compiler.disable
        def wrapper(*arguments: object, **keywords: object) -> object:
            if threading.current_thread() is not threading.main_thread():
                return original(*arguments, **keywords)
            with self._paused():
                return handler(original, *arguments, **keywords)

        return wrapper

    def _install(self, functions: dict) -> None:
        """
        Patches torch: `functions` maps (class or module, attribute name) to the function to set as that attribute.
        """
        self._functions = functions
        for (owner, name), function in functions.items():
            setattr(owner, name, function)

    def stop(self) -> None:
        """
        Stops recording the training step, by restoring the torch functions that were patched. What was recorded is
        kept.
        """
        self._install(self._originals)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """
        Suspends the recording of the training step for the `with` block, by restoring torch's original functions.

        This keeps calls of submodules from being recorded, and keeps Dynamo from tracing the recording's wrappers.
        """
        before = self._functions
        self.stop()
        try:
            yield
        finally:
            self._install(before)

    def _record_call(self, function: Callable, /, *arguments: object, **keywords: object) -> object:
        """
        Calls `function`, an FSDP2 method such as `set_requires_gradient_sync`, and returns its result. The call is
        recorded, so that a replay of the training step repeats it with the same arguments.
        """
        self.events.append(call := partial(function, *arguments, **keywords))
        return call()

    def _record_forward(
        self, function: Callable, module: nn.Module, /, *arguments: object, **keywords: object
    ) -> object:
        """
        Calls `module` through `function`, records the call for `comm-bench` to replay, and returns the module's
        output. `function` is the unpatched `nn.Module.__call__` or DDP's unpatched `forward`.

        A module without parameters, such as a loss, is called but not recorded.
        """
        if next(module.parameters(), None) is None:
            return function(module, *arguments, **keywords)
        forward = _Forward(module, arguments, keywords)
        first = next_sequence_number()
        output = function(module, *arguments, **keywords)
        forward.nodes = range(first, next_sequence_number())
        for index, tensor in enumerate(_tensors(output)):
            if tensor.grad_fn is not None and sequence_number(tensor.grad_fn) in forward.nodes:
                self._outputs[sequence_number(tensor.grad_fn), tensor.output_nr] = forward, index
        self._drop_earlier_inference(forward)
        self.events.append(forward)
        return output

    def _drop_earlier_inference(self, new: _Forward) -> None:
        """
        Removes at most one no-grad forward call from the recorded training step, if the next forward call, `new`,
        shows that the earlier call was evaluation or generation and so should not be replayed.

        Only the unbroken run of no-grad calls at the end of the recording is searched. The latest call in that run
        that shares a module with `new`, and is no reference pass, is removed. So an evaluation before training
        disappears, and a generation loop leaves at most its last call. A frozen teacher shares no module with the
        student, so the teacher's call stays.

        A no-grad call counts as a reference pass, as in DPO, if three things hold: `new` has gradients, both calls are
        in the same train or eval mode, and each input shape of the no-grad call occurs among the inputs of `new`.
        """
        for event in reversed(self.events):
            if not isinstance(event, _Forward) or event.has_grad:
                return
            shares_a_module = not set(event.module.modules()).isdisjoint(new.module.modules())
            is_reference = new.has_grad and event.is_training == new.is_training and event.shapes <= new.shapes
            if shares_a_module and not is_reference:
                self.events.remove(event)
                return

    def _record_backward(
        self,
        function: Callable,
        tensors: object,
        grad_tensors: object = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        **keywords: object,
    ) -> None:
        """
        Runs `function`, the original `torch.autograd.backward`, and records the gradients that enter the model from
        outside code such as the loss function. `comm-bench` later replays the pass from these gradients.

        Before the pass, this walks the autograd graph and hooks two kinds of edges: those that lead from outside a
        recorded forward call to an output of that call, and those that lead from outside all calls to a parameter.
        """
        backward = _Backward(bool(retain_graph or create_graph))
        # If a module returned the loss itself, no node outside the module would pass a gradient to it. A view adds
        # such a node, so that this case is recorded like any other.
        with torch.enable_grad():
            roots = [tensor.view_as(tensor) for tensor in _tensors(tensors)]
        forwards = [event for event in self.events if isinstance(event, _Forward)]
        unvisited, hooks = [root.grad_fn for root in roots if root.grad_fn], []
        seen = set(unvisited)
        while unvisited:
            node = unvisited.pop()
            number = sequence_number(node)
            # The recorded forward call that created this node, or `None` if code outside the modules did.
            owner = next((forward for forward in forwards if number in forward.nodes), None)
            for position, (next_node, slot) in enumerate(node.next_functions):
                if next_node is None:
                    continue
                output = self._outputs.get((sequence_number(next_node), slot))
                leaf = getattr(next_node, "variable", None)
                if output and output[0] is not owner:
                    hooks.append(self._keep_gradient(node, position, output, backward))
                elif isinstance(leaf, nn.Parameter) and owner is None:
                    hooks.append(self._keep_gradient(node, position, leaf, backward))
                if next_node not in seen:
                    seen.add(next_node)
                    unvisited.append(next_node)
        function(roots, grad_tensors, retain_graph, create_graph, **keywords)
        for hook in hooks:
            hook.remove()
        self.events.append(backward)

    def _keep_gradient(
        self, node: Node, position: int, root: tuple[_Forward, int] | Tensor, backward: _Backward
    ) -> RemovableHandle:
        """
        Hooks the autograd node `node`, so that the gradient that it passes to `node.next_functions[position]` is
        stored in `backward`, the record from which `comm-bench` replays this backward pass.

        `root` is where a replay will feed that gradient in: a parameter, or (forward call, output index). Returns the
        handle that removes the hook. Once 256 MiB of gradients have been seen, only the first row of an output's
        gradient is stored, and stands for all rows.
        """

        def keep(gradients: tuple[Tensor | None, ...], _: object) -> None:
            if (gradient := gradients[position]) is None:
                return
            self._gradient_bytes += gradient.nbytes
            # Past the memory limit, store only the first row of an output's gradient, and repeat it for all rows.
            is_whole = (
                self._gradient_bytes <= _MAX_STORED_GRADIENT_BYTES or isinstance(root, Tensor) or gradient.dim() < 2
            )
            kept = gradient if is_whole else gradient.flatten(0, -2)[0]
            backward.gradients.append((root, kept.detach().clone().expand_as(gradient)))
            if not isinstance(root, Tensor):
                root[0].last_use = backward

        return node.register_hook(keep)

    def prepare_replay(self) -> Callable[[], None]:
        """
        Returns a function that replays the recorded training step: its forward calls, backward passes and optimizer
        steps. That function can be called only once, and all ranks must call it together.

        The inputs are copied here and not in the returned function, so that the caller can leave the copying untimed.
        """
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
