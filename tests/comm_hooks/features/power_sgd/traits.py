from ...traits import Traits


LOW_RANK = ["power_sgd", "batched_power_sgd"]
_BOTH = Traits(
    options={"start_powerSGD_iter": 0, "matrix_approximation_rank": 2},
    lossless={"matrix_approximation_rank": 1000, "min_compression_rate": 0},
)
TRAITS = dict.fromkeys(LOW_RANK, _BOTH)
