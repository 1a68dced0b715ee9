"""How local steps are asked for, and which settings they refuse."""

import pytest
from parameterized import parameterized
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from accelerate import DistributedDataParallelKwargs
from accelerate.utils import DistributedType

from ...config.setups import ON_CPUS, interview, posing_as, said_by_prepare
from ...ranks import TWO_BY_TWO, on_ranks
from ...training import refusal, said_at_prepare
from .replicas import local


def test_the_wizard_takes_a_number(tmp_path):
    replies = ("average their weights", "0"), ("average their weights", "16")
    assert interview(tmp_path, ON_CPUS, *replies)[0] == {"ddp_sync_every": 16}


@pytest.mark.parametrize("size, words", [(2, "2 replicas, each a rank"), (TWO_BY_TWO, "2 replicas, each a machine")])
def test_one_line_names_the_replicas(size, words):
    (line,) = on_ranks(said_at_prepare, local("no", 16), size=size)[0]
    assert words in line and "once in 16 steps" in line


@parameterized.expand(
    [
        (local("auto"), "so the hook is int8"),
        (local(within_node="int8"), "no effect on local steps"),
        ({"comm_state_option": "outer_momentum=0.5"}, "no effect without `sync_every`"),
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


@pytest.mark.parametrize("typed, read", [("AUTO", "auto"), ("300", 300), (None, "auto")])
def test_the_start_is_auto_or_a_number(typed, read):
    handler = DistributedDataParallelKwargs(sync_every=4, comm_state_option=typed and f"start_localSGD_iter={typed}")
    assert handler.comm_settings().option("start_localSGD_iter") == read
    with pytest.raises(ValueError, match="expected `auto` or a whole number"):
        DistributedDataParallelKwargs(sync_every=4, comm_state_option="start_localSGD_iter=soon").comm_settings()
