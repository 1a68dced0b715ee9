"""Picks the collective that suits a codec and the machines."""

from contextlib import nullcontext

from ..codecs.base import Codec
from ..codecs.cast import EXACT, CastCodec
from ..config.engine_options import UNROUNDED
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
    return EXACT if within_node in UNROUNDED else HOOKS[within_node].implementation()()


def runs_hierarchically(topology: Topology, within_node: str) -> bool:
    return topology.is_hierarchical and within_node != "flat"


def leaves_it_to_backend(codec: Codec, within_node: str, is_gloo: bool) -> bool:
    """Whether an all-reduce is the backend's own on several nodes too. NCCL's finds its way, and gloo's is a ring."""
    return within_node == "auto" and isinstance(codec, CastCodec) and not is_gloo


def for_shards(within_node: str) -> str:
    """The value of `within_node` for a collective that never all-reduces, and so has no use for the backend's."""
    return "exact" if within_node == "auto" else within_node


def describe_route(topology: Topology, within_node: str, by_backend: bool = False) -> str:
    """A sentence for the start-up line."""
    if by_backend and topology.is_hierarchical:
        return f"Found {topology}, and the backend's own all-reduce averages them."
    if runs_hierarchically(topology, within_node):
        return f"Found {topology}, so ranks combine within each machine, which sends one copy to the others."
    if not topology.is_even:
        return (
            f"Found {topology}. Machines of unequal size fall back to a flat exchange, which sends more between them: "
            "give each as many ranks."
        )
    return f"Found {topology}{', and `within_node=flat` keeps the exchange flat' * topology.is_hierarchical}."


def make_collective(
    transport: Transport, codec: Codec, timer: Timer = nullcontext, within_node: str = "auto"
) -> Collective:
    """
    Returns a hierarchical collective if the topology allows one. A floating-point codec gets the backend's own
    all-reduce, which can sum it, if not or if `leaves_it_to_backend`.
    """
    inner: Collective
    codecs = [codec]
    if is_hierarchical := runs_hierarchically(transport.topology, within_node):
        codecs.append(intra_node_codec(within_node))
        inner = HierarchicalCollective(transport, codec, codecs[1], timer)
    else:
        inner = EncodedCollective(transport, codec, timer)
    scaled = ScaledCollective(inner, codecs, transport, timer)
    if isinstance(codec, CastCodec):
        if not is_hierarchical or leaves_it_to_backend(codec, within_node, transport.is_gloo):
            return CastCollective(transport, codec, timer, for_shards=scaled)
    return scaled
