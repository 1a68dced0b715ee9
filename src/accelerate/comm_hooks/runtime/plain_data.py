"""
Sends tensors and plain Python data, such as an optimizer's state, from one rank to others.

torch's `broadcast_object_list` and its relatives unpickle whatever arrives, so another rank's bytes could run code.
The functions here read a message with `torch.load(weights_only=True)`, which accepts only tensors and plain data.
"""

import io
import pickle
from typing import TypeVar

import torch
import torch.distributed as dist


_Data = TypeVar("_Data")
# Ends an error message about a value that `torch.load` has refused.
NOT_PLAIN = "objects other than tensors and plain data; allow them with `torch.serialization.add_safe_globals`"


def _to_bytes(value: tuple) -> torch.Tensor:
    """Serializes `value` with `torch.save`, and returns the bytes as a `uint8` tensor."""
    stream = io.BytesIO()
    torch.save(value, stream)
    return torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)


def _from_bytes(data: torch.Tensor) -> tuple:
    """Returns the tuple whose `torch.save` bytes the `uint8` tensor `data` holds, with its tensors on the CPU."""
    return torch.load(io.BytesIO(data.numpy().data), map_location="cpu", weights_only=True)


def send_data(gloo: dist.ProcessGroup, value: tuple, peer: int, number: int) -> None:
    """
    Sends `value` to rank `peer` of the gloo group `gloo`, and blocks until it is sent.

    The peer must call `receive_data` with the same `number`, which tells this message from others between the two
    ranks. The size travels first, so that the peer can allocate memory for the bytes.
    """
    data = _to_bytes(value)
    for tag, tensor in enumerate((torch.tensor([len(data)], device="cpu"), data), start=2 * number):
        gloo.send([tensor], peer, tag).wait()


def receive_data(gloo: dist.ProcessGroup, peer: int, number: int) -> tuple:
    """
    Blocks until rank `peer` has called `send_data` with the same `number`, and returns the value that the peer sent.

    Tensors in the result are on the CPU. Raises `pickle.UnpicklingError` if the value holds anything but tensors and
    plain data.
    """
    size = torch.zeros(1, dtype=torch.int64, device="cpu")
    gloo.recv([size], peer, 2 * number).wait()
    data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
    gloo.recv([data], peer, 2 * number + 1).wait()
    return _from_bytes(data)


def broadcast_data(value: _Data, source: int, group: dist.ProcessGroup, device: torch.device) -> _Data:
    """
    Returns, on every rank of `group`, the optimizer state `value` that rank `source` has passed.

    Every rank must call this function, and it blocks. The bytes travel on `device`, and tensors in the result are on
    the CPU. Every rank raises `RuntimeError` if `value` holds anything but tensors and plain data.
    """
    data = _to_bytes((value,) if group.rank() == source else ()).to(device)
    group.broadcast(size := torch.tensor([len(data)], device=device), source).wait()
    group.broadcast(data := data if group.rank() == source else data.new_empty(int(size)), source).wait()
    try:
        return _from_bytes(data.to("cpu"))[0]
    except pickle.UnpicklingError as error:
        raise RuntimeError(f"The optimizer's state on rank {source} holds {NOT_PLAIN}.") from error
