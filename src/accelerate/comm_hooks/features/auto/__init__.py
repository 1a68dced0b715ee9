"""
The communication hook `auto`, which times real training steps under several other hooks. Of those that are about as
fast as the fastest, it keeps the hook that compresses the gradients least.

Start reading at `policy.py`, which has the algorithm. `tuner.py` measures the steps and shares the timings among the
ranks. `averager.py` passes each gradient bucket to the hook whose turn it is.
"""

import math
from collections.abc import Collection

import torch

from ....utils.value_parsers import boolean, choose, is_off, show
from ...config.engine_options import RANDOM_SEED
from ...config.schema import Feature, Hook, Option, Options, StateKey
from .candidates import CANDIDATES


def _averager() -> type:
    from .averager import AutoAverager

    return AutoAverager


def _parse_candidate(value: object) -> str:
    return "no" if is_off(value) else choose(value, CANDIDATES, "candidate")


def _caveat(options: Options, device: torch.device, gradient_types: Collection[torch.dtype]) -> str | None:
    """
    Returns the text of a warning if the hook `auto` cannot time steps on `device`, and otherwise `None`.

    There is no warning if the option `pin` fixes the choice of hook, because nothing is timed then.
    """
    from ...runtime.clock import can_be_timed

    if options["pin"] is None and not can_be_timed(device):
        return f"`auto` cannot time {device.type} devices. Name a hook in its place."
    return None


def _validate_choice(value: object) -> str | None:
    return None if value is None or (isinstance(value, str) and value in CANDIDATES) else f"is {show(value)}"


def _validate_seconds(value: object) -> str | None:
    return None if isinstance(value, float) and math.isfinite(value) else f"is {show(value)}"


FEATURE = Feature(
    hooks=(
        Hook(
            "auto",
            "times your steps, then keeps the most exact fast hook",
            _averager,
            options=(
                Option("allow_int2", boolean, False, "Let int2 take part", in_wizard=True),
                Option(
                    "pin",
                    _parse_candidate,
                    None,
                    "Use this candidate, which may also be int2 or int1, and never search",
                ),
                RANDOM_SEED,
            ),
            state=(StateKey("choice", None, _validate_choice), StateKey("wait_seconds", 0.0, _validate_seconds)),
            describe_start=lambda options: None if options["pin"] else "trials of compression start at step 2",
            caveat=_caveat,
            menu_position=0,
        ),
    )
)
