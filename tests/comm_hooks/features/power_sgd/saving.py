"""Saves and loads of state that is spread over the ranks, as PowerSGD's residual is."""

import copy
import gc
import os
import sys
import threading
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from ...checkpoint.runs import KEY
from ...ranks import (
    messages,
    on_ranks,
)
from ...training import (
    accelerator_for,
    fields_for,
    flat,
    mlp,
    prepared_mlp,
    relative_error,
    residual_of,
    train,
    weights_of,
)


WARMING_UP = fields_for("power_sgd", options={"start_powerSGD_iter": 2})


def summary(optimizer):
    return torch.cat(
        [residual_of(optimizer), flat(state["exp_avg"] for state in optimizer.state_dict()["state"].values())]
    )


def resumed_state(fields, load, save):
    """The state on loading, and that saved three steps later."""
    accelerator, model, optimizer = prepared_mlp(fields)
    if load:
        accelerator.load_state(load)
    loaded = load and torch.cat([weights_of(model), summary(optimizer)])
    train(accelerator, model, optimizer, range(3))
    accelerator.save_state(save)
    return loaded, torch.cat([weights_of(model), summary(optimizer)])


def check_moves_between_layouts(fields, layouts, folder):
    path = saved = None
    for number, layout in enumerate(layouts):
        loaded, after = on_ranks(resumed_state, fields, path, folder / str(number), size=layout)[-1]
        assert path is None or torch.equal(loaded, saved), layout
        path, saved = folder / str(number), after


def load_before_the_model(path, fields):
    accelerator, model = accelerator_for(fields), mlp()
    optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters(), lr=0.01))
    optimizer.load_state_dict(torch.load(path / "optimizer.bin"))
    assert optimizer.state_dict()[KEY]["models"][0]["steps"] == 4
    from safetensors.torch import load_model

    load_model(model, path / "model.safetensors")
    model = accelerator.prepare(model)
    train(accelerator, model, optimizer, range(4, 8))
    return weights_of(model)


def save_alone(fields, meanwhile):
    """The main rank dawdles and then saves, while the others do something else."""
    # As in a notebook, where an earlier cell has failed.
    sys.last_value = KeyError()
    accelerator, model, optimizer = prepared_mlp(fields)
    train(accelerator, model, optimizer, range(3))
    older = copy.deepcopy(optimizer.state_dict())
    train(accelerator, model, optimizer, range(3, 5))
    together = summary(optimizer)
    if accelerator.is_main_process:
        time.sleep(1.5 if meanwhile == "exit" else 0.3)
        model = accelerator.unwrap_model(model) if meanwhile == "unwrap" else model
        gc.collect()
        assert torch.equal(summary(optimizer), together)
    if meanwhile == "train":
        train(accelerator, model, optimizer, range(2))
    elif meanwhile == "load":
        optimizer.load_state_dict(older)
    elif meanwhile == "free_memory":
        model, optimizer = accelerator.free_memory(model, optimizer)
        gc.collect()
    elif meanwhile == "end_training":
        accelerator.end_training()


def load_and_save_alone(fields):
    accelerator, model, optimizer = prepared_mlp(fields)
    train(accelerator, model, optimizer, range(3))
    older, expected = copy.deepcopy(optimizer.state_dict()), summary(optimizer)
    train(accelerator, model, optimizer, range(2))
    if accelerator.is_main_process:
        optimizer.load_state_dict(older)
        assert torch.equal(summary(optimizer), expected)
    dist.barrier()


def through_dcp(before, after, way, folder):
    def contents(model, optimizer):
        if way == "helpers":
            return dict(zip("mo", get_state_dict(model, optimizer)))
        return {"m": model, "o": optimizer} if way == "objects" else {"m": model, "o": optimizer.state_dict()}

    (accelerator, *saver), (other, *loader) = prepared_mlp(before), prepared_mlp(after)
    train(accelerator, *saver, range(4))
    train(other, *loader, range(1))
    with messages() as said:
        dcp.save(contents(*saver), checkpoint_id=folder)
    dcp.load(loaded := contents(*loader), checkpoint_id=folder)
    if way == "helpers":
        set_state_dict(*loader, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    elif way == "dicts":
        loader[1].load_state_dict(loaded["o"])
    train(accelerator, *saver, range(2))
    train(other, *loader, range(2))
    return relative_error(weights_of(loader[0]), weights_of(saver[0])), [line for line in said if "hook" in line]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def lose_a_rank(fields, folder, **keywords):
    """Saves after three steps, and ends rank 1 after three more. Returns the accelerator on the other ranks."""
    accelerator, model, optimizer = prepared_mlp(fields, **keywords)
    train(accelerator, model, optimizer, range(3))
    accelerator.save_state(folder)
    train(accelerator, model, optimizer, range(3))
    dist.barrier()
    if accelerator.process_index == 1:
        os._exit(0)
    if accelerator.is_main_process:
        time.sleep(0.3)
    return accelerator


def train_beside_a_saver(fields, saves):
    """The weights, and for each save the steps that its parameters' states had reached."""
    accelerator, model, optimizer = prepared_mlp(fields)
    train(accelerator, model, optimizer, range(2))
    stop, steps = threading.Event(), []

    def save():
        while not (stop.is_set() and steps):
            state = optimizer.state_dict()["state"]
            steps.append({values["step"].item() for values in state.values()})
            time.sleep(0.001)

    with messages():
        saver = threading.Thread(target=save)
        if saves := saves and accelerator.is_main_process:
            saver.start()
        train(accelerator, model, optimizer, range(6))
        stop.set()
        if saves:
            saver.join()
            assert steps
    dist.barrier()
    return weights_of(model), steps
