"""All advice on hooks: the report's, from the waits of one run, and `comm-bench`'s, from the timings of each hook."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...config.schema import Hook
from ...config.settings import Settings
from ...config.table import HOOKS, NO_HOOK
from ..auto.optimizers import FINE_HOOKS
from ..auto.policy import NEGLIGIBLE_WAIT, TOLERANCE


# What a hook must gain to be worth its rounding, as a share of a step. `auto` judges by the same figure.
LEAST_GAIN = NEGLIGIBLE_WAIT
# The share of a step from which a wait is worth a change. The mildest hook wins back half of it.
LEAST_WAIT = 2 * LEAST_GAIN
_NEXT_HOOK = {"fp16": "int8", "bf16": "int8", "int8": "int4", "int4": "int2"}


def _flags(hook: str | None, options: Mapping[str, object]) -> str:
    pairs = ",".join(f"{name}={value}" for name, value in options.items())
    return " ".join([f"--ddp_comm_hook {hook}"] * bool(hook) + [f"--ddp_comm_state_option {pairs}"] * bool(pairs))


def for_a_slow_link(
    settings: Settings,
    traffic: Sequence[str],
    runs_own_hook: bool,
    tolerates_noise: bool,
    first_step: int,
    gain: float,
) -> str:
    """What to try next. `gain` is how much faster a step would be without the wait, from `first_step` on."""
    hook, without = settings.built_in, f"Without that wait, a step would be {gain:.1f}x as fast."
    if hook and hook.start_option and first_step <= (start := settings.all_options[hook.start_option]):
        return f"{hook.name} compresses only from step {start}. To start sooner, lower `{hook.start_option}`."
    if "weights" in traffic and not settings.compressing_options:
        first_hook = "int4" if tolerates_noise else "int8"
        remedy = f"Try `{_flags(None if settings.has_hook else first_hook, {'weights': 'int8'})}`"
    elif not settings.has_hook or runs_own_hook:
        remedy = f"Try `{_flags('auto', {})}`"
    elif (following := _NEXT_HOOK.get(settings.name)) and (tolerates_noise or following in FINE_HOOKS):
        remedy = f"Try `{_flags(following, {})}`{', which can cost a little loss' * HOOKS[following].costs_loss}"
    else:
        return f"The link is still slow. {without} Accumulate gradients over more batches, or use larger ones."
    return f"The link is slow. {without}\n{remedy}, or compare all hooks: put `comm-bench` in place of `launch`."


def for_repeated_syncs(syncs: int) -> str:
    return (
        f"Each step exchanges gradients {syncs} times. If they add up, `accelerator.accumulate` or `no_sync` would "
        f"save {syncs - 1} of these exchanges."
    )


def for_a_slow_rank(rank: int | None) -> str:
    """`rank` is the one that is mostly last, if there is one."""
    if rank is None:
        return "The ranks take turns at being late, which no hook can mend. Even out their batches, as by length."
    return f"Rank {rank} is slow, which no hook can mend. Look at its data loading and its device."


class Candidate(NamedTuple):
    """A hook that was timed, with its median step, the steps' interquartile range and its gradient error."""

    name: str
    hook: Hook
    options: Mapping[str, object]
    step: float
    spread: float
    error: float


def recommend(
    candidates: Sequence[Candidate], plain_name: str, tolerates_noise: bool = True
) -> tuple[str | None, str]:
    """
    Returns the most exact of the fastest candidates that keep the loss, if any pays, and the advice in words. One of
    `candidates` must have no hook, and `plain_name` says what that is.
    """
    plain = next(each for each in candidates if each.name == NO_HOOK.name)
    keeps_loss = [
        each for each in candidates if not each.hook.costs_loss and (tolerates_noise or each.hook.name in FINE_HOOKS)
    ]
    paying = [
        each
        for each in keeps_loss
        if each.name != "auto"
        and plain.step - each.step > max(LEAST_GAIN * each.step, (each.spread + plain.spread) / 2)
    ]
    fastest = [each for each in paying if each.step <= TOLERANCE * min(other.step for other in paying)]
    best = min(fastest, key=lambda each: each.error, default=plain)
    lossy = [
        each.name
        for each in candidates
        if each not in keeps_loss and each.name != "auto" and (1 + LEAST_GAIN) * each.step < best.step
    ]
    costs = "known to cost loss" if tolerates_noise else "likely to cost loss under this optimizer"
    caveat = f"Faster a step but {costs}, so compare a full run first: {', '.join(lossy)}.\n" * bool(lossy)
    if best is plain:
        return None, f"{caveat}No hook pays on this link and workload. Keep {plain_name}."
    options = "".join(f"\n    {name}: {value}" for name, value in best.options.items())
    return best.name, (
        f"{caveat}Recommendation: {best.name}, {plain.step / best.step:.2f}x as fast as {plain_name}.\n"
        f"As a flag:\n  accelerate launch {_flags(best.hook.name, best.options)} ...\n"
        f"In the config file:\nddp_config:\n  ddp_comm_hook: {best.hook.name}"
        + f"\n  ddp_comm_state_option:{options}"
        * bool(options)
    )
