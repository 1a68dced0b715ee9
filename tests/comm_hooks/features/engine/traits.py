from ...ranks import THREE_BY_TWO, TWO_BY_TWO, UNEQUAL
from ...traits import Traits


# The backend sums the casts, in an order that depends on a value's place in its bucket.
TRAITS = {
    "fp16": Traits(
        machine_cases=(
            ("plain", UNEQUAL),
            ("static_graph", TWO_BY_TWO),
            ("no_sync", TWO_BY_TWO),
            ("sparse", TWO_BY_TWO),
            ("awkward", THREE_BY_TWO),
            ("reentrant_checkpointing", TWO_BY_TWO),
            ("fp16", TWO_BY_TWO),
        ),
        fewer_bytes=2,
        bucket_error=2e-3,
    ),
    "bf16": Traits(
        is_variant=True,
        ddp_cases=("plain", "three_ranks", "awkward", "bf16", "fp16", "fp64"),
        machine_cases=(("default_buckets_static", TWO_BY_TWO), ("checkpointing", TWO_BY_TWO)),
        fewer_bytes=2,
        bucket_error=1e-2,
    ),
}
