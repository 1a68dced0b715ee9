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

from ..ranks import THREE_BY_TWO, TWO_BY_TWO, UNEQUAL, bytes_written, counts_bytes, messages, on_new_ranks, on_ranks
from ..training import (
    ERROR,
    Dictated,
    accelerator_for,
    exchange,
    fields_for,
    flat,
    noise,
    prepared_mlp,
    relative_error,
    the_same_everywhere,
    train,
    weights_of,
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


def said_at_prepare(fields):
    with messages() as said:
        prepared_mlp(fields)
    return " ".join(said)


def within(value, hook="int8", **fields):
    return fields_for(hook, options={"within_node": value}, **fields)


@parameterized.expand(
    [
        (TWO_BY_TWO, {"comm_hook": "int8"}, "Found 2 machines of 2 ranks, so ranks combine"),
        (THREE_BY_TWO, {"shard_optimizer": True}, "Found 3 machines of 2 ranks, so ranks combine"),
        (TWO_BY_TWO, within("FLAT"), "`within_node=flat` keeps the exchange flat"),
        (UNEQUAL, within("exact"), "1 machine of 2 ranks and 1 machine of 1 rank. Machines of unequal size fall back"),
        ("ab", within("exact"), "Found 2 machines of 1 rank. "),
        (2, within("bf16"), "`within_node=bf16` has no effect: it needs several machines"),
        (2, within("int8", "no", shard_optimizer=True), "`within_node=int8` has no effect: it needs several machines"),
        (TWO_BY_TWO, within("int8", "power_sgd"), "`within_node=int8` has no effect: the hook is power_sgd"),
        (TWO_BY_TWO, within("flat", "no"), "`within_node` has no effect"),
    ]
)
def test_what_was_found_is_said(layout, fields, words):
    said = on_ranks(said_at_prepare, fields, size=layout)[0]
    assert words in said and ("no effect" in said) == ("no effect" in words)


def prepare_unlike(hook):
    with pytest.raises(ValueError, match="different DDP communication settings.*within_node=flat"):
        prepared_mlp(within("flat" if dist.get_rank() else "exact", hook, shard_optimizer=True))


@parameterized.expand(["no", "int8"])
def test_ranks_must_agree_on_the_levels(hook):
    on_ranks(prepare_unlike, hook)


def trained(fields):
    accelerator, model, optimizer = prepared_mlp(fields)
    train(accelerator, model, optimizer, range(3))
    return weights_of(model)


@parameterized.expand([("abcd", "exact"), (TWO_BY_TWO, "flat"), ("aaab", "int8"), ("aaaa", "int8")])
def test_one_level_is_the_same_whatever_the_reason(layout, within_node):
    expected = on_ranks(trained, fields_for("int4"), size=4)[0]
    assert torch.equal(on_ranks(trained, within(within_node, "int4"), size=layout)[0], expected)


def test_flat_fp16_is_torchs_hook_bit_for_bit():
    ours, torchs = within("flat", "fp16"), {**fields_for("no"), "comm_hook": fp16_compress_hook}
    the_same_everywhere([on_ranks(trained, fields, size=TWO_BY_TWO)[0] for fields in (ours, torchs)])


SHAPE = (1024, 640)


def traffic(fields):
    """Of a step that samples no error, in gradients' sizes: within the node, between nodes, and by the kernel."""
    accelerator, model = accelerator_for(fields), Dictated([torch.zeros(SHAPE)])
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    for _ in range(3):
        accelerator.comm_stats(reset=True)
        before = bytes_written()
        exchange(model, [noise(SHAPE, dist.get_rank())])
        optimizer.step()
    stats = accelerator.comm_stats()
    assert stats["bytes_sent"] == stats["bytes_within_node"] + stats["bytes_between_nodes"]
    amounts = stats["bytes_within_node"], stats["bytes_between_nodes"], bytes_written() - before
    return torch.tensor(amounts) / model.module.weights[0].nbytes


@counts_bytes
@pytest.mark.parametrize(
    "layout, fields, bits_within, bits_between",
    [
        # The bits a value that a machine's two ranks send each other, and those that leave it.
        (TWO_BY_TWO, within("exact", "fp16"), 32 + 16, 16),
        (TWO_BY_TWO, within("exact", "int4"), 32 + 2 * 4.2, 4.2),
        (TWO_BY_TWO, within("bf16", "int2"), 16 + 2 * 2.15, 2.15),
        (TWO_BY_TWO, within("int8", "auto"), 8.15 + 2 * 4.2, 4.2),
        (TWO_BY_TWO, within("flat", "int4"), 4.2, 2 * 4.2),
        (TWO_BY_TWO, within("flat", "fp16"), 24, 24),
        (TWO_BY_TWO, within("exact", "no", shard_optimizer=True), 64, 32),
        (TWO_BY_TWO, within("int8", "no", shard_optimizer=True), 8.15 + 32, 32),
        (TWO_BY_TWO, within("flat", "no", shard_optimizer=True), 32, 64),
        (TWO_BY_TWO, {"comm_hook": "power_sgd"}, 64, 32),
        (TWO_BY_TWO, {"comm_hook": "power_sgd", "comm_wrapper": "bf16"}, 32, 16),
        (TWO_BY_TWO, {"comm_hook": "auto", "comm_state_option": "pin=no,within_node=int8"}, 48, 48),
        (THREE_BY_TWO, within("exact", "int8"), 32 + 8.15, 4 / 3 * 8.15),
        (THREE_BY_TWO, within("exact", "int4", shard_optimizer=True), 64, 2 / 3 * (4.2 + 32)),
    ],
)
def test_a_machine_sends_one_copy(layout, fields, bits_within, bits_between):
    by_rank = on_ranks(traffic, fields, size=layout)
    inside, outside, written = (32 * sum(by_rank) / len(set(layout))).tolist()
    assert (inside, outside) == pytest.approx((bits_within, bits_between), rel=0.02)
    assert inside + outside == pytest.approx(written, rel=0.03)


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
            accelerator = accelerator_for(fields_for("int8"), kwargs_handlers=[OnSubgroup(process_group=group)])
            model = accelerator.prepare(Dictated([torch.zeros(SHAPE)]))
        average = flat(exchange(model, [noise(SHAPE, dist.get_rank())]))
        error = relative_error(average, flat([sum(noise(SHAPE, rank) for rank in ranks) / len(ranks)]))
        assert dist.get_rank() or "Found 2 machines of 2 ranks" in said[0]
    dist.barrier()
    return error


def test_outsiders_of_a_subgroup_take_no_part():
    codes, errors = zip(*on_new_ranks(train_on_a_subgroup, [0, 2, 3, 4], size="aaabb"))
    assert set(codes) == {0} and errors[1] is None
    assert all(0 < errors[rank] < ERROR["int8"] for rank in (0, 2, 3, 4))
