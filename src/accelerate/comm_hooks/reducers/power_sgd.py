"""
PowerSGD (Vogels et al., 2019): one step of power iteration gives two thin factors of the average gradient, and what
they miss is added to the next step. Buckets keep their inputs until every factor is known to be finite.
"""

import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from ..codecs.cast import EXACT
from ..codecs.low_rank import next_start, orthonormalize_each
from ..codecs.seeding import generator_for
from ..collectives.packed import PackedAverage, peak
from ..collectives.segment import Segment, Span
from ..collectives.selection import make_collective
from ..runtime.executor import Job
from .base import Context, Exchange, Reducer
from .bucket import Bucket, ParameterSpec
from .hook_state import HookState
from .residuals import Residuals


logger = logging.getLogger(__name__)

_WIRES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# The index of a matrix's first parameter, and its rows and columns.
MatrixKey = tuple[int, int, int]


@dataclass
class _Matrix:
    """A gradient viewed as a matrix, and its factors during one exchange."""

    key: MatrixKey
    gradient: Tensor
    residual: Tensor | None
    left: Tensor = field(init=False)
    right: Tensor = field(init=False)
    own_right: Tensor = field(init=False)


@dataclass
class _Chunk:
    """Neighbouring parameters of a bucket, and the matrices that cover them."""

    specs: tuple[ParameterSpec, ...]
    gradient: Tensor
    residual: Tensor | None
    matrices: list[_Matrix]
    # For each parameter, more than zero if any rank has a gradient for it.
    active: Tensor = field(init=False)


def _is_nonzero(gradient: Tensor) -> Tensor:
    # A CPU can branch for free, and its first values nearly always settle the matter.
    if gradient.is_cpu and (early := gradient[:64].any()):
        return early
    return peak(gradient).ne(0)


class PowerSGDReducer(Reducer):
    """Sends two factors of each matrix that they shrink enough, and the other gradients as they are."""

    # At full rank. At a lower one, what is missed is sent later.
    average_error_bound = 1e-3
    scatters = False
    defers_results = True
    tracks_unused = True
    has_state = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._options = context.options
        self._wire = _WIRES.get(context.wrapper)
        self._exact = make_collective(self.transport, EXACT, self.stats.timing, self._options["within_node"])
        self._packed = PackedAverage(self.transport, self._options["within_node"])
        self._residuals = Residuals(context) if self._options["use_error_feedback"] else None
        self.feeds_back = self._residuals is not None
        self._steps = 0
        self._starts: dict[MatrixKey, Tensor] = {}
        self._randoms: dict[MatrixKey, Tensor] = {}

    def _rank(self, rows: int, columns: int) -> int:
        return min(self._options["matrix_approximation_rank"], rows, columns)

    def _key(self, spec: ParameterSpec) -> MatrixKey:
        rows = spec.parameter.shape[spec.order[0]] if spec.order else 1
        return spec.index, rows, spec.size // max(rows, 1)

    def _cover(self, specs: list[ParameterSpec]) -> Iterator[tuple[tuple[ParameterSpec, ...], list[MatrixKey]]]:
        """The chunks of `specs` to compress, each with its matrices."""
        for spec in specs:
            _, rows, columns = key = self._key(spec)
            factors = (rows + columns) * self._rank(rows, columns)
            if not spec.exact and factors * self._options["min_compression_rate"] < spec.size:
                yield (spec,), [key]

    def begin(self, exchange: Exchange) -> Iterable[Job]:
        self._compressing = self._steps >= self._options["start_powerSGD_iter"]
        self._joined, self._undoable = exchange.joined, exchange.undoable
        self._loss_scale = exchange.loss_scale() if self._compressing else 1.0
        self._chunks: list[_Chunk] = []
        self.finite = []
        return ()

    def reduce(self, bucket: Bucket) -> Iterator[Job]:
        spans = bucket.layout.spans
        if self._compressing and self not in bucket.layout.plans:
            bucket.layout.plans[self] = list(self._cover(list(spans)))
        chunks = [self._open(bucket, *chunk) for chunk in bucket.layout.plans[self]] if self._compressing else []
        compressed = {spec for chunk in chunks for spec in chunk.specs}
        # With no wrapper, a warm-up bucket is averaged where it lies.
        narrowed = self._wire is not None and bucket.buffer.element_size() > 2
        exact = [spec for spec in spans if spec.exact or not (chunks or narrowed)]
        riders = [span.of(bucket.buffer) for spec, span in spans.items() if spec not in compressed and not spec.exact]
        if exact:
            segments = tuple(Segment(spans[spec].start, (spec.size,), exact=True) for spec in exact)
            *earlier, last = self._exact.all_reduce(bucket.buffer, segments)
            yield from earlier
            yield self._checked(last, [segment.span.of(bucket.buffer) for segment in segments])
        if chunks:
            self._chunks += chunks
            yield self._factorize(chunks, riders, bucket.unused)
        elif narrowed and riders:
            yield self._average(riders)

    def _open(self, bucket: Bucket, specs: tuple[ParameterSpec, ...], keys: list[MatrixKey]) -> _Chunk:
        """Views of the gradients and residuals of `specs`, as the matrices `keys`."""
        gradient = bucket.buffer[bucket.layout.spans[specs[0]].start : bucket.layout.spans[specs[-1]].stop]
        residual = self._residuals.of(specs, gradient) if self._residuals else None
        # A joined rank sends zeros and leaves its residual alone.
        residual = None if self._joined else residual
        matrices, start = [], 0
        for key in keys:
            span, shape = Span(start, start + key[1] * key[2]), key[1:]
            own = None if residual is None else span.of(residual).view(shape)
            matrices.append(_Matrix(key, span.of(gradient).view(shape), own))
            start = span.stop
        return _Chunk(specs, gradient, residual, matrices)

    def _average(self, tensors: list[Tensor]) -> Job:
        return self._checked(self._packed.average(tensors, self._wire or tensors[0].dtype), tensors)

    def _checked(self, job: Job, results: list[Tensor]) -> Job:
        """Runs `job`, and notes whether `results` are finite."""
        yield from job
        assert self.finite is not None
        self.finite.append(torch.stack([peak(result) for result in results]).isfinite().all())

    def _draw(self, matrix: _Matrix, *step: int) -> Tensor:
        shape = self._rank(*matrix.key[1:]), matrix.key[2]
        generator = generator_for(self._options["random_seed"], *matrix.key, *step)
        random = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return random.to(matrix.gradient.device, torch.promote_types(matrix.gradient.dtype, torch.float32))

    def _start(self, matrix: _Matrix) -> Tensor:
        """The right factor that the iteration starts from."""
        if not self._options["warm_start"]:
            return self._draw(matrix, self._steps)
        if matrix.key not in self._randoms:
            self._randoms[matrix.key] = self._draw(matrix)
        random = self._randoms[matrix.key]
        start = self._starts.get(matrix.key, random).to(random)
        return start if len(start) == len(random) else torch.cat([start, random[len(start) :]])[: len(random)]

    def _corrected(self, matrix: _Matrix, first: bool = False) -> Tensor:
        """The gradient plus the residual. It is kept in the bucket, unless that is too narrow to hold it."""
        wide = matrix.gradient.to(torch.promote_types(matrix.gradient.dtype, torch.float32))
        if matrix.residual is not None and (first or wide is not matrix.gradient):
            wide.add_(matrix.residual, alpha=self._loss_scale)
        return wide

    def _factorize(self, chunks: list[_Chunk], riders: list[Tensor], unused: Collection[ParameterSpec]) -> Job:
        """One step of power iteration. The uncompressed `riders` travel with the first factor."""
        matrices = [matrix for chunk in chunks for matrix in chunk.matrices]
        with self.stats.timing("encode"):
            for chunk in chunks:
                pieces = zip(chunk.specs, chunk.gradient.split([spec.size for spec in chunk.specs]))
                flags = torch.stack([_is_nonzero(piece) & (spec not in unused) for spec, piece in pieces])
                for matrix in chunk.matrices:
                    left = self._corrected(matrix, first=True) @ self._start(matrix).T
                    matrix.left = left.div_(self._loss_scale).T
                chunk.active = flags.to(left.dtype)
        yield from self._average([matrix.left for matrix in matrices] + [chunk.active for chunk in chunks] + riders)
        with self.stats.timing("encode"):
            epsilon, batch = self._options["orthogonalization_epsilon"], self._options["batch_tensors_with_same_shape"]
            for matrix, left in zip(matrices, orthonormalize_each([m.left for m in matrices], epsilon, batch)):
                matrix.left = left
                matrix.own_right = (left @ self._corrected(matrix)).div_(self._loss_scale)
                matrix.right = matrix.own_right.clone()
        yield from self._average([matrix.right for matrix in matrices])

    def finish(self) -> None:
        self.has_committed = finite = bool(self.all_finite())
        # One read from the device for all of them.
        flags = [chunk.active.to(self.context.device, torch.float32) for chunk in self._chunks]
        active = iter(torch.cat(flags).tolist() if flags else ())
        updating = self._residuals.updating(self._undoable if finite else ()) if self._residuals else nullcontext()
        with self.stats.timing("decode"), updating:
            for chunk in self._chunks:
                idle = [index for index in range(len(chunk.specs)) if next(active) == 0]
                self._write(chunk, idle, commit=finite)
        self._steps += finite
        if finite and self._chunks:
            self._log_compression()
        self._chunks = []

    def _write(self, chunk: _Chunk, idle: list[int], commit: bool) -> None:
        """Replaces the gradient with its approximation, and moves the difference into the residual."""
        sizes = [spec.size for spec in chunk.specs]
        if len(idle) < len(sizes):
            residuals = chunk.residual.split(sizes) if idle and chunk.residual is not None else ()
            kept = [(piece, piece.clone()) for index, piece in enumerate(residuals) if index in idle]
            for matrix in chunk.matrices:
                self._write_matrix(matrix, commit)
            for piece, saved in kept:
                piece.copy_(saved)
        for index in idle:
            chunk.gradient.split(sizes)[index].zero_()

    def _write_matrix(self, matrix: _Matrix, commit: bool) -> None:
        scale, left = self._loss_scale, matrix.left.T
        if commit and matrix.residual is not None:
            # With this rank's own factor, the mean is as with the shared one, and the ranks do not drift apart.
            torch.addmm(self._corrected(matrix), left, matrix.own_right, beta=1 / scale, alpha=-1, out=matrix.residual)
        if commit and self._options["warm_start"]:
            self._starts[matrix.key] = next_start(matrix.right, self._randoms[matrix.key])
        if matrix.gradient.dtype == left.dtype:
            torch.mm(left, matrix.right * scale, out=matrix.gradient)
        else:
            matrix.gradient.copy_(left @ (matrix.right * scale))

    def _log_compression(self) -> None:
        if self._steps % max(self._options["compression_stats_logging_frequency"], 1) == 0:
            matrices = [matrix for chunk in self._chunks for matrix in chunk.matrices]
            before = sum(matrix.gradient.numel() for matrix in matrices)
            after = sum(matrix.left.numel() + matrix.right.numel() for matrix in matrices)
            logger.info("PowerSGD step %d: %d matrix elements sent as %d.", self._steps, before, after)

    def settle(self, shares: Mapping[ParameterSpec, float]) -> None:
        if self._residuals:
            self._residuals.settle(shares)

    def reorder(self, spec: ParameterSpec, before: tuple[int, ...]) -> None:
        if self._residuals:
            self._residuals.reorder(spec, before)

    def expect_saves(self, count: int) -> None:
        if self._residuals:
            self._residuals.expect_saves(count)

    def save(self, state: HookState, specs: Mapping[ParameterSpec, float]) -> None:
        state.steps = self._steps
        state.residuals = self._residuals.means(specs) if self._residuals else {}
        keys = {spec.parameter: self._key(spec) for spec in specs}
        state.factors = {p: self._starts[key].to("cpu", copy=True) for p, key in keys.items() if key in self._starts}

    def load(self, state: HookState, specs: Collection[ParameterSpec]) -> list[str]:
        notes = set()
        self._steps = state.steps
        if self._residuals:
            self._residuals.load(state.residuals, specs)
        elif state.residuals:
            notes.add("the residual is dropped, as `use_error_feedback` is off")
        indices = {spec.index for spec in specs}
        self._starts = {key: start for key, start in self._starts.items() if key[0] not in indices}
        for spec in specs:
            _, rows, columns = key = self._key(spec)
            if (factor := state.factors.get(spec.parameter)) is not None and factor.shape[1] == columns:
                self._starts[key] = factor.to("cpu", copy=True)
                if len(factor) != self._rank(rows, columns):
                    notes.add("the PowerSGD rank has changed, so the residual is kept and the factors are resized")
        return sorted(notes)

    def close(self) -> None:
        if self._residuals:
            self._residuals.close()


class BatchedPowerSGDReducer(PowerSGDReducer):
    """Folds each bucket into a square. Factors then depend on the bucket layout, so checkpoints leave them out."""

    def _cover(self, specs: list[ParameterSpec]) -> Iterator[tuple[tuple[ParameterSpec, ...], list[MatrixKey]]]:
        for exact, neighbours in groupby(specs, key=lambda spec: spec.exact):
            chunk = tuple(neighbours)
            size = sum(spec.size for spec in chunk)
            columns = math.isqrt(size - 1) + 1
            # What does not fill a row is a matrix of one row, which its factors hold exactly.
            shapes = [(size // columns, columns), (1, size % columns)]
            if not exact:
                yield chunk, [(chunk[0].index, *shape) for shape in shapes if shape[1]]

    def save(self, state: HookState, specs: Mapping[ParameterSpec, float]) -> None:
        super().save(state, specs)
        state.factors = {}
