"""How ranks find their machines, and what crosses between them."""

import socket
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from parameterized import parameterized
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from accelerate import DistributedDataParallelKwargs
from accelerate.comm_hooks.runtime import topology
from accelerate.comm_hooks.runtime.topology import node_name

from ..ranks import (
    TWO_BY_TWO,
    UNEQUAL,
    counts_bytes,
    messages,
    on_new_ranks,
    on_ranks,
)
from ..training import (
    ERROR,
    Dictated,
    accelerator_for,
    exchange,
    fields_for,
    flat,
    noise,
    relative_error,
    trained_weights,
)
from .checks import (
    SHAPE,
    check_traffic,
    check_what_is_said,
    prepare_with_unlike_levels,
    within,
)


def test_what_names_a_machine(monkeypatch, tmp_path):
    def name(host="a", boot="1", **variables):
        (tmp_path / "boot_id").write_text(boot)
        with monkeypatch.context() as patch:
            patch.setattr(topology, "_BOOT_ID", tmp_path / ("boot_id" if boot else "absent"))
            patch.setattr(socket, "gethostname", lambda: host)
            for variable, value in variables.items():
                patch.setenv(variable, value)
            return node_name()

    different = [name(), name(host="b"), name(boot="2"), name(boot=""), name(GROUP_RANK="0"), name(GROUP_RANK="1")]
    assert len({*different, name(ACCELERATE_DDP_NODE="0")}) == 7
    assert name(GROUP_RANK="0") == name("b", "2", GROUP_RANK="0", ACCELERATE_DDP_NODE=" ")
    assert name(ACCELERATE_DDP_NODE="rack é") == name("b", "2", GROUP_RANK="1", ACCELERATE_DDP_NODE="rack é\r")


@parameterized.expand(
    [
        (TWO_BY_TWO, {"comm_hook": "fp16"}, "Found 2 machines of 2 ranks, so ranks combine"),
        (TWO_BY_TWO, within("FLAT", "fp16"), "`within_node=flat` keeps the exchange flat"),
        (
            UNEQUAL,
            within("exact", "fp16"),
            "1 machine of 2 ranks and 1 machine of 1 rank. Machines of unequal size fall back",
        ),
        ("ab", within("exact", "fp16"), "Found 2 machines of 1 rank."),
        (2, within("bf16", "fp16"), "`within_node=bf16` has no effect: it needs several machines"),
        (TWO_BY_TWO, within("flat", "no"), "`within_node` has no effect"),
    ]
)
def test_what_was_found_is_said(layout, fields, words):
    check_what_is_said(layout, fields, words)


def test_ranks_must_agree_on_the_levels():
    on_ranks(prepare_with_unlike_levels, "fp16")


@parameterized.expand([("abcd", "exact"), (TWO_BY_TWO, "flat"), ("aaab", "bf16"), ("aaaa", "bf16")])
def test_one_level_is_the_same_whatever_the_reason(layout, within_node):
    expected = on_ranks(trained_weights, fields_for("fp16"), size=4)[0]
    assert torch.equal(on_ranks(trained_weights, within(within_node, "fp16"), size=layout)[0], expected)


def test_flat_fp16_is_torchs_hook_but_for_subnormal_numbers():
    ours, torchs = within("flat", "fp16"), {**fields_for("no"), "comm_hook": fp16_compress_hook}
    ours, torchs, exact = (on_ranks(trained_weights, fields, size=TWO_BY_TWO)[0] for fields in (ours, torchs, {}))
    assert (ours == torchs).float().mean() > 0.95 > (ours == exact).float().mean()


@counts_bytes
@pytest.mark.parametrize("within_node, bits_within, bits_between", [("exact", 32 + 16, 16), ("flat", 24, 24)])
def test_a_machine_sends_one_copy(within_node, bits_within, bits_between):
    check_traffic(TWO_BY_TWO, within(within_node, "fp16"), bits_within, bits_between)


def saving_between_nodes():
    accelerator = accelerator_for("fp16")
    model = accelerator.prepare(Dictated([torch.zeros(SHAPE)]))
    exchange(model, [noise(SHAPE, 0)])
    return accelerator.comm_stats()["compression_ratio_between_nodes"]


# Plain DDP's ring sends 48 bits a value each time that it leaves a machine, and two levels send 16.
@parameterized.expand([(4, 1), (TWO_BY_TWO, 3), ("abab", 6)])
def test_the_saving_between_machines(layout, ratio):
    assert on_ranks(saving_between_nodes, size=layout) == pytest.approx([ratio] * 4, rel=0.03)


@dataclass
class OnSubgroup(DistributedDataParallelKwargs):
    process_group: object = None


def train_on_a_subgroup(ranks):
    """The outsiders wait in a collective of their own, which any call of ours on the default group would meet."""
    accelerator_for({})
    group, error = dist.new_group(ranks), None
    if dist.get_rank() in ranks:
        with messages() as said:
            accelerator = accelerator_for(fields_for("bf16"), kwargs_handlers=[OnSubgroup(process_group=group)])
            model = accelerator.prepare(Dictated([torch.zeros(SHAPE)]))
        average = flat(exchange(model, [noise(SHAPE, dist.get_rank())]))
        error = relative_error(average, flat([sum(noise(SHAPE, rank) for rank in ranks) / len(ranks)]))
        assert dist.get_rank() or "Found 2 machines of 2 ranks" in said[0]
    dist.barrier()
    return error


def test_outsiders_of_a_subgroup_take_no_part():
    codes, errors = zip(*on_new_ranks(train_on_a_subgroup, [0, 2, 3, 4], size="aaabb"))
    assert set(codes) == {0} and errors[1] is None
    assert all(0 < errors[rank] < ERROR["bf16"] for rank in (0, 2, 3, 4))
