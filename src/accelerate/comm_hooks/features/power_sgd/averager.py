"""
Implements PowerSGD (Vogels et al., 2019), which sends two thin factors in place of each gradient matrix.

The first `start_powerSGD_iter` steps average the gradients without factoring them. After that, each gradient that its
factors would shrink by more than `min_compression_rate`, and that need neither be sent exactly nor keep its zeros, is
viewed as a matrix `G` and takes these steps:

1. Add the *residual* `E`, which is what earlier steps have not sent: `M = G + E`. This is called error feedback.
2. Compute the left factor `P = M @ Q`. `Q` has `matrix_approximation_rank` columns. It is the last step's right factor
   (a warm start), or random numbers that are the same on all ranks.
3. Average `P` over the ranks. The bucket's gradients that are not factored travel in the same message.
4. Orthonormalize the columns of `P`.
5. Compute this rank's right factor `Q_own = M.T @ P`.
6. Average `Q_own` over the ranks, which gives the new `Q`.
7. Keep what was missed as the new residual: `E = M - P @ Q_own.T`.
8. Replace the gradient with `P @ Q.T`, which approximates the average of `M` over the ranks.

Steps 1 to 6 are one round of power iteration, and run for each bucket while the backward pass goes on. Steps 7 and 8
wait for the end of the backward pass, and until then the buckets keep their inputs. If any result is not finite, as
when a loss scale overflows, step 7 is skipped for all buckets, so that no inf or NaN enters the stored state.

The code calls `P` and `Q` `left` and `right`, and stores both transposed. `matrices.py` computes the products, and
`units.py` explains how a residual follows a changing loss scale.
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
from ...collectives.selection import make_collective, uses_backend_all_reduce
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

_WRAPPER_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Chunk(NamedTuple):
    """
    One or more neighboring parameters of a bucket, which PowerSGD compresses together.

    For `power_sgd`, a chunk is a single parameter. For `batched_power_sgd`, it is usually a whole bucket.

    Args:
        specs: The parameters.
        gradient: Their gradients, as a flat view into the bucket.
        residual: Their residuals (what earlier steps have not sent), end to end. It is `None` if this step uses no
            error feedback.
        keys: A tuple `(index of the first parameter, rows, columns)` for each of the matrices into which `gradient` is
            cut, in order.
    """

    specs: tuple[ParameterSpec, ...]
    gradient: Tensor
    residual: Tensor | None
    keys: list[MatrixKey]

    def split(self, flat: Tensor) -> Sequence[Tensor]:
        """
        Splits `flat` into one flat view for each parameter in `self.specs`.

        `flat` holds values of those parameters end to end, as `self.gradient` and `self.residual` do.
        """
        return flat.split([spec.size for spec in self.specs])

    def matrices(self, unit: Tensor) -> Iterator[Matrix]:
        """
        Cuts the flat `self.gradient` into consecutive matrices of the shapes in `self.keys`, and yields a `Matrix` for
        each.

        A `Matrix` holds views into the gradient and into the residual (the part of earlier gradients that PowerSGD has
        not sent yet), if there is one. `unit` is the number by which the stored residual must be multiplied to get its
        true size.
        """
        start = 0
        for key in self.keys:
            where, shape = slice(start, start + key[1] * key[2]), key[1:]
            residual = None if self.residual is None else self.residual[where].view(shape)
            yield Matrix(key, self.gradient[where].view(shape), residual, unit)
            start = where.stop


class PowerSGDAverager(Averager):
    """
    Averages a model's gradients with PowerSGD, sending two thin factors in place of each large gradient matrix.

    Gradients that the factors would not shrink enough, such as biases, are averaged without factoring. Once
    compression has started, the gradient of a parameter that has an autograd hook is sent as `int4`, because the hook
    may be a mask, and factors would not keep its zeros. `reduce` averages the factors of one bucket, and `finish`
    writes the approximations into all buckets at the end of the backward pass.
    """

    # This bound holds if the approximation has full rank. At a lower rank, what a step misses is sent in later steps.
    average_error_bound = 1e-3
    defers_results = True
    has_state = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._options = context.options
        self._wire = _WRAPPER_DTYPES.get(context.wrapper)
        self._exact = make_collective(self.transport, EXACT, self.stats.timing, self._options["within_node"])
        self._exact.connect()
        self.uses_backend = uses_backend_all_reduce(EXACT, self._options["within_node"], self.transport.is_gloo)
        self._packed = PackedAverage(self.transport, self._options["within_node"])
        self._residuals = Residuals(context) if self._options["use_error_feedback"] else None
        self._discards = Discards(context.gradient_use, self._residuals) if self._residuals else None
        context.policy.loses_zeros = True
        int4 = Int4Codec(self._options["random_seed"])
        self._for_masked = make_collective(self.transport, int4, self.stats.timing, self._options["within_node"])
        self._used = UsedParameters(context.specs.values() if context.skips_unused else ())
        # For each bucket's layout, the parameters that this rank's backward pass did not reach.
        self._unused: dict[Layout, Collection[ParameterSpec]] = {}
        self._units = Units()
        self._steps = 0
        # The right factor from which each matrix's next power iteration starts.
        self._warm_starts: dict[MatrixKey, Tensor] = {}
        # Each batch's random factors, which are drawn only once with `warm_start`.
        self._random_starts: dict[tuple[MatrixKey, ...], Tensor] = {}

    @property
    def state_summary(self) -> str:
        return f"has taken {self._steps} steps"

    def _approximation_rank(self, rows: int, columns: int) -> int:
        """
        Returns the matrix rank of the approximation: `matrix_approximation_rank`, but at most `rows` and `columns`.
        """
        return min(self._options["matrix_approximation_rank"], rows, columns)

    def _key(self, spec: ParameterSpec) -> MatrixKey:
        """
        Returns `(parameter index, rows, columns)`, which identifies the matrix as which PowerSGD views a gradient.

        The dimension that is outermost in memory gives the rows, and all other dimensions together give the columns,
        so that the view needs no copy.
        """
        rows = spec.parameter.shape[spec.order[0]] if spec.order else 1
        return spec.index, rows, spec.size // max(rows, 1)

    def _is_factorable(self, spec: ParameterSpec) -> bool:
        """
        Returns whether PowerSGD may replace the gradient of the parameter `spec` with a low-rank approximation.

        It may not if the parameter is marked to be sent uncompressed, or if the gradient is masked and must keep its
        zeros.
        """
        return not (spec.exact or spec.index in self.context.policy.masked)

    def _plan_chunks(self, specs: list[ParameterSpec]) -> Iterator[tuple[tuple[ParameterSpec, ...], list[MatrixKey]]]:
        """
        Chooses which of a bucket's parameters `specs` PowerSGD replaces with low-rank factors.

        Yields `((spec,), [(parameter index, rows, columns)])` for each chosen parameter: the parameter, and the matrix
        as which its gradient is viewed. A parameter is chosen if its factors are more than `min_compression_rate`
        times smaller than its gradient, unless it must be sent exactly or keep its zeros. A subclass may yield larger
        groups.
        """
        for spec in specs:
            _, rows, columns = key = self._key(spec)
            factors = (rows + columns) * self._approximation_rank(rows, columns)
            if self._is_factorable(spec) and factors * self._options["min_compression_rate"] < spec.size:
                yield (spec,), [key]

    def before_sending(self, bucket: Bucket, sync: GradientSync) -> None:
        """
        Records which of the bucket's parameters have received no gradient on this rank since gradients were last
        averaged.

        Called when DDP hands over the bucket. The record is empty unless DDP looks for unused parameters.
        """
        self._unused[bucket.layout] = self._used.unused_in(bucket.layout)
        if bucket.is_last:
            self._used.reset()

    def begin(self, sync: GradientSync) -> Iterable[Job]:
        """
        Prepares PowerSGD for a backward pass that averages gradients. Called before the first bucket is averaged.

        Decides whether to compress, which starts after `start_powerSGD_iter` steps, and empties the lists that the
        pass fills. `sync` describes the pass. Returns an empty tuple, because no collective is needed yet.
        """
        self._compressing = self._steps >= self._options["start_powerSGD_iter"]
        self._joined, self._undoable = sync.joined, self._discards.undoable if self._discards else ()
        self._chunks: list[Chunk] = []
        self._batches: list[Batch] = []
        # Each list gets one tensor for each bucket: the L1 norms of the factored gradients, each from the rank where
        # it is largest, and the units of the chunks.
        self._norms: list[Tensor] = []
        self._chunk_units: list[Tensor] = []
        # Small tensors that are all finite exactly if all averages of this backward pass are finite.
        self._finite_checks = [torch.zeros(1, device=self.context.device)]
        return ()

    def reduce(self, bucket: Bucket) -> Iterator[Job]:
        """
        Yields jobs (generators of collectives) that average one bucket. A gradient that PowerSGD replaces with
        low-rank factors gets its result only later, in `finish`.

        Nothing is factored or quantized in the first `start_powerSGD_iter` steps. After that, the gradient of any
        parameter that has an autograd hook on some rank is averaged as `int4`. Such a hook may be a mask, and `int4`
        keeps a mask's zeros, which factors would not. Parameters that are marked as exact are averaged in their own
        type. The remaining gradients are factored if that shrinks them enough, and otherwise are averaged whole, in 16
        bits if `comm_wrapper` is set.
        """
        slices = bucket.layout.slices
        masked = self.context.policy.masked if self._compressing else frozenset()
        if in_four_bits := tuple(segment for segment in bucket.layout.segments if segment.key in masked):
            yield from self._all_reduce(self._for_masked, bucket, in_four_bits)
        chunks: list[Chunk] = []
        if self._compressing:
            plans, plan_key = bucket.layout.plans, (self, masked)
            if plan_key not in plans:
                plans[plan_key] = list(self._plan_chunks(list(slices)))
            chunks = [self._make_chunk(bucket, specs, keys) for specs, keys in plans[plan_key]]
        compressed = {spec for chunk in chunks for spec in chunk.specs}
        others = [spec for spec in slices if spec not in compressed and spec.index not in masked]
        narrowed = self._wire is not None and bucket.buffer.element_size() > 2
        # If nothing is factored or sent in 16 bits, as in the warm-up, the bucket is averaged in place without a copy.
        if exact := [spec for spec in others if spec.exact or not (chunks or narrowed)]:
            segments = tuple(Segment(slices[spec].start, (spec.size,), exact=True) for spec in exact)
            yield from self._all_reduce(self._exact, bucket, segments)
        uncompressed = [bucket.buffer[slices[spec]] for spec in others if not spec.exact]
        if chunks:
            yield self._factorize(chunks, uncompressed, self._unused[bucket.layout])
        elif narrowed and uncompressed:
            yield self._average(uncompressed)

    def _all_reduce(self, collective: Collective, bucket: Bucket, segments: tuple[Segment, ...]) -> Iterator[Job]:
        """
        Yields jobs (generators of collectives) that average parts of `bucket` over the ranks in place, through
        `collective`.

        Each of `segments` gives the place of one gradient in the bucket. The last job also records the largest
        magnitudes of the results, so that `finish` can detect inf and NaN.
        """
        *earlier, last = collective.all_reduce(bucket.buffer, segments)
        yield from earlier
        yield self._run_and_check(last, [bucket.buffer[segment.indices] for segment in segments])

    def _make_chunk(self, bucket: Bucket, specs: tuple[ParameterSpec, ...], keys: list[MatrixKey]) -> Chunk:
        """
        Returns a `Chunk`, which holds what PowerSGD needs to compress the neighboring parameters `specs` together.

        The chunk has flat views of their gradients in `bucket` and of their residuals (what earlier steps have not
        sent). The residual is `None` without error feedback, or if this rank has run out of inputs under `Join`.
        `keys` lists `(parameter index, rows, columns)` for each matrix into which the gradients are cut.
        """
        gradient = bucket.buffer[bucket.layout.slices[specs[0]].start : bucket.layout.slices[specs[-1]].stop]
        residual = self._residuals.for_chunk(specs, gradient) if self._residuals else None
        # A rank that has run out of inputs under `Join` sends zeros, and leaves its residual alone.
        return Chunk(specs, gradient, None if self._joined else residual, keys)

    def _average(self, tensors: list[Tensor]) -> Job:
        """
        Returns a job (a generator of collectives) that averages `tensors` over the ranks in place, in one message.

        The message has the 16-bit type that the option `comm_wrapper` names, or else the first tensor's type. The job
        also records the largest magnitudes of the results, so that `finish` can detect inf and NaN.
        """
        return self._run_and_check(self._packed.average(tensors, self._wire or tensors[0].dtype), tensors)

    def _run_and_check(self, job: Job, results: list[Tensor]) -> Job:
        """
        Returns a job (a generator of collectives) that runs `job`, and then records the largest magnitudes in
        `results`.

        `results` are the tensors that `job` writes. `finish` reads the record to detect inf and NaN.
        """
        yield from job
        self._finite_checks.append(peaks(results))

    def reduce_exactly(self, buffer: Tensor) -> Job:
        """
        Returns a job (a generator of collectives) that averages `buffer`, a sparse or complex bucket, without
        compression.

        The job also records whether the result is finite. If it is not, `finish` keeps this step out of PowerSGD's
        state.
        """
        yield from super().reduce_exactly(buffer)
        values = buffer.coalesce().values() if buffer.is_sparse else buffer
        self._finite_checks.append(torch.where(values.isfinite().all(), 0.0, torch.nan).view(1))

    def _random_factors(self, batch: Batch, *step: int) -> Tensor:
        """
        Returns a Gaussian matrix for each gradient matrix in `batch`, from which PowerSGD's power iteration can start.

        Each has the shape `[approximation rank, columns]`, and several are stacked. All processes get the same
        numbers. The numbers depend only on `random_seed`, the parameter's index, the matrix's shape and the step
        number `step`, if one is given.
        """
        _, rows, columns = batch.keys[0]
        generators = (generator_for(self._options["random_seed"], *key, *step) for key in batch.keys)
        shape = self._approximation_rank(rows, columns), columns
        random = stack([torch.randn(shape, generator=each, dtype=torch.float32, device="cpu") for each in generators])
        return to_device(random, batch.device).to(batch.dtype)

    def _starting_factors(self, batch: Batch) -> Tensor:
        """
        Returns the right factors (PowerSGD's `Q`, transposed) from which this step's power iteration starts, one for
        each matrix in `batch`. Also stores Gaussian numbers of the same shape in `batch.random`.

        With `warm_start`, a matrix starts from its last step's factor, or from random numbers the first time. A factor
        from a checkpoint with another approximation rank is cut, or extended with random rows. Without `warm_start`,
        every step starts from new random numbers.
        """
        if not self._options["warm_start"]:
            batch.random = self._random_factors(batch, self._steps)
            return batch.random
        if batch.keys not in self._random_starts:
            self._random_starts[batch.keys] = self._random_factors(batch)
        batch.random, starts = self._random_starts[batch.keys], []
        for key, random in zip(batch.keys, batch.unstack(batch.random)):
            start = self._warm_starts.get(key, random).to(random)
            fits = len(start) == len(random)
            starts.append(start if fits else torch.cat([start, random[len(start) :]])[: len(random)])
        return stack(starts)

    def _agree_on_units(self, chunks: list[Chunk], unused: Collection[ParameterSpec]) -> Tensor:
        """
        Returns this step's *unit* for each of `chunks`, which are groups of parameters that PowerSGD compresses
        together.

        A unit is a number near the group's mean gradient magnitude. The stored residual (the part of earlier gradients
        that PowerSGD has not sent yet) is multiplied by its unit, and so follows a changing loss scale. The units are
        also recorded for `finish`, and a residual that was loaded without a unit is converted to its new unit.

        All ranks get the same units, because they all-gather their gradients' L1 norms and take the largest. This
        method waits for that all-gather. The gradients of the parameters in `unused` count as zero on this rank.
        """
        own = sums_of_magnitudes([values for chunk in chunks for values in chunk.split(chunk.gradient)])
        if unused:
            used = [spec not in unused for chunk in chunks for spec in chunk.specs]
            own *= to_device(torch.tensor(used, device="cpu"), own.device)
        # Waits here, because yielding this work would hold back the rest of the job until another bucket arrives.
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
        """
        Returns a job (a generator of collectives) that computes PowerSGD's two low-rank factors and averages them over
        the ranks.

        Each of `chunks` holds the gradients of parameters that are compressed together. The job takes steps 1 to 6 of
        the module's list, and `finish` later turns the factors into gradients.

        The tensors in `uncompressed` are averaged in place, in the same message as the left factors. `unused` holds
        the parameters that this rank's backward pass has not reached.
        """
        units = self._agree_on_units(chunks, unused)
        with self.stats.timing("encode"):
            batches = batches_of([matrix for chunk, unit in zip(chunks, units) for matrix in chunk.matrices(unit)])
            self._chunks += chunks
            self._batches += batches
            for batch in batches:
                batch.find_left(self._starting_factors(batch))
        yield from self._average([left for batch in batches for left in batch.unstack(batch.left)] + uncompressed)
        with self.stats.timing("encode"):
            epsilon, alike = self._options["orthogonalization_epsilon"], self._options["batch_tensors_with_same_shape"]
            for batch, left in zip(batches, orthonormalize_each([batch.left for batch in batches], epsilon, alike)):
                batch.find_right(left)
        yield from self._average([right for batch in batches for right in batch.unstack(batch.right)])

    def finish(self) -> None:
        """
        Writes PowerSGD's approximations of the gradients into the buckets, after the backward pass's last collective.

        These are steps 7 and 8 of the module's list. The call waits once for the device, to learn whether all results
        are finite. Only if they are does it update the residuals (what is left to send in later steps), the factors
        from which the next step starts, and the step count. A result that is not finite still reaches the gradients,
        so that a `GradScaler` sees it and skips the step.
        """
        device = self.context.device
        all_finite = torch.cat([values.to(device) for values in self._finite_checks]).isfinite().all()
        # Everything that the host needs is joined into one tensor, so that a step waits for the device only once.
        on_device = (all_finite.float(), *self._chunk_units, *self._norms)
        finite, *read = torch.cat([each.to(device).view(-1) for each in on_device]).tolist()
        units, norms = read[: len(self._chunks)], read[len(self._chunks) :]
        specs = (spec for chunk in self._chunks for spec in chunk.specs)
        idle = {spec for spec, norm in zip(specs, norms) if norm == 0}
        updating = self._residuals.updating(self._undoable if finite else ()) if self._residuals else nullcontext()
        with self.stats.timing("decode"), updating:
            self._write_results(
                idle, {key: unit for c, unit in zip(self._chunks, units) for key in c.keys}, bool(finite)
            )
        changed = {s: unit for c, unit in zip(self._chunks, units) for s in c.specs if finite and s not in idle}
        self._units.last.update(changed)
        if self._discards:
            self._discards.after_sync(() if self._joined else changed)
        if finite:
            self._steps += 1
            if self._chunks:
                self._log_compression()
        self._chunks, self._batches, self._unused = [], [], {}

    def _write_results(self, idle: set[ParameterSpec], units: Mapping[MatrixKey, float], commit: bool) -> None:
        """
        Replaces the factored gradients with their low-rank approximations. With error feedback, what an approximation
        misses is stored as the *residual*, which the next step adds to its gradient.

        Args:
            idle: The parameters whose gradient is zero or unused on every rank. Their result is zero, and their
                residuals stay as they are.
            units: For each matrix, the number by which its residual is divided before it is stored.
            commit: Whether to update the residuals and the factors from which the next step starts. It is false if any
                result is not finite.
        """
        zeros, residuals, skipped = [], [], set[MatrixKey]()
        for chunk in (chunk for chunk in self._chunks if not idle.isdisjoint(chunk.specs)):
            zeros += [piece for spec, piece in zip(chunk.specs, chunk.split(chunk.gradient)) if spec in idle]
            if idle.issuperset(chunk.specs):
                skipped.update(chunk.keys)
            elif chunk.residual is not None:
                residuals += [piece for spec, piece in zip(chunk.specs, chunk.split(chunk.residual)) if spec in idle]
        # An idle parameter may share a matrix with others. Its residual is put back after that matrix is written.
        kept = [piece.clone() for piece in residuals]
        for batch in (batch.without(skipped) for batch in self._batches if not skipped.issuperset(batch.keys)):
            if commit:
                batch.update_residuals(units)
            if commit and self._options["warm_start"]:
                self._warm_starts.update(zip(batch.keys, batch.unstack(next_start(batch.right, batch.random))))
            batch.write_gradients()
        copy_each(residuals, kept)
        zero_each(zeros)

    def _log_compression(self) -> None:
        """
        Logs how many gradient values PowerSGD factored in this step, and how many values their factors have.

        Does nothing unless the step count is a multiple of `compression_stats_logging_frequency`, where 0 counts as 1.
        """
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
        """
        Returns PowerSGD's state for `parameters`, as a dict for a checkpoint, with its tensors on the CPU.

        The dict holds the step count and the factors from which the next step starts. With error feedback, it also
        holds the residuals (what has not been sent yet), their scale factors, and counts of the gradients that the
        training loop discarded. `state_keys.py` lists the entries.

        One rank may call this by itself. With error feedback, the call blocks while it fetches the other ranks'
        residuals, of which it saves the mean. The accelerator's loss scale is divided out of the saved values.
        """
        specs = [self.context.specs[parameter] for parameter in parameters]
        starts = {spec.parameter: self._warm_starts.get(self._key(spec)) for spec in specs}
        factors = {p: start.to("cpu", copy=True) for p, start in starts.items() if start is not None}
        if not (self._residuals and self._discards):
            return {"steps": self._steps, "factors": factors}
        shares, discard_counts = self._discards.for_checkpoint(specs)
        scale = self.context.loss_scale()
        units = {spec.parameter: self._units.last[spec] / scale for spec in specs if spec in self._units.last}
        residuals = {p: mean.mul_(units.get(p, 1)) for p, mean in self._residuals.means(shares).items()}
        return {
            "steps": self._steps,
            "factors": factors,
            "residuals": residuals,
            "units": units,
            "habits": discard_counts,
        }

    def load(self, state: HookState, parameters: list[Tensor]) -> list[str]:
        """
        Replaces PowerSGD's step count, and its state for `parameters`, with `state.values`, which `save` returned
        earlier.

        Returns notes for the user, usually none. One note says that the saved error feedback is dropped because
        `use_error_feedback` is off. The other says that `matrix_approximation_rank` has changed.
        """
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
        self._warm_starts = {key: start for key, start in self._warm_starts.items() if key[0] not in indices}
        for spec in specs:
            _, rows, columns = key = self._key(spec)
            if (factor := state.values["factors"].get(spec.parameter)) is not None and factor.shape[1] == columns:
                self._warm_starts[key] = factor.to("cpu", copy=True)
                if len(factor) != self._approximation_rank(rows, columns):
                    notes.add("the PowerSGD rank has changed, so the residual is kept and the factors are resized")
        return sorted(notes)

    def close(self) -> None:
        for part in (self._residuals, self._used):
            if part is not None:
                part.close()
