"""
PowerSGD (Vogels et al., 2019): one step of power iteration gives two thin factors of the average gradient, and what
they miss is added to the next step. Buckets keep their inputs until every factor is known to be finite.
"""

import logging
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ...averaging.base import Averager, Context, GradientSync
from ...averaging.bucket import Bucket, Layout, ParameterSpec
from ...averaging.hook_state import HookState
from ...codecs.cast import EXACT
from ...codecs.transfer import to_device
from ...collectives.segment import Segment
from ...collectives.selection import make_collective
from ...config.schema import SavedValues
from ...runtime.batched import copy_each, peaks, zero_each
from ...runtime.executor import Job
from ...runtime.optimizers import listen_to_steps
from .gradient_use import GradientUse, Habit
from .low_rank import next_start, orthonormalize_each
from .matrices import Batch, Matrix, MatrixKey, batches_of, stack
from .packed import PackedAverage
from .residuals import Residuals
from .seeding import generator_for
from .used_parameters import UsedParameters


logger = logging.getLogger(__name__)

_WIRES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class _Chunk(NamedTuple):
    """Neighbouring parameters of a bucket, and the matrices that cover them."""

    specs: tuple[ParameterSpec, ...]
    gradient: Tensor
    residual: Tensor | None
    matrices: list[Matrix]

    def split(self, flat: Tensor) -> Sequence[Tensor]:
        return flat.split([spec.size for spec in self.specs])


def _are_nonzero(gradients: list[Tensor]) -> Tensor:
    if not gradients[0].is_cpu:
        return peaks(gradients).ne(0)
    # A CPU can branch for free, and the first values nearly always settle the matter.
    return torch.tensor([bool(each[:64].any() or peaks([each])) for each in gradients], device="cpu")


class PowerSGDAverager(Averager):
    """Sends two factors of each matrix that they shrink enough, and the other gradients as they are."""

    # At full rank. At a lower one, what is missed is sent later.
    average_error_bound = 1e-3
    defers_results = True
    has_state = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._options = context.options
        self._wire = _WIRES.get(context.wrapper)
        self._exact = make_collective(self.transport, EXACT, self.stats.timing, self._options["within_node"])
        self._packed = PackedAverage(self.transport, self._options["within_node"])
        self._residuals = Residuals(context) if self._options["use_error_feedback"] else None
        self._use = GradientUse(context.specs.values(), self._residuals.settle) if self._residuals else None
        if self._use is not None:
            listen_to_steps(self._use)
        self._used = UsedParameters(context.specs.values() if context.skips_unused else ())
        # By layout, the parameters that this rank's backward did not reach.
        self._unused: dict[Layout, Collection[ParameterSpec]] = {}
        # Whether the last `finish` changed the state.
        self._has_committed = False
        self._steps = 0
        self._starts: dict[MatrixKey, Tensor] = {}
        self._randoms: dict[tuple[MatrixKey, ...], Tensor] = {}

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

    def before_sending(self, bucket: Bucket, sync: GradientSync) -> None:
        if bucket.is_first and self._use is not None:
            self._use.before_backward()
        self._unused[bucket.layout] = self._used.unused_in(bucket.layout)
        if bucket.is_last:
            self._used.reset()
            if self._use is not None and not sync.joined:
                self._use.after_sync(sync.loss_scale, lambda: self._has_committed)

    def begin(self, sync: GradientSync) -> Iterable[Job]:
        self._compressing = self._steps >= self._options["start_powerSGD_iter"]
        self._joined, self._undoable = sync.joined, self._use.undoable if self._use else ()
        self._loss_scale = sync.loss_scale() if self._compressing else 1.0
        self._chunks: list[_Chunk] = []
        self._batches: list[Batch] = []
        # For each parameter of the chunks, more than zero if any rank has a gradient for it.
        self._active: list[Tensor] = []
        # Values that are finite if the results are.
        self._witnesses = [torch.zeros(1, device=self.context.device)]
        return ()

    def reduce(self, bucket: Bucket) -> Iterator[Job]:
        slices = bucket.layout.slices
        if self._compressing and self not in bucket.layout.plans:
            bucket.layout.plans[self] = list(self._cover(list(slices)))
        chunks = [self._open(bucket, *chunk) for chunk in bucket.layout.plans[self]] if self._compressing else []
        compressed = {spec for chunk in chunks for spec in chunk.specs}
        # With no wrapper, a warm-up bucket is averaged where it lies.
        narrowed = self._wire is not None and bucket.buffer.element_size() > 2
        exact = [spec for spec in slices if spec.exact or not (chunks or narrowed)]
        uncompressed = [
            bucket.buffer[where] for spec, where in slices.items() if spec not in compressed and not spec.exact
        ]
        if exact:
            segments = tuple(Segment(slices[spec].start, (spec.size,), exact=True) for spec in exact)
            *earlier, last = self._exact.all_reduce(bucket.buffer, segments)
            yield from earlier
            yield self._checked(last, [bucket.buffer[segment.indices] for segment in segments])
        if chunks:
            yield self._factorize(chunks, uncompressed, self._unused[bucket.layout])
        elif narrowed and uncompressed:
            yield self._average(uncompressed)

    def _open(self, bucket: Bucket, specs: tuple[ParameterSpec, ...], keys: list[MatrixKey]) -> _Chunk:
        """Views of the gradients and residuals of `specs`, as the matrices `keys`."""
        gradient = bucket.buffer[bucket.layout.slices[specs[0]].start : bucket.layout.slices[specs[-1]].stop]
        residual = self._residuals.of(specs, gradient) if self._residuals else None
        # A joined rank sends zeros and leaves its residual alone.
        residual = None if self._joined else residual
        matrices, start = [], 0
        for key in keys:
            where, shape = slice(start, start + key[1] * key[2]), key[1:]
            own = None if residual is None else residual[where].view(shape)
            matrices.append(Matrix(key, gradient[where].view(shape), own))
            start = where.stop
        return _Chunk(specs, gradient, residual, matrices)

    def _average(self, tensors: list[Tensor]) -> Job:
        return self._checked(self._packed.average(tensors, self._wire or tensors[0].dtype), tensors)

    def _checked(self, job: Job, results: list[Tensor]) -> Job:
        """Runs `job`, and notes whether `results` are finite."""
        yield from job
        self._witnesses.append(peaks(results))

    def reduce_exactly(self, buffer: Tensor) -> Job:
        yield from super().reduce_exactly(buffer)
        values = buffer.coalesce().values() if buffer.is_sparse else buffer
        self._witnesses.append(torch.where(values.isfinite().all(), 0.0, torch.nan).view(1))

    def _draw(self, batch: Batch, *step: int) -> Tensor:
        _, rows, columns = batch.keys[0]
        generators = (generator_for(self._options["random_seed"], *key, *step) for key in batch.keys)
        shape = self._rank(rows, columns), columns
        random = stack([torch.randn(shape, generator=each, dtype=torch.float32, device="cpu") for each in generators])
        return to_device(random, batch.device).to(batch.dtype)

    def _start(self, batch: Batch) -> Tensor:
        """The right factors that the iteration starts from."""
        if not self._options["warm_start"]:
            batch.random = self._draw(batch, self._steps)
            return batch.random
        if batch.keys not in self._randoms:
            self._randoms[batch.keys] = self._draw(batch)
        batch.random, starts = self._randoms[batch.keys], []
        for key, random in zip(batch.keys, batch.unstack(batch.random)):
            start = self._starts.get(key, random).to(random)
            fits = len(start) == len(random)
            starts.append(start if fits else torch.cat([start, random[len(start) :]])[: len(random)])
        return stack(starts)

    def _factorize(self, chunks: list[_Chunk], uncompressed: list[Tensor], unused: Collection[ParameterSpec]) -> Job:
        """One step of power iteration. The `uncompressed` tensors travel with the first factor."""
        batches = batches_of([matrix for chunk in chunks for matrix in chunk.matrices], self._loss_scale)
        with self.stats.timing("encode"):
            active = _are_nonzero([piece for chunk in chunks for piece in chunk.split(chunk.gradient)])
            if unused:
                used = [spec not in unused for chunk in chunks for spec in chunk.specs]
                active &= to_device(torch.tensor(used, device="cpu"), active.device)
            self._chunks += chunks
            self._batches += batches
            self._active.append(active := active.to(batches[0].dtype))
            for batch in batches:
                batch.find_left(self._start(batch))
        yield from self._average(
            [left for batch in batches for left in batch.unstack(batch.left)] + [active] + uncompressed
        )
        with self.stats.timing("encode"):
            epsilon, alike = self._options["orthogonalization_epsilon"], self._options["batch_tensors_with_same_shape"]
            for batch, left in zip(batches, orthonormalize_each([batch.left for batch in batches], epsilon, alike)):
                batch.find_right(left)
        yield from self._average([right for batch in batches for right in batch.unstack(batch.right)])

    def finish(self) -> None:
        all_finite = torch.cat([values.to(self.context.device) for values in self._witnesses]).isfinite().all()
        # The step's one read from the device.
        flags = [flags.to(self.context.device, torch.float32).view(-1) for flags in (all_finite, *self._active)]
        finite, *active = torch.cat(flags).ne(0).tolist()
        specs = (spec for chunk in self._chunks for spec in chunk.specs)
        idle = {spec for spec, is_active in zip(specs, active) if not is_active}
        updating = self._residuals.updating(self._undoable if finite else ()) if self._residuals else nullcontext()
        with self.stats.timing("decode"), updating:
            self._write(idle, commit=finite)
        self._has_committed = finite
        self._steps += finite
        if finite and self._chunks:
            self._log_compression()
        self._chunks, self._batches, self._active, self._unused = [], [], [], {}

    def _write(self, idle: set[ParameterSpec], commit: bool) -> None:
        """Replaces the gradients with their approximations, and moves the differences into the residuals."""
        zeros, residuals, skipped = [], [], set[MatrixKey]()
        for chunk in (chunk for chunk in self._chunks if not idle.isdisjoint(chunk.specs)):
            zeros += [piece for spec, piece in zip(chunk.specs, chunk.split(chunk.gradient)) if spec in idle]
            if idle.issuperset(chunk.specs):
                skipped.update(matrix.key for matrix in chunk.matrices)
            elif chunk.residual is not None:
                residuals += [piece for spec, piece in zip(chunk.specs, chunk.split(chunk.residual)) if spec in idle]
        kept = [piece.clone() for piece in residuals]
        for batch in (batch.without(skipped) for batch in self._batches if not skipped.issuperset(batch.keys)):
            if commit:
                batch.keep_what_is_missed()
            if commit and self._options["warm_start"]:
                self._starts.update(zip(batch.keys, batch.unstack(next_start(batch.right, batch.random))))
            batch.write_gradients()
        copy_each(residuals, kept)
        zero_each(zeros)

    def _log_compression(self) -> None:
        if self._steps % max(self._options["compression_stats_logging_frequency"], 1) == 0:
            before = sum(chunk.gradient.numel() for chunk in self._chunks)
            after = sum(batch.left.numel() + batch.right.numel() for batch in self._batches)
            logger.info("PowerSGD step %d: %d matrix elements sent as %d.", self._steps, before, after)

    def reorder(self, spec: ParameterSpec, before: tuple[int, ...]) -> None:
        if self._residuals:
            self._residuals.reorder(spec, before)

    def expect_saves(self, count: int) -> None:
        if self._residuals:
            self._residuals.expect_saves(count)

    def save(self, parameters: list[Tensor]) -> SavedValues:
        specs = [self.context.specs[parameter] for parameter in parameters]
        shares, habits = self._use.for_checkpoint() if self._use else ({}, {})
        starts = {spec.parameter: self._starts.get(self._key(spec)) for spec in specs}
        return {
            "steps": self._steps,
            "residuals": self._residuals.means({s: shares.get(s, 1.0) for s in specs}) if self._residuals else {},
            "factors": {p: start.to("cpu", copy=True) for p, start in starts.items() if start is not None},
            "habits": {spec.parameter: list(habits[spec]) for spec in specs if spec in habits},
        }

    def load(self, state: HookState, parameters: list[Tensor]) -> list[str]:
        specs, notes = {self.context.specs[parameter] for parameter in parameters}, set()
        self._steps = state.values["steps"]
        if self._residuals and self._use:
            self._use.load({parameter: Habit(*habit) for parameter, habit in state.values["habits"].items()}, specs)
            self._residuals.load(state.values["residuals"], specs)
        elif state.values["residuals"]:
            notes.add("the residual is dropped, as `use_error_feedback` is off")
        indices = {spec.index for spec in specs}
        self._starts = {key: start for key, start in self._starts.items() if key[0] not in indices}
        for spec in specs:
            _, rows, columns = key = self._key(spec)
            if (factor := state.values["factors"].get(spec.parameter)) is not None and factor.shape[1] == columns:
                self._starts[key] = factor.to("cpu", copy=True)
                if len(factor) != self._rank(rows, columns):
                    notes.add("the PowerSGD rank has changed, so the residual is kept and the factors are resized")
        return sorted(notes)

    def close(self) -> None:
        for part in (self._residuals, self._used, self._use):
            if part is not None:
                part.close()


class BatchedPowerSGDAverager(PowerSGDAverager):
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

    def save(self, parameters: list[Tensor]) -> SavedValues:
        return {**super().save(parameters), "factors": {}}
