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
    """
    Imports and returns the class that quantizes gradients to `bits` bits a value, which is 8, 4, 2 or 1.

    The import is inside the function, so that it happens only when the class is needed.
    """
    from .codecs import Int1Codec, Int2Codec, Int4Codec, Int8Codec

    return {8: Int8Codec, 4: Int4Codec, 2: Int2Codec, 1: Int1Codec}[bits]


def _fused_classes() -> list[type]:
    """
    Imports and returns the subclasses of `CodecTables` and `Scaler` that use Triton's kernels where those run.

    `FusedTables` encodes and decodes messages, and `FusedScaler` scales gradients into float16's range.
    """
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
