"""Sends each tensor in the hook's codec, unless that would lose its zeros or its small values."""

from collections.abc import Iterator, Mapping, Set
from functools import cache

from torch import Tensor

from ..codecs.base import Codec
from ..codecs.cast import Bf16Codec
from ..collectives.base import Collective, Timer
from ..collectives.segment import Segment
from ..collectives.selection import make_collective
from ..config.engine_options import unrounded
from ..runtime.executor import Job
from ..runtime.notices import Notices
from ..runtime.transport import Transport


class CodecPolicy:
    """
    The tensors of one model that need a finer codec than the hook's, by `Segment.key`. They are the same on all ranks.

    Attributes:
        masked: Those whose zeros must stay zero.
        starved: Those in which many small values got no gradient, and which travel in 16 bits for the rest of the run.
        loses_zeros, can_starve: Whether any codec in use makes it worth looking for either.
    """

    def __init__(self, names: Mapping[int, str], notices: Notices) -> None:
        self.names = names
        self._notices = notices
        self.masked: Set[int] = frozenset()
        self.starved: Set[int] = frozenset()
        self.loses_zeros = self.can_starve = False

    def note_codec(self, codec: Codec) -> None:
        """Records that the model's tensors may travel in `codec`."""
        self.loses_zeros |= codec.keeping_zeros() != codec
        self.can_starve |= codec.can_starve

    def set_masked(self, keys: Set[int]) -> None:
        if new := sorted(keys - self.masked):
            which = self.names[new[0]] + f" and {len(new) - 1} more" * (len(new) > 1)
            self._notices.say(
                f"DDP communication hook: a gradient hook may be masking {which}, so that is sent in 4 bits, which "
                "keep zeros."
            )
        self.masked = keys

    def add_starved(self, keys: Set[int]) -> None:
        for key in sorted(keys - self.starved):
            self._notices.say(
                f"DDP communication hook: many values of {self.names[key]} are too small beside their neighbours to "
                "get a gradient, so it is sent in 16 bits from now on. To spare it the first steps too, name it in "
                "the option `exclude`."
            )
        self.starved = self.starved | keys


class PerTensorCollective:
    """Averages each segment through the collective of the codec that `policy` gives it."""

    def __init__(
        self, transport: Transport, codec: Codec, timer: Timer, within_node: str, policy: CodecPolicy
    ) -> None:
        self._codec, self._policy = codec, policy
        policy.note_codec(codec)
        self._usual = make_collective(transport, codec, timer, within_node)
        self._finer = cache(lambda finer: make_collective(transport, finer, timer, unrounded(within_node)))
        self.connect = self._usual.connect

    def all_reduce(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        if not (self._policy.masked or self._policy.starved):
            return self._usual.all_reduce(flat, segments)
        return (job for collective, own in self._split(segments) for job in collective.all_reduce(flat, own))

    def reduce_scatter(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        if not (self._policy.masked or self._policy.starved):
            return self._usual.reduce_scatter(flat, segments)
        return (job for collective, own in self._split(segments) for job in collective.reduce_scatter(flat, own))

    def _split(self, segments: tuple[Segment, ...]) -> list[tuple[Collective, tuple[Segment, ...]]]:
        policy = self._policy
        by_codec: dict[Codec, list[Segment]] = {}
        for segment in segments:
            codec = self._codec.keeping_zeros() if segment.key in policy.masked else self._codec
            is_starved = segment.key in policy.starved and codec.can_starve
            by_codec.setdefault(Bf16Codec() if is_starved else codec, []).append(segment)
        return [(self._usual if c == self._codec else self._finer(c), tuple(own)) for c, own in by_codec.items()]
