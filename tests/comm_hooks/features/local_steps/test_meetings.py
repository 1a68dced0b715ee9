"""Where replicas meet outside their period, and what saves and resumes keep."""

import copy
import io
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from accelerate import Accelerator, InitProcessGroupKwargs

from ...ranks import on_new_ranks, on_ranks
from ...training import mlp, names_accelerate, noise, the_same_everywhere, train, weights_of
from .replicas import local, prepared, versions_of


def over_dataloaders():
    accelerator, model, optimizer = prepared(local(period=100))
    loader, versions = accelerator.prepare(DataLoader(noise((24, 24), 0), batch_size=4)), []
    for batch in loader:
        accelerator.backward(model(batch).square().mean())
        optimizer.step()
        versions.append(versions_of(model))
    # With no step since they met, one rank may read it alone.
    assert accelerator.process_index or len(list(loader)) == 3
    for meet in (accelerator.wait_for_everyone, lambda: next(iter(loader))):
        train(accelerator, model, optimizer, range(1))
        versions.append(versions_of(model))
        meet()
        versions.append(versions_of(model))
    return versions


def test_after_the_last_batch_before_a_new_pass_and_in_wait_for_everyone():
    assert on_ranks(over_dataloaders)[0] == [2, 2, 1, 2, 1, 2, 1]


def until_end_training():
    Accelerator(cpu=True)
    accelerator, model, optimizer = prepared(local())
    train(accelerator, model, optimizer, range(6))
    accelerator.end_training()
    return weights_of(model)


def test_in_end_training():
    the_same_everywhere([weights for _, weights in on_new_ranks(until_end_training)])


def with_trainer(folder, resumes):
    import transformers

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = mlp()

        def forward(self, inputs):
            return {"loss": (self.inner(inputs) - inputs).square().mean()}

    os.environ.update(ACCELERATE_DDP_COMM_HOOK="int4", ACCELERATE_DDP_SYNC_EVERY="4")
    arguments = transformers.TrainingArguments(folder, use_cpu=True, max_steps=7, save_steps=5, disable_tqdm=True)
    trainer = transformers.Trainer(Net(), arguments, train_dataset=[{"inputs": row} for row in noise((400, 24), 0)])
    trainer.train(f"{folder}/checkpoint-5" if resumes else None)
    (saved,) = trainer.optimizer.state_dict()["ddp_comm_state"]["models"]
    return versions_of(trainer.model), saved["local_steps"], trainer.accelerator.comm_stats()["compression_ratio"] > 5


def test_trainer_ends_on_the_average_in_the_middle_of_a_pass_and_resumes(tmp_path):
    pytest.importorskip("transformers")
    assert [on_ranks(with_trainer, str(tmp_path), resumes)[0] for resumes in (False, True)] == [(1, 7, True)] * 2


def with_an_extra_step(steps):
    accelerator, model, optimizer = prepared(local())
    with pytest.raises(ValueError, match="different numbers of steps") as caught:
        train(accelerator, model, optimizer, range(steps + dist.get_rank()))
        accelerator.wait_for_everyone()
    return str(caught.value)


@pytest.mark.parametrize("steps", [3, 4])
def test_all_raise_if_the_counts_differ(steps):
    assert all(f"rank 0: {steps}," in e and f"rank 1: {steps + 1}," in e for e in on_ranks(with_an_extra_step, steps))


def beside_a_dead_replica():
    Accelerator(cpu=True, kwargs_handlers=[InitProcessGroupKwargs(backend="gloo", timeout=timedelta(seconds=20))])
    accelerator, model, optimizer = prepared(local())
    train(accelerator, model, optimizer, range(2))
    if dist.get_rank():
        os._exit(1)
    with pytest.raises(RuntimeError):
        train(accelerator, model, optimizer, range(2))
    return bool(weights_of(model).isfinite().all())


def test_a_dead_replica_makes_the_others_raise_with_their_weights_whole():
    assert on_new_ranks(beside_a_dead_replica, awaited=[0])[0] == (0, True)


def saved_by_the_main_rank(steps, start):
    accelerator, model, optimizer = prepared(local(start_localSGD_iter=start))
    train(accelerator, model, optimizer, range(steps))
    if accelerator.is_main_process:
        torch.save(model, file := io.BytesIO())
        assert not names_accelerate(file.getvalue())
        return copy.deepcopy((model.state_dict(), optimizer.state_dict()))


def resumed(saved, start):
    accelerator, model, optimizer = prepared(local(start_localSGD_iter=start))
    train(accelerator, model, optimizer, range(start + 1))
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    versions = []
    for step in range(5):
        train(accelerator, model, optimizer, [step])
        versions.append(versions_of(model))
    return versions


@pytest.mark.parametrize("steps, start, versions", [(6, 0, [3, 1, 3, 3, 3]), (2, 3, [1, 3, 3, 3, 1])])
def test_a_resume_keeps_the_count_on_another_number_of_replicas(steps, start, versions):
    saved = on_ranks(saved_by_the_main_rank, steps, start)[0]
    assert saved[1]["ddp_comm_state"]["format"] == 1
    assert on_ranks(resumed, saved, start, size=3)[0] == versions
