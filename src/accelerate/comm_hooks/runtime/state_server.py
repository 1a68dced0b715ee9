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

import torch
import torch.distributed as dist

from .clock import Timestamp, adopt_device, has_streams, is_supported
from .gloo import SILENT_TAG, hang_up, hang_up_default_group, open_gloo, shared_name
from .lifetime import at_exit, is_crashing, last_error
from .torch_internals import group_store, group_timeout, separate_connection


# One rank's share of the state, by the parameter's index.
Part = dict
_POLL_SECONDS = 0.05
_POLLS_A_PROBE = 10


class StateServer:
    """
    Serves this rank's part of some state to its peers, and collects theirs.

    Its thread answers until every rank has called `release`, so a rank that is done waits at exit for the last save.

    Args:
        what: The state's name, for errors.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device, what: str) -> None:
        name = shared_name(group, device)
        self._gloo: dist.ProcessGroup | None = open_gloo(group, device, name)
        self._store: dist.Store | None = dist.PrefixStore(f"{name}/peers", separate_connection(group_store(group)))
        self._timeout = group_timeout(group, device).total_seconds()
        self._what = what
        self._device = device
        self._last_change = Timestamp(device)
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
        self._part: Callable[[list[int]], Part] | None = None
        self._released = threading.Event()
        self._stopped = threading.Event()
        self._at_exit = at_exit(self._linger, priority=0)
        self._thread = threading.Thread(target=self._serve_and_close, name="comm-hook-peers", daemon=True)
        self._thread.start()

    def publish(self, part: Callable[[list[int]], Part]) -> None:
        """Sets what is served: `part(indices)` gives a copy of this rank's share, on the CPU."""
        self._part = part

    def fence(self) -> None:
        """Waits for all ranks, for a change that no collective of its own keeps this rank from making early."""
        if (gloo := self._gloo) is None:
            raise RuntimeError(f"Cannot update {self._what}: another rank has exited.")
        gloo.barrier().wait()

    @contextmanager
    def changing(self) -> Iterator[None]:
        """A block in which all ranks change the state. Requests wait until it is over."""
        with self._changed:
            yield
            self._version += 1
            self._last_change = Timestamp(self._device)
            self._changed.notify_all()

    def collect(self, indices: list[int]) -> Iterator[Part]:
        """Every rank's part, in rank order."""
        gloo, store, own = self._gloo, self._store, self._part
        if gloo is None or store is None or own is None:
            raise RuntimeError(self._failure("another rank has exited"))
        try:
            number = store.add("requests", 1)
            store.set(f"request/{number}", json.dumps([self.rank, self._version, indices]))
        except RuntimeError as error:
            raise RuntimeError(self._failure("the process that holds the store has exited")) from error
        faults = []
        # Every answer is taken even after a fault, or its sender would be left waiting.
        for peer in range(self.size):
            try:
                fault, part = (None, own(indices)) if peer == self.rank else _receive(gloo, peer, number)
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

    def _answer(self, gloo: dist.ProcessGroup, store: dist.Store, number: int) -> None:
        requester, version, indices = json.loads(store.get(f"request/{number}"))
        if requester == self.rank:
            return
        deadline = time.monotonic() + self._timeout
        with self._changed:
            while self._version < version and not self._released.is_set() and time.monotonic() < deadline:
                self._changed.wait(_POLL_SECONDS)
            answer: tuple[str | None, Part] = (f"is at update {self._version}, not {version}", {})
            if self._version == version and self._part is not None:
                try:
                    answer = (None, self._copy_part(self._part, indices))
                except Exception as error:
                    answer = (f"failed with {error!r}", {})
        _send(gloo, answer, requester, number)

    def _copy_part(self, part: Callable[[list[int]], Part], indices: list[int]) -> Part:
        if self._stream is None:
            return part(indices)
        adopt_device(self._device)
        # The default stream may be stuck in the next step's collective, which waits for the very rank that asks.
        self._last_change.wait()
        with torch.get_device_module(self._device).stream(self._stream):
            return part(indices)

    def _serve_and_close(self) -> None:
        self._serve()
        # Before the exit stops waiting for this thread: an exit while a group is closing aborts the process.
        self._part = self._gloo = self._store = None
        self._at_exit.cancel()

    def _serve(self) -> None:
        assert self._gloo is not None and self._store is not None
        gloo, store, answered, polls = self._gloo, self._store, 0, 0
        # The store or a peer has gone. Whoever asks next is told so.
        with suppress(RuntimeError):
            while not self._stopped.wait(_POLL_SECONDS):
                # Never a blocking read, which would hold the connection that this rank posts requests through.
                while store.check([f"request/{answered + 1}"]):
                    answered += 1
                    self._answer(gloo, store, answered)
                if self._released.is_set():
                    if store.add("released", int(polls == 0)) == self.size:
                        self._leave(store)
                        break
                    if polls % _POLLS_A_PROBE == _POLLS_A_PROBE - 1:
                        # Raises if that rank has died, and so on around the ring.
                        gloo.recv([torch.empty(1, device="cpu")], (self.rank + 1) % self.size, SILENT_TAG)
                    polls += 1

    def _leave(self, store: dist.Store) -> None:
        """Counts this rank out. Rank 0 may hold the store, so it waits to go last."""
        left, deadline = store.add("left", 1), time.monotonic() + 2
        while self.rank == 0 and left < self.size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 10)
            left = store.add("left", 0)

    def release(self) -> None:
        """Says that this rank will ask for nothing more. It does not wait."""
        self._released.set()

    def _linger(self) -> None:
        """At exit, goes on serving until the other ranks are done too, unless this one is crashing."""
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


def _send(gloo: dist.ProcessGroup, value: tuple[str | None, Part], peer: int, number: int) -> None:
    stream = io.BytesIO()
    torch.save(value, stream)
    data = torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)
    for tag, tensor in enumerate((torch.tensor([len(data)], device="cpu"), data), start=2 * number):
        gloo.send([tensor], peer, tag).wait()


def _receive(gloo: dist.ProcessGroup, peer: int, number: int) -> tuple[str | None, Part]:
    size = torch.zeros(1, dtype=torch.int64, device="cpu")
    gloo.recv([size], peer, 2 * number).wait()
    data = bytearray(int(size))
    gloo.recv([torch.frombuffer(data, dtype=torch.uint8)], peer, 2 * number + 1).wait()
    # From a rank of this job, which `all_gather_object` trusts as much.
    return torch.load(io.BytesIO(data), weights_only=False)
