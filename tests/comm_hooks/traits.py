"""
What the checks that every hook must pass need to know of one hook.

A feature whose hooks need more than the defaults lists them in `TRAITS`, in `features/<name>/traits.py`.
"""

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from accelerate.comm_hooks import FEATURES


@dataclass(frozen=True)
class Traits:
    """
    Args:
        options: Under these the hook compresses from the first step.
        lossless: With these as well, one step's error is within the hook's `average_error_bound`.
        pin: These stop a hook that changes its method as it runs from doing so.
    """

    options: dict = field(default_factory=dict)
    lossless: dict = field(default_factory=dict)
    pin: dict = field(default_factory=dict)


def traits_of(hook):
    for name in reversed(FEATURES):
        if Path(__file__).with_name("features").joinpath(name, "traits.py").exists():
            if traits := import_module(f".features.{name}.traits", __package__).TRAITS.get(hook):
                return traits
    return Traits()
