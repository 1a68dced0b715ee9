"""Tells a slow link from a slow rank, and says what to try next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from ...config.settings import Settings
from ...handle import Handle
from .recorder import Step


# A smaller share of a step is not worth a change.
_WORTH_IT = 0.1
# A step that takes this many times the median has held an evaluation, a save or a compilation.
_INTERRUPTED = 5
_NEXT_HOOK = {"fp16": "int8", "bf16": "int8", "int8": "int4", "int4": "int2"}


@dataclass(frozen=True)
class Setup:
    """What the report says of a model, as its `Handle` has it. The model may be gone when the report is printed."""

    settings: Settings
    parallelism: str = "DDP"
    traffic: tuple[str, ...] = ("gradients",)
    runs_own_hook: bool = False
    overlaps_waits: bool = False

    @classmethod
    def of(cls, handle: Handle) -> "Setup":
        return cls(handle.settings, handle.parallelism, handle.traffic, handle.runs_own_hook, handle.overlaps_waits)


@dataclass(frozen=True)
class Diagnosis:
    """
    Means over the steps from `first` to `last`.

    Args:
        link: The seconds that even the last rank to arrive waits, which only fewer bytes can shorten.
        lag: The further seconds that the first rank waits, for the last to arrive.
        slow_rank: The one that is mostly last, if there is one.
    """

    first: int
    last: int
    seconds: float
    link: float
    lag: float
    slow_rank: int | None
    bytes_sent: float


def diagnose(steps: Sequence[Step], waits: Mapping[int, Mapping[int, float]]) -> Diagnosis | None:
    """`waits` is by rank, and then by the step's number. Only steps that all ranks have are used."""
    steps = [step for step in steps if all(step.number in own for own in waits.values())]
    if not steps:
        return None
    usual = median(step.seconds for step in steps)
    steps = [step for step in steps if step.seconds <= _INTERRUPTED * usual]
    by_step = [[min(own[step.number], step.seconds) for own in waits.values()] for step in steps]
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
    )


def _for_the_link(found: Diagnosis, setup: Setup) -> str:
    settings, has_own_hook = setup.settings, setup.runs_own_hook
    gain = f"Without that wait, a step would be {found.seconds / max(found.seconds - found.link, 1e-9):.1f}x as fast."
    hook = settings.built_in
    if hook and hook.start_option and found.first <= (start := settings.all_options[hook.start_option]):
        return f"{hook.name} compresses only from step {start}. To start sooner, lower `{hook.start_option}`."
    if "weights" in setup.traffic and not settings.compressing_options:
        remedy = f"Try `{'--ddp_comm_hook int4 ' * (not settings.has_hook)}--ddp_comm_state_option weights=int8`"
    elif not settings.has_hook or has_own_hook:
        remedy = "Try `--ddp_comm_hook auto`"
    elif following := _NEXT_HOOK.get(settings.name):
        remedy = f"Try `--ddp_comm_hook {following}`{', which can cost a little loss' * (following == 'int2')}"
    else:
        return f"The link is still slow. {gain} Accumulate gradients over more batches, or use larger ones."
    return f"The link is slow. {gain}\n{remedy}, or compare all hooks: put `comm-bench` in place of `launch`."


def _for_the_lag(found: Diagnosis) -> str:
    if found.slow_rank is None:
        return "The ranks take turns at being late, which no hook can mend. Even out their batches, as by length."
    return f"Rank {found.slow_rank} is slow, which no hook can mend. Look at its data loading and its device."


def _size(amount: float) -> str:
    return f"{amount / 1e6:,.1f} MB" if amount >= 1e5 else f"{amount / 1e3:.1f} kB"


def describe(found: Diagnosis, setup: Setup) -> str:
    """The report."""
    settings, has_own_hook, overlaps = setup.settings, setup.runs_own_hook, setup.overlaps_waits
    plain = f"plain {setup.parallelism}"
    under = "your own hook" if has_own_hook else settings.describe() if settings.compresses else plain
    sent = "Its bytes are not counted" if has_own_hook else f"This rank sends {_size(found.bytes_sent)} a step"
    link, lag = found.link / found.seconds, found.lag / found.seconds
    lines = [
        f"Communication report, steps {found.first} to {found.last}, under {under}:",
        f"A step takes {1000 * found.seconds:,.1f} ms, and waits for {' and '.join(setup.traffic)} for "
        f"{'at most ' * overlaps}{link + lag:.0%} of it: {link:.0%} for the link, {lag:.0%} for a slower rank.",
        f"{sent}.",
    ]
    advice = [(link, _for_the_link(found, setup)), (lag, _for_the_lag(found))]
    needed = [text for share, text in sorted(advice, reverse=True) if share >= _WORTH_IT]
    is_fine = f"The link is no bottleneck, so {'a stronger' if settings.compresses else 'a'} hook would gain little."
    return "\n".join([*lines, *(needed or [is_fine])]).replace("\n", "\n  ")
