"""The INT hooks, which quantize gradients to 8, 4, 2 or 1 bits a value."""

from ...config.engine_options import EXCLUDE, WITHIN_NODE
from ...config.schema import Feature, Hook
from ...config.torch_hooks import RANDOM_SEED


_CODECS = "features.quantization.codecs"
_OPTIONS = (EXCLUDE, RANDOM_SEED, WITHIN_NODE)

FEATURE = Feature(
    hooks=(
        Hook(
            "int8",
            "4x fewer bytes, in 8-bit blocks",
            f"{_CODECS}:Int8Codec",
            _OPTIONS,
            as_intra_node="the same, in 8 bits within a machine, for one that is slow inside as well",
        ),
        Hook("int4", "7x fewer bytes, in 4-bit blocks", f"{_CODECS}:Int4Codec", _OPTIONS),
        Hook("int2", "14x fewer bytes, at some cost in loss", f"{_CODECS}:Int2Codec", _OPTIONS, costs_loss=True),
        Hook("int1", "27x fewer bytes, at more cost in loss", f"{_CODECS}:Int1Codec", _OPTIONS, costs_loss=True),
    ),
    codec_tables="features.quantization.fused:FusedTables",
)
