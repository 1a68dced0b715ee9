"""How local steps are asked for, and what they refuse."""

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from accelerate import DataLoaderConfiguration, DistributedDataParallelKwargs
from accelerate.comm_hooks import attach
from accelerate.local_sgd import LocalSGD
from accelerate.utils import DistributedType

from ...config.setups import ON_CPUS, interview, posing_as, said_by_prepare
from ...ranks import TWO_BY_TWO, on_ranks
from ...training import accelerator_for, mlp, refusal, said_at_prepare, train
from .replicas import local, prepared


def test_the_wizard_takes_a_number(tmp_path):
    replies = ("average their weights", "0"), ("average their weights", "16")
    assert interview(tmp_path, ON_CPUS, *replies)[0] == {"ddp_sync_every": 16}


@pytest.mark.parametrize("size, words", [(2, "2 replicas, each a rank"), (TWO_BY_TWO, "2 replicas, each a machine")])
def test_one_line_names_the_replicas(size, words):
    (line,) = on_ranks(said_at_prepare, local("no", 16), size=size)[0]
    assert words in line and "every 16 steps" in line


@parameterized.expand(
    [
        (local("auto"), "so the hook is int8"),
        (local(within_node="int8"), "no effect on local steps"),
        (local(period=1, outer_momentum=0.5), "no effect without `sync_every`"),
    ]
)
def test_what_cannot_take_effect_says_so(fields, words):
    (notice,) = DistributedDataParallelKwargs(**fields).comm_settings().notices
    assert words in notice


@parameterized.expand(
    [
        ([local("power_sgd")] * 2, "Use `int4`"),
        ([local(allreduce_hook)] * 2, "takes only gradients"),
        ([{**local(), "shard_gradients": True}] * 2, "step the whole model"),
        ([local(), local(period=8)], "sync_every=8"),
        ([local("no"), local("no", start_localSGD_iter=8)], "start_localSGD_iter=8"),
    ]
)
def test_every_rank_refuses_the_settings(fields_by_rank, words):
    assert all(words in error for error in on_ranks(refusal, fields_by_rank))


@pytest.mark.parametrize("kind", [DistributedType.FSDP, DistributedType.DEEPSPEED])
def test_other_kinds_of_parallel_training_are_refused(kind, fresh_state):
    with pytest.raises(ValueError, match="`sync_every` works with DDP only"):
        said_by_prepare(posing_as(kind, local(), {}))


def zero_after_the_model():
    prepared(local(), optimizer_class=lambda each, lr: ZeroRedundancyOptimizer(each, torch.optim.Adam, lr=lr))


def zero_before_the_model():
    accelerator, module = accelerator_for(local()), mlp()
    accelerator.prepare(ZeroRedundancyOptimizer(module.parameters(), torch.optim.Adam))
    accelerator.prepare(module)


def zero_unprepared():
    accelerator, model, _ = prepared(local())
    train(accelerator, model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam), range(1))


def uneven_batches():
    prepared(local(), dataloader_config=DataLoaderConfiguration(even_batches=False))


def joining():
    accelerator, model, _ = prepared(local())
    with accelerator.join_uneven_inputs([model], even_batches=False):
        pass


def torchs_own_join():
    accelerator, model, optimizer = prepared(local())
    with model.join():
        train(accelerator, model, optimizer, range(1))


def attached_to_fsdp2():
    attach(fully_shard(mlp(), mesh=dist.init_device_mesh("cpu", (2,))), "no", sync_every=4)


def beside_local_sgd():
    LocalSGD(*prepared(local())[:2], 4)


def steps_that_nothing_counts():
    attach(model := DistributedDataParallel(mlp()), "int4", sync_every=100)
    train(accelerator_for({}), model, torch.optim.Adam(model.parameters()), range(3))


def error_of(function):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        function()
    return str(caught.value)


@parameterized.expand(
    [
        (zero_after_the_model, "Use a plain optimizer"),
        (zero_before_the_model, "Use a plain optimizer"),
        (zero_unprepared, "Use a plain optimizer"),
        (uneven_batches, "even_batches=True"),
        (joining, "join_uneven_inputs"),
        (torchs_own_join, "uneven inputs"),
        (attached_to_fsdp2, "DDP only"),
        (beside_local_sgd, "Remove `LocalSGD`"),
        (steps_that_nothing_counts, "`handle.step()`"),
    ]
)
def test_every_rank_refuses_the_script(function, way_out):
    assert all(way_out in error for error in on_ranks(error_of, function))
