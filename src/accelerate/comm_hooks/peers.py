"""
Lets one rank fetch state that is spread over all ranks, while the others do something else.

Trainer calls `optimizer.state_dict()` on the main rank alone, so a collective there would hang. Instead the caller
posts a request in the store, and a thread on each peer answers it over a gloo group of its own.
"""

import io
import json
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from .clock import Mark, adopt_device, has_streams, is_supported
from .lifetime import at_exit, is_crashing, last_error
from .link import SILENT_TAG, hang_up, hang_up_default_group, open_gloo, shared_name
from .torch_internals import group_store, group_timeout, separate_connection


_POLL_SECONDS = 0.05
_POLLS_A_PROBE = 10


class Peers:
    """
    The thread answers until every rank has released its side, so a rank that is done waits at exit for the last save.

    Args:
        what: The state's name, for errors.
    """

    def __init__(self, group: Any, device: torch.device, what: str) -> None:
        name = shared_name(group, device)
        self._gloo = open_gloo(group, device, name)
        self._store: Any = dist.PrefixStore(f"{name}/peers", separate_connection(group_store(group)))
        self._timeout = group_timeout(group, device).total_seconds()
        self._what = what
        self._device = device
        self._last_change = Mark(device)
        # Streams come from a small pool for each priority, so an ordinary one could be the hook's or NCCL's own.
        self._stream = torch.get_device_module(device).Stream(device, priority=-1) if has_streams(device) else None
        self._earlier_error = last_error()
        self.rank: int = group.rank()
        self.size: int = group.size()
        if self.rank == 0 and not is_supported(device):
            message = f"Saving {what} can time out on {device.type} devices. Try a save early in the run."
            warnings.warn(message, stacklevel=2)
        self._changed = threading.Condition()
        # Counts changes that all ranks make together. It is never restored from a checkpoint.
        self._version = 0
        self._part: Callable[[Any], Any] | None = None
        self._released = threading.Event()
        self._stopped = threading.Event()
        self._at_exit = at_exit(self._linger, priority=0)
        self._thread = threading.Thread(target=self._serve, name="comm-hook-peers", daemon=True)
        self._thread.start()

    def publish(self, part: Callable[[Any], Any]) -> None:
        """`part(argument)` gives a copy of this rank's share, on the CPU."""
        self._part = part

    def fence(self) -> None:
        """Waits for all ranks, for a change that no collective of its own keeps this rank from making early."""
        if (gloo := self._gloo) is None:
            raise RuntimeError(f"Cannot update {self._what}: another rank has exited.")
        gloo.barrier().wait()

    @contextmanager
    def changing(self) -> Iterator[None]:
        with self._changed:
            yield
            self._version += 1
            self._last_change = Mark(self._device)
            self._changed.notify_all()

    def collect(self, argument: Any) -> Iterator[Any]:
        """Every rank's part, in rank order. `argument` must fit in JSON."""
        gloo, store, own = self._gloo, self._store, self._part
        if gloo is None or store is None or own is None:
            raise RuntimeError(self._failure("another rank has exited"))
        try:
            number = store.add("requests", 1)
            store.set(f"request/{number}", json.dumps([self.rank, self._version, argument]))
        except RuntimeError as error:
            raise RuntimeError(self._failure("the process that holds the store has exited")) from error
        faults = []
        # Every answer is taken even after a fault, or its sender would be left waiting.
        for peer in range(self.size):
            try:
                fault, part = (None, own(argument)) if peer == self.rank else _receive(gloo, peer, number)
            except RuntimeError as error:
                fault = f"is gone or does not answer ({error})"
            if fault:
                faults.append(f"rank {peer} {fault}")
            else:
                yield part
        if faults:
            raise RuntimeError(self._failure("; ".join(faults)))

    def _failure(self, reason: str) -> str:
        return f"Cannot collect {self._what} from all ranks: {reason}. Save between steps, while every rank is alive."

    def _answer(self, number: int) -> None:
        requester, version, argument = json.loads(self._store.get(f"request/{number}"))
        if requester == self.rank:
            return
        deadline = time.monotonic() + self._timeout
        with self._changed:
            while self._version < version and not self._released.is_set() and time.monotonic() < deadline:
                self._changed.wait(_POLL_SECONDS)
            answer: tuple[str | None, Any] = (f"is at update {self._version}, not {version}", None)
            if self._version == version and self._part is not None:
                try:
                    answer = (None, self._copy_part(self._part, argument))
                except Exception as error:
                    answer = (f"failed with {error!r}", None)
        _send(self._gloo, answer, requester, number)

    def _copy_part(self, part: Callable[[Any], Any], argument: Any) -> Any:
        if self._stream is None:
            return part(argument)
        adopt_device(self._device)
        # The default stream may be stuck in the next step's collective, which waits for the very rank that asks.
        self._last_change.wait()
        with torch.get_device_module(self._device).stream(self._stream):
            return part(argument)

    def _serve(self) -> None:
        answered, polls = 0, 0
        # The store or a peer has gone. Whoever asks next is told so.
        with suppress(RuntimeError):
            while not self._stopped.wait(_POLL_SECONDS):
                # Never a blocking read, which would hold the connection that this rank posts requests through.
                while self._store.check([f"request/{answered + 1}"]):
                    answered += 1
                    self._answer(answered)
                if self._released.is_set():
                    if self._store.add("released", int(polls == 0)) == self.size:
                        self._leave()
                        break
                    if polls % _POLLS_A_PROBE == _POLLS_A_PROBE - 1:
                        # Raises if that rank has died, and so on around the ring.
                        self._gloo.recv([torch.empty(1, device="cpu")], (self.rank + 1) % self.size, SILENT_TAG)
                    polls += 1
        self._part = self._gloo = self._store = None
        self._at_exit.cancel()

    def _leave(self) -> None:
        """Rank 0 may hold the store, so it goes last."""
        left, deadline = self._store.add("left", 1), time.monotonic() + 2
        while self.rank == 0 and left < self.size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 10)
            left = self._store.add("left", 0)

    def release(self) -> None:
        """Says that this rank will ask for nothing more. It does not wait."""
        self._released.set()

    def _linger(self) -> None:
        self.release()
        try:
            if not is_crashing(self._earlier_error):
                self._thread.join(1)
                if self._thread.is_alive():
                    # A rank that is waiting for this one in a collective must fail, as it would had we exited.
                    hang_up_default_group()
                self._thread.join(self._timeout)
        finally:
            self._stopped.set()
            if (gloo := self._gloo) is not None:
                hang_up(gloo)
            self._thread.join(5)


def _send(gloo: Any, value: Any, peer: int, number: int) -> None:
    stream = io.BytesIO()
    torch.save(value, stream)
    data = torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)
    for tag, tensor in enumerate((torch.tensor([len(data)], device="cpu"), data), start=2 * number):
        gloo.send([tensor], peer, tag).wait()


def _receive(gloo: Any, peer: int, number: int) -> Any:
    size = torch.zeros(1, dtype=torch.int64, device="cpu")
    gloo.recv([size], peer, 2 * number).wait()
    data = bytearray(int(size))
    gloo.recv([torch.frombuffer(data, dtype=torch.uint8)], peer, 2 * number + 1).wait()
    # From a rank of this job, which `all_gather_object` trusts as much.
    return torch.load(io.BytesIO(data), weights_only=False)
