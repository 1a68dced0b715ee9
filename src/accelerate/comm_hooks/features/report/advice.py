"""
Chooses and words all advice on communication settings.

The report of `--ddp_comm_report` calls the `advise_on_*` functions with the waiting times of one run. `accelerate
comm-bench` calls `recommend` with the step times of every hook. A setting that "costs loss" is one that can leave the
final training loss higher than without compression.
"""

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


# The share of a step's time that a hook must save to be worth its rounding error. `auto` uses the same figure.
LEAST_GAIN = NEGLIGIBLE_WAIT
# A wait gets advice if it takes at least this share of a step. Even the mildest hook saves half of the wait.
LEAST_WAIT = 2 * LEAST_GAIN
# A setting that can raise the loss is advised only if it makes a step at least this many times as fast.
LEAST_LOSSY_GAIN = 1.3
# The share of a step's compute time that can overlap with a transfer, which is that of the backward pass.
_OVERLAPPED_SHARE = 2 / 3
_NEXT_HOOK = {"fp16": "int8", "bf16": "int8", "int8": "int4", "int4": "int2"}
# The bytes that `int4` sends, divided by the bytes that each other hook sends.
_INT4_BYTE_RATIO = {"no": 1 / 7.5, "fp16": 1 / 3.8, "bf16": 1 / 3.8, "int8": 1 / 1.9}
_INT4_OR_STRONGER = ("int4", "int2", "int1")
LOCAL_STEPS = (
    "This link is too slow even for int4 alone. `--ddp_comm_hook int4 --ddp_sync_every 16` sends a sixteenth as much, "
    "but can cost loss."
)


def _flags(hook: str | None, options: Mapping[str, object]) -> str:
    """
    Returns the flags of `accelerate launch` that select the communication hook `hook` and its `options`. The flag for
    the hook is left out if `hook` is `None`, and the flag for the options if `options` is empty.
    """
    pairs = ",".join(f"{name}={value}" for name, value in options.items())
    flags = []
    if hook:
        flags.append(f"--ddp_comm_hook {hook}")
    if pairs:
        flags.append(f"--ddp_comm_state_option {pairs}")
    return " ".join(flags)


@dataclass(frozen=True)
class Setup:
    """
    The facts about a model's communication on which the advice of `--ddp_comm_report` and `comm-bench` depends.

    They are copied from the model's `Handle` (the object that manages its hook), because the model may have been freed
    when the last report is printed.

    Args:
        settings: The communication settings in force.
        parallelism: The kind of parallel training, such as "DDP" or "FSDP2".
        traffic: What the ranks send each other, such as `("gradients", "weights")`.
        runs_own_hook: Whether the hook is one that the user wrote.
        overlaps_waits: Whether the device may compute during the measured waits, which are then upper bounds.
        can_round_weights: Whether weights are sent too, so that the option `weights=int8` would save bytes.
        no_compression_reason: Why no hook can make this model send less, if that is so.
        period: The setting `sync_every`: how many optimizer steps the ranks take on their own ("local steps") between
            two averagings. It is 1 in ordinary training.
    """

    settings: Settings
    parallelism: str = "DDP"
    traffic: tuple[str, ...] = ("gradients",)
    runs_own_hook: bool = False
    overlaps_waits: bool = False
    can_round_weights: bool = False
    no_compression_reason: str | None = None
    period: int = 1

    @classmethod
    def of(cls, handle: Handle) -> "Setup":
        """
        Returns a snapshot of how a model communicates: its hook settings, whether it uses DDP or FSDP2, what it sends,
        whether that can be compressed, and its `sync_every`.

        `handle` is the object that manages the model's communication hook. `--ddp_comm_report` and `comm-bench` base
        their advice on the snapshot, which stays usable after the model has been freed.
        """
        if isinstance(handle, FSDP2Handle):
            can_round_weights = handle.can_round_weights
        else:
            can_round_weights = "weights" in handle.traffic
        return cls(
            handle.settings,
            handle.parallelism,
            handle.traffic,
            handle.runs_own_hook,
            handle.overlaps_waits,
            can_round_weights=can_round_weights,
            no_compression_reason=handle.no_compression_reason,
            period=period_of(handle),
        )

    @property
    def could_step_locally(self) -> bool:
        """
        Whether the user may be advised to take local steps, that is, to average only every `sync_every` optimizer
        steps.

        That is so if the model uses DDP, `sync_every` is still 1, and the ranks send no weights, as a sharded
        optimizer would.
        """
        return self.parallelism == "DDP" and self.period == 1 and not self.can_round_weights


def advise_on_slow_link(
    setup: Setup, tolerates_noise: bool, first_step: int, gain: float, on_interface: str, is_mostly_local: bool
) -> str:
    """
    Returns the lines of `--ddp_comm_report` on what to try when the network link is the bottleneck.

    Args:
        setup: The model's settings and kind of parallel training.
        tolerates_noise: Whether the optimizer is known to train well on gradients of fewer than 8 bits.
        first_step: The number of the first step that was measured. If a hook that starts late, as PowerSGD does, had
            not begun to compress by then, the advice says only that.
        gain: How many times as fast a step would be without the wait for the link.
        on_interface: A sentence of advice on the network interface, or an empty string. It comes before any setting,
            because it cannot raise the loss.
        is_mostly_local: Whether most measured steps were local steps, which under `sync_every` skip the averaging of
            gradients between the model's replicas. If not, a larger `sync_every` would save little.
    """
    settings = setup.settings
    hook = settings.built_in
    if hook and hook.start_option and first_step <= (start := settings.all_options[hook.start_option]):
        return f"{hook.name} compresses only from step {start}. To start sooner, lower `{hook.start_option}`."
    still = "still " if settings.has_hook or setup.period > 1 else ""
    lines = [f"The link is {still}slow. Without that wait, a step would be {gain:.1f}x as fast.", on_interface]
    if setup.no_compression_reason:
        lines.append(f"No hook can mend that here: {setup.no_compression_reason}.")
    elif setup.period > 1 and settings.has_hook and not is_mostly_local:
        lines.append("Most steps still averaged their gradients. Read the report again once local steps have begun.")
    else:
        lines.append(_next_setting(setup, tolerates_noise, gain))
        if tolerates_noise and setup.could_step_locally and _gain_over_int4(settings.name, gain) >= LEAST_LOSSY_GAIN:
            lines.append(LOCAL_STEPS)
    return "\n".join(filter(None, lines))


def _gain_of_half_the_bytes(gain: float) -> float:
    """
    Estimates how many times as fast a step would be if it sent half as many bytes.

    `gain` is the speed-up from sending nothing. With a step's compute time as the unit, the step now takes `gain`. Its
    transfer takes `gain - 1 + _OVERLAPPED_SHARE`, because part of the transfer overlaps with the backward pass.
    """
    transfer = gain - 1 + _OVERLAPPED_SHARE
    return gain / (1 + max(transfer / 2 - _OVERLAPPED_SHARE, 0))


def _gain_over_int4(hook: str, gain: float) -> float:
    """
    Estimates the largest further speed-up that local steps (averaging only every few optimizer steps) could give once
    the hook is `int4`. If the current hook, `hook`, already sends 4 bits or fewer, the estimate is for that hook.

    `gain` is the speed-up from removing the whole wait for the link under the current `hook`.
    """
    return gain if hook in _INT4_OR_STRONGER else 1 + (gain - 1) * _INT4_BYTE_RATIO.get(hook, 1) - _OVERLAPPED_SHARE


def _next_setting(setup: Setup, tolerates_noise: bool, gain: float) -> str:
    """
    Returns a sentence that advises the user which communication setting to try next to send less, such as `int8` after
    `fp16`. `setup` holds the current settings.

    `gain` is how many times as fast a step would be without its wait for the network. From `gain`, the function
    estimates the speed-up from sending half the bytes. A setting that can raise the loss is advised only if that
    estimate reaches `LEAST_LOSSY_GAIN`. If no setting is left to advise, the sentence suggests larger batches.

    `tolerates_noise` says whether the optimizer is known to train well on gradients of fewer than 8 bits.
    """
    settings, first_hook = setup.settings, "int4" if tolerates_noise else "int8"
    is_worth_loss = _gain_of_half_the_bytes(gain) >= LEAST_LOSSY_GAIN
    larger_steps = "Accumulate gradients over more batches, or use larger ones."
    if setup.period > 1:
        if not settings.has_hook:
            return f"Try `{_flags(first_hook, {})}`."
        return f"Try `--ddp_sync_every {2 * setup.period}`, which can cost loss." if is_worth_loss else larger_steps
    next_hook = _NEXT_HOOK.get(settings.name)
    if setup.can_round_weights and not settings.compressing_options:
        remedy = f"`{_flags(None if settings.has_hook else first_hook, {'weights': 'int8'})}`"
    elif not settings.has_hook or setup.runs_own_hook:
        remedy = f"`{_flags('auto', {})}`"
    elif next_hook is None or not (tolerates_noise or next_hook in FINE_HOOKS):
        return larger_steps
    elif not HOOKS[next_hook].costs_loss:
        remedy = f"`{_flags(next_hook, {})}`"
    elif is_worth_loss:
        remedy = f"`{_flags(next_hook, {})}`, which can cost a little loss"
    else:
        return larger_steps
    return f"Try {remedy}, or compare all hooks: put `comm-bench` in place of `launch`."


def advise_on_script_collectives(token_share: float, late_rank: int | None) -> str:
    """
    Returns the advice of `--ddp_comm_report` for a script that spends much time in collectives that it calls itself,
    such as `gather`.

    Args:
        token_share: The share of that time in which transformers' Trainer gathers the number of tokens in a batch.
        late_rank: The rank that the other ranks wait for in these collectives, or `None` if there is no such rank.
    """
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
    """
    Returns whether a hook that `comm-bench` has timed is still held up by a slow network link, which is taken to be so
    if `over_floor > 1.5` and `speedup > 2`.

    Args:
        over_floor: The hook's step time, divided by the time of a step without any communication.
        speedup: The step time without a hook, divided by the hook's step time. A high value shows that the link is
            slow.
    """
    return over_floor > 1.5 and speedup > 2


def advise_on_repeated_syncs(syncs: int) -> str:
    """
    Returns the advice of `--ddp_comm_report` for a training loop that averages gradients `syncs` times in each
    optimizer step, where once might do.
    """
    return (
        f"Each step exchanges gradients {syncs} times. If they add up, `accelerator.accumulate` or `no_sync` would "
        f"save {syncs - 1} of these exchanges."
    )


def advise_on_slow_rank(rank: int | None) -> str:
    """
    Returns the advice of `--ddp_comm_report` for processes that wait for a slower process at each averaging of
    gradients. `rank` is the process that is usually the last, or `None` if they take turns at being late.
    """
    if rank is None:
        return "The ranks take turns at being late, which no hook can mend. Even out their batches, as by length."
    return f"Rank {rank} is slow, which no hook can mend. Look at its data loading and its device."


class Candidate(NamedTuple):
    """
    The result of timing one hook in `comm-bench`.

    Args:
        name: The name in `comm-bench`'s table of results, such as "int4" or "int4+weights".
        hook: The hook that was timed.
        options: The options that the hook ran with.
        step: The median time of a step, in milliseconds.
        spread: The interquartile range of the step times, in milliseconds.
        error: The relative error that the hook causes in the averaged gradients, or the hook's declared bound if the
            error was not measured.
    """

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
    Chooses the communication hook that `comm-bench` recommends. Returns (the chosen candidate's name, the text to
    print). The name is `None` if no hook is worth using.

    1. The hook `auto`, which only picks among the others, is left out, and so are hooks that can raise the loss. The
       text mentions the latter if they are much faster.
    2. A hook pays if it beats training without a hook by more than 5% (`LEAST_GAIN`) of its own step time, and by more
       than the noise in the timings.
    3. Among the paying hooks that are within 3% (`TOLERANCE`) of the fastest, the hook with the smallest gradient
       error wins.

    Args:
        candidates: The timings. One candidate must be training without a hook.
        plain_name: The words for training without a hook, such as "plain DDP".
        tolerates_noise: Whether the optimizer is known to train well on gradients of fewer than 8 bits. If not, only
            hooks of 8 bits or more can be recommended.
        period: The value of `sync_every` with which the hooks were timed: the number of optimizer steps between two
            averagings.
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
    caveat = f"Faster a step but {costs}, so compare a full run first: {', '.join(lossy)}.\n" if lossy else ""
    if best is plain:
        return None, f"{caveat}No hook pays on this link and workload. Keep {plain_name}."
    options = "".join(f"\n    {name}: {value}" for name, value in best.options.items())
    flags = _flags(best.hook.name, best.options)
    section = f"ddp_config:\n  ddp_comm_hook: {best.hook.name}"
    if options:
        section += f"\n  ddp_comm_state_option:{options}"
    summary = f"{caveat}Recommendation: {best.name}, {plain.step / best.step:.2f}x as fast as {plain_name}.\n"
    if period > 1:
        summary += "That is with local steps, which can cost loss, so compare a full run first.\n"
        flags += f" --ddp_sync_every {period}"
        section += f"\n  ddp_sync_every: {period}"
    return best.name, f"{summary}As a flag:\n  accelerate launch {flags} ...\nIn the config file:\n{section}"
