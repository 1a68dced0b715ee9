from dataclasses import replace

from ...ranks import THREE_BY_TWO, TWO_BY_TWO, UNEQUAL
from ...traits import Traits


_POWER_SGD = Traits(
    options={"start_powerSGD_iter": 0, "matrix_approximation_rank": 2},
    lossless={"matrix_approximation_rank": 1000, "min_compression_rate": 0},
    machine_cases=(("plain", UNEQUAL), ("unused_view", THREE_BY_TWO), ("autocast_backward", TWO_BY_TWO)),
    # At rank 2, two factors stand for the matrix.
    fewer_bytes=1024 / 4,
    bucket_error=1e-3,
    resume_error=1e-5,
)
TRAITS = {
    "power_sgd": _POWER_SGD,
    # It also sends a byte for each row.
    "batched_power_sgd": replace(
        _POWER_SGD,
        machine_cases=(("plain", UNEQUAL), ("awkward", TWO_BY_TWO)),
        fewer_bytes=1024 / 4.25,
        bucket_error=None,
        resume_error=0.3,
    ),
}
LOW_RANK = list(TRAITS)
