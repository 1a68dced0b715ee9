"""
What the checks that every hook must pass need to know of one hook.

A feature whose hooks need more than the defaults lists them in `TRAITS`, in `features/<name>/traits.py`.
"""

from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path

from accelerate.comm_hooks.config.table import FEATURE_NAMES

from .ranks import THREE_BY_TWO, TWO_BY_TWO, UNEQUAL


@dataclass(frozen=True)
class Traits:
    """
    With the defaults, a hook meets every check in its strictest form.

    Args:
        options: Under these the hook compresses from the first step.
        lossless: With these as well, one step's error is within the hook's `average_error_bound`.
        pin: These stop a hook that changes its method as it runs from doing so.
        is_variant: Whether only its codec sets it apart from another hook. It skips the checks that no codec affects.
        ddp_cases: The names of the cases of `ddp/test_conformance.py` that it meets, if not all.
        machine_cases: Those that it meets on several machines, each with a layout.
        fewer_bytes: The factor that it saves on a matrix of side 1,024, if its line in `--help` names none.
        bucket_error: How far other buckets may move its result, or `None` if it compresses a bucket as a whole.
        resume_error: How far a resumed run's weights may end from those of one that never stopped.
    """

    options: dict = field(default_factory=dict)
    lossless: dict = field(default_factory=dict)
    pin: dict = field(default_factory=dict)
    is_variant: bool = False
    ddp_cases: tuple[str, ...] | None = None
    machine_cases: tuple[tuple[str, str], ...] = (("plain", TWO_BY_TWO), ("plain", UNEQUAL))
    fewer_bytes: float | None = None
    bucket_error: float | None = 0
    resume_error: float = 0


# The backend sums the casts, in an order that depends on a value's place in its bucket.
_OF_CASTS = {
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


@cache
def traits_of(hook):
    for name in FEATURE_NAMES:
        if Path(__file__).with_name("features").joinpath(name, "traits.py").exists():
            if traits := import_module(f".features.{name}.traits", __package__).TRAITS.get(hook):
                return traits
    return _OF_CASTS.get(hook, Traits())
