"""
Stores PowerSGD's *residuals*: the part of each gradient that has not been sent yet, and is added to the next step.

Each rank has its own residuals. Only their mean over the ranks affects training, so a checkpoint holds that mean and
can be resumed on any number of ranks.
"""

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from ...averaging.base import Context
from ...averaging.bucket import ParameterSpec
from ...collectives.memory_order import flatten, reorder, unflatten
from ...runtime.state_server import StateServer, StateUnavailable


class _ResidualSet:
    """
    Holds this rank's residuals (the parts of earlier gradients that PowerSGD has not sent yet). Loading a checkpoint
    replaces the whole object.

    Attributes:
        now: Each parameter's current residual.
        earlier: For parameters whose gradients are often discarded, a copy of the residual from before the gradients
            that the training loop has not yet used or discarded.
        discounted: The parameters to whose residual `discount` has been applied since the ranks last averaged
            gradients.
    """

    def __init__(self) -> None:
        self.now: dict[ParameterSpec, Tensor] = {}
        self.earlier: dict[ParameterSpec, Tensor] = {}
        self.discounted: set[ParameterSpec] = set()

    def discount(self, spec: ParameterSpec, share: float, residual: Tensor) -> Tensor:
        """
        Removes a discarded gradient's part from `residual`, in place, and returns `residual`.

        `residual` is the residual (the part of earlier gradients that PowerSGD has not sent yet) of the parameter
        `spec`. A gradient is discarded if the training loop clears it without an optimizer step. `earlier[spec]` is a
        copy of the residual from before that gradient.

        The result is `share * residual + (1 - share) * earlier[spec]`, where a missing `earlier[spec]` counts as zero.
        So a `share` of 1 changes nothing, and a `share` of 0 restores the copy, or zeroes the residual if there is no
        copy. Does nothing if `spec` is already in `discounted`, the set of parameters that have had this correction.
        """
        if share == 1 or spec in self.discounted:
            return residual
        residual.mul_(share)
        if spec in self.earlier:
            residual.add_(self.earlier[spec].to(residual.device), alpha=1 - share)
        return residual

    def host_copies(self, wanted: Sequence[Sequence]) -> dict[int, Tensor]:
        """
        Returns CPU copies of some of this rank's residuals, by parameter index, for a rank that saves a checkpoint.

        A residual is the part of earlier gradients that PowerSGD has not sent yet. `wanted` holds pairs of a
        parameter's index and a *share*: 1 to copy the residual as it is, or 0 to remove from the copy a gradient that
        the training loop discarded. Parameters without a residual are left out. The saving rank sends the shares,
        because this rank may be slower and not know yet which gradients the loop has discarded. Requests from other
        ranks call this method on a background thread.
        """
        shares, held = {index: share for index, share in wanted}, list(self.now.items())
        return {
            spec.index: self.discount(spec, shares[spec.index], flat.to("cpu", copy=True))
            for spec, flat in held
            if spec.index in shares
        }


class Residuals:
    """
    Holds, for each parameter, the part of this rank's gradients that PowerSGD has not sent yet.

    A residual is a flat tensor in the parameter's memory order, of float32 or a wider type. It is stored divided by a
    *unit*, a number near the gradient's mean magnitude (see `units.py`). A `StateServer` thread hands the residuals to
    other ranks on request, so that one rank can save a checkpoint by itself.
    """

    def __init__(self, context: Context) -> None:
        self._held = _ResidualSet()
        # For each parameter: the parameters whose residuals share one tensor with it, and that tensor.
        self._chunks: dict[ParameterSpec, tuple[tuple[ParameterSpec, ...], Tensor]] = {}
        # The parameters whose residual has not changed since it was loaded, and so already is the mean over ranks.
        self._loaded: set[ParameterSpec] = set()
        self._server = StateServer(context.group, context.device, "PowerSGD's residual")
        self._server.publish(self._held.host_copies)

    def for_chunk(self, specs: tuple[ParameterSpec, ...], like: Tensor) -> Tensor:
        """
        Returns one flat tensor that holds the residuals of the parameters `specs` end to end.

        A residual is the part of earlier gradients that PowerSGD has not sent yet. Writing to the tensor changes the
        residuals. The tensor is allocated on the device of `like` at the first call, and again if the parameters are
        grouped differently, as after DDP rebuilds its buckets. Existing residuals are copied in, and new residuals are
        zero.
        """
        found, now = self._chunks.get(specs[0]), self._held.now
        if found is None or found[0] != specs or any(self._chunks.get(spec) is not found for spec in specs):
            sizes = [spec.size for spec in specs]
            found = specs, like.new_zeros(sum(sizes), dtype=torch.promote_types(like.dtype, torch.float32))
            for spec, piece in zip(specs, found[1].split(sizes)):
                now[spec] = piece.copy_(now[spec]) if spec in now else piece
                self._chunks[spec] = found
        return found[1]

    def settle(self, shares: Mapping[ParameterSpec, float]) -> None:
        """
        Corrects the residuals (the parts of earlier gradients that PowerSGD has not sent yet) for gradients that the
        training loop cleared without an optimizer step.

        `shares` holds 1.0 for a parameter whose last gradient was used, and 0.0 if that gradient was discarded. For
        0.0, the residual is restored from a copy made before that gradient, or zeroed if there is no copy. The copies
        of all parameters in `shares` are then freed.
        """
        held = self._held
        with self._server.amending():
            for spec, share in shares.items():
                if spec in held.now:
                    held.discount(spec, share, held.now[spec])
                    held.discounted.add(spec)
                held.earlier.pop(spec, None)

    @contextmanager
    def updating(self, undoable: Collection[ParameterSpec]) -> Iterator[None]:
        """
        Returns a context manager inside which the caller overwrites this rank's residuals (the parts of earlier
        gradients that PowerSGD has not sent yet).

        Every rank enters it once at the end of each backward pass that averages gradients. If another rank asks for
        the residuals to save a checkpoint, the answer waits until the context ends. On entry, the residuals of the
        parameters `undoable` are copied, unless a copy exists already, so that `settle` can restore them if the
        training loop discards this gradient.
        """
        held = self._held
        with self._server.changing():
            for spec in undoable:
                if spec in held.now and spec not in held.earlier:
                    held.earlier[spec] = held.now[spec].clone()
            yield
            held.discounted.clear()
            self._loaded.clear()
            self._server.publish(held.host_copies)

    def rescale(self, spec: ParameterSpec, factor: float) -> None:
        """
        Multiplies the stored residual (the part of earlier gradients that PowerSGD has not sent yet) of the parameter
        `spec` by `factor`, in place.
        """
        with self._server.amending():
            self._held.now[spec].mul_(factor)

    def reorder(self, spec: ParameterSpec, before: tuple[int, ...]) -> None:
        """
        Rearranges PowerSGD's stored error for the parameter `spec` after its memory format has changed.

        That error (the residual) is a flat tensor in the parameter's memory order, which a change to `channels_last`
        alters. Does nothing if the parameter has no residual. `before` is the old order of the dimensions in memory,
        and `spec.order` is the new order.
        """
        with self._server.amending():
            for flat in (each[spec] for each in (self._held.now, self._held.earlier) if spec in each):
                reorder(flat, spec.parameter.shape, before, spec.order)

    def expect_saves(self, count: int) -> None:
        """
        Notes that `count` other ranks are about to ask for this rank's residuals, in order to save a checkpoint.

        A residual is the part of earlier gradients that PowerSGD has not sent yet. This rank then waits for those
        requests before it exits, even if its script fails. It expects no requests if it has no residuals, or only
        residuals that are unchanged since they were loaded.
        """
        # If this rank cannot serve its residuals, the save goes on without them, so that is no reason to raise.
        with suppress(StateUnavailable):
            self._server.expect_requests(count if self._held.now.keys() - self._loaded else 0)

    def means(self, shares: Mapping[ParameterSpec, float]) -> dict[Tensor, Tensor]:
        """
        Returns each parameter's residual averaged over all ranks, on the CPU and in the parameter's shape.

        A residual is the part of earlier gradients that PowerSGD has not sent yet. Parameters without a residual are
        left out. One rank may call this by itself. The call blocks while it fetches the other ranks' residuals from
        their background threads, unless all residuals are unchanged since they were loaded. If a rank cannot answer,
        the call warns and counts that rank's residual as zero. The results are as stored, so the caller must multiply
        each by its scale factor from `Units`.

        Args:
            shares: The parameters to save. Each has 1.0 if the training loop used its last gradient, and 0.0 if that
                gradient was discarded and must be removed from the result.
        """
        held = {spec.index: spec for spec in shares if spec in self._held.now}
        means = self._held.host_copies([(index, 1) for index, spec in held.items() if spec in self._loaded])
        differing = [(index, shares[spec]) for index, spec in held.items() if index not in means]
        try:
            with self._server.reading():
                for _, part in self._server.collect(differing) if differing else ():
                    for index, residual in part.items():
                        share = residual.div_(self._server.size)
                        means[index] = means[index].add_(share) if index in means else share
        except StateUnavailable as error:
            warnings.warn(f"Saving without part of the communication hook's residual. {error}", stacklevel=2)
        return {
            spec.parameter: unflatten(means[index], spec.parameter.shape, spec.order)
            for index, spec in held.items()
            if index in means
        }

    def load(self, means: dict[Tensor, Tensor], specs: Collection[ParameterSpec]) -> None:
        """
        Replaces the residuals (the parts of earlier gradients that PowerSGD has not sent yet) of the parameters
        `specs` with those from a checkpoint.

        `means` maps a parameter to its saved residual, which is the mean over the ranks. A parameter that `means`
        lacks starts at zero.
        """
        # The old object must stay unchanged, because a slower rank that is still saving may ask for its residuals.
        before, self._held = self._held, _ResidualSet()
        self._held.now = {spec: residual for spec, residual in before.now.items() if spec not in specs}
        self._held.earlier = {spec: residual for spec, residual in before.earlier.items() if spec not in specs}
        self._held.discounted = set(before.discounted)
        self._chunks = {}
        self._loaded.update(specs)
        for spec in specs:
            if spec.parameter in means:
                self._held.now[spec] = flatten(means[spec.parameter], spec.order).to("cpu", copy=True)

    def close(self) -> None:
        """
        Announces that this rank will ask no other rank for PowerSGD's stored errors (residuals) any more.

        Each rank has a background thread that answers such requests for checkpoints. The thread ends once all ranks
        have made this announcement.
        """
        self._server.release()
