"""The policy against simulated timings, which makes these tests independent of the machine's speed."""

import random
from collections import deque

from parameterized import parameterized

from accelerate.comm_hooks.features.auto.policy import AutoPolicy, Timing


FAST = {"no": 0.01, "bf16": 0.01, "int8": 0.02, "int4": 0.03}
MIDDLING = {"no": 0.3, "bf16": 0.1, "int8": 0.025, "int4": 0.02}
SLOW = {"no": 3.3, "bf16": 1.6, "int8": 0.7, "int4": 0.3}


def simulate(waits_at, steps, rest_at=lambda step: 0.1, jitter=0.0, seed=0, backward_jitter=0.0):
    """The choice after each step. A timing arrives two steps late, as it does between ranks."""
    policy, late, choices, chance = AutoPolicy(list(FAST)), deque([None, None]), [], random.Random(seed)
    for step in range(steps):
        if timing := late.popleft():
            policy.record(timing)
        candidate, counts = policy.next_candidate()
        wait = waits_at(step)[candidate] * chance.uniform(1 - jitter, 1 + jitter)
        backward = 0.2 * chance.uniform(1 - backward_jitter, 1 + backward_jitter)
        late.append(Timing(candidate, backward + wait, wait, rest_at(step)) if counts else None)
        choices.append(policy.choice)
    return choices


@parameterized.expand([(FAST, "no"), (MIDDLING, "int8"), (SLOW, "int4")])
def test_it_settles_on_the_most_exact_of_the_fastest(waits, expected):
    assert set(simulate(lambda step: waits, 300)[29:]) == {expected}


def test_pauses_stalls_and_jitter_change_nothing():
    stalls = {name: 5.0 for name in FAST}
    choices = simulate(lambda n: stalls if n % 17 == 16 else SLOW, 1000, lambda n: 60 if n % 10 == 3 else 0.1, 0.3)
    assert set(choices[29:]) == {"int4"}


def choices_under_noise(waits):
    """A step of about 0.5 s varies by a tenth either way."""
    return [simulate(lambda step: waits, 30, jitter=0.25, seed=seed)[-1] for seed in range(200)]


def test_noise_seldom_buys_a_lossy_hook_and_hides_no_clear_gain():
    assert choices_under_noise(dict.fromkeys(FAST, 0.2)).count("no") > 140
    assert choices_under_noise({"no": 0.33, "bf16": 0.2, "int8": 0.2, "int4": 0.2}).count("no") == 0


def test_a_noisy_backward_never_buys_a_lossy_hook_on_a_fast_link():
    waits = dict.fromkeys(FAST, 0.01)
    assert {simulate(lambda step: waits, 30, seed=seed, backward_jitter=0.2)[-1] for seed in range(200)} == {"no"}


def test_a_loader_that_slows_down_starts_no_search():
    assert set(simulate(lambda step: MIDDLING, 300, lambda step: 0.1 if step < 50 else 3)[29:]) == {"int8"}


@parameterized.expand([(FAST, SLOW, "int4"), (SLOW, FAST, "no")])
def test_a_lasting_change_is_followed_within_100_steps(before, after, expected):
    choices = simulate(lambda step: before if step < 60 else after, 400)
    assert choices[59] not in (None, expected) and set(choices[160:]) == {expected}


def test_a_short_change_is_ignored():
    assert set(simulate(lambda step: SLOW if 60 <= step < 70 else FAST, 200)[29:]) == {"no"}
