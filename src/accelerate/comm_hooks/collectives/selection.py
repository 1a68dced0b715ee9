"""Picks the collective that suits a codec."""

from contextlib import nullcontext

from ..codecs.base import Codec
from ..codecs.cast import CastCodec
from ..runtime.transport import Transport
from .base import Collective, Timer
from .cast import CastCollective
from .encoded import EncodedCollective


def make_collective(transport: Transport, codec: Codec, timer: Timer = nullcontext) -> Collective:
    """The backend's own all-reduce for a floating-point type, which it can sum, and ours for any other codec."""
    if isinstance(codec, CastCodec):
        return CastCollective(transport, codec, timer)
    return EncodedCollective(transport, codec, timer)
