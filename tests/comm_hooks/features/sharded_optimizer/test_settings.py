"""How `shard_gradients` and `shard_optimizer` combine."""

import pytest

from accelerate import DistributedDataParallelKwargs
from accelerate.comm_hooks.config.schema import Interview
from accelerate.comm_hooks.config.table import HOOKS
from accelerate.comm_hooks.features.sharded_optimizer import SHARD_GRADIENTS


def settings_of(**fields):
    return DistributedDataParallelKwargs(**fields).comm_settings()


def test_sharded_gradients_imply_a_sharded_optimizer():
    settings = settings_of(shard_gradients=True)
    assert settings.fields == {"shard_gradients": True, "shard_optimizer": True} and not settings.notices


def test_one_source_cannot_ask_for_sharded_gradients_without_a_sharded_optimizer():
    with pytest.raises(ValueError, match="needs `shard_optimizer`, which Python sets to false"):
        settings_of(shard_gradients=True, shard_optimizer=False)


def test_a_stronger_source_turns_all_sharding_off_and_says_so(monkeypatch):
    monkeypatch.setenv("ACCELERATE_DDP_SHARD_GRADIENTS", "true")
    settings = settings_of(shard_optimizer=False)
    assert not settings.fields and "`shard_gradients` has no effect" in settings.notices[0]


def test_a_weaker_source_does_not(monkeypatch):
    monkeypatch.setenv("ACCELERATE_DDP_SHARD_OPTIMIZER", "false")
    assert settings_of(shard_gradients=True).fields == {"shard_gradients": True, "shard_optimizer": True}


def test_a_hook_that_cannot_reduce_scatter_says_so():
    (notice,) = settings_of(shard_gradients=True, comm_hook="power_sgd").notices
    assert "leaves gradients whole" in notice


@pytest.mark.parametrize("hook, shards, asks", [("no", True, True), ("no", False, False), ("power_sgd", True, False)])
def test_the_wizard_offers_sharded_gradients_only_where_they_take_effect(hook, shards, asks):
    assert SHARD_GRADIENTS.question.when(Interview("DDP", 1, HOOKS[hook], {"shard_optimizer": shards})) == asks
