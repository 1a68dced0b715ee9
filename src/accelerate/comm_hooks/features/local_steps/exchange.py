"""Averages how far each rank's weights have moved from the shared weights, through the hook's codec."""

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
    Sends changes in the weights, and not the weights, so that a codec's error is only as large as the change.

    During an exchange, the parameters must hold this rank's own weights, and the chunks' buffers the shared weights.
    All ranks must construct the exchange together, and make the same calls.

    Args:
        hook: The model's hook for gradients, which knows the trained parameters.
        count: The number of fragments.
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
        Yields the jobs that add the ranks' mean change to the shared weights of one fragment.

        `on_mean` is called with each chunk and its mean change before the addition, and may modify the change.
        """
        # The codec's error is sampled by the period, so that a sample covers every fragment.
        if number == 0:
            self._sampler.begin()
            yield from self._sampler.first_jobs()
        if self._masks is not None:
            self._policy.set_masked(self._masks.masked_keys())
        yield from (self._average(chunk, on_mean) for chunk in self.fragments[number])

    def _average(self, chunk: Chunk, on_mean: Callable[[Chunk, Tensor], None]) -> Job:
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
        Reports the codec's error, and marks the chunks whose shared weights differ. Waits for the device.

        Returns the largest value on any rank of each of `figures`, which travel in the same all-reduce. Ranks on
        different hardware round a sum differently, and must still decide alike.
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
        """Gives every rank's parameters the plain average of all fragments. Blocks until they have arrived."""
        self.end_period(has_shared_weights=True)
        with torch.autocast(self.transport.device.type, enabled=False):
            for number in range(len(self.fragments)):
                run_overlapped(self.jobs(number, lambda chunk, change: None))
        self._sampler.finish()
        for chunk in self.chunks:
            copy_each([piece.weights for piece in chunk.pieces], [piece.buffer for piece in chunk.pieces])
            chunk.correction = None
