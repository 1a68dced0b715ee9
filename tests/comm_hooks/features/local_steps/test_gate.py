"""Under `start_localSGD_iter=auto`, gradients are averaged as well while the weights move fast."""

import pytest
import torch
from torch import nn

from ...ranks import messages, on_ranks
from ...training import loss_on_batch, mlp, the_same_everywhere, train, weights_of
from .replicas import local, prepared, versions_of


AUTO = local(start_localSGD_iter="auto")


def at_rates(fields, rates):
    """Trains for 16 steps at each rate. Returns the weights and the share of local steps after each, and the lines."""
    accelerator, model, optimizer = prepared({**fields, "find_unused_parameters": True})
    weights, shares = [], []
    with messages() as said:
        for optimizer.param_groups[0]["lr"] in rates:
            train(accelerator, model, optimizer, range(16))
            assert versions_of(model) == 1
            weights.append(weights_of(model))
            shares.append(accelerator.comm_stats(reset=True)["local_step_share"])
    return weights, shares, said


def test_the_gate_follows_the_weights_and_says_so():
    _, shares, said = on_ranks(at_rates, AUTO, [1e-4] * 3 + [0.05] * 2 + [1e-4] * 2)[0]
    assert shares[:3] == [0, 0, 1] and shares[4] == 0 and shares[6] == 1
    assert ["slowly" in line for line in said] == [True, False, True] and "after step 32" in said[0]


def test_until_the_replicas_first_part_it_is_ddp_under_the_hook_bit_for_bit():
    (weights, shares, said), (under_ddp, *_) = (
        on_ranks(at_rates, fields, [0.05] * 3)[0] for fields in (AUTO, {"comm_hook": "int4"})
    )
    assert shares == [0] * 3 and not said
    the_same_everywhere([weights, under_ddp])


def test_a_number_means_those_steps_and_no_later_ones():
    assert on_ranks(at_rates, local(start_localSGD_iter=20), [1e-4, 1e-4, 0.05, 0.05])[0][1] == [0, 0.75, 1, 1]


def share_when_every_pass_syncs(shrinkage):
    """Each of 40 updates follows two periods of passes, and shrinks the weights by that share."""
    accelerator, model, optimizer = prepared(AUTO, rate=1e-4)
    optimizer.param_groups[0]["weight_decay"] = shrinkage / 1e-4
    for step in range(320):
        loss_on_batch(model, step).backward()
        if step % 8 == 7:
            optimizer.step()
            optimizer.zero_grad()
    return accelerator.comm_stats()["local_step_share"]


def test_passes_without_an_update_do_not_pass_for_slow_movement():
    assert on_ranks(share_when_every_pass_syncs, 0.2)[0] == 0
    assert on_ranks(share_when_every_pass_syncs, 0)[0] == pytest.approx(8 / 40, abs=0.02)


def share_beside(kind):
    """The trained layers move fast. Beside them lies a large part that stands still."""
    module = mlp()
    module[0].beside = {
        "frozen": lambda: nn.Linear(1000, 1000).requires_grad_(False),
        "embedding": lambda: nn.Embedding(1000, 1000),
        "vector": lambda: nn.LayerNorm(500_000),
    }[kind]()
    accelerator, model, optimizer = prepared({**AUTO, "find_unused_parameters": True}, module, torch.optim.Adam, 0.05)
    train(accelerator, model, optimizer, range(40))
    return accelerator.comm_stats()["local_step_share"]


@pytest.mark.parametrize("kind, share", [("frozen", 0.2), ("embedding", 0), ("vector", 0)])
def test_frozen_matrices_count_but_embeddings_and_vectors_do_not(kind, share):
    assert on_ranks(share_beside, kind)[0] == share
