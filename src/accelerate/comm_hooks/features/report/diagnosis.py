"""
Works out from the ranks' waiting times whether the network link or a rank is slow, and writes the text that
`--ddp_comm_report` prints.

An all-reduce cannot finish before the last rank has joined it. So, in each step:

1. The shortest wait of any rank is that of the last rank to arrive. This time is due to the network link.
2. The longest wait minus the shortest wait is the time that the first rank spends waiting for the last rank.
3. If the same rank has nearly the shortest wait in most steps, that rank is the slow one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from .advice import (
    LEAST_WAIT,
    Setup,
    advise_on_repeated_syncs,
    advise_on_script_collectives,
    advise_on_slow_link,
    advise_on_slow_rank,
)
from .network import Network
from .recorder import Step


# A step that takes over this many times the median is assumed to contain an evaluation, a save or a compilation.
_INTERRUPTED_FACTOR = 5
# Seconds by rank, and then by the step's number.
Waits = Mapping[int, Mapping[int, float]]


@dataclass(frozen=True)
class Diagnosis:
    """
    Where the time of a training step goes, as means over the measured steps. `--ddp_comm_report` prints these figures.

    Args:
        first: The number of the first measured step.
        last: The number of the last measured step.
        seconds: The duration of a step.
        link: The seconds that even the last rank to arrive waits. This wait is due to the network link, so sending
            fewer bytes shortens it.
        lag: The additional seconds that the first rank to arrive waits for the last rank.
        slow_rank: The rank that usually arrives last, or `None` if there is no such rank.
        bytes_sent: The bytes that this rank sends in a step.
        syncs: How often a model's gradients are averaged in one optimizer step, as a median.
        mbit: The rate of the transfers while they were under way, in Mbit/s. It is zero if their bytes are unknown.
        script: The seconds in collectives that the script calls itself, as a mean over the ranks.
        token_share: The share of this rank's time in the script's collectives in which transformers' Trainer counted
            tokens.
        late_in_script: The rank that the other ranks wait for in the script's collectives, or `None`.
        local_share: The share of the steps that were local steps, which under `sync_every` skip the averaging of
            gradients between the model's replicas.
    """

    first: int
    last: int
    seconds: float
    link: float
    lag: float
    slow_rank: int | None
    bytes_sent: float
    syncs: int
    mbit: float
    script: float
    token_share: float
    late_in_script: int | None
    local_share: float


def diagnose(
    steps: Sequence[Step], waits: Waits, period: int = 1, script_waits: Waits | None = None
) -> Diagnosis | None:
    """
    Splits the waiting time of a training step into the part due to the network link and the part due to a late rank.

    It uses the steps that every rank has reported, in whole periods of `period` steps, counted back from the latest
    step. A period that took more than five times the median is dropped, because it probably contains an evaluation or
    a save. Returns `None` if there is no whole period.

    Args:
        steps: This rank's measured steps, oldest first.
        waits: The seconds that each rank waited for communication, as `waits[rank][step_number]`.
        period: The setting `sync_every`, the number of optimizer steps between two averagings. The steps within a
            period send unequal amounts, so only whole periods give a fair mean.
        script_waits: The seconds in collectives that the script calls itself, in the same form as `waits`.
    """
    steps = [step for step in steps if all(step.number in own for own in waits.values())]
    periods = [steps[start : start + period] for start in range(len(steps) % period, len(steps), period)]
    if not periods:
        return None
    lengths = [sum(step.seconds for step in each) for each in periods]
    usual = median(lengths)
    periods = [each for each, length in zip(periods, lengths) if length <= _INTERRUPTED_FACTOR * usual]
    steps = [step for each in periods for step in each]
    # One row for each period, with each rank's mean wait per step. A wait counts for at most the step's duration.
    waits_by_period = [
        [fmean(min(own[step.number], step.seconds) for step in each) for own in waits.values()] for each in periods
    ]
    link = fmean(map(min, waits_by_period))
    longest_wait = fmean(map(max, waits_by_period))
    # The rank that waits least on average is the one that tends to arrive last.
    least_mean_wait, last_rank = min((fmean(own), rank) for rank, own in zip(waits, zip(*waits_by_period)))
    sending = link + fmean(step.overlap for step in steps)
    script = {rank: fmean(own[step.number] for step in steps) for rank, own in (script_waits or {}).items()} or {0: 0}
    last_in_script = min(script, key=script.__getitem__)
    return Diagnosis(
        steps[0].number,
        steps[-1].number,
        seconds=fmean(step.seconds for step in steps),
        link=link,
        lag=longest_wait - link,
        slow_rank=last_rank if least_mean_wait - link < (longest_wait - link) / 4 else None,
        bytes_sent=fmean(step.bytes_sent for step in steps),
        syncs=round(median(step.syncs for step in steps)),
        mbit=8e-6 * fmean(step.link_bytes for step in steps) / sending if sending else 0,
        script=fmean(script.values()),
        token_share=sum(step.token_wait for step in steps) / (sum(step.script_wait for step in steps) or 1),
        late_in_script=last_in_script if script[last_in_script] < max(script.values()) / 4 else None,
        local_share=fmean(step.local_share for step in steps),
    )


def _format_bytes(amount: float) -> str:
    """Returns a number of bytes as text in MB, or in kB if it is below 0.1 MB."""
    return f"{amount / 1e6:,.1f} MB" if amount >= 1e5 else f"{amount / 1e3:.1f} kB"


def describe(found: Diagnosis, setup: Setup, tolerates_noise: bool = True, network: Network | None = None) -> str:
    """
    Returns the text that `--ddp_comm_report` prints: the measured times, and then advice for each kind of wait (for
    the network, for a slow rank, or in the script's own collectives) that takes at least 10% of a step.

    Args:
        found: The mean step time and waiting times, from `diagnose`.
        setup: The model's settings and kind of parallel training.
        tolerates_noise: Whether the optimizer is known to train well on gradients of fewer than 8 bits.
        network: This machine's network interfaces. If it is `None`, the report says nothing about them.
    """
    settings, has_own_hook, overlaps = setup.settings, setup.runs_own_hook, setup.overlaps_waits
    if has_own_hook:
        under = "your own hook"
    elif settings.compresses:
        under = settings.describe()
    else:
        under = f"plain {setup.parallelism}"
    if setup.period > 1:
        under += f" with sync_every={setup.period}"
    sent = "Its bytes are not counted" if has_own_hook else f"This rank sends {_format_bytes(found.bytes_sent)} a step"
    link, lag = found.link / found.seconds, found.lag / found.seconds
    script, network = found.script / found.seconds, network or Network()
    at_most = "at most " if overlaps else ""
    lines = [
        f"Communication report, steps {found.first} to {found.last}, under {under}:",
        f"A step takes {1000 * found.seconds:,.1f} ms, and waits for {' and '.join(setup.traffic)} for "
        f"{at_most}{link + lag:.0%} of it: {link:.0%} for the link, {lag:.0%} for a slower rank.",
    ]
    if script >= 0.005:
        tokens = f", of which {found.token_share:.0%} is Trainer's count of tokens" if found.token_share else ""
        tokens += ", for `average_tokens_across_devices`" if found.token_share > 0.5 else ""
        lines.append(f"Apart from that, the script's own collectives take {script:.0%} of it{tokens}.")
    lines.append(f"{sent}. {network.describe_rate(found.mbit)}" if found.mbit and not has_own_hook else f"{sent}.")
    if setup.period > 1:
        lines.append(f"{found.local_share:.0%} of these steps were local.")
    gain, is_mostly_local = 1 / max(1 - link, 1e-9), found.local_share >= 0.5
    for_the_link = advise_on_slow_link(
        setup, tolerates_noise, found.first, gain, network.advice(found.mbit), is_mostly_local
    )
    advice = [
        (link, for_the_link),
        (lag, advise_on_slow_rank(found.slow_rank)),
        (script, advise_on_script_collectives(found.token_share, found.late_in_script)),
    ]
    needed = [text for share, text in sorted(advice, reverse=True) if share >= LEAST_WAIT]
    no_bottleneck = (
        f"The link is no bottleneck, so {'a stronger' if settings.compresses else 'a'} hook would gain little."
    )
    if found.syncs > 1:
        lines.append(advise_on_repeated_syncs(found.syncs))
    return "\n".join([*lines, *(needed or [no_bottleneck])]).replace("\n", "\n  ")
