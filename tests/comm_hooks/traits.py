"""
What the checks that every hook must pass need to know of one hook.

A feature whose hooks need more than the defaults lists them in `TRAITS`, in `features/<name>/traits.py`.
"""

from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path

from accelerate.comm_hooks import FEATURES

from .ranks import TWO_BY_TWO, UNEQUAL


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


@cache
def traits_of(hook):
    for name in reversed(FEATURES):
        if Path(__file__).with_name("features").joinpath(name, "traits.py").exists():
            if traits := import_module(f".features.{name}.traits", __package__).TRAITS.get(hook):
                return traits
    return Traits()
