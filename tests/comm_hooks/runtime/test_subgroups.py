"""The process groups that the hooks open for some of the ranks: how they are opened, shared and closed."""

import gc
import json
import weakref
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from accelerate.comm_hooks.runtime import subgroups, torch_internals
from accelerate.comm_hooks.runtime.subgroups import close_groups, open_subgroup
from accelerate.comm_hooks.runtime.torch_internals import open_group_like

from ..ranks import on_new_ranks, on_ranks
from .checks import first_rank_in_a_collective, needs_2_16, needs_the_recorder


CPU, GPU = torch.device("cpu"), torch.device("cuda", 3)


def groups_for(partitions):
    """Whether each group is the first one again, and the sum of the ranks in it."""
    groups, sums = [], []
    for partition in partitions:
        groups.append(open_subgroup(dist.group.WORLD, next(m for m in partition if dist.get_rank() in m), CPU))
        groups[-1].allreduce([total := torch.tensor([dist.get_rank()])]).wait()
        sums.append(total.item())
    return [group is groups[0] for group in groups], sums


def test_the_same_members_get_the_same_group_even_if_other_ranks_regroup():
    first, _, last = on_ranks(groups_for, [[[0], [1, 2]], [[0], [1], [2]], [[0], [1, 2]]], size=3)
    assert first == ([True, True, True], [0, 0, 0]) and last == ([True, False, True], [3, 2, 3])


def recorded_and_freed():
    group = open_group_like(dist.group.WORLD, [0, 1], "comm_hooks/recorded", CPU)
    group.allreduce([torch.ones(37)]).wait()
    dist.barrier()
    entries = json.loads(torch._C._distributed_c10d._dump_fr_trace_json())["entries"]
    alive, group = weakref.ref(group), None
    gc.collect()
    return [each["process_group"][0] for each in entries if each["input_sizes"] == [[37]]], alive() is None


@needs_2_16
def test_the_flight_recorder_sees_a_groups_collectives_and_does_not_keep_it_alive():
    assert on_ranks(recorded_and_freed) == [(["comm_hooks/recorded"], True)] * 2


class Constructed(Exception):
    """Carries the arguments of a backend's constructor, since no NCCL backend can be made without a GPU."""


@pytest.mark.parametrize("name, devices", [("nccl", []), ("nccl2", [GPU]), ("nccl-lazy", [GPU])])
@pytest.mark.parametrize("options", [SimpleNamespace, type("Lazy", (), {"lazy_init": False})])
def test_the_backends_name_decides_whether_its_constructor_is_told_the_gpu(name, devices, options):
    def refuse(self, *arguments):
        raise Constructed(*arguments)

    backend = type("Backend", (), {"__init__": refuse, "name": lambda self: name, "options": options()})
    parent = SimpleNamespace(rank=lambda: 0, _device_types=[GPU], _get_backend=lambda _: object.__new__(backend))
    with (
        patch.object(torch_internals, "group_store", return_value=dist.HashStore()),
        patch.object(dist, "get_global_rank", return_value=0),
        pytest.raises(Constructed) as constructed,
    ):
        open_group_like(parent, [0], "name", GPU)
    assert list(constructed.value.args[4:]) == devices


class Closing:
    """Notes how it is closed, and whether torch's own groups were still open then."""

    group_name = "comm_hooks/closing"

    def __init__(self):
        self.calls = []

    def abort(self):
        self.calls.append(("abort", dist.is_initialized()))

    def shutdown(self):
        self.calls.append(("shutdown", dist.is_initialized()))


def closed(has_failed, is_destroyed):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    if is_destroyed:
        dist.destroy_process_group()
    close_groups(groups := [Closing(), Closing()], has_failed)
    return [call for group in groups for call in group.calls], dist.is_initialized()


@pytest.mark.parametrize(
    "has_failed, is_destroyed, call, default_stays",
    [(False, False, "shutdown", True), (True, False, "abort", False), (True, True, "abort", False)],
)
def test_a_success_waits_and_a_failure_aborts_all_groups_together(has_failed, is_destroyed, call, default_stays):
    expected = [(call, not is_destroyed)] * 2, default_stays
    assert on_new_ranks(closed, has_failed, is_destroyed, size=1) == [(0, expected)]


def aborts_at_exit():
    """Whether this rank's exit would abort the groups: while rank 0 is in a collective, and afterwards."""
    dist.init_process_group("gloo")
    with patch.object(subgroups, "at_exit") as at_exit:
        subgroups._groups_to_close()
    exit_handler = at_exit.call_args.args[0]
    with patch.object(subgroups, "close_groups") as close:
        with first_rank_in_a_collective():
            if dist.get_rank() == 0:
                with patch.object(subgroups, "_FINISH_SECONDS", 0.2):
                    exit_handler()
        exit_handler()
    return [call.args[1] for call in close.call_args_list]


@needs_the_recorder
def test_a_rank_that_exits_in_a_stuck_collective_aborts_its_groups():
    assert [result for _, result in on_new_ranks(aborts_at_exit)] == [[True, False], [False]]


def test_torch_2_6_which_cannot_abort_a_group_closes_none():
    with patch.object(subgroups, "_groups_to_close", return_value=(listed := [])):
        with patch.object(dist, "ProcessGroup", object):
            subgroups._close_at_exit(["old"], GPU)
        subgroups._close_at_exit(["new"], GPU)
    assert listed == ["new"]
