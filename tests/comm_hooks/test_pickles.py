"""What users pickled with each release still loads. A fixture is named after its release's commit."""

from pathlib import Path

import pytest
import torch
from torch import nn

from accelerate import DistributedDataParallelKwargs

from .ranks import on_new_ranks


def use_old_pickles(release, models):
    # An Accelerator's pickle restores state that the whole process shares, so these ranks are not reused.
    torch.distributed.init_process_group("gloo")
    saved = torch.load(Path(__file__).with_name("fixtures") / f"pickles_{release}.bin", weights_only=False)

    settings = saved["handler"].comm_settings()
    assert type(saved["handler"]) is DistributedDataParallelKwargs
    assert settings.describe() == "power_sgd (wrapper=bf16, matrix_approximation_rank=2, start_powerSGD_iter=1000)"
    assert settings.bucket_cap_mb == 3

    for name in models:
        output = saved[name](torch.full((1, 3), 1.0 + 2 * torch.distributed.get_rank()))
        assert output[0, 1] == 4 * output[0, 0] == 12 + 24 * torch.distributed.get_rank()
        saved[name].zero_grad()
        output.sum().backward()
        assert saved[name].module.weight.grad.tolist() == [[2] * 3] * 2

    if "gradient" in saved:
        assert saved["gradient"].tolist() == [[1, 1, 1], [0, 0, 0]]
        with pytest.raises(RuntimeError, match="norm would be wrong"):
            saved["gradient"].norm()

    accelerator = saved["accelerator"]
    assert accelerator._optimizers[0].state_dict()["state"][0]["momentum_buffer"].tolist() == [[1] * 3] * 2
    model = accelerator.prepare(nn.Linear(64, 64))
    accelerator.backward(model(torch.ones(1, 64)).sum())
    return accelerator.comm_stats()["steps"]


@pytest.mark.parametrize(
    "release, models",
    [
        ("e2da663", ["model", "copied_model"]),
        ("ef7d21d", ["model", "copied_model", "static_model", "measured_model"]),
    ],
)
def test_a_handler_models_and_an_accelerator_still_work(release, models):
    assert on_new_ranks(use_old_pickles, release, models) == [(0, 1), (0, 1)]
