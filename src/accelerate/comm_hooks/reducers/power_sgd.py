"""
PowerSGD (Vogels et al., 2019): one step of power iteration gives two thin factors of the average gradient, and what
they miss is added to the next step. Buckets keep their inputs until every factor is known to be finite.
"""

import logging
import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from ..codecs.low_rank import next_start, orthonormalize_each
from ..codecs.seeding import generator_for
from ..executor import Job
from ..hook_state import HookState
from ..layout import Bucket, Slot, Span
from .base import Context, Exchange, Reducer
from .cast import average_spans
from .narrow import average_all, peak
from .residuals import Residuals


logger = logging.getLogger(__name__)

_WIRES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# The index of a matrix's first slot, and its rows and columns.
MatrixKey = tuple[int, int, int]


@dataclass
class _Matrix:
    key: MatrixKey
    gradient: Tensor
    residual: Tensor | None
    left: Tensor = field(init=False)
    right: Tensor = field(init=False)
    own_right: Tensor = field(init=False)


@dataclass
class _Run:
    """Neighbouring slots, and the matrices that cover them."""

    slots: tuple[Slot, ...]
    gradient: Tensor
    residual: Tensor | None
    matrices: list[_Matrix]
    # For each slot, more than zero if any rank has a gradient for it.
    active: Tensor = field(init=False)


def _is_nonzero(gradient: Tensor) -> Tensor:
    # A CPU can branch for free, and its first values nearly always settle the matter.
    if gradient.is_cpu and (early := gradient[:64].any()):
        return early
    return peak(gradient).ne(0)


class PowerSGDReducer(Reducer):
    scatters = False
    defers_results = True
    tracks_unused = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._options = context.options
        self._wire = _WIRES.get(context.wrapper)
        self._residuals = Residuals(context) if self._options["use_error_feedback"] else None
        self._steps = 0
        self._starts: dict[MatrixKey, Tensor] = {}
        self._randoms: dict[MatrixKey, Tensor] = {}

    def _rank(self, rows: int, columns: int) -> int:
        return min(self._options["matrix_approximation_rank"], rows, columns)

    def _key(self, slot: Slot) -> MatrixKey:
        rows = slot.parameter.shape[slot.order[0]] if slot.order else 1
        return slot.index, rows, slot.size // max(rows, 1)

    def _cover(self, slots: list[Slot]) -> Iterator[tuple[tuple[Slot, ...], list[MatrixKey]]]:
        """The runs of `slots` to compress, each with its matrices."""
        for slot in slots:
            _, rows, columns = key = self._key(slot)
            factors = (rows + columns) * self._rank(rows, columns)
            if not slot.exact and factors * self._options["min_compression_rate"] < slot.size:
                yield (slot,), [key]

    def begin(self, exchange: Exchange) -> Iterable[Job]:
        self._compressing = self._steps >= self._options["start_powerSGD_iter"]
        self._joined = exchange.joined
        self._loss_scale = exchange.loss_scale() if self._compressing else 1.0
        self._runs: list[_Run] = []
        self.finite = []
        return ()

    def reduce(self, bucket: Bucket) -> Iterator[Job]:
        spans = bucket.layout.spans
        if self._compressing and self not in bucket.layout.plans:
            bucket.layout.plans[self] = list(self._cover(list(spans)))
        runs = [self._open(bucket, *run) for run in bucket.layout.plans[self]] if self._compressing else []
        compressed = {slot for run in runs for slot in run.slots}
        # With no wrapper, a warm-up bucket is averaged where it lies.
        narrowed = self._wire is not None and bucket.buffer.element_size() > 2
        exact = [slot for slot in spans if slot.exact or not (runs or narrowed)]
        riders = [span.of(bucket.buffer) for slot, span in spans.items() if slot not in compressed and not slot.exact]
        if exact:
            yield self._average_exactly(bucket.buffer, [spans[slot] for slot in exact])
        if runs:
            self._runs += runs
            yield self._factorize(runs, riders, bucket.unused)
        elif narrowed and riders:
            yield self._average(riders)

    def _open(self, bucket: Bucket, slots: tuple[Slot, ...], keys: list[MatrixKey]) -> _Run:
        gradient = bucket.buffer[bucket.layout.spans[slots[0]].start : bucket.layout.spans[slots[-1]].stop]
        residual = self._residuals.of(slots, gradient) if self._residuals else None
        # A joined rank sends zeros and leaves its residual alone.
        residual = None if self._joined else residual
        matrices, start = [], 0
        for key in keys:
            span, shape = Span(start, start + key[1] * key[2]), key[1:]
            own = None if residual is None else span.of(residual).view(shape)
            matrices.append(_Matrix(key, span.of(gradient).view(shape), own))
            start = span.stop
        return _Run(slots, gradient, residual, matrices)

    def _average_exactly(self, buffer: Tensor, spans: list[Span]) -> Job:
        yield from average_spans(self.link, self.stats, buffer, spans, buffer.dtype)
        self._check([span.of(buffer) for span in spans])

    def _average(self, tensors: list[Tensor]) -> Job:
        yield from average_all(self.link, tensors, self._wire or tensors[0].dtype)
        self._check(tensors)

    def _check(self, results: list[Tensor]) -> None:
        assert self.finite is not None
        self.finite.append(torch.stack([peak(result) for result in results]).isfinite().all())

    def _draw(self, matrix: _Matrix, *step: int) -> Tensor:
        shape = self._rank(*matrix.key[1:]), matrix.key[2]
        generator = generator_for(self._options["random_seed"], *matrix.key, *step)
        random = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return random.to(matrix.gradient.device, torch.promote_types(matrix.gradient.dtype, torch.float32))

    def _start(self, matrix: _Matrix) -> Tensor:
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

    def _factorize(self, runs: list[_Run], riders: list[Tensor], unused: Collection[Slot]) -> Job:
        matrices = [matrix for run in runs for matrix in run.matrices]
        with self.stats.timing("encode"):
            for run in runs:
                pieces = zip(run.slots, run.gradient.split([slot.size for slot in run.slots]))
                flags = torch.stack([_is_nonzero(piece) & (slot not in unused) for slot, piece in pieces])
                for matrix in run.matrices:
                    left = self._corrected(matrix, first=True) @ self._start(matrix).T
                    matrix.left = left.div_(self._loss_scale).T
                run.active = flags.to(left.dtype)
        yield from self._average([matrix.left for matrix in matrices] + [run.active for run in runs] + riders)
        with self.stats.timing("encode"):
            epsilon, batch = self._options["orthogonalization_epsilon"], self._options["batch_tensors_with_same_shape"]
            for matrix, left in zip(matrices, orthonormalize_each([m.left for m in matrices], epsilon, batch)):
                matrix.left = left
                matrix.own_right = (left @ self._corrected(matrix)).div_(self._loss_scale)
                matrix.right = matrix.own_right.clone()
        yield from self._average([matrix.right for matrix in matrices])

    def finish(self) -> None:
        finite = bool(self.all_finite())
        # One read from the device for all of them.
        flags = [run.active.to(self.context.device, torch.float32) for run in self._runs]
        active = iter(torch.cat(flags).tolist() if flags else ())
        with self.stats.timing("decode"), self._residuals.updating() if self._residuals else nullcontext():
            for run in self._runs:
                idle = [index for index in range(len(run.slots)) if next(active) == 0]
                self._write(run, idle, commit=finite)
        self._steps += finite
        if finite and self._runs:
            self._log_compression()
        self._runs = []

    def _write(self, run: _Run, idle: list[int], commit: bool) -> None:
        """Replaces the gradient with its approximation, and moves the difference into the residual."""
        sizes = [slot.size for slot in run.slots]
        if len(idle) < len(sizes):
            residuals = run.residual.split(sizes) if idle and run.residual is not None else ()
            kept = [(piece, piece.clone()) for index, piece in enumerate(residuals) if index in idle]
            for matrix in run.matrices:
                self._write_matrix(matrix, commit)
            for piece, saved in kept:
                piece.copy_(saved)
        for index in idle:
            run.gradient.split(sizes)[index].zero_()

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
            matrices = [matrix for run in self._runs for matrix in run.matrices]
            before = sum(matrix.gradient.numel() for matrix in matrices)
            after = sum(matrix.left.numel() + matrix.right.numel() for matrix in matrices)
            logger.info("PowerSGD step %d: %d matrix elements sent as %d.", self._steps, before, after)

    def save(self, state: HookState, slots: Collection[Slot]) -> None:
        state.steps = self._steps
        state.residuals = self._residuals.means(slots) if self._residuals else {}
        keys = {slot.parameter: self._key(slot) for slot in slots}
        state.factors = {p: self._starts[key].to("cpu", copy=True) for p, key in keys.items() if key in self._starts}

    def load(self, state: HookState, slots: Collection[Slot]) -> list[str]:
        notes = set()
        self._steps = state.steps
        if self._residuals:
            self._residuals.load(state.residuals, slots)
        elif state.residuals:
            notes.add("the residual is dropped, as `use_error_feedback` is off")
        indices = {slot.index for slot in slots}
        self._starts = {key: start for key, start in self._starts.items() if key[0] not in indices}
        for slot in slots:
            _, rows, columns = key = self._key(slot)
            if (factor := state.factors.get(slot.parameter)) is not None and factor.shape[1] == columns:
                self._starts[key] = factor.to("cpu", copy=True)
                if len(factor) != self._rank(rows, columns):
                    notes.add("the PowerSGD rank has changed, so the residual is kept and the factors are resized")
        return sorted(notes)

    def close(self) -> None:
        if self._residuals:
            self._residuals.close()


class BatchedPowerSGDReducer(PowerSGDReducer):
    """Folds each bucket into a square. Factors then depend on the bucket layout, so checkpoints leave them out."""

    def _cover(self, slots: list[Slot]) -> Iterator[tuple[tuple[Slot, ...], list[MatrixKey]]]:
        for exact, neighbours in groupby(slots, key=lambda slot: slot.exact):
            run = tuple(neighbours)
            size = sum(slot.size for slot in run)
            columns = math.isqrt(size - 1) + 1
            # What does not fill a row is a matrix of one row, which its factors hold exactly.
            shapes = [(size // columns, columns), (1, size % columns)]
            if not exact:
                yield run, [(run[0].index, *shape) for shape in shapes if shape[1]]

    def save(self, state: HookState, slots: Collection[Slot]) -> None:
        super().save(state, slots)
        state.factors = {}
