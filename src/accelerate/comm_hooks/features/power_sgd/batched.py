"""PowerSGD on whole buckets, as torch's batched hook runs it."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import groupby, zip_longest

import torch
from torch import Tensor

from ...averaging.base import GradientSync
from ...averaging.bucket import ParameterSpec
from ...collectives.memory_order import unflatten
from ...config.schema import SavedValues
from ...runtime.executor import Job
from .averager import Chunk, PowerSGDAverager
from .matrices import MatrixKey


def _rows(spec: ParameterSpec, flat: Tensor) -> Tensor:
    return unflatten(flat, spec.parameter.shape, spec.order)


class BatchedPowerSGDAverager(PowerSGDAverager):
    """Folds each bucket into a square. Factors then depend on the bucket layout, so checkpoints leave them out."""

    def _cover(self, specs: list[ParameterSpec]) -> Iterator[tuple[tuple[ParameterSpec, ...], list[MatrixKey]]]:
        for is_factorable, neighbours in groupby(specs, key=self._is_factorable):
            chunk = tuple(neighbours)
            size = sum(spec.size for spec in chunk)
            columns = math.isqrt(size - 1) + 1
            # What does not fill a row is a matrix of one row, which its factors hold exactly.
            shapes = [(size // columns, columns), (1, size % columns)]
            if is_factorable:
                yield chunk, [(chunk[0].index, *shape) for shape in shapes if shape[1]]

    def begin(self, sync: GradientSync) -> Iterable[Job]:
        # For each parameter that has rows, whether any rank has a gradient for each.
        self._rows_in_use: dict[ParameterSpec, Tensor] = {}
        return super().begin(sync)

    def _factorize(self, chunks: list[Chunk], uncompressed: list[Tensor], unused: Collection[ParameterSpec]) -> Job:
        """Also finds the rows that are zero on every rank, which folding mixes with others."""
        pairs = (pair for chunk in chunks for pair in zip(chunk.specs, chunk.split(chunk.gradient)))
        if tensors := {spec: _rows(spec, flat) for spec, flat in pairs if spec.parameter.dim() > 1}:
            sizes = [torch.linalg.vector_norm(rows, 1, dim=tuple(range(1, rows.dim()))) for rows in tensors.values()]
            own = torch.cat(sizes).ne(0).to(torch.uint8)
            work, everyone = self.transport.gather_vectors(own)
            work.wait()
            self._rows_in_use.update(zip(tensors, everyone.amax(0).split([len(rows) for rows in tensors.values()])))
        yield from super()._factorize(chunks, uncompressed, unused)

    def _write(self, idle: set[ParameterSpec], units: Mapping[MatrixKey, float], commit: bool) -> None:
        """What was written to a row of zeros goes back into the residual."""
        super()._write(idle, units, commit)
        for chunk in self._chunks:
            residuals = chunk.split(chunk.residual) if commit and chunk.residual is not None else ()
            for spec, flat, residual in zip_longest(chunk.specs, chunk.split(chunk.gradient), residuals):
                in_use = self._rows_in_use.get(spec)
                # A CPU can branch for free.
                if in_use is None or spec in idle or (in_use.is_cpu and in_use.all()):
                    continue
                is_zero, rows = in_use.eq(0).view(-1, *[1] * (spec.parameter.dim() - 1)), _rows(spec, flat)
                if residual is not None:
                    _rows(spec, residual).addcmul_(rows, is_zero, value=1 / units[chunk.keys[0]])
                rows.masked_fill_(is_zero, 0)

    def save(self, parameters: list[Tensor]) -> SavedValues:
        return {**super().save(parameters), "factors": {}}
