"""What PowerSGD has left out so far: the one piece of hook state that differs between ranks."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ..collectives.memory_order import flatten, unflatten
from ..runtime.state_server import StateServer
from .base import Context
from .bucket import ParameterSpec


class Residuals:
    """Holds each parameter's residual: flat, in memory order, float32 or wider, and free of the loss scale."""

    def __init__(self, context: Context) -> None:
        self._by_spec: dict[ParameterSpec, Tensor] = {}
        self._by_chunk: dict[tuple[ParameterSpec, ...], Tensor] = {}
        # Parameters whose residual has just been loaded, and so is the mean already.
        self._loaded: set[ParameterSpec] = set()
        self._server = StateServer(context.group, context.device, "PowerSGD's residual")
        self._publish()

    def _publish(self) -> None:
        residuals = self._by_spec
        self._server.publish(lambda wanted: _host_copies(residuals, wanted))

    def of(self, specs: tuple[ParameterSpec, ...], like: Tensor) -> Tensor:
        """The residuals of `specs`, end to end in one tensor."""
        if specs not in self._by_chunk:
            self._by_chunk = {chunk: flat for chunk, flat in self._by_chunk.items() if set(specs).isdisjoint(chunk)}
            sizes = [spec.size for spec in specs]
            flat = like.new_zeros(sum(sizes), dtype=torch.promote_types(like.dtype, torch.float32))
            for spec, piece in zip(specs, flat.split(sizes)):
                self._by_spec[spec] = piece.copy_(self._by_spec[spec]) if spec in self._by_spec else piece
            self._by_chunk[specs] = flat
        return self._by_chunk[specs]

    @contextmanager
    def updating(self) -> Iterator[None]:
        """A block in which all ranks change their residuals."""
        with self._server.changing():
            yield
            self._loaded.clear()
            self._publish()

    def means(self, specs: Collection[ParameterSpec]) -> dict[Tensor, Tensor]:
        """The residuals' means over ranks, for a checkpoint. Only those affect training."""
        held = {spec.index: spec for spec in specs if spec in self._by_spec}
        means = _host_copies(self._by_spec, [index for index, spec in held.items() if spec in self._loaded])
        if differing := [index for index in held if index not in means]:
            for part in self._server.collect(differing):
                for index, residual in part.items():
                    share = residual.div_(self._server.size)
                    means[index] = means[index].add_(share) if index in means else share
        return {
            spec.parameter: unflatten(means[index], spec.parameter.shape, spec.order) for index, spec in held.items()
        }

    def load(self, means: dict[Tensor, Tensor], specs: Collection[ParameterSpec]) -> None:
        # A new dictionary, since a slower rank may yet ask for the one that was published.
        self._by_spec = {spec: residual for spec, residual in self._by_spec.items() if spec not in specs}
        self._by_chunk = {}
        self._loaded.update(specs)
        for spec in specs:
            if spec.parameter in means:
                self._by_spec[spec] = flatten(means[spec.parameter], spec.order).to("cpu", copy=True)

    def close(self) -> None:
        self._server.release()


def _host_copies(residuals: dict[ParameterSpec, Tensor], indices: Sequence[int]) -> dict[int, Tensor]:
    wanted = set(indices)
    return {spec.index: flat.to("cpu", copy=True) for spec, flat in list(residuals.items()) if spec.index in wanted}
