"""Makes a script send nothing. Its gradients become zeros, so that the ranks stay alike and take the same path."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ....runtime.clock import has_streams


def zeros_hook(state: object, bucket: dist.GradBucket) -> torch.futures.Future:
    buffer = bucket.buffer()
    future: torch.futures.Future = torch.futures.Future(devices=[buffer.device] * has_streams(buffer.device))
    future.set_result(buffer.zero_())
    return future


def silence_fsdp2(modules: Iterable[nn.Module]) -> None:
    """Each rank then takes its own shard of the weights for everyone's."""
    from ...fsdp2.comms import ReduceScatter, Replacement
    from ...fsdp2.fsdp_internals import parameter_groups_of

    def reduce_scatter(output: Tensor, *_: object) -> None:
        output.zero_()

    def all_gather(output: Tensor, own: Tensor, *_: object) -> None:
        output.view(-1, len(own)).copy_(own.clone())

    for comm in (comm for module in modules for unit in parameter_groups_of(module) for comm in unit.comms):
        if isinstance(comm, Replacement):
            comm.send_exact = reduce_scatter if isinstance(comm, ReduceScatter) else all_gather
