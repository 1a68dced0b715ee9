"""
Chooses a codec for each tensor: normally the hook's codec. A tensor gets another codec if its parameter has an
autograd hook, which may be a mask whose zeros must be kept, or if samples show that the hook's codec rounds its small
values away.
"""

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
    Records which gradients of one model need a more precise codec than the hook's.

    Gradients are identified by their `Segment.key`, which is the parameter's index. The callers must keep the sets
    below equal on all ranks, because the codecs decide the size of each message.

    Args:
        names: Each parameter's name, by key, for messages to the user.

    Attributes:
        masked: The gradients that the script may be masking (setting partly to zero, as in pruning), whose zeros must
            arrive as zeros.
        in_16_bits: The gradients in which the quantizer has lost many small values. They are sent as bfloat16 for the
            rest of the run.
        loses_zeros: Whether any codec in use can turn a zero into another value. If not, nobody needs to look for
            masks.
        loses_small_values: Whether any codec in use can lose small values. If not, nobody needs to look for lost
            values.
    """

    def __init__(self, names: Mapping[int, str], notices: Notices) -> None:
        self.names = names
        self._notices = notices
        self.masked: Set[int] = frozenset()
        self.in_16_bits: Set[int] = frozenset()
        self.loses_zeros = self.loses_small_values = False

    def note_codec(self, codec: Codec) -> None:
        """
        Records that the model's gradients may be sent in `codec`. Sets `loses_zeros` if the codec can turn a zero into
        another value, and `loses_small_values` if it can lose small values. Neither flag is ever cleared.
        """
        self.loses_zeros |= codec.keeping_zeros() != codec
        self.loses_small_values |= codec.loses_small_values

    def set_masked(self, keys: Set[int]) -> None:
        """
        Sets which gradients must be sent in a codec that keeps zeros, because the script may be zeroing parts of them.
        `keys` are the parameters' indices, and replace the previous set. Tells the user if any index is new.
        """
        if new := sorted(keys - self.masked):
            which = self.names[new[0]] if len(new) == 1 else f"{self.names[new[0]]} and {len(new) - 1} more"
            self._notices.say(
                f"DDP communication hook: a gradient hook may be masking {which}, so that is sent in 4 bits, which "
                "keep zeros."
            )
        self.masked = keys

    def move_to_16_bits(self, keys: Set[int]) -> None:
        """
        Marks gradients to be sent as bfloat16, in place of a quantizer that loses their small values, for the rest of
        the run. `keys` are the parameters' indices. Tells the user the name of each newly marked parameter.
        """
        for key in sorted(keys - self.in_16_bits):
            self._notices.say(
                f"DDP communication hook: many values of {self.names[key]} are too small beside their neighbours to "
                "get a gradient, so it is sent in 16 bits from now on. To spare it the first steps too, name it in "
                "the option `exclude`."
            )
        self.in_16_bits = self.in_16_bits | keys


class PerTensorCollective:
    """
    Averages the tensors of a flat tensor, each in the codec that `policy` chooses for it.

    Most tensors use `codec`. The others are grouped by codec, and each group goes through a collective of its own. If
    that collective averages within each machine first, it does so exactly, whatever `within_node` says. The methods
    are those of a `Collective`, without `all_gather`.

    Args:
        timer: Measures the time spent on encoding and decoding.
        within_node: The user's option for the traffic within a machine: `auto`, `exact`, `flat` (no separate average
            within machines), or a codec's name such as `bf16`.
    """

    def __init__(
        self, transport: Transport, codec: Codec, timer: Timer, within_node: str, policy: CodecPolicy
    ) -> None:
        self._codec, self._policy = codec, policy
        policy.note_codec(codec)
        self._usual = make_collective(transport, codec, timer, within_node)
        self._finer = cache(lambda finer: make_collective(transport, finer, timer, unrounded(within_node)))
        self.connect = self._usual.connect

    def all_reduce(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        if not (self._policy.masked or self._policy.in_16_bits):
            return self._usual.all_reduce(flat, segments)
        return (job for collective, own in self._split(segments) for job in collective.all_reduce(flat, own))

    def reduce_scatter(self, flat: Tensor, segments: tuple[Segment, ...]) -> Iterator[Job]:
        if not (self._policy.masked or self._policy.in_16_bits):
            return self._usual.reduce_scatter(flat, segments)
        return (job for collective, own in self._split(segments) for job in collective.reduce_scatter(flat, own))

    def _split(self, segments: tuple[Segment, ...]) -> list[tuple[Collective, tuple[Segment, ...]]]:
        """
        Groups `segments`, the descriptions of the gradients in a flat tensor, by codec. Returns a pair
        `(collective, segments)` for each codec.

        A gradient gets the hook's codec, unless the `CodecPolicy` asks for a codec that keeps its zeros, or for
        bfloat16 to keep its small values.
        """
        policy = self._policy
        by_codec: dict[Codec, list[Segment]] = {}
        for segment in segments:
            codec = self._codec.keeping_zeros() if segment.key in policy.masked else self._codec
            needs_16_bits = segment.key in policy.in_16_bits and codec.loses_small_values
            by_codec.setdefault(Bf16Codec() if needs_16_bits else codec, []).append(segment)
        return [
            (self._usual if codec == self._codec else self._finer(codec), tuple(group))
            for codec, group in by_codec.items()
        ]
