"""A job on two machines starts on the right interface, or says why it has not started."""

import signal
import time

import pytest
import torch
import torch.distributed as dist

from accelerate import PartialState
from accelerate.comm_hooks.features.watchdog import start
from accelerate.comm_hooks.runtime import agreement

from ...ranks import on_ranks
from ...training import prepared_mlp
from .cluster import ON_LOOPBACK, ON_SIDE, Cluster
from .scripts import NO_HOOK, NO_HOOK_FLAG, launch, train


def test_host_names_on_loopback_do_no_harm_even_as_the_main_address(tmp_path):
    """To the main machine, its own name means 127.0.1.1."""
    with Cluster(tmp_path, hosts=f"{ON_LOOPBACK}192.0.2.1 left\n") as cluster:
        for machine in (0, 1):
            cluster.start(machine, launch, machine, "--ddp_comm_hook fp16", 2, "left")
        cluster.assert_healthy()
        cluster.expect(0, r"DDP communication hook: fp16[^\n]* network interface wire\.")


@pytest.mark.parametrize(
    "kind, fields, variables, link",
    [
        ("DDP", NO_HOOK, {}, "wire"),
        ("FSDP2", {"comm_hook": "fp16"}, {}, "wire"),
        ("DDP", {"comm_hook": "fp16"}, {"GLOO_SOCKET_IFNAME": "side"}, "side"),
        ("DDP", {"bucket_cap_mb": 5}, {}, None),
    ],
    ids=["no_hook", "FSDP2", "users_choice", "no_setting"],
)
def test_traffic_takes_the_interface_of_the_main_address(kind, fields, variables, link, tmp_path):
    with Cluster(tmp_path, hosts=ON_SIDE) as cluster:
        cluster.start_ranks(train, fields, {}, kind, None, 256, **variables)
        cluster.assert_healthy()
        sent = {each: cluster.bytes_sent(1, each) for each in ("wire", "side")}
        assert sent.pop(link or "side") > 10**6 and sum(sent.values()) < 10**5
        assert (f"network interface {link}." in cluster.log(0)) if link else "interface" not in cluster.log(0)


def test_attach_opens_its_own_groups_on_that_interface(tmp_path):
    with Cluster(tmp_path, hosts=ON_SIDE) as cluster:
        cluster.start_ranks(train, {"comm_hook": "fp16"}, {}, "attach", None, 256)
        cluster.assert_healthy()
        assert cluster.bytes_sent(1, "wire") > 10**6 > cluster.bytes_sent(1, "side")


def test_the_main_machine_names_the_machine_that_is_absent(tmp_path):
    with Cluster(tmp_path, 3) as cluster:
        cluster.start(2, launch, 2, NO_HOOK_FLAG, 3, "192.0.2.1", 1)
        cluster.expect(2, r"machine_rank 2 on third cannot reach the main machine at 192\.0\.2\.1:29500 \(.*refused")
        cluster.start(0, launch, 0, NO_HOOK_FLAG, 3, "192.0.2.1", 4)
        cluster.expect(0, r"machine_ranks? 1.* not joined, of 3 in all")


def test_a_main_machine_with_another_number_is_told_so(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start(0, launch, 1, NO_HOOK_FLAG, 2, "192.0.2.1", 1)
        cluster.expect(0, "That address is this machine's own")


@pytest.mark.parametrize("numbers", [(0, 0), (0, 1, 1)], ids=str)
def test_two_machines_with_one_number_end_the_launch_everywhere(numbers, tmp_path):
    with Cluster(tmp_path, len(numbers)) as cluster:
        for machine, number in enumerate(numbers):
            cluster.start(machine, launch, number, NO_HOOK_FLAG, len(numbers))
        for machine in range(len(numbers)):
            cluster.expect(
                machine, rf"\w+ \(192\.0\.2\.\d\) and \w+ \(192\.0\.2\.\d\) both have machine_rank {number}"
            )
            assert cluster.status(machine) == 1


def test_so_does_a_second_main_machine_that_comes_late(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start(0, launch, 0, NO_HOOK_FLAG, 2, "192.0.2.1", 2)
        cluster.expect(0, "machine_rank 1 has not joined")
        cluster.start(1, launch, 0, NO_HOOK_FLAG)
        cluster.expect(0, "both have machine_rank 0")


def test_a_mistyped_number_that_has_been_corrected_does_no_harm(tmp_path):
    with Cluster(tmp_path, 3) as cluster:
        cluster.start(2, launch, 1, NO_HOOK_FLAG, 3)
        cluster.start(0, launch, 0, NO_HOOK_FLAG, 3, "192.0.2.1", 5)
        cluster.expect(0, "machine_rank 2 has not joined")
        cluster.signal(2, signal.SIGKILL)
        time.sleep(1)
        for machine in (1, 2):
            cluster.start(machine, launch, machine, NO_HOOK_FLAG, 3)
        assert [cluster.status(machine) for machine in range(3)] == [0, 0, 0]
        assert not any("both have" in cluster.log(machine) for machine in range(3))


def test_an_elastic_main_machine_that_torch_does_not_recognise_is_told_the_fix(tmp_path):
    with Cluster(tmp_path, hosts=ON_LOOPBACK) as cluster:
        cluster.start(0, launch, 0, f"{NO_HOOK_FLAG} --rdzv_backend c10d", 2, "192.0.2.1", 2)
        cluster.expect(0, "Pass `--rdzv_backend static`")


def open_the_group(patience):
    start.PATIENCE_SECONDS = patience
    PartialState()


def test_ranks_without_a_launcher_speak_too(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_ranks(open_the_group, 1, machines=[0], ACCELERATE_DDP_COMM_HOOK="fp16")
        cluster.expect(0, "rank 1 has not joined")


def refusal_of_another_release():
    version = agreement.RELEASE
    agreement.RELEASE = version if dist.get_rank() == 0 else "1.16.0+commhooks.99"
    try:
        with pytest.raises(ValueError) as caught:
            prepared_mlp("fp16")
    finally:
        agreement.RELEASE = version
    return str(caught.value)


def test_another_release_is_named_on_every_rank():
    for message in on_ranks(refusal_of_another_release):
        assert "different releases" in message and "rank 1: accelerate 1.16.0+commhooks.99." in message


def prepare_beside_stock(stock_rank):
    """Stock's `prepare` goes straight to DDP, whose first collective meets the fork's comparison of settings."""
    if PartialState().process_index == stock_rank:
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    else:
        train({"comm_hook": "fp16"}, {})


@pytest.mark.parametrize("stock_rank", [0, 1])
def test_a_machine_with_stock_accelerate_is_named(stock_rank, tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start_ranks(prepare_beside_stock, stock_rank)
        cluster.expect(1 - stock_rank, rf"rank {stock_rank}[^;\n]*stock accelerate")
