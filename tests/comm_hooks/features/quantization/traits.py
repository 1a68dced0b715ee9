from accelerate.comm_hooks.features.quantization import FEATURE

from ...ranks import THREE_BY_TWO, TWO_BY_TWO, UNEQUAL
from ...traits import Traits


CODECS = {hook.name: hook.implementation()() for hook in FEATURE.hooks}
_SHAPES_AND_TYPES = ("plain", "three_ranks", "awkward", "bf16", "fp16", "fp64")

TRAITS = {
    "int4": Traits(
        machine_cases=(
            ("plain", UNEQUAL),
            ("bucket_view", TWO_BY_TWO),
            ("synced_accumulation", TWO_BY_TWO),
            ("awkward", THREE_BY_TWO),
            ("unused", TWO_BY_TWO),
            ("compiled", TWO_BY_TWO),
        )
    ),
    "int8": Traits(
        is_variant=True, ddp_cases=_SHAPES_AND_TYPES, machine_cases=(("one_bucket", TWO_BY_TWO), ("fp64", TWO_BY_TWO))
    ),
    "int2": Traits(
        is_variant=True, ddp_cases=_SHAPES_AND_TYPES, machine_cases=(("tied", TWO_BY_TWO), ("bf16", TWO_BY_TWO))
    ),
    "int1": Traits(is_variant=True, ddp_cases=_SHAPES_AND_TYPES, machine_cases=(("default_buckets", THREE_BY_TWO),)),
}
