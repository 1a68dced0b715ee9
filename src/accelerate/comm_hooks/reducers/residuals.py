"""What PowerSGD has left out so far: the one piece of hook state that differs between ranks."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ..layout import Slot, flatten, unflatten
from ..peers import Peers
from .base import Context


class Residuals:
    """Flat, in memory order, float32 or wider, and free of the loss scale."""

    def __init__(self, context: Context) -> None:
        self._by_slot: dict[Slot, Tensor] = {}
        self._by_run: dict[tuple[Slot, ...], Tensor] = {}
        # Slots whose residual has just been loaded, and so is the mean already.
        self._loaded: set[Slot] = set()
        self._peers = Peers(context.group, context.device, "PowerSGD's residual")
        self._publish()

    def _publish(self) -> None:
        residuals = self._by_slot
        self._peers.publish(lambda wanted: _host_copies(residuals, wanted))

    def of(self, slots: tuple[Slot, ...], like: Tensor) -> Tensor:
        """The residuals of `slots`, end to end in one tensor."""
        if slots not in self._by_run:
            self._by_run = {run: flat for run, flat in self._by_run.items() if set(slots).isdisjoint(run)}
            sizes = [slot.size for slot in slots]
            flat = like.new_zeros(sum(sizes), dtype=torch.promote_types(like.dtype, torch.float32))
            for slot, piece in zip(slots, flat.split(sizes)):
                self._by_slot[slot] = piece.copy_(self._by_slot[slot]) if slot in self._by_slot else piece
            self._by_run[slots] = flat
        return self._by_run[slots]

    @contextmanager
    def updating(self) -> Iterator[None]:
        with self._peers.changing():
            yield
            self._loaded.clear()
            self._publish()

    def means(self, slots: Collection[Slot]) -> dict[Tensor, Tensor]:
        """Only the mean over ranks affects training, so it is what a checkpoint holds."""
        held = {slot.index: slot for slot in slots if slot in self._by_slot}
        means = _host_copies(self._by_slot, [index for index, slot in held.items() if slot in self._loaded])
        if differing := [index for index in held if index not in means]:
            for part in self._peers.collect(differing):
                for index, residual in part.items():
                    share = residual.div_(self._peers.size)
                    means[index] = means[index].add_(share) if index in means else share
        return {
            slot.parameter: unflatten(means[index], slot.parameter.shape, slot.order) for index, slot in held.items()
        }

    def load(self, means: dict[Tensor, Tensor], slots: Collection[Slot]) -> None:
        # A new dictionary, since a slower rank may yet ask for the one that was published.
        self._by_slot = {slot: residual for slot, residual in self._by_slot.items() if slot not in slots}
        self._by_run = {}
        self._loaded.update(slots)
        for slot in slots:
            if slot.parameter in means:
                self._by_slot[slot] = flatten(means[slot.parameter], slot.order).to("cpu", copy=True)

    def close(self) -> None:
        self._peers.release()


def _host_copies(residuals: dict[Slot, Tensor], indices: Sequence[int]) -> dict[int, Tensor]:
    wanted = set(indices)
    return {slot.index: flat.to("cpu", copy=True) for slot, flat in list(residuals.items()) if slot.index in wanted}
