"""
The INT hooks, which quantize gradients to 8, 4, 2 or 1 bits a value. Start reading at `codecs.py`.
"""

from functools import partial

from ...config.engine_options import RANDOM_SEED
from ...config.schema import Feature, Hook


def _codec(bits: int) -> type:
    from .codecs import Int1Codec, Int2Codec, Int4Codec, Int8Codec

    return {8: Int8Codec, 4: Int4Codec, 2: Int2Codec, 1: Int1Codec}[bits]


def _fused_classes() -> list[type]:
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
