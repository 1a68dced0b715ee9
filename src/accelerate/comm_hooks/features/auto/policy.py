"""How `auto` decides. It sees only timings that all ranks share, so all decide alike."""

from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple


# DDP rebuilds its buckets during these, and caches are cold.
WARM_UP_STEPS = 2
TRIAL_STEPS = 24
# A more exact candidate wins unless it is slower than the fastest by more than this.
TOLERANCE = 1.03
# The timings' noise widens that, by at most this share of a step: luck alone should not buy a lossy hook.
_MOST_NOISE = 0.05
# A candidate that waits for less than this share of its step leaves a coarser one nothing to win. Waits are far less
# noisy than whole steps.
NEGLIGIBLE_WAIT = 0.05
# A candidate drops out early if even its best trial is this much slower than another's usual one.
_HOPELESS = 1.25
_WINDOW, _LONGEST_WINDOW = 20, 60


class Timing(NamedTuple):
    """
    Seconds of one step on the rank that waited least, so that a straggler does not look like a slow link.

    Args:
        span: From the first gradients to the end of the exchange, which is all that a hook can change.
        wait: The part of that spent waiting. Under DDP, from the last bucket to the end.
        rest: From the end of the step before to the first gradients: data, forward, optimizer and any pause.
    """

    candidate: str
    span: float
    wait: float
    rest: float


class AutoPolicy:
    """
    Tries the candidates in turn, settles on one, and searches again if its wait changes for long.

    Args:
        candidates: Most exact first.
    """

    def __init__(self, candidates: Sequence[str]) -> None:
        self.candidates = list(candidates)
        self.choice: str | None = None
        # The choice's wait when it was made.
        self.wait = 0.0
        self._previous: str | None = None
        self._window = _WINDOW
        self._warm_up = WARM_UP_STEPS
        self._recent: deque[Timing] = deque(maxlen=_LONGEST_WINDOW)
        self._search()

    def _search(self) -> None:
        self._previous, self.choice = self.choice, None
        self._trials: dict[str, list[Timing]] = {candidate: [] for candidate in self.candidates}
        self._started = dict.fromkeys(self.candidates, 0)

    def settle(self, choice: str, wait: float) -> None:
        self.choice, self.wait = choice, wait
        self._recent.clear()

    def next_candidate(self) -> tuple[str, bool]:
        """What the coming step uses, and whether its timing counts."""
        if self._warm_up:
            self._warm_up -= 1
            return self.choice or self.candidates[0], False
        if self.choice is not None:
            return self.choice, True
        # Taking turns spreads any drift of the machine over all candidates.
        candidate = min(self._contenders(), key=self._started.__getitem__)
        self._started[candidate] += 1
        return candidate, True

    def step_seconds(self) -> dict[str, float]:
        """Each tried candidate's step. Medians keep an evaluation or a stall from counting."""
        tried = {candidate: trials for candidate, trials in self._trials.items() if trials}
        rest = median(trial.rest for trials in tried.values() for trial in trials) if tried else 0.0
        return {candidate: rest + median(trial.span for trial in trials) for candidate, trials in tried.items()}

    def _contenders(self) -> list[str]:
        seconds = self.step_seconds()

        def hopeless(candidate: str) -> bool:
            spans = [trial.span for trial in self._trials[candidate]]
            return len(spans) >= 2 and seconds[candidate] - median(spans) + min(spans) > _HOPELESS * min(
                seconds.values()
            )

        return [candidate for candidate in self.candidates if not hopeless(candidate)]

    def _noise(self) -> float:
        """The median deviation of a trial, which for six trials each is about the error of two medians' difference."""
        spans = [[trial.span for trial in self._trials[candidate]] for candidate in self._contenders()]
        return median(abs(span - median(own)) for own in spans for span in own)

    def record(self, timing: Timing) -> bool:
        """Returns whether this timing ends a search."""
        if self.choice is not None:
            if timing.candidate == self.choice:
                self._watch(timing)
            return False
        self._trials[timing.candidate].append(timing)
        if sum(map(len, self._trials.values())) < TRIAL_STEPS and len(self._contenders()) > 1:
            return False
        seconds = self.step_seconds()
        fastest = min(seconds.values())
        limit = TOLERANCE * fastest + min(self._noise(), _MOST_NOISE * fastest)
        waits = {name: median(trial.wait for trial in self._trials[name]) for name in seconds}
        choice = next(
            name
            for name in self._contenders()
            if name in seconds and (seconds[name] <= limit or waits[name] <= NEGLIGIBLE_WAIT * seconds[name])
        )
        # A search that changed nothing makes the next one harder to set off.
        self._window = min(2 * self._window, _LONGEST_WINDOW) if choice == self._previous else _WINDOW
        self.settle(choice, waits[choice])
        return True

    def _watch(self, timing: Timing) -> None:
        """Searches again once four in five recent waits are off the same way, by enough to matter to a step."""
        self._recent.append(timing)
        recent = list(self._recent)[-self._window :]
        if len(recent) < self._window:
            return
        margin = max(0.15 * median(t.span + t.rest for t in recent), 0.005)
        longer = sum(t.wait > max(self.wait + margin, 1.5 * self.wait) for t in recent)
        shorter = sum(t.wait < min(self.wait - margin, self.wait / 1.5) for t in recent)
        if max(longer, shorter) >= 0.8 * self._window:
            self._search()
