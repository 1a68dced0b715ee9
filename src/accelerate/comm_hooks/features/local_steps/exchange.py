"""
Averages the ranks' weights under local steps, by sending how far each rank has moved from the weights that all ranks
last agreed on. The communication hook's codec compresses what is sent.
"""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ...averaging.codec_policy import CodecPolicy, PerTensorCollective
from ...averaging.error_sample import ErrorSampler
from ...config.engine_options import unrounded
from ...config.settings import Settings
from ...ddp.bucket_hook import BucketHook
from ...ddp.masks import MaskWatch
from ...handle import Handle
from ...runtime.batched import copy_each, write_change
from ...runtime.digests import checksum
from ...runtime.executor import Job, run_overlapped
from ...runtime.transport import Transport
from .fragments import Chunk, cut_into_fragments


class WeightExchange:
    """
    Averages a model's weights between ranks that have trained apart, one fragment (a part of the weights) at a time.

    Each rank sends its own weights minus the *shared* weights, which are those that all ranks last agreed on. The mean
    of these changes is added to the shared weights. Changes are sent, and not weights, so that the error of
    compression is only as large as the change.

    During an exchange, the parameters must hold this rank's own weights, and the `buffer` of each of `chunks` must
    hold the shared weights. All ranks must construct the exchange together, and make the same calls.

    Args:
        handle: Manages the model's communication, and supplies its process group, device and statistics.
        settings: Name the built-in hook whose codec compresses the changes.
        hook: The model's hook for gradients, which knows the trained parameters.
        count: The number of fragments.

    Attributes:
        fragments: Each fragment as a list of chunks. A chunk is the weights that travel in one all-reduce.
        chunks: The chunks of all fragments.
    """

    def __init__(self, handle: Handle, settings: Settings, hook: BucketHook, count: int) -> None:
        assert settings.built_in is not None
        counters, device, specs = handle.counters, handle.device, hook.specs.values()
        self.transport = Transport(handle.group, handle.topology, counters.count_bytes, device, private_if_gloo=True)
        self.fragments = cut_into_fragments(specs, count)
        self.chunks = [chunk for fragment in self.fragments for chunk in fragment]
        self._policy = policy = CodecPolicy(hook.policy.names, handle.notices)
        codec = settings.built_in.implementation().seeded(settings.option("random_seed"))
        codec.load_kernels(device)
        within_node = unrounded(settings.option("within_node"))
        self._collective = PerTensorCollective(self.transport, codec, counters.timing, within_node, policy)
        self._collective.connect()
        self._masks = MaskWatch(specs, handle.group, self.transport, device) if policy.loses_zeros else None
        self._sampler = ErrorSampler(counters, device, settings.has_hook, policy, self.transport)

    def jobs(self, number: int, on_mean: Callable[[Chunk, Tensor], None]) -> Iterator[Job]:
        """
        Yields jobs (generators of collectives) that average one fragment, which is one part of the model's weights.

        When run, the jobs average how far each rank's weights have moved from the weights that all ranks share, and
        add that mean change to the shared weights. The parameters are not modified. All ranks must run the jobs.

        Args:
            number: The fragment's index in `self.fragments`. Fragment 0 may also start a measurement of the
                compression error.
            on_mean: Called before the addition with each chunk (flat group of weights) of the fragment and its mean
                change, which the callback may modify in place. It is not called for a chunk whose shared weights were
                found to differ between ranks. Such a chunk's shared weights are replaced by the uncompressed average
                of the ranks' weights.
        """
        # The codec's error is sampled by the period, so that a sample covers every fragment.
        if number == 0:
            self._sampler.begin()
            yield from self._sampler.first_jobs()
        if self._masks is not None:
            self._policy.set_masked(self._masks.masked_keys())
        yield from (self._average(chunk, on_mean) for chunk in self.fragments[number])

    def _average(self, chunk: Chunk, on_mean: Callable[[Chunk, Tensor], None]) -> Job:
        """
        Returns a job (a generator of collectives) that averages the weights of `chunk` over all ranks.

        `chunk.buffer` holds the weights that all ranks share. The job averages how far each rank has moved from those
        weights, calls `on_mean` with the mean, and adds the mean to the buffer. The parameters are not modified: the
        job stores in `chunk.correction` what they lack to equal the buffer. If `chunk.has_drifted`, the buffers differ
        between ranks. The job then averages the weights themselves, uncompressed, and skips `on_mean`.
        """
        own, shared, segments = chunk.copy_weights(), chunk.buffer, chunk.segments
        # Where the ranks have no shared weights to start from, the weights themselves are averaged, exactly.
        if chunk.has_drifted:
            shared, segments = torch.zeros_like(shared), tuple(each._replace(exact=True) for each in segments)
        change = write_change(torch.empty_like(own), own, shared)
        if chunk.correction is not None:
            change += chunk.correction
        yield from self._sampler.run_and_compare(
            self._collective.all_reduce(change, segments), self.transport, change, segments
        )
        if not chunk.has_drifted:
            on_mean(chunk, change)
        torch.add(change, shared, out=chunk.buffer)
        # A weight that is infinite needs no correction.
        chunk.correction, chunk.has_drifted = torch.sub(chunk.buffer, own, out=change).nan_to_num_(0, 0, 0), False

    def end_period(self, has_shared_weights: bool, *figures: Tensor) -> list[float]:
        """
        Returns the maximum over all ranks of each element of `figures`, and checks that the ranks share the same
        weights.

        All ranks call this method once per round of averaging all weights. It runs one all-reduce, and waits for the
        device. It also finishes any measurement of the compression error.

        Args:
            has_shared_weights: Whether each chunk's `buffer` now holds weights that should be equal on all ranks. If
                so, `has_drifted` is set on each chunk (flat group of weights) whose checksums differ.
            figures: Vectors of statistics, whose maxima are returned as one flat list. Values that are not finite
                count as 0. Ranks on different hardware round a sum differently, and must still decide alike.
        """
        self._sampler.finish()
        chunks = self.chunks if has_shared_weights else []
        # The maxima of a checksum and of its negative show whether all ranks have the same.
        sums = [checksum(chunk.buffer).to(self.transport.device, torch.float64).view(1) for chunk in chunks]
        maxima = torch.cat([*sums, *(-each for each in sums), *figures]).nan_to_num_(0, 0, 0)
        self.transport.all_reduce(maxima, dist.ReduceOp.MAX).wait()
        values = maxima.tolist()
        for chunk, highest, negated_lowest in zip(chunks, values, values[len(chunks) :]):
            chunk.has_drifted = highest != -negated_lowest
        return values[2 * len(chunks) :]

    @torch.no_grad()
    def average_everything(self) -> None:
        """
        Overwrites every rank's trained parameters with their average over all ranks, with no momentum added.

        The ranks' changes since the last average are compressed by the hook's codec, as in any exchange of weights.
        All ranks must call this method, and it blocks until the result has arrived.
        """
        self.end_period(has_shared_weights=True)
        with torch.autocast(self.transport.device.type, enabled=False):
            for number in range(len(self.fragments)):
                run_overlapped(self.jobs(number, lambda chunk, change: None))
        self._sampler.finish()
        for chunk in self.chunks:
            copy_each([piece.weights for piece in chunk.pieces], [piece.buffer for piece in chunk.pieces])
            chunk.correction = None
