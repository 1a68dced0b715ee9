"""The private part of DDP that local steps rely on."""

from operator import attrgetter

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


read_reducer_names = attrgetter("reducer._update_process_group")


def reduce_over(model: DistributedDataParallel, group: dist.ProcessGroup) -> None:
    """
    Moves the reducer's own collectives, on unused parameters and on rebuilt buckets, to `group`. The model keeps its
    `process_group`, without which it could not be copied or pickled.
    """
    model.reducer._update_process_group(group)
