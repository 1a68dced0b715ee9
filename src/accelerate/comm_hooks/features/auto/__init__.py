"""The hook `auto`, which times real training steps under several hooks and keeps the most exact of the fastest."""

import math
from collections.abc import Collection
from typing import TYPE_CHECKING

import torch

from ....utils.value_parsers import boolean, choose, is_off, show
from ...config.engine_options import EXCLUDE, WITHIN_NODE
from ...config.schema import Feature, Hook, Option, StateKey
from ...config.torch_hooks import RANDOM_SEED


if TYPE_CHECKING:
    from ...config.settings import Settings


# What `auto` chooses from, most exact first, with the bits that each sends for an element.
CANDIDATES = {"no": 32, "bf16": 16, "int8": 8, "int4": 4, "int2": 2, "int1": 1}


def _candidate(value: object) -> str:
    return "no" if is_off(value) else choose(value, CANDIDATES, "candidate")


def _caveat(settings: "Settings", device: torch.device, gradient_types: Collection[torch.dtype]) -> str | None:
    from ...runtime.clock import is_supported

    if settings.option("pin") is None and not is_supported(device):
        return f"`auto` cannot time {device.type} devices. Name a hook in its place."
    return None


def _choice_fault(value: object) -> str | None:
    return None if value is None or (isinstance(value, str) and value in CANDIDATES) else f"is {show(value)}"


def _seconds_fault(value: object) -> str | None:
    return None if isinstance(value, float) and math.isfinite(value) else f"is {show(value)}"


FEATURE = Feature(
    hooks=(
        Hook(
            "auto",
            "times your steps, then keeps the most exact fast hook",
            "features.auto.averager:AutoAverager",
            options=(
                Option("allow_int2", boolean, False, "Let int2 take part", in_wizard=True),
                Option(
                    "pin", _candidate, None, "Use this candidate, which may also be int2 or int1, and never search"
                ),
                EXCLUDE,
                RANDOM_SEED,
                WITHIN_NODE,
            ),
            state=(StateKey("choice", None, _choice_fault), StateKey("wait_seconds", 0.0, _seconds_fault)),
            timing=lambda options: None if options["pin"] else "trials of compression start at step 2",
            caveat=_caveat,
        ),
    )
)
