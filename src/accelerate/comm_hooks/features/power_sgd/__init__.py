"""
Provides the hooks `power_sgd` and `batched_power_sgd`, which send low-rank approximations of the gradients.

They implement PowerSGD (Vogels et al., 2019), replace torch's two PowerSGD hooks, and take the same options. Start
reading at `averager.py`, which writes the algorithm out as numbered steps. `batched.py` holds the second hook.
"""

from collections.abc import Callable

import torch.distributed as dist

from ....utils.value_parsers import boolean, number, show
from ...config.engine_options import RANDOM_SEED
from ...config.schema import Feature, Hook, Option
from .state_keys import STATE


def _process_group(value: object) -> "dist.ProcessGroup":
    """Parses the option `process_group`. Returns `value` if it is a process group, and raises `ValueError` if not."""
    if not isinstance(value, dist.ProcessGroup):
        raise ValueError(f"expected a process group of this rank, which only Python can pass, got {show(value)}")
    return value


_count = number(0, whole=True)
_OPTIONS = (
    Option("matrix_approximation_rank", number(1, whole=True), 1, "Rank of the approximation", in_wizard=True),
    Option("start_powerSGD_iter", _count, 1000, "Steps to run before compression starts", in_wizard=True),
    Option("min_compression_rate", number(0), 2, "Compress a matrix only if it shrinks by more than this factor"),
    Option("use_error_feedback", boolean, True, "Add what a step left out to the next step"),
    Option("warm_start", boolean, True, "Start each step from the last step's factor"),
    Option("orthogonalization_epsilon", number(0), 0, "Fade out directions this much weaker than the strongest"),
    RANDOM_SEED,
    Option("compression_stats_logging_frequency", _count, 10_000, "Steps between log lines on the compression"),
    Option("batch_tensors_with_same_shape", boolean, False, "Orthogonalize factors of one shape in one call"),
    Option("process_group", _process_group, None, "Average over this group instead of the model's. Python only"),
)


def _averager() -> type:
    from .averager import PowerSGDAverager

    return PowerSGDAverager


def _batched_averager() -> type:
    from .batched import BatchedPowerSGDAverager

    return BatchedPowerSGDAverager


def _hook(name: str, help: str, implementation: Callable[[], type]) -> Hook:
    """
    Returns the `Hook` record that registers one of the two PowerSGD hooks, with their common options and saved state.

    `name` is the value of `comm_hook` that selects the hook, and `help` is its one-line description. `implementation`
    imports and returns the class that averages the gradients.
    """
    return Hook(
        name,
        help,
        implementation,
        _OPTIONS,
        STATE,
        takes_wrapper=True,
        costs_loss=True,
        supports_reduce_scatter=False,
        start_option="start_powerSGD_iter",
        menu_position=3,
        gloo_bucket_cap_mb=12,
        gloo_first_buckets_mb=(),
    )


FEATURE = Feature(
    hooks=(
        _hook("power_sgd", "low rank: the fewest bytes, at a clear cost in loss", _averager),
        _hook("batched_power_sgd", "PowerSGD on whole buckets: cheaper and coarser", _batched_averager),
    )
)
