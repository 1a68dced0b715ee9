"""Implements `batched_power_sgd`, which compresses a whole bucket as one matrix, as torch's batched hook does."""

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


def _unflatten(spec: ParameterSpec, flat: Tensor) -> Tensor:
    """Returns a view of `flat`, a parameter's values in memory order, that has the parameter's shape."""
    return unflatten(flat, spec.parameter.shape, spec.order)


class BatchedPowerSGDAverager(PowerSGDAverager):
    """
    Runs PowerSGD on each bucket as one nearly square matrix, instead of on each parameter's own matrix.

    That takes fewer operations, and gives a coarser approximation. A gradient that must be sent exactly or keep its
    zeros is left out, and splits the bucket into separate matrices. The factors depend on how DDP groups the
    parameters into buckets, which may change after a restart, so a checkpoint leaves the factors out.
    """

    def _plan_chunks(self, specs: list[ParameterSpec]) -> Iterator[tuple[tuple[ParameterSpec, ...], list[MatrixKey]]]:
        """
        Groups a bucket's parameters `specs` into runs of neighbors that PowerSGD may compress, and yields a pair for
        each run.

        The pair holds the run's parameters, and `(index of the first parameter, rows, columns)` for each matrix that
        covers their gradients. These are one nearly square matrix, and a matrix of one row if values are left over.
        Parameters that must be sent exactly or keep their zeros are left out. `min_compression_rate` is ignored, as in
        torch's batched hook.
        """
        for is_factorable, neighbours in groupby(specs, key=self._is_factorable):
            chunk = tuple(neighbours)
            size = sum(spec.size for spec in chunk)
            columns = math.isqrt(size - 1) + 1
            # The values left over after the last full row form a matrix of one row, which its factors hold exactly.
            shapes = [(size // columns, columns), (1, size % columns)]
            if is_factorable:
                yield chunk, [(chunk[0].index, *shape) for shape in shapes if shape[1]]

    def begin(self, sync: GradientSync) -> Iterable[Job]:
        # For each parameter of two or more dimensions: a flag for each row, set if the row is nonzero on any rank.
        self._rows_in_use: dict[ParameterSpec, Tensor] = {}
        return super().begin(sync)

    def _factorize(self, chunks: list[Chunk], uncompressed: list[Tensor], unused: Collection[ParameterSpec]) -> Job:
        """
        Returns a job (a generator of collectives) that computes PowerSGD's low-rank factors and averages them over the
        ranks.

        Each of `chunks` holds neighboring gradients that are compressed as one nearly square matrix. The tensors in
        `uncompressed` are averaged whole. `unused` holds the parameters that this rank's backward pass has not
        reached.

        The job first finds the rows that are zero on every rank, in each gradient of two or more dimensions, such as
        an embedding's unused rows. The square matrix mixes such rows with other values, so the approximation would not
        keep them zero. Finding them takes one small all-gather, for which the job waits.
        """
        pairs = (pair for chunk in chunks for pair in zip(chunk.specs, chunk.split(chunk.gradient)))
        if tensors := {spec: _unflatten(spec, flat) for spec, flat in pairs if spec.parameter.dim() > 1}:
            sizes = [torch.linalg.vector_norm(rows, 1, dim=tuple(range(1, rows.dim()))) for rows in tensors.values()]
            own = torch.cat(sizes).ne(0).to(torch.uint8)
            work, everyone = self.transport.gather_vectors(own)
            work.wait()
            self._rows_in_use.update(zip(tensors, everyone.amax(0).split([len(rows) for rows in tensors.values()])))
        yield from super()._factorize(chunks, uncompressed, unused)

    def _write_results(self, idle: set[ParameterSpec], units: Mapping[MatrixKey, float], commit: bool) -> None:
        """
        Replaces the gradients with PowerSGD's approximations, and then zeroes the rows that were zero on every rank.

        If `commit` is true and error feedback is on, what the approximation had put into those rows is added to the
        residual (the error that later steps send), so that nothing is lost. `units` holds the number by which each
        matrix's stored residual is divided. The parameters in `idle` had no nonzero gradient on any rank, and get a
        result of zero.
        """
        super()._write_results(idle, units, commit)
        for chunk in self._chunks:
            residuals = chunk.split(chunk.residual) if commit and chunk.residual is not None else ()
            for spec, flat, residual in zip_longest(chunk.specs, chunk.split(chunk.gradient), residuals):
                in_use = self._rows_in_use.get(spec)
                # `in_use.all()` is checked only on a CPU, because on a GPU the check would wait for the device.
                if in_use is None or spec in idle or (in_use.is_cpu and in_use.all()):
                    continue
                is_zero, rows = in_use.eq(0).view(-1, *[1] * (spec.parameter.dim() - 1)), _unflatten(spec, flat)
                if residual is not None:
                    _unflatten(spec, residual).addcmul_(rows, is_zero, value=1 / units[chunk.keys[0]])
                rows.masked_fill_(is_zero, 0)

    def save(self, parameters: list[Tensor]) -> SavedValues:
        return {**super().save(parameters), "factors": {}}
