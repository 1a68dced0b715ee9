"""
Lets one rank fetch state that is spread over all ranks, while the others do something else.

Trainer calls `optimizer.state_dict()` on the main rank alone, so a collective there would hang. Instead the caller
posts a request in the store, and a thread on each peer answers it over a gloo group of its own.
"""

import io
import json
import pickle
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import TypeVar

import torch
import torch.distributed as dist

from .clock import Timestamp, adopt_device, has_streams, is_supported
from .exit_status import is_failing, last_error
from .gloo import SILENT_TAG, hang_up, hang_up_where_gloo, open_gloo, shared_name
from .lifetime import at_exit
from .recorder_internals import has_unfinished_collective
from .subgroups import all_shared_subgroups
from .torch_internals import all_groups, group_store, group_timeout, separate_connection


# What one rank holds of the state, by the parameter's index.
Part = dict
_Data = TypeVar("_Data")
_POLL_SECONDS = 0.05
_POLLS_A_PROBE = 10
# How long a failing rank waits for a peer to save: in any case, and if its own `save_state` says that one will.
_GRACE_SECONDS, _SAVE_GRACE_SECONDS = 3, 20
# How long a rank may take to repeat what the rank that asks has done since the last step.
_CATCH_UP_SECONDS = 30
# How long a collective may stay unfinished, once a rank has left its script, before that rank is told to exit.
_STUCK_SECONDS = 10
_IN_A_STEP = "is in the middle of an optimizer step"
_NOT_PLAIN = "objects other than tensors and plain data; allow them with `torch.serialization.add_safe_globals`"


class StateUnavailable(RuntimeError):
    """Some rank's part of the state cannot be had."""


class NotCaughtUp(Exception):
    """Raised in place of a part that this rank does not have yet. The server then tries again for a while."""


@cache
def _start_of_exit() -> float:
    return time.monotonic()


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
        # Held by the thread of this rank that reads or changes the state, which `_activity` describes.
        self._turn = threading.RLock()
        self._activity: str | None = None
        # Held while the state changes, or a copy is made for a peer.
        self._changing = threading.RLock()
        self._is_changing = False
        # One that this rank has entered and not yet passed.
        self._barrier: tuple[dist.Work, threading.Event] | None = None
        # Why this rank's part is unfit to be saved, if it is.
        self._fault: str | None = None
        # Counts changes that all ranks make together. It is never restored from a checkpoint.
        self._version = 0
        # Saves of this version that a peer is expected to make, less those that it has made.
        self._owed = 0
        self._is_answering = self._is_exiting = False
        self._checked_at = self._unstuck_at = time.monotonic()
        self._part: Callable[[list], Part] | None = None
        self._released = threading.Event()
        self._stopped = threading.Event()
        self._at_exit = at_exit(self._linger, priority=0)
        self._thread = threading.Thread(target=self._serve_and_close, name="comm-hook-peers", daemon=True)
        self._thread.start()

    def publish(self, part: Callable[[list], Part] | None) -> None:
        """Sets what is served: `part(wanted)` gives a copy of this rank's part, on the CPU."""
        self._part = part

    @contextmanager
    def _in_turn(self, activity: str) -> Iterator[None]:
        """Waits for this rank's other threads. Raises if a signal handler has cut in on this one."""
        with self._turn:
            if self._activity is not None:
                if self._activity == _IN_A_STEP:
                    # The handler may go on to wait for a peer that is waiting for our part.
                    self._fault = _IN_A_STEP
                raise self._unavailable(f"rank {self.rank} {self._activity}")
            try:
                self._activity = activity
                yield
            finally:
                self._activity = None
                self._fault = None if self._fault == _IN_A_STEP else self._fault

    @contextmanager
    def changing(self, fence: bool = False) -> Iterator[None]:
        """
        A block in which all ranks change the state. Requests wait until it is over.

        Args:
            fence: Whether to wait for all ranks first, as no collective keeps this one from changing it early.
        """
        with self._turn:
            if fence:
                self._wait_for_all()
            with self._in_turn(_IN_A_STEP):
                try:
                    with self._changing:
                        self._is_changing = True
                        yield
                        self._last_change = Timestamp(self._device)
                        self._is_changing = False
                        self._version, self._owed, self._fault = self._version + 1, 0, None
                except BaseException:
                    self._fault = "was interrupted in the middle of an optimizer step"
                    raise
                finally:
                    self._is_changing = False

    def _wait_for_all(self) -> None:
        """A barrier that a signal can interrupt, with the state still fit to be saved."""
        gloo, store = self._gloo, self._store
        if gloo is not None and store is not None:
            if self._barrier is None:
                self._barrier = work, passed = gloo.barrier(), threading.Event()
                work.get_future().add_done_callback(lambda _: passed.set())
            work, passed = self._barrier
            while not (passed.wait(1) or store.check(["released"])):
                pass
            if passed.is_set():
                self._barrier = None
                work.wait()
                return
        raise RuntimeError(f"Cannot update {self._what}: another rank has exited.")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A block in which this rank may `collect`. A change on another thread waits until it is over."""
        with self._in_turn("is in the middle of another save"):
            if self._fault is not None:
                raise self._unavailable(f"rank {self.rank} {self._fault}")
            yield

    @contextmanager
    def replacing(self) -> Iterator[None]:
        """A block in which this rank loads a whole state, and so has no need of what an interrupted step left."""
        with self._in_turn("is in the middle of a load"):
            yield
            self._fault = None

    def amending(self) -> AbstractContextManager:
        """A block in which no copy is made for a peer."""
        return self._changing

    def expect_requests(self, count: int) -> None:
        """Notes that other ranks are about to `collect`, so that this one stays for them even if it fails."""
        with self.reading(), self._changing:
            self._owed += count

    def collect(self, wanted: list) -> Iterator[tuple[int, Part]]:
        """Each rank with its part, in rank order. It raises `StateUnavailable` last, after all that there are."""
        gloo, store, own = self._gloo, self._store, self._part
        if gloo is None or store is None or own is None:
            raise self._unavailable("another rank has exited")
        try:
            number = store.add("requests", 1)
            store.set(f"request/{number}", json.dumps([self.rank, self._version, wanted]))
        except RuntimeError as error:
            raise self._unavailable("the process that holds the store has exited") from error
        faults = []
        # Every answer is taken even after a fault, or its sender would be left waiting.
        for peer in range(self.size):
            try:
                fault, part = (None, own(wanted)) if peer == self.rank else _receive(gloo, peer, number)
            except RuntimeError as error:
                fault = f"is gone or does not answer ({error})"
            except pickle.UnpicklingError:
                fault = f"sent {_NOT_PLAIN}"
            if fault:
                faults.append(f"rank {peer} {fault}")
            else:
                yield peer, part
        if faults:
            raise self._unavailable("; ".join(faults))

    def _unavailable(self, reason: str) -> StateUnavailable:
        return StateUnavailable(
            f"Cannot collect {self._what} from all ranks: {reason}. Save between steps, while every rank is alive. "
            "A signal handler should only set a flag that the loop checks."
        )

    def _answer(self, gloo: dist.ProcessGroup, store: dist.Store, number: int) -> None:
        requester, version, wanted = json.loads(store.get(f"request/{number}"))
        if requester != self.rank:
            self._is_answering = True
            try:
                _send(gloo, self._part_at(version, wanted), requester, number)
            finally:
                self._is_answering = False

    def _part_at(self, version: int, wanted: list) -> tuple[str | None, Part]:
        """This rank's part once it has caught up with `version`, or else why there is none."""
        deadline, lag = time.monotonic() + self._timeout, None
        while self._fault is None and time.monotonic() < deadline:
            if not self._changing.acquire(timeout=_POLL_SECONDS):
                # That step may be waiting for the very rank that asks.
                if self._version == version and self._is_changing:
                    return "has gone on to the next step", {}
                continue
            try:
                if self._version == version and self._part is not None and self._fault is None:
                    part = self._copy_part(self._part, wanted)
                    self._owed -= 1
                    return None, part
                if self._version > version or self._released.is_set():
                    break
            except NotCaughtUp as error:
                deadline, lag = min(deadline, time.monotonic() + _CATCH_UP_SECONDS), str(error)
            except Exception as error:
                return f"failed with {error!r}", {}
            finally:
                self._changing.release()
            time.sleep(_POLL_SECONDS / 10)
        return self._fault or lag or f"is at step {self._version}, not {version}", {}

    def _copy_part(self, part: Callable[[list], Part], wanted: list) -> Part:
        if self._stream is None:
            return part(wanted)
        adopt_device(self._device)
        # The default stream may be stuck in the next step's collective, which waits for the very rank that asks.
        self._last_change.wait()
        with torch.get_device_module(self._device).stream(self._stream):
            return part(wanted)

    def _serve_and_close(self) -> None:
        self._serve()
        # Before the exit stops waiting for this thread: an exit while a group is closing aborts the process.
        self._part = self._gloo = self._store = self._barrier = None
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
                if not self._released.is_set():
                    self._report_if_stuck(store)
                else:
                    if store.add("released", int(polls == 0)) == self.size:
                        self._leave(store)
                        break
                    if self._is_exiting:
                        store.set("exiting", "")
                        if store.check(["stuck"]):
                            break
                    if polls % _POLLS_A_PROBE == _POLLS_A_PROBE - 1:
                        # Raises if that rank has died, and so on around the ring.
                        gloo.recv([torch.empty(1, device="cpu")], (self.rank + 1) % self.size, SILENT_TAG)
                    polls += 1

    def _report_if_stuck(self, store: dist.Store) -> None:
        """
        Tells the ranks that only stay for a save to exit, if this rank seems to be waiting for them in a collective.

        Such a rank may have called `sys.exit(1)`, which it cannot tell from a success. On NCCL, only its exit makes
        the launcher end the job.
        """
        if (now := time.monotonic()) < self._checked_at + 1:
            return
        self._checked_at = now
        if not (store.check(["exiting"]) and has_unfinished_collective(is_sure=True)):
            self._unstuck_at = now
        elif now > self._unstuck_at + _STUCK_SECONDS:
            store.set("stuck", "")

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
        """At exit, goes on serving until the other ranks are done too. A rank that is failing stays only briefly."""
        start, failing = _start_of_exit(), is_failing(self._earlier_error)
        self._is_exiting = True
        self.release()
        try:
            self._thread.join(0 if failing else 1)
            if self._thread.is_alive():
                # A rank that is waiting for this one in a collective must fail, as it would had we exited.
                hang_up_where_gloo([*all_groups(), *all_shared_subgroups()])
                if not failing:
                    self._thread.join(self._timeout)
            while self._thread.is_alive() and (
                self._is_answering
                or time.monotonic() < start + (_SAVE_GRACE_SECONDS if self._owed > 0 else _GRACE_SECONDS)
            ):
                self._thread.join(_POLL_SECONDS)
        finally:
            self._stopped.set()
            if (gloo := self._gloo) is not None:
                hang_up(gloo)
            self._thread.join(5)


def _to_bytes(value: tuple) -> torch.Tensor:
    stream = io.BytesIO()
    torch.save(value, stream)
    return torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)


def _from_bytes(data: torch.Tensor) -> tuple:
    """Reads only tensors and plain data, so that a peer's bytes can run no code."""
    return torch.load(io.BytesIO(data.numpy().data), map_location="cpu", weights_only=True)


def _send(gloo: dist.ProcessGroup, value: tuple[str | None, Part], peer: int, number: int) -> None:
    data = _to_bytes(value)
    for tag, tensor in enumerate((torch.tensor([len(data)], device="cpu"), data), start=2 * number):
        gloo.send([tensor], peer, tag).wait()


def _receive(gloo: dist.ProcessGroup, peer: int, number: int) -> tuple[str | None, Part]:
    size = torch.zeros(1, dtype=torch.int64, device="cpu")
    gloo.recv([size], peer, 2 * number).wait()
    data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
    gloo.recv([data], peer, 2 * number + 1).wait()
    return _from_bytes(data)


def broadcast_data(value: _Data, source: int, group: dist.ProcessGroup, device: torch.device) -> _Data:
    """Returns the `value` of rank `source` on every rank. Unlike `broadcast_object_list`, it unpickles no objects."""
    data = _to_bytes((value,) if group.rank() == source else ()).to(device)
    group.broadcast(size := torch.tensor([len(data)], device=device), source).wait()
    group.broadcast(data := data if group.rank() == source else data.new_empty(int(size)), source).wait()
    try:
        return _from_bytes(data.to("cpu"))[0]
    except pickle.UnpicklingError as error:
        raise StateUnavailable(f"The optimizer's state on rank {source} holds {_NOT_PLAIN}.") from error
