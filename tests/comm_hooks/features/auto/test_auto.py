"""`auto` on real ranks. Which candidate wins depends on the machine, so no test expects one."""

import copy

from parameterized import parameterized

from accelerate.comm_hooks.features.auto import CANDIDATES

from ...ranks import messages, on_ranks
from ...training import fields_for, prepared_mlp, the_same_everywhere, train, weights_of


def search(options, sharded):
    accelerator, model, optimizer = prepared_mlp(
        fields_for("auto", pinned=False, options=options, shard_optimizer=sharded)
    )
    bits = []
    with messages() as said:
        for step in range(30):
            train(accelerator, model, optimizer, [step])
            bits.append(accelerator.comm_stats()["auto_bits"])
            if bits[-1]:
                break
    return weights_of(model), bits, said, copy.deepcopy(optimizer.state_dict())


@parameterized.expand([({}, False), ({}, True), ({"allow_int2": True}, False)])
def test_all_ranks_settle_together_within_30_steps(options, sharded):
    weights, bits, said, saved = zip(*on_ranks(search, options, sharded))
    the_same_everywhere(weights)
    choice = saved[1]["ddp_comm_state"]["models"][0]["choice"]
    assert bits[0] == bits[1] and bits[0][0] == 0 and bits[0][-1] == CANDIDATES[choice]
    ((line,), ()) = said
    assert f"auto chose {choice}" in line and "int4" in line and ("int2" in line) == bool(options)


def resume(saved):
    accelerator, model, optimizer = prepared_mlp(fields_for("auto", pinned=False))
    with messages() as said:
        optimizer.load_state_dict(saved)
        train(accelerator, model, optimizer, range(4))
    return accelerator.comm_stats()["auto_bits"], said


def test_a_resume_searches_again_only_on_another_world_size():
    _, bits, _, saved = on_ranks(search, {}, False)[0]
    assert on_ranks(resume, saved)[0] == (bits[-1], [])
    searching, (warning,) = on_ranks(resume, saved, size=3)[0]
    assert searching == 0 and "searches again" in warning


def weights_under(fields):
    accelerator, model, optimizer = prepared_mlp(fields)
    train(accelerator, model, optimizer, range(4))
    return weights_of(model)


@parameterized.expand(CANDIDATES)
def test_a_pin_is_that_hook(name):
    choices = (fields_for("auto", options={"pin": name}), fields_for(name))
    the_same_everywhere([on_ranks(weights_under, fields)[0] for fields in choices])
