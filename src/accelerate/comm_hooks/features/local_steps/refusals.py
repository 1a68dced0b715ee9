"""Refuses the optimizers and loops that cannot work with local steps, in their first steps."""

from collections import Counter, OrderedDict
from collections.abc import ItemsView, Iterable

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import StateDict

from ...checkpoint.omissions import is_called_by_dcp
from ...runtime.digests import digests
from ..sharded_optimizer.entry import is_zero


# Watching a parameter makes the host wait for the device, so it ends after this many steps.
_WATCHED_STEPS = 8
_NUDGED = 4096


def refuse(cause: str, remedy: str) -> None:
    raise ValueError(f"`sync_every` cannot work with {cause}. {remedy}, or turn `sync_every` off.")


class OptimizerCheck:
    """
    Refuses an optimizer that cannot work with local steps. One check follows one optimizer.

    An optimizer with a copy of the weights, such as master weights, writes that copy to the model at each step, which
    undoes every average. The check goes by that outcome. It nudges some weights before the optimizer's second step,
    and takes the nudge out again afterwards. A step that has erased the nudge would erase an average too. torch's own
    optimizers are known to write no such copy, and are not nudged.
    """

    _steps = 0
    _nudged: tuple[Tensor, Tensor, Tensor] | None = None

    def __init__(self, optimizer: Optimizer) -> None:
        if is_zero(optimizer) or isinstance(optimizer, LBFGS):
            refuse(f"{type(optimizer).__name__}, whose ranks must step together", "Use a plain optimizer")
        self.dcp_refusal = optimizer.register_state_dict_post_hook(_refuse_distributed_checkpoint)

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        self._steps += 1
        plain = [each for each in parameters if each.is_contiguous() and each.is_floating_point()]
        if self._steps == 2 and plain and not type(optimizer).__module__.startswith("torch.optim."):
            # A nudge is a part of each weight, so a tensor that is still zero, as LoRA's can be, would get none.
            chosen = max(plain, key=lambda each: (each.grad is not None, int(each.view(-1)[:_NUDGED].count_nonzero())))
            values = chosen.data.view(-1)[:_NUDGED]
            signs = torch.randint(2, values.shape, generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
            self._nudged = values, values.clone(), values.nan_to_num(0, 0, 0) * signs.to(values) / 4
            values += self._nudged[2]

    def after_step(self, optimizer: Optimizer) -> None:
        if self._nudged is not None:
            (values, before, nudge), self._nudged = self._nudged, None
            # A least-squares fit of the change to the nudge. The update itself is the fit's noise.
            change, direction = (values - before).double(), nudge.double()
            kept = change.dot(direction) / direction.dot(direction)
            noise = ((change - kept * direction) * direction).norm() / direction.dot(direction)
            # Schedule-free optimizers, which accelerate also knows by their `eval`, erase less and less of a nudge.
            if kept + 4 * noise < 0.8 or callable(getattr(optimizer, "eval", None)):
                values.copy_(before)
                refuse(
                    f"{type(optimizer).__name__}, which keeps its own copy of the weights and would undo each average",
                    "Use an optimizer that updates the model's weights in place, such as AdamW",
                )
            values -= nudge


class UpdateCheck:
    """
    Refuses a loop that updates weights where no optimizer that holds them is seen to step.

    Such a loop updates by hand, or copies from master weights. Its weights change between a backward pass and the next
    forward pass. SAM or a load may do that once before the first step, so the check refuses the second change.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._unclaimed, self._steps = set(parameters), 0
        self._digests: dict[Tensor, Tensor] = {}
        self._changes = Counter[Tensor]()

    def claim(self, parameters: Iterable[Tensor]) -> None:
        """Called at each step that updates `parameters`, which need no more watching."""
        self._steps += 1
        self._unclaimed = self._unclaimed.difference(parameters) if self._steps <= _WATCHED_STEPS else set()

    def after_backward(self) -> None:
        self._digests = {each: digests([each], each.device) for each in self._unclaimed if each.grad is not None}

    def before_forward(self) -> None:
        before, self._digests = self._digests, {}
        watched = self._unclaimed.intersection(before)
        self._changes.update(each for each in watched if not before[each].equal(digests([each], each.device)))
        if any(self._changes[each] > 1 for each in watched):
            refuse(
                "weights that are updated by hand, or copied from master weights",
                "Give the model's own parameters to a torch optimizer, call `handle.step()` after an update by hand",
            )


class _ReplicaState(OrderedDict):
    """An optimizer's state that `torch.distributed.checkpoint` cannot read. It is pickled as a plain `OrderedDict`."""

    def items(self) -> ItemsView:  # type: ignore[override]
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
    A hook for `Optimizer.state_dict`, which makes `torch.distributed.checkpoint` raise if it tries to save the result.

    That library may be the caller of `state_dict`, which raises at once, or may be given the result later.
    """
    (state := _ReplicaState(state_dict["state"])).items()
    return {**state_dict, "state": state}
