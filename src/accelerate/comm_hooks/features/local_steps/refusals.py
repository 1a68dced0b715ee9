"""
Raises an error for optimizers, training loops and ways of saving that cannot work with local steps (the setting
`sync_every`). Optimizers and loops are checked in their first steps, and one check of loops is repeated later.
"""

from collections import Counter, OrderedDict
from collections.abc import ItemsView, Iterable

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import StateDict

from ...checkpoint.omissions import is_called_by_dcp
from ...runtime.digests import digests
from ...runtime.recorder_internals import collectives_started
from ..sharded_optimizer.entry import is_zero


# Watching a parameter makes the host wait for the device, so it ends after this many steps.
_WATCHED_STEPS = 8
# `RestoreCheck` waits for the device too, so it watches three steps in this many synchronised backward passes.
_PASSES_BETWEEN_RESTORE_CHECKS = 256
_NUDGED = 4096
# The share of a nudge that must survive a step. Weight decay erases far less than the rest, and MADGRAD a tenth.
_LEAST_KEPT = 0.95


def refuse(cause: str, remedy: str) -> None:
    """Raises a `ValueError` that says that `sync_every` cannot work with `cause`, and suggests `remedy`."""
    raise ValueError(f"`sync_every` cannot work with {cause}. {remedy}, or turn `sync_every` off.")


class OptimizerCheck:
    """
    Raises `ValueError` if one optimizer cannot work with local steps, which average weights in place of gradients.

    The constructor rejects `ZeroRedundancyOptimizer` and `LBFGS`, whose ranks must step together. It also makes
    `torch.distributed.checkpoint` raise if that library is asked to save the optimizer's state.

    An optimizer that starts collectives in its first step is refused too. Distributed Muon is an example: each rank
    updates some of the tensors and broadcasts them, so each tensor would learn from one rank's gradients.

    An optimizer with a copy of the weights, such as master weights, writes that copy to the model at each step, which
    undoes every average. To detect that, the check adds a small perturbation (a nudge) to some weights before the
    optimizer's second step, and takes the nudge out again afterwards. A step that has erased the nudge would erase an
    average too. torch's own optimizers are known to do neither, and are not checked.
    """

    _steps = 0
    _collectives: int | None = None
    _nudged: tuple[Tensor, Tensor, Tensor] | None = None

    def __init__(self, optimizer: Optimizer) -> None:
        if is_zero(optimizer) or isinstance(optimizer, LBFGS):
            refuse(f"{type(optimizer).__name__}, whose ranks must step together", "Use a plain optimizer")
        self.dcp_refusal = optimizer.register_state_dict_post_hook(_refuse_distributed_checkpoint)

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """
        Perturbs some weights before the optimizer's second step, so that `after_step` can see if the step overwrites
        them.

        Up to 4096 values of one contiguous floating-point parameter change by a quarter of their size, with random
        signs. At other steps, and for the optimizers in `torch.optim`, the method only counts the step.
        """
        self._steps += 1
        is_unknown = not type(optimizer).__module__.startswith("torch.optim.")
        self._collectives = collectives_started() if self._steps == 1 and is_unknown else None
        plain = [each for each in parameters if each.is_contiguous() and each.is_floating_point()]
        if self._steps == 2 and plain and is_unknown:
            # A nudge is a part of each weight, so a tensor that is still zero, as LoRA's can be, would get none.
            chosen = max(plain, key=lambda each: (each.grad is not None, int(each.view(-1)[:_NUDGED].count_nonzero())))
            values = chosen.data.view(-1)[:_NUDGED]
            signs = torch.randint(2, values.shape, generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
            self._nudged = values, values.clone(), values.nan_to_num(0, 0, 0) * signs.to(values) / 4
            values += self._nudged[2]

    def after_step(self, optimizer: Optimizer, has_run_backward: bool) -> None:
        """
        Removes the test perturbation that `before_step` has added to some weights, if it has added one.

        The method raises `ValueError` instead if clearly less than 95% of the perturbation has survived the step, or
        if the optimizer is schedule-free. Such an optimizer keeps its own copy of the weights, and would undo each
        average. It also raises if the first step has started a collective, unless the step `has_run_backward` in a
        closure.
        """
        if self._collectives is not None and not has_run_backward and self._collectives != collectives_started():
            cause = f"{type(optimizer).__name__}, whose ranks communicate in its step or its step hooks"
            refuse(cause, "Use a plain optimizer")
        if self._nudged is not None:
            (values, before, nudge), self._nudged = self._nudged, None
            # A least-squares fit of the change to the nudge. The update itself is the fit's noise.
            change, direction = (values - before).double(), nudge.double()
            kept = change.dot(direction) / direction.dot(direction)
            noise = ((change - kept * direction) * direction).norm() / direction.dot(direction)
            # Schedule-free optimizers, which accelerate also knows by their `eval`, erase less and less of a nudge.
            if kept + 4 * noise < _LEAST_KEPT or callable(getattr(optimizer, "eval", None)):
                values.copy_(before)
                refuse(
                    f"{type(optimizer).__name__}, which keeps its own copy of the weights and would undo each average",
                    "Use an optimizer that updates the model's weights in place, such as AdamW",
                )
            values -= nudge


class UpdateCheck:
    """
    Raises `ValueError` if a training loop under `sync_every` changes `parameters` without an optimizer that holds
    them.

    Such a loop updates by hand, or copies from master weights. The check hashes the weights after a backward pass, and
    again before the next forward pass. SAM (sharpness-aware minimization) or a load may change weights there once
    before the first step, so the check raises at a parameter's second change. A parameter is no longer watched once
    `claim` has been called with it.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._unclaimed, self._steps = set(parameters), 0
        self._digests: dict[Tensor, Tensor] = {}
        self._changes = Counter[Tensor]()

    def claim(self, parameters: Iterable[Tensor]) -> None:
        """
        Stops watching `parameters` for updates without an optimizer, because a known step is updating them.

        Called at each optimizer step, and at each `Handle.step()`. After more than `_WATCHED_STEPS` calls, no
        parameter is watched any more, because watching makes the host wait for the device.
        """
        self._steps += 1
        self._unclaimed = self._unclaimed.difference(parameters) if self._steps <= _WATCHED_STEPS else set()

    def after_backward(self) -> None:
        """Hashes each still watched parameter that has a gradient, so that `before_forward` can see if it changes."""
        self._digests = {each: digests([each], each.device) for each in self._unclaimed if each.grad is not None}

    def before_forward(self) -> None:
        """
        Raises `ValueError` if a parameter has, for the second time, changed without a known optimizer step.

        Each parameter that is still watched is compared with the hash that `after_backward` took.
        """
        before, self._digests = self._digests, {}
        watched = self._unclaimed.intersection(before)
        self._changes.update(each for each in watched if not before[each].equal(digests([each], each.device)))
        if any(self._changes[each] > 1 for each in watched):
            refuse(
                "weights that are updated by hand, or copied from master weights",
                "Give the model's own parameters to a torch optimizer, call `handle.step()` after an update by hand",
            )


class RestoreCheck:
    """
    Finds training loops that copy `parameters` between steps, and restore the copy between backward and the optimizer.

    Loops that quantize the weights or add noise to them for a pass do that. Under local steps, the copy holds the
    weights that all ranks share. So restoring the copy would erase all that this rank has learned and not yet sent.

    The check hashes the weights after a step, after the next backward pass, and before the next step. A parameter has
    been restored if the last hash differs from the second and equals the first. Only three steps in a row are watched,
    because reading a hash makes the host wait for the device. The watch is repeated at intervals, because a script may
    turn on its quantization or noise in the middle of training.
    """

    _passes = 0

    def __init__(self, parameters: Iterable[Tensor], device: torch.device) -> None:
        self._parameters, self._device, self._steps_left = list(parameters), device, 3
        self._after_step: dict[Tensor, int] = {}
        self._after_backward: dict[Tensor, int] = {}
        self._restored: set[Tensor] = set()

    def _hashes(self, parameters: list[Tensor]) -> dict[Tensor, int]:
        return dict(zip(parameters, digests(parameters, self._device).tolist()))

    def after_step(self) -> None:
        """Hashes the weights at the end of a step, if the next step is still to be watched."""
        # A second optimizer's step after the same backward pass is part of the same training step.
        if self._after_backward or not self._after_step:
            self._steps_left -= 1
        self._after_step = self._hashes(self._parameters) if self._steps_left > 0 else {}
        self._after_backward = {}

    def after_backward(self) -> None:
        """Hashes the weights at the end of a backward pass if this step is watched, and starts a watch that is due."""
        self._passes += 1
        if self._passes % _PASSES_BETWEEN_RESTORE_CHECKS == 0 and self._steps_left <= 0:
            self._steps_left, self._restored = 3, set()
        self._after_backward = self._hashes(self._parameters) if self._after_step else {}

    def is_restored(self, parameters: list[Tensor]) -> bool:
        """
        Returns whether one of `parameters` has been restored in this step and in the step before. Called before an
        optimizer steps on `parameters`.

        Once is no proof: SAM (sharpness-aware minimization) restores this rank's own weights, which equal the shared
        weights until their first update.
        """
        if not self._after_backward:
            return False
        now, earlier = self._hashes([each for each in parameters if each in self._after_backward]), self._restored
        self._restored = {each for each in now if self._after_backward[each] != now[each] == self._after_step[each]}
        return not self._restored.isdisjoint(earlier)


class _ReplicaState(OrderedDict):
    """
    The `"state"` entry of an optimizer's `state_dict()` under local steps, where that state differs between ranks.

    Unless the dictionary is empty, `items()` raises `ValueError` when `torch.distributed.checkpoint` calls it. The
    dictionary is pickled as a plain `OrderedDict`.
    """

    def items(self) -> ItemsView:  # type: ignore[override]
        """
        Returns the items, but raises `ValueError` if there are any and `torch.distributed.checkpoint` is calling.
        """
        # That library takes each tensor from any one rank. It could pair one replica's first moment with another's
        # second moment of zero, and Adam would then divide by almost nothing.
        if self and is_called_by_dcp():
            cause = "`torch.distributed.checkpoint`, which would mix the optimizer states of different replicas"
            refuse(cause, "Save with `accelerator.save_state`, or with `torch.save` on one rank")
        return super().items()

    def __reduce__(self) -> tuple:
        return OrderedDict, (), None, None, iter(super().items())


def _refuse_distributed_checkpoint(optimizer: Optimizer, state_dict: StateDict) -> StateDict:
    """
    Returns a copy of an optimizer's `state_dict` that raises if `torch.distributed.checkpoint` tries to save it.

    This function is a post-hook of `Optimizer.state_dict` under local steps, where optimizer states differ between
    ranks and that library would mix them. If the library is itself the caller of `state_dict`, the `ValueError` comes
    at once. An optimizer that has no state yet never raises.
    """
    (state := _ReplicaState(state_dict["state"])).items()
    return {**state_dict, "state": state}
