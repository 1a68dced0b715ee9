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

    The values `auto`, `exact` and `flat` give the codec that sends values unchanged. Any other value is the name of a
    hook, such as `bf16`. That hook's codec is then returned.
    """
    return EXACT if within_node in UNROUNDED else HOOKS[within_node].implementation()()


def runs_hierarchically(topology: Topology, within_node: str) -> bool:
    """
    Returns whether gradients can be averaged within each machine first, and then between the machines.

    That needs several machines with the same number of ranks, at least two each. It also needs the user's option
    `within_node` to be other than `flat`, which makes all ranks exchange directly.
    """
    return topology.is_hierarchical and within_node != "flat"


def uses_backend_all_reduce(codec: Codec, within_node: str, is_gloo: bool) -> bool:
    """
    Returns whether to use the backend's own all-reduce even where this package could average within each machine first
    and then between machines.

    That is so for a codec that only casts to a floating-point type, on a backend other than gloo, if `within_node`,
    the user's option for the traffic within a machine, is left at `auto`. NCCL's all-reduce takes the machines into
    account itself, whereas gloo's is always a ring.
    """
    return within_node == "auto" and isinstance(codec, CastCodec) and not is_gloo


def within_node_for_shards(within_node: str) -> str:
    """
    Returns the value of `within_node`, the user's option for the traffic within a machine, to use for a collective
    that only reduce-scatters or all-gathers.

    `auto` becomes `exact` (uncompressed), and any other value is returned unchanged. `auto` and `exact` differ only in
    that `auto` may choose the backend's own all-reduce, which such a collective never runs.
    """
    return "exact" if within_node == "auto" else within_node


def describe_route(topology: Topology, within_node: str, by_backend: bool = False) -> str:
    """
    Returns a text for the user that starts with "Found" and says how the ranks are spread over machines. It is a part
    of the message that announces a hook when the hook is installed.

    If there are several machines with equally many ranks, at least two each, the text adds how gradients are averaged:
    by the backend, within each machine first, or directly between all ranks. If the machines have unequal numbers of
    ranks, the text advises making them equal.

    Args:
        topology: Which ranks share a machine.
        within_node: The user's option for the traffic within a machine. Here it matters only whether the value is
            `flat`, which makes all ranks exchange directly.
        by_backend: Whether the hook uses the backend's own all-reduce, such as NCCL's.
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
    Returns a `Collective`, an object with all-reduce, reduce-scatter and all-gather, that sends values in `codec`
    between the ranks of `transport`.

    - With several machines of equally many ranks, at least two each, the collective averages within each machine
      first, unless `within_node` is `flat`. Otherwise all ranks exchange encoded values directly.
    - If `codec` is a plain cast, an all-reduce uses the backend's own in place of the direct exchange. It also does so
      in place of averaging within each machine first, if `uses_backend_all_reduce` says so.
    - If a codec lacks the range of the values' type, the collective scales the values.

    Args:
        timer: Measures the time spent on encoding and decoding.
        within_node: The user's option for the traffic within a machine: `auto` or `exact` (uncompressed), `flat` (no
            separate average within machines), or a codec's name such as `bf16`.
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
