"""
Decides which other communication hook the hook `auto` uses, from the timings of training steps.

Every rank runs this policy on the same timings, so all ranks make the same decisions.

1. Ignore the timings of the first `WARM_UP_STEPS` steps.
2. Let the candidate hooks take turns, one step each. Such a step is called a trial.
3. Stop trying a candidate if even its best trial is 25% slower than the fastest candidate's median step.
4. End the search after `TRIAL_STEPS` trials in all, or when one candidate is left.
5. Choose the least compressing candidate that is fast enough. Either its step is within 3% of the fastest candidate's,
   plus an allowance for noise, or it waits for communication for at most 5% of its step.
6. Keep timing the chosen hook. If its wait becomes much longer or shorter for many steps, go back to step 2.
"""

from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple


# The first steps are not timed, because DDP rebuilds its buckets then and caches are cold.
WARM_UP_STEPS = 2
TRIAL_STEPS = 24
# A more exact candidate wins unless its step is longer than the fastest candidate's by more than this factor.
TOLERANCE = 1.03
# Noise in the timings is added to that tolerance, up to this share of a step, so that no lossy hook wins by luck.
_MAX_NOISE_SHARE = 0.05
# If a candidate waits for communication for at most this share of its step, stronger compression has nothing to gain.
# The wait is tested on its own because it is far less noisy than the time of a whole step.
NEGLIGIBLE_WAIT = 0.05
# A candidate drops out early if even its best trial exceeds the fastest candidate's median step by this factor.
_DROP_OUT_RATIO = 1.25
# How many recent steps are examined for a change in the chosen hook's wait: at first, and at most.
_WINDOW, _LONGEST_WINDOW = 20, 60


class Timing(NamedTuple):
    """
    The timing of one training step in seconds, from which the hook `auto` chooses among other communication hooks.

    Each time is the minimum over the ranks. A slow rank makes the other ranks wait, and the minimum keeps that from
    looking like a slow network.

    Args:
        candidate: The hook that the step used.
        span: The time from the first gradients being ready until all are averaged. A hook can change only this part.
        wait: The part of `span` that is spent waiting for communication. Under DDP, it starts at the last bucket.
        rest: The time from the end of the previous `span` to the start of this one. It covers the optimizer, data
            loading, the forward pass and any pause.
    """

    candidate: str
    span: float
    wait: float
    rest: float


class AutoPolicy:
    """
    Makes the decisions of the hook `auto`. It tries the candidate communication hooks in turn, and chooses the least
    compressing one that is fast enough. It searches again if the time that a step waits for communication changes
    lastingly.

    Call `next_candidate` before each step, and `record` when a step's timing is known. The module's docstring lists
    the steps of the algorithm.

    Args:
        candidates: The names of the hooks, least compressing first.

    Attributes:
        choice: The chosen hook, or `None` during a search.
        wait: How many seconds a step waited for communication under the chosen hook, at the time it was chosen.
    """

    def __init__(self, candidates: Sequence[str]) -> None:
        self.candidates = list(candidates)
        self.choice: str | None = None
        self.wait = 0.0
        self._previous: str | None = None
        self._window = _WINDOW
        self._warm_up = WARM_UP_STEPS
        self._recent: deque[Timing] = deque(maxlen=_LONGEST_WINDOW)
        self._start_search()

    def _start_search(self) -> None:
        self._previous, self.choice = self.choice, None
        self._trials: dict[str, list[Timing]] = {candidate: [] for candidate in self.candidates}
        self._started = dict.fromkeys(self.candidates, 0)

    def settle(self, choice: str, wait: float) -> None:
        """
        Ends `auto`'s search among communication hooks, with the hook `choice` as the result.

        `wait` is how many seconds a step usually waits for communication under `choice`. If later waits differ much
        from it, a new search starts.
        """
        self.choice, self.wait = choice, wait
        self._recent.clear()

    def next_candidate(self) -> tuple[str, bool]:
        """
        Returns (the communication hook that `auto` uses for the next step, whether to pass that step's timing to
        `record`).

        Call this once a step. The first two steps are not recorded. During a search, the candidate hooks take turns.
        """
        if self._warm_up:
            self._warm_up -= 1
            return self.choice or self.candidates[0], False
        if self.choice is not None:
            return self.choice, True
        # The candidates take turns, so that a gradual change in the machine's speed affects all of them alike.
        candidate = min(self._contenders(), key=self._started.__getitem__)
        self._started[candidate] += 1
        return candidate, True

    def step_seconds(self) -> dict[str, float]:
        """
        Returns the estimated seconds of a whole training step under each hook that `auto` has tried in its latest
        search, by the hook's name.

        The estimate is the hook's median time from the first gradients being ready until all are averaged, plus the
        median time of the rest of a step over all hooks. Medians keep an evaluation or a stall from distorting the
        estimate.
        """
        tried = {candidate: trials for candidate, trials in self._trials.items() if trials}
        rest = median(trial.rest for trials in tried.values() for trial in trials) if tried else 0.0
        return {candidate: rest + median(trial.span for trial in trials) for candidate, trials in tried.items()}

    def _contenders(self) -> list[str]:
        """
        Returns the hooks that are still in `auto`'s search for the best hook, least compressing first.

        A hook is out if it has been timed at least twice, and even its best step is over 25% slower than the fastest
        hook's median step.
        """
        seconds = self.step_seconds()

        def hopeless(candidate: str) -> bool:
            spans = [trial.span for trial in self._trials[candidate]]
            if len(spans) < 2:
                return False
            best_step = seconds[candidate] - median(spans) + min(spans)
            return best_step > _DROP_OUT_RATIO * min(seconds.values())

        return [candidate for candidate in self.candidates if not hopeless(candidate)]

    def _noise(self) -> float:
        """
        Returns the noise in the timings of `auto`'s search, in seconds: the median distance of a timed step from the
        median of the same hook's steps. Hooks that have dropped out of the search are not counted.

        With six steps for each hook, this is about the error of the difference between two hooks' medians.
        """
        spans = [[trial.span for trial in self._trials[candidate]] for candidate in self._contenders()]
        return median(abs(span - median(own)) for own in spans for span in own)

    def record(self, timing: Timing) -> bool:
        """
        Takes in the timing of one training step, and returns whether that timing ends `auto`'s search among
        communication hooks. If so, `self.choice` now names the chosen hook.

        After a search has ended, the timings serve to detect a lasting change in how long a step waits for
        communication. Such a change starts a new search.
        """
        if self.choice is not None:
            if timing.candidate == self.choice:
                self._search_if_wait_changed(timing)
            return False
        self._trials[timing.candidate].append(timing)
        if sum(map(len, self._trials.values())) < TRIAL_STEPS and len(self._contenders()) > 1:
            return False
        seconds = self.step_seconds()
        fastest = min(seconds.values())
        limit = TOLERANCE * fastest + min(self._noise(), _MAX_NOISE_SHARE * fastest)
        waits = {name: median(trial.wait for trial in self._trials[name]) for name in seconds}
        choice = next(
            name
            for name in self._contenders()
            if name in seconds and (seconds[name] <= limit or waits[name] <= NEGLIGIBLE_WAIT * seconds[name])
        )
        # If the search ends with the same choice as before, a change must last longer to start the next search.
        self._window = min(2 * self._window, _LONGEST_WINDOW) if choice == self._previous else _WINDOW
        self.settle(choice, waits[choice])
        return True

    def _search_if_wait_changed(self, timing: Timing) -> None:
        """
        Adds `timing` to the recent steps, and makes `auto` search for the best hook again if the wait for
        communication has changed since the hook was chosen.

        That needs a full window of 20 to 60 steps, in which 80% of the waits are much longer, or 80% much shorter,
        than `self.wait`. "Much" means by more than a factor of 1.5, and also by more than 15% of a step and more than
        5 ms.
        """
        self._recent.append(timing)
        recent = list(self._recent)[-self._window :]
        if len(recent) < self._window:
            return
        margin = max(0.15 * median(t.span + t.rest for t in recent), 0.005)
        longer = sum(t.wait > max(self.wait + margin, 1.5 * self.wait) for t in recent)
        shorter = sum(t.wait < min(self.wait - margin, self.wait / 1.5) for t in recent)
        if max(longer, shorter) >= 0.8 * self._window:
            self._start_search()
