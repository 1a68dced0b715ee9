"""What PowerSGD has left out so far: the one piece of hook state that differs between ranks."""

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from ...averaging.base import Context
from ...averaging.bucket import ParameterSpec
from ...collectives.memory_order import flatten, reorder, unflatten
from ...runtime.state_server import StateServer, StateUnavailable


class _Held:
    """
    The residuals from one load to the next.

    Attributes:
        earlier: For some, the residual before the exchanges that the loop has not yet used or thrown away.
        discounted: Those that have been discounted since the last exchange.
    """

    def __init__(self) -> None:
        self.now: dict[ParameterSpec, Tensor] = {}
        self.earlier: dict[ParameterSpec, Tensor] = {}
        self.discounted: set[ParameterSpec] = set()

    def discount(self, spec: ParameterSpec, share: float, residual: Tensor) -> Tensor:
        """Keeps `share` of what the last exchange added to `residual`, or of all of it if that is not known."""
        if share == 1 or spec in self.discounted:
            return residual
        residual.mul_(share)
        if spec in self.earlier:
            residual.add_(self.earlier[spec].to(residual.device), alpha=1 - share)
        return residual

    def host_copies(self, wanted: Sequence[Sequence]) -> dict[int, Tensor]:
        """`wanted` pairs each parameter's index with the share to keep, which a slower rank may not yet know."""
        shares, held = {index: share for index, share in wanted}, list(self.now.items())
        return {
            spec.index: self.discount(spec, shares[spec.index], flat.to("cpu", copy=True))
            for spec, flat in held
            if spec.index in shares
        }


class Residuals:
    """Holds each parameter's residual: flat, in memory order, float32 or wider, and in the averager's units."""

    def __init__(self, context: Context) -> None:
        self._held = _Held()
        # For each parameter, the chunk whose tensor its residual lies in.
        self._chunks: dict[ParameterSpec, tuple[tuple[ParameterSpec, ...], Tensor]] = {}
        # Parameters whose residual has just been loaded, and so is the mean already.
        self._loaded: set[ParameterSpec] = set()
        self._server = StateServer(context.group, context.device, "PowerSGD's residual")
        self._server.publish(self._held.host_copies)

    def of(self, specs: tuple[ParameterSpec, ...], like: Tensor) -> Tensor:
        """The residuals of `specs`, end to end in one tensor."""
        found, now = self._chunks.get(specs[0]), self._held.now
        if found is None or found[0] != specs or any(self._chunks.get(spec) is not found for spec in specs):
            sizes = [spec.size for spec in specs]
            found = specs, like.new_zeros(sum(sizes), dtype=torch.promote_types(like.dtype, torch.float32))
            for spec, piece in zip(specs, found[1].split(sizes)):
                now[spec] = piece.copy_(now[spec]) if spec in now else piece
                self._chunks[spec] = found
        return found[1]

    def settle(self, shares: Mapping[ParameterSpec, float]) -> None:
        """Keeps of each parameter's last exchanges the share that the loop used."""
        held = self._held
        with self._server.amending():
            for spec, share in shares.items():
                if spec in held.now:
                    held.discount(spec, share, held.now[spec])
                    held.discounted.add(spec)
                held.earlier.pop(spec, None)

    @contextmanager
    def updating(self, undoable: Collection[ParameterSpec]) -> Iterator[None]:
        """A block in which all ranks change their residuals. Those of `undoable` are copied first."""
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
        with self._server.amending():
            self._held.now[spec].mul_(factor)

    def reorder(self, spec: ParameterSpec, before: tuple[int, ...]) -> None:
        """Follows a parameter whose memory order was `before`."""
        with self._server.amending():
            for flat in (each[spec] for each in (self._held.now, self._held.earlier) if spec in each):
                reorder(flat, spec.parameter.shape, before, spec.order)

    def expect_saves(self, count: int) -> None:
        # A rank that cannot serve costs the save only its residual.
        with suppress(StateUnavailable):
            self._server.expect_requests(count if self._held.now.keys() - self._loaded else 0)

    def means(self, shares: Mapping[ParameterSpec, float]) -> dict[Tensor, Tensor]:
        """
        The residuals' means over ranks, for a checkpoint. Only those affect training.

        Args:
            shares: The parameters, each with the share of its last exchange that the loop used.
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
        # A new one, since a slower rank may yet ask for the one that was published.
        before, self._held = self._held, _Held()
        self._held.now = {spec: residual for spec, residual in before.now.items() if spec not in specs}
        self._held.earlier = {spec: residual for spec, residual in before.earlier.items() if spec not in specs}
        self._held.discounted = set(before.discounted)
        self._chunks = {}
        self._loaded.update(specs)
        for spec in specs:
            if spec.parameter in means:
                self._held.now[spec] = flatten(means[spec.parameter], spec.order).to("cpu", copy=True)

    def close(self) -> None:
        self._server.release()
