"""A full fine-tune of distilgpt2 through a stock Trainer: the time that each setting takes to plain DDP's loss."""

import contextlib
import io
import sys
import time
from statistics import median

import torch.distributed as dist
from cluster import run_ranks
from loss import SLOW_LINK_MBIT, download_pretrained, trainer_under
from network import Hosts, shape


RATE, GOAL_STEPS, MOST_STEPS, EVALUATED_EVERY = 5e-5, 96, 192, 16
SETTINGS: dict[str, dict] = {
    "no": {},
    "int4": {"comm_hook": "int4"},
    "power_sgd": {"comm_hook": "power_sgd", "comm_state_option": "matrix_approximation_rank=4,start_powerSGD_iter=2"},
    "local": {"comm_hook": "int4", "sync_every": 16},
}
_WARM_UP_STEPS = 3


def _curve(fields: dict, steps: int, goal: float) -> list[tuple[int, float, float]]:
    """At each evaluation, the step, the held-out loss and the share of local steps so far. It stops at `goal`."""
    from transformers import TrainerCallback, TrainerControl, TrainerState

    curve: list[tuple[int, float, float]] = []

    class StopAtGoal(TrainerCallback):
        def on_evaluate(self, _: object, state: TrainerState, control: TrainerControl, **more: dict) -> None:
            share = trainer.accelerator.comm_stats()["local_step_share"] if fields else 0
            curve.append((state.global_step, more["metrics"]["eval_loss"], share))
            control.should_training_stop |= curve[-1][1] <= goal
            trainer.accelerator.print(fields, curve[-1], file=sys.stderr)

    more = {"lr_scheduler_type": "constant", "eval_strategy": "steps", "eval_steps": EVALUATED_EVERY}
    with contextlib.redirect_stdout(io.StringIO()), trainer_under(fields, 0, steps, RATE, False, **more) as trainer:
        trainer.add_callback(StopAtGoal)
        trainer.train()
    return curve


def train_each() -> dict:
    plain = _curve({}, GOAL_STEPS, 0)
    return {name: _curve(fields, MOST_STEPS, plain[-1][1]) if fields else plain for name, fields in SETTINGS.items()}


def measure_local_trainer_loss(hosts: Hosts) -> dict:
    download_pretrained()
    hosts.shape(None)
    return run_ranks(hosts, train_each)


def _seconds_a_step(fields: dict, steps: int) -> float:
    """The median of `steps` on the slow link, after a warm-up on the fast one."""
    from transformers import TrainerCallback

    ends: list[float] = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            if len(ends) + 1 == _WARM_UP_STEPS:
                shape(SLOW_LINK_MBIT)
                dist.barrier()
            ends.append(time.perf_counter())

    shape(None)
    with (
        contextlib.redirect_stdout(io.StringIO()),
        trainer_under(fields, 0, _WARM_UP_STEPS + steps, RATE, False) as trainer,
    ):
        trainer.add_callback(Clock)
        trainer.train()
    return median(end - start for start, end in zip(ends[-steps - 1 :], ends[-steps:]))


def time_each() -> dict:
    """The row `local` is that of local steps alone. The steps that come before them are those of `int4`."""
    settings = {**SETTINGS, "local": {**SETTINGS["local"], "comm_state_option": "start_localSGD_iter=0"}}
    steps = {"no": 1, "int4": 3, "power_sgd": 5, "local": 16}
    return {name: _seconds_a_step(fields, steps[name]) for name, fields in settings.items()}


def measure_local_trainer_speed(hosts: Hosts) -> dict:
    download_pretrained()
    return run_ranks(hosts, time_each)


def print_times_to_plain_loss(curves: dict, seconds: dict) -> None:
    goal = curves["no"][-1][1]
    for name, curve in curves.items():
        (before, higher, _), (after, loss, share) = curve[-2:]
        steps = before + (after - before) * (higher - goal) / (higher - loss)
        # PowerSGD's first two steps are those of plain DDP.
        first = {"local": (after * (1 - share), "int4"), "power_sgd": (2, "no")}.get(name, (0, "no"))
        total = first[0] * seconds[first[1]] + (steps - first[0]) * seconds[name]
        outcome = f"in {steps:.0f} steps, {total:.0f} s" if loss <= goal else f"not within {after} steps"
        print(f"distilgpt2 under {name} reaches plain DDP's loss {outcome}")
