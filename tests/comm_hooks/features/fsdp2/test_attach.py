"""`attach` on a model that `fully_shard` has sharded, with no `Accelerator`."""

import io

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch.distributed.fsdp import FSDPModule, fully_shard

from accelerate.comm_hooks import attach
from accelerate.comm_hooks.features.fsdp2.fsdp_internals import parameter_groups_of

from ...ranks import messages, on_ranks
from ...training import ERROR, flat, loss_on_batch, mlp, relative_error
from ...without_names import refusal_of, without
from .sharding import needs_2_16, needs_hooks, whole_gradients


pytestmark = needs_hooks


def sharded():
    model, mesh = mlp(), dist.init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def gradient_of(model):
    model.zero_grad()
    loss_on_batch(model, 0).backward()
    return flat(whole_gradients(model))


def collectives_of(model):
    return [group.comms for group in parameter_groups_of(model)]


def past_the_first_samples(model, handle):
    """The first two steps also send samples of the error, which are 3% of so small a model's bytes."""
    gradient_of(model), gradient_of(model), handle.stats(reset=True)
    return handle


def attach_twice_and_close():
    model = sharded()
    exact, own = gradient_of(model), collectives_of(model)
    first = past_the_first_samples(model, attach(model, "int4"))
    assert ERROR["int8"] < relative_error(gradient_of(model), exact) < ERROR["int4"]
    second = past_the_first_samples(model, attach(model, "int8", comm_state_option={"weights": "int8"}))
    assert 1e-3 < relative_error(gradient_of(model), exact) < 2 * ERROR["int8"]
    assert all(stats["steps"] == 1 and stats["compression_ratio"] > 2 for stats in (first.stats(), second.stats()))
    # The first is closed already, and must leave the second alone.
    first.close()
    assert not torch.equal(gradient_of(model), exact)
    second.close()
    assert collectives_of(model) == own and torch.equal(gradient_of(model), exact)
    assert (first.stats()["steps"], second.stats()["steps"]) == (1, 2)


def test_a_second_hook_replaces_the_first_and_close_restores_fsdp2s_collectives():
    on_ranks(attach_twice_and_close)


def gradients_before_and_after_resuming():
    model, resumed, file = sharded(), sharded(), io.BytesIO()
    handle = attach(model, "int4")
    gradient_of(model)
    torch.save(handle.state_dict(), file)
    file.seek(0)
    other = attach(resumed, "int4")
    with messages() as said:
        other.load_state_dict(torch.load(file, weights_only=True))
    assert not said and other.state_dict() == handle.state_dict()
    return gradient_of(model), gradient_of(resumed), gradient_of(sharded())


def test_the_state_dict_makes_a_round_trip():
    uninterrupted, resumed, exact = on_ranks(gradients_before_and_after_resuming)[0]
    assert torch.equal(resumed, uninterrupted) and not torch.equal(resumed, exact)


def steps_counted_when_finalizing_by_hand(synchronises):
    model, steps = sharded(), []
    exact, handle = gradient_of(model), attach(model, "int8")
    model.set_manual_backward_finalization(True)
    for _ in range(2):
        model.zero_grad()
        model.set_requires_gradient_sync(synchronises)
        loss_on_batch(model, 0).backward()
        model.set_requires_gradient_sync(True)
        model.finalize_backward()
        assert 1e-3 < relative_error(flat(whole_gradients(model)), exact) < ERROR["int8"]
        steps.append(handle.stats()["steps"])
    return steps


@needs_2_16
@pytest.mark.parametrize("synchronises", [True, False])
def test_a_step_ends_where_the_script_finalizes_it(synchronises):
    assert on_ranks(steps_counted_when_finalizing_by_hand, synchronises)[0] == [1, 2]


def refusal_without(owner, name):
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives

    model = sharded()
    state = model._get_fsdp_state()
    group = parameter_groups_of(model)[0]._group
    owners = {"module": FSDPModule, "state": type(state), "group": group, "collectives": _fsdp_collectives}
    with without({**owners, "parameter": group.fsdp_params[0], "mesh": group.mesh_info}[owner], name):
        return refusal_of(lambda: attach(model, "int8"))


@parameterized.expand(
    [
        ("module", "set_custom_reduce_scatter"),
        ("module", "_get_fsdp_state"),
        ("state", "_root_post_backward_final_callback"),
        ("group", "gradient_divide_factor"),
        ("group", "_reduce_scatter_comm"),
        ("mesh", "shard_process_group"),
        ("parameter", "mp_policy"),
        ("parameter", "padded_sharded_param_size"),
        ("collectives", "foreach_reduce"),
    ]
)
def test_a_torch_without_a_private_name_is_refused_at_once(owner, name):
    assert all(name in message for message in on_ranks(refusal_without, owner, name))
