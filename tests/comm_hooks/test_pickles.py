"""What users pickled names our modules by path. The fixture is from commit e2da663, where those lay flat."""

from pathlib import Path

import pytest
import torch
from torch import nn

from accelerate import DistributedDataParallelKwargs

from .ranks import messages, on_new_ranks


def use_old_pickles():
    # An Accelerator's pickle restores state that the whole process shares, so these ranks are not reused.
    torch.distributed.init_process_group("gloo")
    saved = torch.load(Path(__file__).with_name("fixtures") / "pickles_flat_layout.bin", weights_only=False)

    settings = saved["handler"].comm_settings()
    assert type(saved["handler"]) is DistributedDataParallelKwargs
    assert settings.describe() == "power_sgd (wrapper=bf16, matrix_approximation_rank=2, start_powerSGD_iter=1000)"
    assert settings.bucket_cap_mb == 3

    for model in (saved["model"], saved["copied_model"]):
        with messages() as said:
            output = model(torch.ones(1, 3))
        assert output.tolist() == [[3, 12]] and "trains without the int4 communication hook" in " ".join(said)

    assert saved["gradient"].tolist() == [[1, 1, 1], [0, 0, 0]]
    with pytest.raises(RuntimeError, match="norm would be wrong"):
        saved["gradient"].norm()

    accelerator = saved["accelerator"]
    assert accelerator._optimizers[0].state_dict()["state"][0]["momentum_buffer"].tolist() == [[1] * 3] * 2
    model = accelerator.prepare(nn.Linear(64, 64))
    accelerator.backward(model(torch.ones(1, 64)).sum())
    return accelerator.comm_stats()["steps"]


def test_a_handler_models_a_gradient_and_an_accelerator_still_work():
    assert on_new_ranks(use_old_pickles) == [(0, 1), (0, 1)]
