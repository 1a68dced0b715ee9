"""Chooses the collective that suits a codec, the backend and the way in which the ranks are spread over machines."""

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
    """
    Returns the codec for the traffic within a machine, given the value of the option `within_node`.

    The values `auto`, `exact` and `flat` give the exact codec. Any other value is the name of a hook, such as `bf16`.
    """
    return EXACT if within_node in UNROUNDED else HOOKS[within_node].implementation()()


def runs_hierarchically(topology: Topology, within_node: str) -> bool:
    """
    Returns whether averaging within each machine first is both possible on `topology` and allowed by `within_node`.
    """
    return topology.is_hierarchical and within_node != "flat"


def uses_backend_all_reduce(codec: Codec, within_node: str, is_gloo: bool) -> bool:
    """
    Returns whether to use the backend's own all-reduce even where a hierarchical collective is possible.

    That is so for a plain floating-point codec on a backend other than gloo, if `within_node` is left at `auto`.
    NCCL's all-reduce takes the machines into account itself, whereas gloo's is always a ring.
    """
    return within_node == "auto" and isinstance(codec, CastCodec) and not is_gloo


def within_node_for_shards(within_node: str) -> str:
    """
    Returns the value of `within_node` to use for a collective that only reduce-scatters or all-gathers.

    `auto` becomes `exact`. The two differ only in that `auto` may choose the backend's own all-reduce, which such a
    collective never runs.
    """
    return "exact" if within_node == "auto" else within_node


def describe_route(topology: Topology, within_node: str, by_backend: bool = False) -> str:
    """
    Returns the sentence of the start-up line that says which machines were found, and how gradients are averaged
    across them.

    Args:
        by_backend: Whether the hook uses the backend's own all-reduce.
    """
    if by_backend and topology.is_hierarchical:
        return f"Found {topology}, and the backend's own all-reduce averages them."
    if runs_hierarchically(topology, within_node):
        return f"Found {topology}, so ranks combine within each machine, which sends one copy to the others."
    if not topology.is_even:
        return (
            f"Found {topology}. Machines of unequal size fall back to a flat exchange, which sends more between them: "
            "give each as many ranks."
        )
    if topology.is_hierarchical:
        return f"Found {topology}, and `within_node=flat` keeps the exchange flat."
    return f"Found {topology}."


def make_collective(
    transport: Transport, codec: Codec, timer: Timer = nullcontext, within_node: str = "auto"
) -> Collective:
    """
    Returns the collective that sends values in `codec` between the ranks of `transport`.

    - With several machines of several ranks each, the collective averages within each machine first, unless
      `within_node` is `flat`. Otherwise all ranks exchange encoded values directly.
    - If `codec` is a plain cast, an all-reduce uses the backend's own in place of the direct exchange. It also does so
      in place of the hierarchical one if `uses_backend_all_reduce` says so.
    - If a codec lacks the range of the values' type, the collective scales the values.

    Args:
        timer: Measures the time spent on encoding and decoding.
        within_node: The option of that name, which sets what the ranks of one machine send each other.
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
        if not is_hierarchical or uses_backend_all_reduce(codec, within_node, transport.is_gloo):
            return CastCollective(transport, codec, timer, for_shards=scaled)
    return scaled
