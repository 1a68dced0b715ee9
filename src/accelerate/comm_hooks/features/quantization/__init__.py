"""
Provides the hooks `int8`, `int4`, `int2` and `int1`, which quantize gradients to that many bits a value.

Start reading at `codecs.py`, which has one codec class for each hook. `kernels/torch_ops.py` writes the algorithm out
as numbered steps, and `wire_format.py` describes the bytes that are sent. `fused.py` runs a whole bucket through
Triton's kernels on a GPU.
"""

from functools import partial

from ...config.engine_options import RANDOM_SEED
from ...config.schema import Feature, Hook


def _codec(bits: int) -> type:
    """Returns the codec class for `bits` bits a value. The import waits until a hook is used."""
    from .codecs import Int1Codec, Int2Codec, Int4Codec, Int8Codec

    return {8: Int8Codec, 4: Int4Codec, 2: Int2Codec, 1: Int1Codec}[bits]


def _fused_classes() -> list[type]:
    """Returns this feature's subclasses of core classes, which do the same work with Triton's kernels."""
    from .fused import FusedScaler, FusedTables

    return [FusedTables, FusedScaler]


FEATURE = Feature(
    hooks=(
        Hook(
            "int8",
            "4x fewer bytes, in 8-bit blocks",
            partial(_codec, 8),
            (RANDOM_SEED,),
            as_intra_node="the same, in 8 bits within a machine, for one that is slow inside as well",
        ),
        Hook("int4", "7x fewer bytes, in 4-bit blocks", partial(_codec, 4), (RANDOM_SEED,)),
        Hook("int2", "14x fewer bytes, at some cost in loss", partial(_codec, 2), (RANDOM_SEED,), costs_loss=True),
        Hook("int1", "27x fewer bytes, at more cost in loss", partial(_codec, 1), (RANDOM_SEED,), costs_loss=True),
    ),
    fused_classes=_fused_classes,
)
