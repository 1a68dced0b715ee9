"""How sharding is asked for, and what refuses it."""

import re

import pytest
import torch

from accelerate import Accelerator
from accelerate import DistributedDataParallelKwargs as Handler
from accelerate.commands.launch import launch_command_parser
from accelerate.local_sgd import LocalSGD
from accelerate.utils import DistributedType, is_torch_version

from ...commands import validated
from ...config.setups import ON_CPUS, TWO_MACHINES, interview, posing_as, said_by_prepare
from ...ranks import messages, on_ranks
from ...runtime.checks import (
    prepare_with_unlike_levels,
)
from ...training import (
    fields_for,
    loss_on_batch,
    prepared_mlp,
    refusal,
)
from ..fsdp2.sharding import needs_hooks, prepared_net, under_fsdp2
from .building import GRADIENTS, STATE, both_fields


@both_fields
@pytest.mark.parametrize(
    "words, expected",
    [(["--ddp_{}"], "true"), (["--ddp-{}", "--cpu"], "true"), (["--ddp_{}", "false"], "false"), ([], None)],
)
def test_the_flag_needs_no_value(field, words, expected):
    words = [word.format(field.replace("_", "-") if "ddp-" in word else field) for word in words]
    args = launch_command_parser().parse_args([*words, "train.py", f"--ddp_{field}", "x"])
    assert (getattr(args, f"ddp_{field}"), args.training_script) == (expected, "train.py")
    assert args.training_script_args == [f"--ddp_{field}", "x"]


@both_fields
def test_the_field_is_true_or_false_and_no_argument_of_ddps(field):
    assert Handler(**{field: True}).to_kwargs() == {}
    with pytest.raises(ValueError, match="true or false"):
        Handler(**{field: "perhaps"})


@both_fields
def test_the_launcher_refuses_fsdp(field):
    with pytest.raises(ValueError, match="DDP only, and FSDP"):
        validated("--use_fsdp", f"--ddp_{field}", "train.py")


@both_fields
@pytest.mark.parametrize("kind, name", [(DistributedType.FSDP, "FSDP1"), (DistributedType.DEEPSPEED, "DeepSpeed")])
def test_other_strategies_refuse_it(field, kind, name, fresh_state):
    with pytest.raises(ValueError, match=f"DDP only, and {name}"):
        said_by_prepare(posing_as(kind, {field: True}))


@under_fsdp2
def prepare_under_fsdp2(field):
    with pytest.raises(ValueError, match="DDP only, and FSDP2"):
        prepared_net({field: True})


@needs_hooks
@both_fields
def test_every_rank_refuses_it_under_fsdp2(field):
    on_ranks(prepare_under_fsdp2, field)


@both_fields
def test_with_one_process_it_is_idle_and_the_optimizer_plain(field, fresh_state):
    accelerator, model = Accelerator(cpu=True, comm_hook={field: True}), torch.nn.Linear(2, 2)
    with messages() as said:
        _, optimizer = accelerator.prepare(model, torch.optim.LBFGS(model.parameters()))
    assert any(f"`ddp_{field}` is idle" in line for line in said) and type(optimizer.optimizer) is torch.optim.LBFGS


def test_without_a_hook_the_wizard_still_asks_what_to_send_within_a_machine(tmp_path):
    replies = [("communication hook?", "no"), ("shard", "yes"), ("within_node", "int8")]
    section, _ = interview(tmp_path, ON_CPUS, *TWO_MACHINES, *replies)
    assert section == {"ddp_shard_optimizer": True, "ddp_comm_state_option": {"within_node": "int8"}}


@both_fields
def test_ranks_must_agree_on_it_and_on_the_levels(field):
    assert all(
        re.search(f"rank 0: no hook with [^;]*{field}", error) for error in on_ranks(refusal, [{field: True}, {}])
    )
    on_ranks(prepare_with_unlike_levels, "no", **{field: True})


def start_local_sgd(field):
    accelerator, model, _ = prepared_mlp({field: True})
    with pytest.raises(ValueError, match="LocalSGD"):
        LocalSGD(accelerator, model, 2)


@both_fields
def test_local_sgd_is_refused(field):
    on_ranks(start_local_sgd, field)


def can_consolidate():
    choices = ({}, "int8", {STATE: True}, {GRADIENTS: True})
    return [hasattr(prepared_mlp(fields)[2], "consolidate_state_dict") for fields in choices]


def test_only_a_sharded_optimizer_offers_to_consolidate():
    assert on_ranks(can_consolidate)[0] == [False, False, True, True]


def finalize_by_hand(fields):
    accelerator, model, _ = prepared_mlp(fields)
    model.require_manual_backward_finalization = True
    loss_on_batch(model, 0).backward()
    model.finalize_backward()
    return accelerator.comm_stats()["steps"]


@pytest.mark.skipif(is_torch_version("<", "2.16"), reason="uses what torch 2.16 has added")
def test_only_sharded_gradients_refuse_to_be_finalized_by_hand():
    assert on_ranks(finalize_by_hand, fields_for("bf16", shard_optimizer=True)) == [1, 1]
    with pytest.raises(AssertionError, match="turn `require_manual_backward_finalization` off"):
        on_ranks(finalize_by_hand, {"shard_gradients": True})
