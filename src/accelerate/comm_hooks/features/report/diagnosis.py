"""Tells a slow link from a slow rank, and writes the report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from .advice import LEAST_WAIT, Setup, for_a_slow_link, for_a_slow_rank, for_repeated_syncs, for_script_collectives
from .network import Network
from .recorder import Step


# A step that takes this many times the median has held an evaluation, a save or a compilation.
_INTERRUPTED = 5
# Seconds by rank, and then by the step's number.
Waits = Mapping[int, Mapping[int, float]]


@dataclass(frozen=True)
class Diagnosis:
    """
    Means over the steps from `first` to `last`.

    Args:
        link: The seconds that even the last rank to arrive waits, which only fewer bytes can shorten.
        lag: The further seconds that the first rank waits, for the last to arrive.
        syncs: How often a model's gradients are exchanged in a step.
        slow_rank: The one that is mostly last, if there is one.
        mbit: The rate of the exchanges while they were under way, or zero if their bytes are unknown.
        script: The seconds in the script's own collectives, as a mean over the ranks.
        token_share: The share of this rank's time in them that went to Trainer's count of tokens.
        late_in_script: The rank that the others wait for in them, if that is what makes them slow.
        local_share: The share of the steps that were local.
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
    """Uses the last whole periods that all ranks have. `script_waits` are those in the script's own collectives."""
    steps = [step for step in steps if all(step.number in own for own in waits.values())]
    periods = [steps[start : start + period] for start in range(len(steps) % period, len(steps), period)]
    if not periods:
        return None
    lengths = [sum(step.seconds for step in each) for each in periods]
    usual = median(lengths)
    periods = [each for each, length in zip(periods, lengths) if length <= _INTERRUPTED * usual]
    steps = [step for each in periods for step in each]
    by_step = [
        [fmean(min(own[step.number], step.seconds) for step in each) for own in waits.values()] for each in periods
    ]
    link, most = (fmean(map(extreme, by_step)) for extreme in (min, max))
    least, rank = min((fmean(own), rank) for rank, own in zip(waits, zip(*by_step)))
    sending = link + fmean(step.overlap for step in steps)
    script = {rank: fmean(own[step.number] for step in steps) for rank, own in (script_waits or {}).items()} or {0: 0}
    last_in_script = min(script, key=script.__getitem__)
    return Diagnosis(
        steps[0].number,
        steps[-1].number,
        seconds=fmean(step.seconds for step in steps),
        link=link,
        lag=most - link,
        slow_rank=rank if least - link < (most - link) / 4 else None,
        bytes_sent=fmean(step.bytes_sent for step in steps),
        syncs=round(median(step.syncs for step in steps)),
        mbit=8e-6 * fmean(step.link_bytes for step in steps) / sending if sending else 0,
        script=fmean(script.values()),
        token_share=sum(step.token_wait for step in steps) / (sum(step.script_wait for step in steps) or 1),
        late_in_script=last_in_script if script[last_in_script] < max(script.values()) / 4 else None,
        local_share=fmean(step.local_share for step in steps),
    )


def _size(amount: float) -> str:
    return f"{amount / 1e6:,.1f} MB" if amount >= 1e5 else f"{amount / 1e3:.1f} kB"


def describe(found: Diagnosis, setup: Setup, tolerates_noise: bool = True, network: Network | None = None) -> str:
    """The text of the report, with advice for each wait that is long enough to matter."""
    settings, has_own_hook, overlaps = setup.settings, setup.runs_own_hook, setup.overlaps_waits
    plain = f"plain {setup.parallelism}"
    under = "your own hook" if has_own_hook else settings.describe() if settings.compresses else plain
    under += f" with sync_every={setup.period}" * (setup.period > 1)
    sent = "Its bytes are not counted" if has_own_hook else f"This rank sends {_size(found.bytes_sent)} a step"
    link, lag = found.link / found.seconds, found.lag / found.seconds
    script, network = found.script / found.seconds, network or Network()
    lines = [
        f"Communication report, steps {found.first} to {found.last}, under {under}:",
        f"A step takes {1000 * found.seconds:,.1f} ms, and waits for {' and '.join(setup.traffic)} for "
        f"{'at most ' * overlaps}{link + lag:.0%} of it: {link:.0%} for the link, {lag:.0%} for a slower rank.",
    ]
    if script >= 0.005:
        tokens = f", of which {found.token_share:.0%} is Trainer's count of tokens" if found.token_share else ""
        tokens += ", for `average_tokens_across_devices`" if found.token_share > 0.5 else ""
        lines.append(f"Apart from that, the script's own collectives take {script:.0%} of it{tokens}.")
    lines.append(f"{sent}. {network.describe_rate(found.mbit)}" if found.mbit and not has_own_hook else f"{sent}.")
    if setup.period > 1:
        lines.append(f"{found.local_share:.0%} of these steps were local.")
    gain, is_mostly_local = 1 / max(1 - link, 1e-9), found.local_share >= 0.5
    for_the_link = for_a_slow_link(
        setup, tolerates_noise, found.first, gain, network.advice(found.mbit), is_mostly_local
    )
    advice = [
        (link, for_the_link),
        (lag, for_a_slow_rank(found.slow_rank)),
        (script, for_script_collectives(found.token_share, found.late_in_script)),
    ]
    needed = [text for share, text in sorted(advice, reverse=True) if share >= LEAST_WAIT]
    is_fine = f"The link is no bottleneck, so {'a stronger' if settings.compresses else 'a'} hook would gain little."
    lines += [for_repeated_syncs(found.syncs)] * (found.syncs > 1)
    return "\n".join([*lines, *(needed or [is_fine])]).replace("\n", "\n  ")
