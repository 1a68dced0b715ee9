"""All advice on hooks: the report's, from the waits of one run, and `comm-bench`'s, from the timings of each hook."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...config.schema import Hook
from ...config.settings import Settings
from ...config.table import HOOKS, NO_HOOK
from ...handle import Handle
from ..auto.optimizers import FINE_HOOKS
from ..auto.policy import NEGLIGIBLE_WAIT, TOLERANCE
from ..fsdp2.handle import FSDP2Handle
from ..local_steps.options import period_of


# What a hook must gain to be worth its rounding, as a share of a step. `auto` judges by the same figure.
LEAST_GAIN = NEGLIGIBLE_WAIT
# The share of a step from which a wait is worth a change. The mildest hook wins back half of it.
LEAST_WAIT = 2 * LEAST_GAIN
# How many times as fast a setting that costs loss must make a step, to be advised.
LEAST_LOSSY_GAIN = 1.3
# The share of a step's compute for which backward hides a transfer.
_HIDDEN = 2 / 3
_NEXT_HOOK = {"fp16": "int8", "bf16": "int8", "int8": "int4", "int4": "int2"}
# The bytes of `int4` over those of other hooks.
_INT4_OVER = {"no": 1 / 7.5, "fp16": 1 / 3.8, "bf16": 1 / 3.8, "int8": 1 / 1.9}
_STRONG = ("int4", "int2", "int1")
LOCAL_STEPS = (
    "Even int4 waits for this link. `--ddp_comm_hook int4 --ddp_sync_every 16` sends a sixteenth as much, but can "
    "cost loss."
)


def _flags(hook: str | None, options: Mapping[str, object]) -> str:
    pairs = ",".join(f"{name}={value}" for name, value in options.items())
    return " ".join([f"--ddp_comm_hook {hook}"] * bool(hook) + [f"--ddp_comm_state_option {pairs}"] * bool(pairs))


@dataclass(frozen=True)
class Setup:
    """What advice needs to know of a model, as its `Handle` has it. The model may be gone when that is printed."""

    settings: Settings
    parallelism: str = "DDP"
    traffic: tuple[str, ...] = ("gradients",)
    runs_own_hook: bool = False
    overlaps_waits: bool = False
    can_round_weights: bool = False
    obstacle: str | None = None
    period: int = 1

    @classmethod
    def of(cls, handle: Handle) -> "Setup":
        return cls(
            handle.settings,
            handle.parallelism,
            handle.traffic,
            handle.runs_own_hook,
            handle.overlaps_waits,
            can_round_weights=handle.can_round_weights
            if isinstance(handle, FSDP2Handle)
            else "weights" in handle.traffic,
            obstacle=handle.obstacle,
            period=period_of(handle),
        )

    @property
    def could_step_locally(self) -> bool:
        return self.parallelism == "DDP" and self.period == 1 and not self.can_round_weights


def for_a_slow_link(
    setup: Setup, tolerates_noise: bool, first_step: int, gain: float, on_interface: str, is_mostly_local: bool
) -> str:
    """
    What to try next.

    Args:
        gain: How much faster a step would be without the wait, from `first_step` on.
        on_interface: What to check in the network, which costs no loss and so comes before any setting.
        is_mostly_local: Whether most steps were local. If not, a longer `sync_every` would save little.
    """
    settings = setup.settings
    hook = settings.built_in
    if hook and hook.start_option and first_step <= (start := settings.all_options[hook.start_option]):
        return f"{hook.name} compresses only from step {start}. To start sooner, lower `{hook.start_option}`."
    still = "still " if settings.has_hook or setup.period > 1 else ""
    lines = [f"The link is {still}slow. Without that wait, a step would be {gain:.1f}x as fast.", on_interface]
    if setup.obstacle:
        lines.append(f"No hook can mend that here: {setup.obstacle}.")
    elif setup.period > 1 and settings.has_hook and not is_mostly_local:
        lines.append("Most steps still averaged their gradients. Read the report again once local steps have begun.")
    else:
        lines.append(_next_setting(setup, tolerates_noise, gain))
        if tolerates_noise and setup.could_step_locally and _gain_over_int4(settings.name, gain) >= LEAST_LOSSY_GAIN:
            lines.append(LOCAL_STEPS)
    return "\n".join(filter(None, lines))


def _gain_of_half_the_bytes(gain: float) -> float:
    """`gain` is that of sending nothing. Times are in units of a step's compute, a part of which hides a transfer."""
    transfer = gain - 1 + _HIDDEN
    return gain / (1 + max(transfer / 2 - _HIDDEN, 0))


def _gain_over_int4(hook: str, gain: float) -> float:
    """The most that local steps could gain once the hook is `int4` or stronger. `gain` is the most under `hook`."""
    return gain if hook in _STRONG else 1 + (gain - 1) * _INT4_OVER.get(hook, 1) - _HIDDEN


def _next_setting(setup: Setup, tolerates_noise: bool, gain: float) -> str:
    """The setting that goes one step further than those in force. One that costs loss must be worth that."""
    settings, first_hook = setup.settings, "int4" if tolerates_noise else "int8"
    is_worth_loss = _gain_of_half_the_bytes(gain) >= LEAST_LOSSY_GAIN
    larger_steps = "Accumulate gradients over more batches, or use larger ones."
    if setup.period > 1:
        if not settings.has_hook:
            return f"Try `{_flags(first_hook, {})}`."
        return f"Try `--ddp_sync_every {2 * setup.period}`, which can cost loss." if is_worth_loss else larger_steps
    following = _NEXT_HOOK.get(settings.name)
    if setup.can_round_weights and not settings.compressing_options:
        remedy = f"`{_flags(None if settings.has_hook else first_hook, {'weights': 'int8'})}`"
    elif not settings.has_hook or setup.runs_own_hook:
        remedy = f"`{_flags('auto', {})}`"
    elif following is None or not (tolerates_noise or following in FINE_HOOKS):
        return larger_steps
    elif not HOOKS[following].costs_loss:
        remedy = f"`{_flags(following, {})}`"
    elif is_worth_loss:
        remedy = f"`{_flags(following, {})}`, which can cost a little loss"
    else:
        return larger_steps
    return f"Try {remedy}, or compare all hooks: put `comm-bench` in place of `launch`."


def for_script_collectives(token_share: float, late_rank: int | None) -> str:
    """`token_share` is the part of their time that is Trainer's count of tokens. `late_rank` makes the others wait."""
    if late_rank is not None:
        return f"In the script's own collectives, the others wait for rank {late_rank}. Look at its data loading."
    if token_share > 0.5:
        return (
            "Trainer waits for a round trip in each step to count the tokens of all ranks. Set "
            "`average_tokens_across_devices=False` to save that. Each rank then divides its loss by its own number of "
            "tokens, so a token in a short batch weighs more than one in a long batch. If all batches have equally "
            "many tokens, nothing changes."
        )
    return (
        "No hook can shorten the script's own collectives. Call `gather`, `reduce` and `wait_for_everyone` less "
        "often, as by adding metrics up on each rank until they are logged."
    )


def still_waits(over_floor: float, speedup: float) -> bool:
    """Whether a hook's timed step is far from the floor, and plain training's is further still, as on a slow link."""
    return over_floor > 1.5 and speedup > 2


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
    candidates: Sequence[Candidate], plain_name: str, tolerates_noise: bool = True, period: int = 1
) -> tuple[str | None, str]:
    """
    Returns the most exact of the fastest candidates that keep the loss, if any pays, and the advice in words. One of
    `candidates` must have no hook, and `plain_name` says what that is. The others ran under `sync_every=period`.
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
        if each not in keeps_loss and each.name != "auto" and LEAST_LOSSY_GAIN * each.step <= best.step
    ]
    costs = "known to cost loss" if tolerates_noise else "likely to cost loss under this optimizer"
    caveat = f"Faster a step but {costs}, so compare a full run first: {', '.join(lossy)}.\n" * bool(lossy)
    if best is plain:
        return None, f"{caveat}No hook pays on this link and workload. Keep {plain_name}."
    options = "".join(f"\n    {name}: {value}" for name, value in best.options.items())
    section = f"ddp_config:\n  ddp_comm_hook: {best.hook.name}" + f"\n  ddp_comm_state_option:{options}" * bool(
        options
    )
    is_local = period > 1
    return best.name, (
        f"{caveat}Recommendation: {best.name}, {plain.step / best.step:.2f}x as fast as {plain_name}.\n"
        + "That is with local steps, which can cost loss, so compare a full run first.\n" * is_local
        + f"As a flag:\n  accelerate launch {_flags(best.hook.name, best.options)}"
        + f" --ddp_sync_every {period}" * is_local
        + f" ...\nIn the config file:\n{section}"
        + f"\n  ddp_sync_every: {period}" * is_local
    )
