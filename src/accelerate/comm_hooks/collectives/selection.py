"""Picks the collective that suits a codec and the machines."""

from contextlib import nullcontext

from ..codecs.base import Codec
from ..codecs.cast import EXACT, CastCodec
from ..config.table import HOOKS
from ..runtime.topology import Topology
from ..runtime.transport import Transport
from .base import Collective, Timer
from .cast import CastCollective
from .encoded import EncodedCollective
from .hierarchical import HierarchicalCollective
from .scaled import ScaledCollective


def intra_node_codec(within_node: str) -> Codec:
    """The codec that a value of the option `within_node` names."""
    return EXACT if within_node == "exact" else HOOKS[within_node].load()()


def runs_hierarchically(topology: Topology, within_node: str) -> bool:
    return topology.is_hierarchical and within_node != "flat"


def describe_route(topology: Topology, within_node: str) -> str:
    """A sentence for the start-up line."""
    if runs_hierarchically(topology, within_node):
        return f"Found {topology}, so ranks combine within each machine, which sends one copy to the others."
    if not topology.is_even:
        return (
            f"Found {topology}. Machines of unequal size fall back to a flat exchange, which sends more between them: "
            "give each as many ranks."
        )
    return f"Found {topology}{', and `within_node=flat` keeps the exchange flat' * topology.is_hierarchical}."


def make_collective(
    transport: Transport, codec: Codec, timer: Timer = nullcontext, within_node: str = "exact"
) -> Collective:
    """
    Returns a hierarchical collective if the topology allows one. Otherwise a floating-point codec gets the backend's
    own all-reduce, which can sum it, and any other codec gets ours.
    """
    inner: Collective
    codecs = [codec]
    if runs_hierarchically(transport.topology, within_node):
        codecs.append(intra_node_codec(within_node))
        inner = HierarchicalCollective(transport, codec, codecs[1], timer)
    else:
        inner = (CastCollective if isinstance(codec, CastCodec) else EncodedCollective)(transport, codec, timer)
    return ScaledCollective(inner, codecs, transport, timer)
