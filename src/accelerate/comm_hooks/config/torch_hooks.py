"""The rows of the hooks that torch itself has, with the options that its `PowerSGDState` takes."""

from typing import Any

import torch.distributed as dist

from ...utils.value_parsers import boolean, number, show
from .schema import Hook, Option


def _process_group(value: Any) -> "dist.ProcessGroup":
    if not isinstance(value, dist.ProcessGroup):
        raise ValueError(f"expected a process group of this rank, which only Python can pass, got {show(value)}")
    return value


_count = number(0, whole=True)
RANDOM_SEED = Option(
    "random_seed",
    number(0, 2**32 - 1, whole=True),
    0,
    "Seed of the hook's own random numbers. No global generator is touched",
)
_POWER_SGD_OPTIONS = (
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


def _power_sgd(name: str, help: str) -> Hook:
    return Hook(
        name,
        help,
        options=_POWER_SGD_OPTIONS,
        takes_wrapper=True,
        costs_loss=True,
        scatters=False,
        start_option="start_powerSGD_iter",
        # DDP's own size: with more buckets, torch's hook is likelier to deadlock.
        gloo_bucket_cap_mb=25,
        gloo_first_buckets_mb=(),
    )


NO = Hook("no", "exact all-reduce, as in plain DDP")
BF16 = Hook("bf16", "half the bytes, with float32's range")
FP16 = Hook("fp16", "half the bytes, finer than bf16, and scaled to keep float32's range")
POWER_SGD = _power_sgd("power_sgd", "low rank: the fewest bytes, at a clear cost in loss")
BATCHED_POWER_SGD = _power_sgd("batched_power_sgd", "PowerSGD on whole buckets: cheaper and coarser")
TORCH_HOOKS = (BF16, FP16, POWER_SGD, BATCHED_POWER_SGD, NO)
