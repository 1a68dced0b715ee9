"""
Wraps a model in DDP without broadcasting all of its weights, which takes long on a slow link.

DDP's constructor sends every parameter and buffer from rank 0 to the other ranks. Usually the ranks have loaded the
same weights already. So here they compare a hash of each tensor, and rank 0 sends only the tensors that differ.
"""

import zlib
from collections.abc import Mapping
from itertools import compress

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..runtime.agreement import require_agreement, require_torch
from ..runtime.digests import differs_between_ranks, digests, has_digest
from ..runtime.torch_internals import broadcast_from_first, ddp_argument_names
from ..runtime.transport import Transport
from .parameters import shared_buffers


def wrap_without_full_broadcast(module: nn.Module, arguments: dict) -> DistributedDataParallel:
    """
    Returns the same model as `DistributedDataParallel(module, **arguments)`, but broadcasts only the tensors that
    differ between ranks.

    All ranks must call this function. If `arguments` set `init_sync`, or this version of torch has no such argument,
    the function only calls DDP's constructor, and leaves any broadcast to DDP.
    """
    if "init_sync" in arguments or "init_sync" not in ddp_argument_names():
        return DistributedDataParallel(module, **arguments)
    model = DistributedDataParallel(module, **arguments, init_sync=False)
    transport = Transport(model.process_group, device=model.device)
    require_torch(transport.group, transport.device)
    tensors: dict[str, Tensor] = {n: p for n, p in module.named_parameters() if n not in model.parameters_to_ignore}
    if arguments.get("broadcast_buffers") is not False or arguments.get("forward_sync_buffers") is not None:
        tensors |= shared_buffers(model)
    broadcast_differing(tensors, transport)
    return model


def _layout(tensor: Tensor) -> str:
    """
    Returns a description of what must be equal about `tensor` on all ranks.

    For a trained parameter that is the shape, strides and dtype, because DDP lays the gradient out as the parameter
    is. For any other tensor it is only the number of elements and the dtype, because DDP flattens such a tensor to
    broadcast it.
    """
    if not (isinstance(tensor, nn.Parameter) and tensor.requires_grad):
        return f"{tensor.numel()} values of {tensor.dtype}"
    return f"shape {list(tensor.shape)} and strides {list(tensor.stride())} of {tensor.dtype}"


def broadcast_differing(tensors: Mapping[str, Tensor], transport: Transport) -> None:
    """
    Sets `tensors` on every rank to the values that they have on rank 0, and sends only the tensors whose hashes
    differ.

    A tensor that cannot be hashed is always sent. All ranks must call this function, and it blocks. If the ranks
    differ in the number of tensors, in a tensor's size or dtype, or in a trained parameter's shape or strides, every
    rank raises `RuntimeError`.

    Args:
        tensors: The tensors by name. The names are for the error message.
        transport: Gives the process group and the device, and counts the bytes.
    """
    device, values, layouts = transport.device, list(tensors.values()), list(map(_layout, tensors.values()))

    def require_same(what: str, own: object) -> None:
        """
        Raises `RuntimeError` on every rank unless all ranks pass the same value as `own`. `what` names the value in
        the message. All ranks must call this function.
        """
        message = f"DDP needs the same model on every rank, but {what} differs. {{}}."
        try:
            require_agreement(lambda: own, lambda *_: str(own), transport.group, device, message)
        except ValueError as error:
            # DDP's own check raises `RuntimeError`, so scripts expect that type.
            raise RuntimeError(*error.args) from None

    if differs_between_ranks(torch.tensor([zlib.crc32(repr(layouts).encode())], device=device), transport).item():
        require_same("the number of its parameters and buffers", len(values))
        codes = torch.tensor([zlib.crc32(layout.encode()) for layout in layouts], device=device)
        name, layout = next(compress(zip(tensors, layouts), differs_between_ranks(codes, transport).tolist()))
        require_same(f"`{name}`", layout)
    differs = differs_between_ranks(
        digests([each if has_digest(each) else None for each in values], device), transport
    ).tolist()
    sent = [each.detach() for each, flag in zip(values, differs) if flag or not has_digest(each)]
    sent_bytes = sum(each.numel() * each.itemsize for each in sent) if transport.rank == 0 else 0
    transport.count(sent_bytes, transport.ring_fraction)
    broadcast_from_first(sent, transport.group)
