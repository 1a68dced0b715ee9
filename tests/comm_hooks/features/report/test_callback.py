"""`CommStatsCallback` in a real Trainer, with TensorBoard."""

import os
from importlib.util import find_spec

import pytest
import torch

from ...ranks import messages, on_ranks


pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (find_spec("transformers") and find_spec("tensorboard")), reason="needs both"),
]


class Regression(torch.nn.Linear):
    def forward(self, inputs, labels):
        return {"loss": (super().forward(inputs) - labels).square().mean()}


def logged(variable, value, folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from transformers import Trainer, TrainingArguments

    from accelerate import CommStatsCallback

    os.environ[variable] = value
    rows = [{"inputs": row, "labels": row} for row in torch.randn(64, 100)]
    steps = {"max_steps": 6, "logging_steps": 3, "eval_steps": 2, "gradient_accumulation_steps": 2}
    settings = TrainingArguments(folder, use_cpu=True, report_to="tensorboard", eval_strategy="steps", **steps)
    trainer = Trainer(Regression(100, 100), settings, None, rows, rows[:4], callbacks=[CommStatsCallback()])
    with messages() as said:
        trainer.train()
        total = trainer.accelerator.comm_stats()["steps"]
    if not trainer.is_world_process_zero():
        return None
    board = EventAccumulator(str(next(folder.rglob("events.*")))).Reload()
    names = [name for name in board.Tags()["scalars"] if "/comm/" in name]
    scalars = {name.rpartition("/")[2]: [(e.step, e.value) for e in board.Scalars(name)] for name in names}
    return scalars, [entry["comm/steps"] for entry in trainer.state.log_history if "comm/steps" in entry], total, said


@pytest.mark.parametrize("variable, value, ratio", [("COMM_HOOK", "bf16", 2), ("COMM_REPORT", "true", 1)])
def test_each_interval_reaches_the_trackers_and_the_scripts_own_totals_stay(variable, value, ratio, tmp_path):
    scalars, history, total, _ = on_ranks(logged, f"ACCELERATE_DDP_{variable}", value, tmp_path)[0]
    assert scalars["steps"] == [(3, 3), (6, 3)] and history == [3, 3] and total == 6
    assert scalars["bytes_plain_ddp"][1] == (6, 3 * 4 * 101 * 100)
    assert scalars["compression_ratio"][1][1] == pytest.approx(ratio, rel=0.02)


def test_with_nothing_to_measure_it_names_the_flag(tmp_path):
    scalars, _, _, said = on_ranks(logged, "ACCELERATE_DDP_COMM_HOOK", "no", tmp_path)[0]
    assert not scalars and any("CommStatsCallback" in line and "--ddp_comm_report" in line for line in said)
