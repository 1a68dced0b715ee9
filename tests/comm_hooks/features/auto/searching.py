"""Trains under `auto` until it has chosen."""

import copy

from accelerate.comm_hooks.features.auto.candidates import CANDIDATES

from ...ranks import messages, on_ranks
from ...training import (
    fields_for,
    prepared_mlp,
    the_same_everywhere,
    train,
    weights_of,
)


def search(options, **fields):
    accelerator, model, optimizer = prepared_mlp(fields_for("auto", pinned=False, options=options, **fields))
    bits = []
    with messages() as said:
        for step in range(30):
            train(accelerator, model, optimizer, [step])
            bits.append(accelerator.comm_stats()["auto_bits"])
            if bits[-1]:
                break
    return weights_of(model), bits, said, copy.deepcopy(optimizer.state_dict())


def check_ranks_settle_together(options, **fields):
    weights, bits, said, saved = zip(*on_ranks(search, options, **fields))
    the_same_everywhere(weights)
    choice = saved[1]["ddp_comm_state"]["models"][0]["choice"]
    assert bits[0] == bits[1] and bits[0][0] == 0 and bits[0][-1] == CANDIDATES[choice]
    ((line,), ()) = said
    assert f"auto chose {choice}" in line and "int4" in line and ("int2" in line) == bool(options)
