"""Later versions of torch: private names that are gone, and DDP's new arguments."""

import ast
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from accelerate import Accelerator, comm_hooks
from accelerate.comm_hooks import all_reduce, attach
from accelerate.comm_hooks.runtime.torch_internals import all_groups

from ..ranks import on_ranks
from ..training import (
    ALL_HOOKS,
    fields_for,
    loss_on_batch,
    mlp,
    prepared_mlp,
    the_same_everywhere,
    train,
    weights_of,
)
from ..without_names import refusal_of, without
from .checks import needs_2_16


ENTRIES = {
    "prepare": lambda: prepared_mlp("bf16"),
    "own_hook": lambda: prepared_mlp({"comm_hook": allreduce_hook}),
    "attach": lambda: attach(DistributedDataParallel(mlp()), "fp16"),
    "statistics": lambda: attach(DistributedDataParallel(mlp()), "no"),
    "all_reduce": lambda: all_reduce([torch.ones(3)], "bf16"),
}


def test_the_check_lists_every_private_name_in_the_code():
    package = Path(comm_hooks.__file__).parent
    # FSDP2's check finds its names by itself.
    files = [file for file in package.rglob("*_internals.py") if file.parent.name != "fsdp2"]
    nodes = [
        node for file in (*files, package / "runtime/batched.py") for node in ast.walk(ast.parse(file.read_text()))
    ]
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    private = {name for name in used if name.startswith("_") and not name.endswith("__")}
    lists = [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "attrgetter"]
    paths = [node.value for each in lists for node in ast.walk(each) if isinstance(node, ast.Constant)]
    # The base needs `torch._dynamo` too.
    assert private - {name for path in paths for name in path.split(".")} == {"_dynamo"}


def refusal_at(entry, ranks):
    with without(torch, "_foreach_norm") if dist.get_rank() in ranks else nullcontext():
        return refusal_of(ENTRIES[entry])


@pytest.mark.parametrize("ranks", [(0, 1), (1,)], ids=["everywhere", "on_one_rank"])
@pytest.mark.parametrize("entry", ENTRIES)
def test_every_rank_is_told_at_once_which_name_is_missing(entry, ranks):
    assert all("_foreach_norm" in message for message in on_ranks(refusal_at, entry, ranks))


def refusal_by_ddp(name):
    model = DistributedDataParallel(mlp())
    with without(model, name):
        return refusal_of(lambda: attach(model, "bf16"))


@parameterized.expand(["_has_rebuilt_buckets", "_join_config", "_use_python_reducer"])
def test_a_name_that_ddp_lacks_is_found_before_the_first_backward(name):
    assert all(name in message for message in on_ranks(refusal_by_ddp, name))


def weights_without_a_hook(removes_names):
    c10d = dist.distributed_c10d
    names = [(torch, "_foreach_norm"), (torch.autograd, "_profiler_enabled"), (c10d, "_get_process_group_store")]
    with ExitStack() as stack:
        for owner, name in names * removes_names:
            stack.enter_context(without(owner, name))
        accelerator, model, optimizer = prepared_mlp(None)
        train(accelerator, model, optimizer, range(2))
    return weights_of(model)


def test_plain_ddp_needs_none_of_the_names():
    the_same_everywhere(on_ranks(weights_without_a_hook, True) + on_ranks(weights_without_a_hook, False))


def start_without_the_list_of_groups():
    with without(type(dist.distributed_c10d._world), "pg_map"):
        return Accelerator(cpu=True).num_processes, all_groups() == [dist.group.WORLD]


def test_an_accelerator_starts_without_torchs_list_of_groups():
    assert on_ranks(start_without_the_list_of_groups) == [(2, True)] * 2


def weights_under(hook, is_manual=False, **arguments):
    model, fields = DistributedDataParallel(mlp(), bucket_cap_mb=0.01, **arguments), fields_for(hook)
    handle = attach(model, hook, comm_state_option=fields["comm_state_option"])
    model.require_manual_backward_finalization = is_manual
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        optimizer.zero_grad()
        loss_on_batch(model, step).backward()
        if is_manual:
            model.finalize_backward()
        optimizer.step()
    assert handle.stats()["steps"] == 4 and handle.stats()["compression_ratio"] > 1
    return weights_of(model)


@needs_2_16
@pytest.mark.parametrize("hook", ALL_HOOKS)
def test_lazy_buckets_and_batched_copies_change_no_bit(hook):
    lazy = on_ranks(weights_under, hook, lazy_bucket_allocation=True, batched_grad_copy=True)
    the_same_everywhere(lazy + on_ranks(weights_under, hook))


@needs_2_16
@pytest.mark.parametrize("hook", ALL_HOOKS)
def test_finalizing_by_hand_changes_no_bit(hook):
    the_same_everywhere(on_ranks(weights_under, hook, is_manual=True) + on_ranks(weights_under, hook))
