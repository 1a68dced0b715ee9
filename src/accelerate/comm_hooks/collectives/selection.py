"""Picks the collective that suits a codec and the machines."""

from contextlib import nullcontext

from ..codecs.base import Codec
from ..codecs.cast import EXACT, Bf16Codec, CastCodec
from ..codecs.quantized import Int8Codec
from ..runtime.topology import Topology
from ..runtime.transport import Transport
from .base import Collective, Timer
from .cast import CastCollective
from .encoded import EncodedCollective
from .two_level import TwoLevelCollective


# By the value of the option `within_node`.
WITHIN_CODECS: dict[str, Codec] = {"exact": EXACT, "bf16": Bf16Codec(), "int8": Int8Codec()}


def uses_two_levels(topology: Topology, within_node: str) -> bool:
    return topology.has_two_levels and within_node != "flat"


def describe_route(topology: Topology, within_node: str) -> str:
    """A sentence for the start-up line."""
    if uses_two_levels(topology, within_node):
        return f"Found {topology}, so ranks combine within each machine, which sends one copy to the others."
    if not topology.is_even:
        return (
            f"Found {topology}. Machines of unequal size fall back to one level, which sends more between them: give "
            "each as many ranks."
        )
    return f"Found {topology}{', and `within_node=flat` keeps them in one level' * topology.has_two_levels}."


def make_collective(
    transport: Transport, codec: Codec, timer: Timer = nullcontext, within_node: str = "exact"
) -> Collective:
    """
    Two levels where the machines have them. Otherwise the backend's own all-reduce for a floating-point type, which it
    can sum, and ours for any other codec.
    """
    if uses_two_levels(transport.topology, within_node):
        return TwoLevelCollective(transport, codec, WITHIN_CODECS[within_node], timer)
    if isinstance(codec, CastCodec):
        return CastCollective(transport, codec, timer)
    return EncodedCollective(transport, codec, timer)
