"""
PowerSGD (Vogels et al., 2019): one step of power iteration gives two thin factors of the average gradient, and what
they miss is added to the next step. Buckets keep their inputs until every factor is known to be finite.
"""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ...averaging.base import Averager, Context, GradientSync
from ...averaging.bucket import Bucket, Layout, ParameterSpec
from ...averaging.hook_state import HookState
from ...codecs.cast import EXACT
from ...codecs.transfer import to_device
from ...collectives.base import Collective
from ...collectives.segment import Segment
from ...collectives.selection import leaves_it_to_backend, make_collective
from ...config.schema import SavedValues
from ...runtime.batched import copy_each, peaks, sums_of_magnitudes, zero_each
from ...runtime.executor import Job
from ..quantization.codecs import Int4Codec
from .discards import Discards
from .low_rank import next_start, orthonormalize_each
from .matrices import Batch, Matrix, MatrixKey, batches_of, stack
from .packed import PackedAverage
from .residuals import Residuals
from .seeding import generator_for
from .units import Units
from .used_parameters import UsedParameters


logger = logging.getLogger(__name__)

_WIRES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Chunk(NamedTuple):
    """Neighbouring parameters of a bucket, and the matrices that cover them."""

    specs: tuple[ParameterSpec, ...]
    gradient: Tensor
    residual: Tensor | None
    keys: list[MatrixKey]

    def split(self, flat: Tensor) -> Sequence[Tensor]:
        return flat.split([spec.size for spec in self.specs])

    def matrices(self, unit: Tensor) -> Iterator[Matrix]:
        start = 0
        for key in self.keys:
            where, shape = slice(start, start + key[1] * key[2]), key[1:]
            residual = None if self.residual is None else self.residual[where].view(shape)
            yield Matrix(key, self.gradient[where].view(shape), residual, unit)
            start = where.stop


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
        self._exact.connect()
        self.uses_backend = leaves_it_to_backend(EXACT, self._options["within_node"], self.transport.is_gloo)
        self._packed = PackedAverage(self.transport, self._options["within_node"])
        self._residuals = Residuals(context) if self._options["use_error_feedback"] else None
        self._discards = Discards(context.loop, self._residuals) if self._residuals else None
        context.policy.loses_zeros = True
        int4 = Int4Codec(self._options["random_seed"])
        self._for_masked = make_collective(self.transport, int4, self.stats.timing, self._options["within_node"])
        self._used = UsedParameters(context.specs.values() if context.skips_unused else ())
        # By layout, the parameters that this rank's backward did not reach.
        self._unused: dict[Layout, Collection[ParameterSpec]] = {}
        self._units = Units()
        self._steps = 0
        self._starts: dict[MatrixKey, Tensor] = {}
        self._randoms: dict[tuple[MatrixKey, ...], Tensor] = {}

    @property
    def stage(self) -> str:
        return f"has taken {self._steps} steps"

    def _rank(self, rows: int, columns: int) -> int:
        return min(self._options["matrix_approximation_rank"], rows, columns)

    def _key(self, spec: ParameterSpec) -> MatrixKey:
        rows = spec.parameter.shape[spec.order[0]] if spec.order else 1
        return spec.index, rows, spec.size // max(rows, 1)

    def _is_factorable(self, spec: ParameterSpec) -> bool:
        return not (spec.exact or spec.index in self.context.policy.masked)

    def _cover(self, specs: list[ParameterSpec]) -> Iterator[tuple[tuple[ParameterSpec, ...], list[MatrixKey]]]:
        """The chunks of `specs` to compress, each with its matrices."""
        for spec in specs:
            _, rows, columns = key = self._key(spec)
            factors = (rows + columns) * self._rank(rows, columns)
            if self._is_factorable(spec) and factors * self._options["min_compression_rate"] < spec.size:
                yield (spec,), [key]

    def before_sending(self, bucket: Bucket, sync: GradientSync) -> None:
        self._unused[bucket.layout] = self._used.unused_in(bucket.layout)
        if bucket.is_last:
            self._used.reset()

    def begin(self, sync: GradientSync) -> Iterable[Job]:
        self._compressing = self._steps >= self._options["start_powerSGD_iter"]
        self._joined, self._undoable = sync.joined, self._discards.undoable if self._discards else ()
        self._chunks: list[Chunk] = []
        self._batches: list[Batch] = []
        # For each bucket, its parameters' largest norms on any rank, and its chunks' units.
        self._norms: list[Tensor] = []
        self._chunk_units: list[Tensor] = []
        # Values that are finite if the results are.
        self._witnesses = [torch.zeros(1, device=self.context.device)]
        return ()

    def reduce(self, bucket: Bucket) -> Iterator[Job]:
        slices, masked = bucket.layout.slices, self.context.policy.masked if self._compressing else frozenset()
        if in_four_bits := tuple(segment for segment in bucket.layout.segments if segment.key in masked):
            yield from self._all_reduce(self._for_masked, bucket, in_four_bits)
        if (plan := (self, masked)) not in bucket.layout.plans and self._compressing:
            bucket.layout.plans[plan] = list(self._cover(list(slices)))
        chunks = [self._open(bucket, *chunk) for chunk in bucket.layout.plans[plan]] if self._compressing else []
        compressed = {spec for chunk in chunks for spec in chunk.specs}
        others = [spec for spec in slices if spec not in compressed and spec.index not in masked]
        # With no wrapper, a warm-up bucket is averaged where it lies.
        narrowed = self._wire is not None and bucket.buffer.element_size() > 2
        if exact := [spec for spec in others if spec.exact or not (chunks or narrowed)]:
            segments = tuple(Segment(slices[spec].start, (spec.size,), exact=True) for spec in exact)
            yield from self._all_reduce(self._exact, bucket, segments)
        uncompressed = [bucket.buffer[slices[spec]] for spec in others if not spec.exact]
        if chunks:
            yield self._factorize(chunks, uncompressed, self._unused[bucket.layout])
        elif narrowed and uncompressed:
            yield self._average(uncompressed)

    def _all_reduce(self, collective: Collective, bucket: Bucket, segments: tuple[Segment, ...]) -> Iterator[Job]:
        *earlier, last = collective.all_reduce(bucket.buffer, segments)
        yield from earlier
        yield self._checked(last, [bucket.buffer[segment.indices] for segment in segments])

    def _open(self, bucket: Bucket, specs: tuple[ParameterSpec, ...], keys: list[MatrixKey]) -> Chunk:
        """Views of the gradients and residuals of `specs`."""
        gradient = bucket.buffer[bucket.layout.slices[specs[0]].start : bucket.layout.slices[specs[-1]].stop]
        residual = self._residuals.of(specs, gradient) if self._residuals else None
        # A joined rank sends zeros and leaves its residual alone.
        return Chunk(specs, gradient, None if self._joined else residual, keys)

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

    def _agree_on_units(self, chunks: list[Chunk], unused: Collection[ParameterSpec]) -> Tensor:
        """The unit of each chunk's residual, from its gradient on the rank where that is largest."""
        own = sums_of_magnitudes([values for chunk in chunks for values in chunk.split(chunk.gradient)])
        if unused:
            used = [spec not in unused for chunk in chunks for spec in chunk.specs]
            own *= to_device(torch.tensor(used, device="cpu"), own.device)
        # At once: as a stage of the job, it would put off the rest until another bucket arrives.
        work, everyone = self.transport.gather_vectors(own)
        work.wait()
        own = everyone.amax(0)
        units = self._units.for_groups(groups := [chunk.specs for chunk in chunks], own)
        self._norms.append(own)
        self._chunk_units.append(units)
        if self._residuals:
            for spec, unit in self._units.fill_missing(groups, units).items():
                self._residuals.rescale(spec, self.context.loss_scale() / unit)
        return units

    def _factorize(self, chunks: list[Chunk], uncompressed: list[Tensor], unused: Collection[ParameterSpec]) -> Job:
        """One step of power iteration. The `uncompressed` tensors travel with the first factor."""
        units = self._agree_on_units(chunks, unused)
        with self.stats.timing("encode"):
            batches = batches_of([matrix for chunk, unit in zip(chunks, units) for matrix in chunk.matrices(unit)])
            self._chunks += chunks
            self._batches += batches
            for batch in batches:
                batch.find_left(self._start(batch))
        yield from self._average([left for batch in batches for left in batch.unstack(batch.left)] + uncompressed)
        with self.stats.timing("encode"):
            epsilon, alike = self._options["orthogonalization_epsilon"], self._options["batch_tensors_with_same_shape"]
            for batch, left in zip(batches, orthonormalize_each([batch.left for batch in batches], epsilon, alike)):
                batch.find_right(left)
        yield from self._average([right for batch in batches for right in batch.unstack(batch.right)])

    def finish(self) -> None:
        device = self.context.device
        all_finite = torch.cat([values.to(device) for values in self._witnesses]).isfinite().all()
        # The step's one read from the device.
        on_device = (all_finite.float(), *self._chunk_units, *self._norms)
        finite, *read = torch.cat([each.to(device).view(-1) for each in on_device]).tolist()
        units, norms = read[: len(self._chunks)], read[len(self._chunks) :]
        idle = {spec for spec, norm in zip((s for chunk in self._chunks for s in chunk.specs), norms) if norm == 0}
        updating = self._residuals.updating(self._undoable if finite else ()) if self._residuals else nullcontext()
        with self.stats.timing("decode"), updating:
            self._write(idle, {key: unit for c, unit in zip(self._chunks, units) for key in c.keys}, bool(finite))
        changed = {s: unit for c, unit in zip(self._chunks, units) for s in c.specs if finite and s not in idle}
        self._units.last.update(changed)
        if self._discards:
            self._discards.after_sync(() if self._joined else changed)
        self._steps += bool(finite)
        if finite and self._chunks:
            self._log_compression()
        self._chunks, self._batches, self._unused = [], [], {}

    def _write(self, idle: set[ParameterSpec], units: Mapping[MatrixKey, float], commit: bool) -> None:
        """Replaces the gradients with their approximations, and moves the differences into the residuals."""
        zeros, residuals, skipped = [], [], set[MatrixKey]()
        for chunk in (chunk for chunk in self._chunks if not idle.isdisjoint(chunk.specs)):
            zeros += [piece for spec, piece in zip(chunk.specs, chunk.split(chunk.gradient)) if spec in idle]
            if idle.issuperset(chunk.specs):
                skipped.update(chunk.keys)
            elif chunk.residual is not None:
                residuals += [piece for spec, piece in zip(chunk.specs, chunk.split(chunk.residual)) if spec in idle]
        kept = [piece.clone() for piece in residuals]
        for batch in (batch.without(skipped) for batch in self._batches if not skipped.issuperset(batch.keys)):
            if commit:
                batch.keep_what_is_missed(units)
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
        starts = {spec.parameter: self._starts.get(self._key(spec)) for spec in specs}
        factors = {p: start.to("cpu", copy=True) for p, start in starts.items() if start is not None}
        if not (self._residuals and self._discards):
            return {"steps": self._steps, "factors": factors}
        shares, habits = self._discards.for_checkpoint(specs)
        scale = self.context.loss_scale()
        units = {spec.parameter: self._units.last[spec] / scale for spec in specs if spec in self._units.last}
        residuals = {p: mean.mul_(units.get(p, 1)) for p, mean in self._residuals.means(shares).items()}
        return {"steps": self._steps, "factors": factors, "residuals": residuals, "units": units, "habits": habits}

    def load(self, state: HookState, parameters: list[Tensor]) -> list[str]:
        specs, notes = {self.context.specs[parameter] for parameter in parameters}, set()
        self._steps = state.values["steps"]
        if self._residuals and self._discards:
            residuals, units, scale = state.values["residuals"], state.values["units"], self.context.loss_scale()
            self._discards.load(state.values["habits"], specs)
            self._residuals.load({p: residual / units.get(p, 1) for p, residual in residuals.items()}, specs)
            self._units.load({p: unit * scale for p, unit in units.items()}, residuals, specs)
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
        for part in (self._residuals, self._used):
            if part is not None:
                part.close()
