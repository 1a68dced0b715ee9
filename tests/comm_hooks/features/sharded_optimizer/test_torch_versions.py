"""A later torch that lacks a private name which sharding needs."""

import torch

from ...ranks import on_ranks
from ...training import prepared_mlp
from ...without_names import refusal_of, without


def refusal():
    with without(torch._C, "_DisableTorchDispatch"):
        return refusal_of(lambda: prepared_mlp({"shard_optimizer": True}))


def test_prepare_names_what_is_missing():
    assert all("_DisableTorchDispatch" in message for message in on_ranks(refusal))
