"""Wraps a model in DDP, and sends only those of the first rank's tensors that another rank lacks."""

import zlib
from collections.abc import Mapping
from itertools import compress

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..runtime.agreement import require_agreement, require_torch
from ..runtime.digests import differ, digests, has_digest
from ..runtime.torch_internals import broadcast_from_first, ddp_argument_names
from ..runtime.transport import Transport
from .parameters import shared_buffers


def wrap_sparingly(module: nn.Module, arguments: dict) -> DistributedDataParallel:
    """Returns what `DistributedDataParallel(module, **arguments)` would. All ranks must call it."""
    if "init_sync" in arguments or "init_sync" not in ddp_argument_names():
        return DistributedDataParallel(module, **arguments)
    model = DistributedDataParallel(module, **arguments, init_sync=False)
    transport = Transport(model.process_group, device=model.device)
    require_torch(transport.group, transport.device)
    tensors: dict[str, Tensor] = {n: p for n, p in module.named_parameters() if n not in model.parameters_to_ignore}
    if arguments.get("broadcast_buffers") is not False or arguments.get("forward_sync_buffers") is not None:
        tensors |= shared_buffers(model)
    send_differing(tensors, transport)
    return model


def _layout(tensor: Tensor) -> str:
    """What must be the same on all ranks. DDP lays out a gradient as its parameter is, and flattens all else."""
    if not (isinstance(tensor, nn.Parameter) and tensor.requires_grad):
        return f"{tensor.numel()} values of {tensor.dtype}"
    return f"shape {list(tensor.shape)} and strides {list(tensor.stride())} of {tensor.dtype}"


def send_differing(tensors: Mapping[str, Tensor], transport: Transport) -> None:
    """Gives all ranks the first one's values of `tensors`. If their shapes or types differ, every rank raises."""
    device, values, layouts = transport.device, list(tensors.values()), list(map(_layout, tensors.values()))

    def require_same(what: str, own: object) -> None:
        message = f"DDP needs the same model on every rank, but {what} differs. {{}}."
        try:
            require_agreement(lambda: own, lambda *_: str(own), transport.group, device, message)
        except ValueError as error:
            # As DDP's own check does.
            raise RuntimeError(*error.args) from None

    if differ(torch.tensor([zlib.crc32(repr(layouts).encode())], device=device), transport).item():
        require_same("the number of its parameters and buffers", len(values))
        codes = torch.tensor([zlib.crc32(layout.encode()) for layout in layouts], device=device)
        name, layout = next(compress(zip(tensors, layouts), differ(codes, transport).tolist()))
        require_same(f"`{name}`", layout)
    differs = differ(digests([each if has_digest(each) else None for each in values], device), transport).tolist()
    sent = [each.detach() for each, flag in zip(values, differs) if flag or not has_digest(each)]
    transport.count(
        sum(each.numel() * each.itemsize for each in sent) * (transport.rank == 0), transport.ring_fraction
    )
    broadcast_from_first(sent, transport.group)
