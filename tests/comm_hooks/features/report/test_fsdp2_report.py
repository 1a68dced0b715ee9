"""`comm_report` under FSDP2."""

import time

import torch
import torch.distributed as dist
from parameterized import parameterized

from ...ranks import messages, on_ranks
from ...training import loss_on_batch, mlp
from ..fsdp2.sharding import needs_hooks, prepared_by_hand, prepared_net, train, under_fsdp2, whole_weights
from .reports import PAUSE, REPORT, last_report, reports_in


pytestmark = needs_hooks


@under_fsdp2
def trained(fields):
    with messages() as said:
        accelerator, model, optimizer = prepared_net(fields)
        train(accelerator, model, optimizer, range(5))
        last_report(accelerator)
    return whole_weights(model), reports_in(said)


@parameterized.expand([("no", "plain FSDP2"), ("power_sgd", "plain FSDP2"), ("int4", "int4")])
def test_it_reports_and_changes_no_bit(hook, under):
    weights, (report,) = on_ranks(trained, {"comm_hook": hook, **REPORT})[0]
    assert torch.equal(weights, on_ranks(trained, {"comm_hook": hook})[0][0])
    assert f"steps 4 to 5, under {under}:" in report and "gradients and weights" in report


@under_fsdp2
def with_a_late_replica():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    accelerator, model = prepared_by_hand(mlp(), REPORT, mesh)
    optimizer = torch.optim.SGD(model.parameters())
    with messages() as said:
        for step in range(8):
            time.sleep(2 * PAUSE * (dist.get_rank() == 3))
            loss_on_batch(model, step).backward()
            optimizer.step()
        last_report(accelerator)
    return reports_in(said)


def test_under_hsdp_the_wait_for_another_replica_counts():
    assert "Rank 3 is slow" in on_ranks(with_a_late_replica, size=4)[0][0]
