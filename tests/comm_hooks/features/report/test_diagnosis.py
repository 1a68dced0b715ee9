"""What the report makes of given timings."""

import pytest

from accelerate.comm_hooks.config.settings import PYTHON, Settings
from accelerate.comm_hooks.config.table import HOOKS
from accelerate.comm_hooks.features.report.advice import Candidate, Setup, recommend
from accelerate.comm_hooks.features.report.diagnosis import describe, diagnose
from accelerate.comm_hooks.features.report.network import Network
from accelerate.comm_hooks.features.report.recorder import Step


STEPS = [Step(number, 1.0, 0, 4e6, local_share=1) for number in range(4, 10)]


def found_for(*waits, steps=STEPS):
    """Each rank's waits repeat."""
    return diagnose(steps, {2 * r: {n: own[n % len(own)] for n in range(4, 10)} for r, own in enumerate(waits)})


def report_for(*waits, hook="no", options=None, is_fsdp2=False, has_own_hook=False, **setup):
    settings = Settings.from_layers({PYTHON: {"comm_hook": hook, "comm_state_option": options or {}}})
    layout = ("FSDP2", ("gradients", "weights")) if is_fsdp2 else ("DDP", ("gradients",))
    return describe(found_for(*waits), Setup(settings, *layout, has_own_hook, can_round_weights=is_fsdp2, **setup))


def test_it_counts_the_exchanges_that_accumulating_would_save():
    steps = [step._replace(syncs=8) for step in STEPS]
    assert "would save 7 of these" in describe(found_for([0.01], [0.01], steps=steps), Setup(Settings()))
    assert "would save" not in report_for([0.01], [0.01])


@pytest.mark.parametrize("tolerates_noise, advised", [(True, "int4"), (False, "int8")])
def test_advice_stops_at_int8_unless_the_optimizer_tolerates_noise(tolerates_noise, advised):
    timings = [("no", 400, 0), ("int8", 150, 0.01), ("int4", 100, 0.1)]
    candidates = [Candidate(name, HOOKS[name], {}, step, 1, error) for name, step, error in timings]
    assert recommend(candidates, "plain DDP", tolerates_noise)[0] == advised
    report = describe(found_for([0.7], [0.7]), Setup(Settings(hook="int8")), tolerates_noise)
    assert ("int4" in report) == tolerates_noise


def test_a_slow_link():
    assert report_for([0.75], [0.76]).split("\n  ") == [
        "Communication report, steps 4 to 9, under plain DDP:",
        "A step takes 1,000.0 ms, and waits for gradients for 76% of it: 75% for the link, 1% for a slower rank.",
        "This rank sends 4.0 MB a step.",
        "The link is slow. Without that wait, a step would be 4.0x as fast.",
        "Try `--ddp_comm_hook auto`, or compare all hooks: put `comm-bench` in place of `launch`.",
    ]


@pytest.mark.parametrize(
    "waits, said, unsaid",
    [
        ([[0.6], [0.02], [0.6]], ["Rank 2 is slow"], ["--ddp_comm_hook"]),
        ([[0.6, 0.02], [0.02, 0.6]], ["take turns"], ["--ddp_comm_hook", "Rank"]),
        ([[0.3], [0.8]], ["Rank 0 is slow", "link is slow"], []),
        ([[0.03], [0.08]], ["no bottleneck"], ["--ddp_comm_hook", "Rank"]),
    ],
)
def test_a_slow_rank_is_not_a_slow_link(waits, said, unsaid):
    report = report_for(*waits)
    assert all(words in report for words in said) and not any(words in report for words in unsaid)


@pytest.mark.parametrize(
    "setup, words",
    [
        ({"hook": "bf16"}, "`--ddp_comm_hook int8`"),
        ({"hook": "int4"}, "`--ddp_comm_hook int2`, which can cost"),
        ({"hook": "auto"}, "Accumulate"),
        ({"hook": "power_sgd"}, "only from step 1000"),
        ({"hook": "power_sgd", "options": {"start_powerSGD_iter": 2}}, "Accumulate"),
        ({"is_fsdp2": True}, "`--ddp_comm_hook int4 --ddp_comm_state_option weights=int8`"),
        ({"is_fsdp2": True, "hook": "int4"}, "Try `--ddp_comm_state_option weights=int8`"),
        ({"is_fsdp2": True, "no_compression_reason": "old torch"}, "No hook can mend that here: old torch."),
        ({"hook": "int4"}, "--ddp_sync_every 16` sends a sixteenth as much, but can cost loss"),
        ({"hook": "int4", "period": 2}, "`--ddp_sync_every 4`, which can cost loss"),
        ({"period": 2}, "Try `--ddp_comm_hook int4`."),
        ({"has_own_hook": True}, "bytes are not counted"),
    ],
)
def test_the_advice_goes_on_from_the_hook_in_force(setup, words):
    assert words in report_for([0.5], [0.5], **setup)


def test_local_steps_are_advised_only_where_int4_would_wait_and_they_can_run():
    assert "sync_every" in report_for([0.9], [0.9]) and "sync_every" not in report_for([0.75], [0.75])
    assert "sync_every" not in report_for([0.9], [0.9], hook="int4", is_fsdp2=True)


def test_a_longer_period_is_not_advised_before_steps_are_local():
    found = found_for([0.9], [0.9], steps=[step._replace(local_share=step.number > 7) for step in STEPS])
    report = describe(found, Setup(Settings(hook="int4"), period=2))
    assert "33% of these steps were local" in report and "Try" not in report


def test_local_steps_count_as_whole_periods():
    """An exchange takes far longer than other steps, and is no pause."""
    steps = [Step(number, 9.0 if number % 4 == 1 else 1.0, 0, 8e6 * (number % 4 == 1)) for number in range(4, 14)]
    found = diagnose(steps, {rank: {step.number: step.seconds - 1 for step in steps} for rank in (0, 1)}, period=4)
    assert (found.first, found.last, found.seconds, found.link, found.bytes_sent) == (6, 13, 3, 2, 2e6)
    assert diagnose(steps[:3], {0: dict.fromkeys(range(4, 14), 0)}, period=4) is None


def test_pauses_and_steps_that_a_rank_has_not_shared_are_left_out():
    steps = [*STEPS[:-1], STEPS[-1]._replace(seconds=60), Step(10, 2.0, 0, 0)]
    found = found_for([0.5], [0.5], steps=steps)
    assert (found.seconds, found.link, found.last) == (1, 0.5, 8)
    assert diagnose(STEPS, {0: {4: 0.1}, 1: {5: 0.1}}) is None


@pytest.mark.parametrize("setup", [{"hook": "int4"}, {"hook": "int2"}, {"hook": "int4", "period": 2}], ids=str)
def test_no_setting_that_costs_loss_is_advised_for_a_small_gain(setup):
    """Without a wait of 22%, a step would be 1.28 times as fast."""
    assert "cost" not in report_for([0.22], [0.22], **setup) and "cost" in report_for([0.45], [0.45], **setup)


@pytest.mark.parametrize("step, is_named", [(80, False), (75, True)])
def test_nor_does_comm_bench_name_such_a_hook(step, is_named):
    timings = [("no", 400), ("int4", 100), ("int2", step)]
    candidates = [Candidate(name, HOOKS[name], {}, step, 1, 0) for name, step in timings]
    assert ("int2" in recommend(candidates, "plain DDP")[1]) == is_named


@pytest.mark.parametrize(
    "network, words",
    [
        (Network("eno1", "eno2", {"eno1": 100}), "`GLOO_SOCKET_IFNAME` names eno1, but eno2 reaches"),
        (Network("eno1", "eno1", {"eno1": 100, "docker0": 10000, "ib0": 5000}), "ib0 is rated at 5,000 Mbit/s"),
        (Network("eno1", "eno1", {"eno1": 1000}), "eno1 carries less than half of its rating"),
        (Network("eno1", "eno1", {"eno1": 100}), "eno1 is near its limit"),
        (Network("wlan0", "wlan0"), "is wlan0 the fastest"),
        (Network("eno1", "eno1", is_gloo=False), "NCCL_SOCKET_IFNAME"),
    ],
)
def test_the_interface_comes_before_any_setting(network, words):
    steps = [step._replace(link_bytes=9e6, overlap=0.3) for step in STEPS]
    report = describe(found_for([0.5], [0.5], steps=steps), Setup(Settings(hook="int4")), network=network)
    assert "reach at least 90 Mbit/s" in report and report.index(words) < report.index("int2")


@pytest.mark.parametrize(
    "tokens, other_rank, words",
    [(0.35, 0.4, "Set `average_tokens_across_devices=False`"), (0.1, 0.4, "less often"), (0.1, 0.02, "for rank 1")],
)
def test_the_scripts_own_collectives_are_shown_apart(tokens, other_rank, words):
    steps = [step._replace(script_wait=0.4, token_wait=tokens) for step in STEPS]
    by_rank = [
        {rank: dict.fromkeys(range(4, 10), wait) for rank, wait in enumerate(each)}
        for each in ((0.11, 0.11), (0.4, other_rank))
    ]
    report = describe(diagnose(steps, by_rank[0], script_waits=by_rank[1]), Setup(Settings()))
    assert "11% for the link" in report and f"collectives take {(0.4 + other_rank) / 2:.0%}" in report
    assert words in report and ("average_tokens" in report) == (tokens > 0.2)
