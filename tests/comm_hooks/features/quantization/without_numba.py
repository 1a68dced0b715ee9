"""Trains with numba's kernels on some ranks and torch operations on another."""

import sys

import torch.distributed as dist

from accelerate import PartialState
from accelerate.comm_hooks.features.quantization import kernels

from ...ranks import FUSED, messages
from ...training import prepared_mlp, train, weights_of


def train_without_numba_on(rank, settings):
    PartialState(cpu=True)
    if dist.get_rank() == rank:
        # Undoes the preload, and makes numba look uninstalled.
        del sys.modules[FUSED], kernels.numba_cpu
        sys.modules["numba"] = None
    weights = []
    with messages() as said:
        for fields in settings:
            accelerator, model, optimizer = prepared_mlp(fields)
            losses = train(accelerator, model, optimizer, range(10))
            assert losses[-1] < 0.8 * losses[0]
            weights.append(weights_of(model))
    assert (FUSED in sys.modules) == (dist.get_rank() != rank)
    return weights, said
