"""Tells a slow link from a slow rank, and writes the report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from .advice import LEAST_WAIT, Setup, for_a_slow_link, for_a_slow_rank, for_repeated_syncs
from .recorder import Step


# A step that takes this many times the median has held an evaluation, a save or a compilation.
_INTERRUPTED = 5


@dataclass(frozen=True)
class Diagnosis:
    """
    Means over the steps from `first` to `last`.

    Args:
        link: The seconds that even the last rank to arrive waits, which only fewer bytes can shorten.
        lag: The further seconds that the first rank waits, for the last to arrive.
        syncs: How often a model's gradients are exchanged in a step.
        slow_rank: The one that is mostly last, if there is one.
    """

    first: int
    last: int
    seconds: float
    link: float
    lag: float
    slow_rank: int | None
    bytes_sent: float
    syncs: int


def diagnose(steps: Sequence[Step], waits: Mapping[int, Mapping[int, float]], period: int = 1) -> Diagnosis | None:
    """`waits` is by rank, and then by the step's number. It uses the last whole periods that all ranks have."""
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
    return Diagnosis(
        steps[0].number,
        steps[-1].number,
        seconds=fmean(step.seconds for step in steps),
        link=link,
        lag=most - link,
        slow_rank=rank if least - link < (most - link) / 4 else None,
        bytes_sent=fmean(step.bytes_sent for step in steps),
        syncs=round(median(step.syncs for step in steps)),
    )


def _size(amount: float) -> str:
    return f"{amount / 1e6:,.1f} MB" if amount >= 1e5 else f"{amount / 1e3:.1f} kB"


def describe(found: Diagnosis, setup: Setup, tolerates_noise: bool = True) -> str:
    """The text of the report, with advice for each wait that is long enough to matter."""
    settings, has_own_hook, overlaps = setup.settings, setup.runs_own_hook, setup.overlaps_waits
    plain = f"plain {setup.parallelism}"
    under = "your own hook" if has_own_hook else settings.describe() if settings.compresses else plain
    under += f" with sync_every={setup.period}" * (setup.period > 1)
    sent = "Its bytes are not counted" if has_own_hook else f"This rank sends {_size(found.bytes_sent)} a step"
    link, lag = found.link / found.seconds, found.lag / found.seconds
    lines = [
        f"Communication report, steps {found.first} to {found.last}, under {under}:",
        f"A step takes {1000 * found.seconds:,.1f} ms, and waits for {' and '.join(setup.traffic)} for "
        f"{'at most ' * overlaps}{link + lag:.0%} of it: {link:.0%} for the link, {lag:.0%} for a slower rank.",
        f"{sent}.",
    ]
    for_the_link = for_a_slow_link(setup, tolerates_noise, found.first, 1 / max(1 - link, 1e-9))
    advice = [(link, for_the_link), (lag, for_a_slow_rank(found.slow_rank))]
    needed = [text for share, text in sorted(advice, reverse=True) if share >= LEAST_WAIT]
    is_fine = f"The link is no bottleneck, so {'a stronger' if settings.compresses else 'a'} hook would gain little."
    lines += [for_repeated_syncs(found.syncs)] * (found.syncs > 1)
    return "\n".join([*lines, *(needed or [is_fine])]).replace("\n", "\n  ")
