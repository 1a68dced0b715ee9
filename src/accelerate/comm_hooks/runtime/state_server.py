"""
Lets one rank fetch training state that is spread over all ranks, such as a sharded optimizer's state, while the other
ranks do something else.

transformers' Trainer calls `optimizer.state_dict()` on the main rank alone, so a collective in that call would hang.
Instead, each rank runs a `StateServer` with a background thread:

1. The rank that saves posts a request in the process group's key-value store. The request names the *version* of the
   state, which is the number of updates so far.
2. Each other rank's thread polls the store and finds the request. It waits until its own rank has reached that
   version, and copies its rank's part of the state to the CPU.
3. The thread sends the copy to the rank that saves, over a gloo group that only the servers use.
4. At exit, a rank keeps answering until all ranks are done, because the last save may come after the other ranks have
   left the script.

The servers use these keys in the store:

- `requests` counts the requests, and `request/<number>` holds each request.
- `released` counts the ranks that will ask for nothing more, and `left` counts those that have then stopped serving.
- `exiting` and `stuck` end the wait at exit if another rank is stuck in a collective. See `stuck_ranks.py`.
"""

import json
import pickle
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache

import torch
import torch.distributed as dist

from .clock import Timestamp, adopt_device, can_be_timed, has_streams
from .exit_status import is_failing, last_error
from .gloo import SILENT_TAG, hang_up, hang_up_where_gloo, open_gloo, shared_name
from .lifetime import at_exit
from .plain_data import NOT_PLAIN, receive_data, send_data
from .stuck_ranks import StuckRankWatch
from .subgroups import all_shared_subgroups
from .torch_internals import all_groups, group_store, group_timeout, separate_connection


# One rank's part of the state, keyed by the index of each parameter.
Part = dict
_POLL_SECONDS = 0.05
# Once a rank has been released, it checks after this many polls that the next rank is still alive.
_POLLS_PER_PROBE = 10
# How long a rank that exits with an error stays for another rank's save. The longer time applies if `expect_requests`
# has announced a save.
_GRACE_SECONDS, _SAVE_GRACE_SECONDS = 3, 20
# How long to keep trying if this rank raises `NotCaughtUp`, because it has yet to repeat an edit of the state that the
# saving rank has made.
_CATCH_UP_SECONDS = 30
_IN_A_STEP = "is in the middle of an optimizer step"


class StateUnavailable(RuntimeError):
    """
    Raised while saving training state that is spread over the ranks, such as a sharded optimizer's state, if some
    rank's part cannot be fetched or holds objects that are unsafe to unpickle.
    """


class NotCaughtUp(Exception):
    """
    Signals that this rank cannot yet hand over its part of a sharded training state, because the rank that saves a
    checkpoint has edited the state and this rank has not yet made the same edit.

    The function given to `StateServer.publish`, which copies this rank's part, raises this exception. The server then
    calls the function again for up to 30 seconds, before it reports the exception's text to the rank that saves.
    """


@cache
def _start_of_exit() -> float:
    """
    Returns `time.monotonic()` as it was at this function's first call, which the exit handler of a `StateServer`
    makes.

    Each server delays the exit a little, so that other ranks can still fetch this rank's state for a checkpoint. All
    servers of a process count that delay from this one time, so their delays do not add up.
    """
    return time.monotonic()


class StateServer:
    """
    Lets any one rank collect training state that is spread over all ranks, such as a sharded optimizer's state,
    without the other ranks' training code taking part.

    Each rank constructs a server, all at the same point, and says with `publish` how to copy its part of the state. A
    background thread then answers the other ranks' requests. Update the state inside `changing`, and call `collect`
    inside `reading`.

    The thread answers until every rank has called `release`. So a rank that has finished its script waits at exit in
    case another rank still saves a checkpoint.

    Args:
        what: The name of the state, for error messages.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device, what: str) -> None:
        name = shared_name(group, device)
        self._gloo: dist.ProcessGroup | None = open_gloo(group, device, name)
        self._store: dist.Store | None = dist.PrefixStore(f"{name}/peers", separate_connection(group_store(group)))
        self._timeout = group_timeout(group, device).total_seconds()
        self._what = what
        self._device = device
        self._last_change = Timestamp(device)
        # The copies need a stream that never waits for a collective. torch hands out streams from a small pool for
        # each priority, so a stream of normal priority could be the same as the hook's or NCCL's.
        self._stream = torch.get_device_module(device).Stream(device, priority=-1) if has_streams(device) else None
        self._earlier_error = last_error()
        self.rank: int = group.rank()
        self.size: int = group.size()
        if self.rank == 0 and not can_be_timed(device):
            message = f"Saving {what} can time out on {device.type} devices. Try a save early in the run."
            warnings.warn(message, stacklevel=2)
        # Held by whichever thread of this rank is saving, loading or updating the state. `_activity` says which of
        # those it is doing, in words for an error message.
        self._activity_lock = threading.RLock()
        self._activity: str | None = None
        # Held while the state changes, and while the background thread copies the state for another rank.
        self._state_lock = threading.RLock()
        self._is_changing = False
        # The barrier that this rank has entered and not yet passed, with an event that is set when the barrier
        # completes.
        self._barrier: tuple[dist.Work, threading.Event] | None = None
        # Why this rank's part must not be saved now, such as an interrupted update, or `None`.
        self._cannot_save: str | None = None
        # Counts the updates that all ranks have made together. It is never restored from a checkpoint.
        self._version = 0
        # The number of requests that `expect_requests` has announced for this version, minus those already answered.
        self._expected_requests = 0
        self._is_answering = self._is_exiting = False
        self._part: Callable[[list], Part] | None = None
        self._released = threading.Event()
        self._stopped = threading.Event()
        self._at_exit = at_exit(self._linger, priority=0)
        self._thread = threading.Thread(target=self._serve_and_close, name="comm-hook-peers", daemon=True)
        self._thread.start()

    def publish(self, part: Callable[[list], Part] | None) -> None:
        """
        Sets the function that copies this rank's part of the sharded training state, when any rank collects that state
        for a checkpoint. With `None`, other ranks' requests wait until a function is set again, or until they time
        out.

        `part(wanted)` must return a copy, on the CPU, of this rank's part of the state. `wanted` is the list that the
        saving rank has passed to `collect`. The function is usually called on the background thread.
        """
        self._part = part

    @contextmanager
    def _exclusively(self, activity: str) -> Iterator[None]:
        """
        Returns a context manager that lets only one thread of this rank at a time save, load or update the sharded
        training state. Entering waits for any other such thread.

        Raises `StateUnavailable` if the calling thread is inside such a block already. That happens if a signal
        handler tries to save in the middle of a step.

        Args:
            activity: Describes the block for that error, as in "is in the middle of a load".
        """
        with self._activity_lock:
            if self._activity is not None:
                if self._activity == _IN_A_STEP:
                    # The signal handler may go on to wait for a rank that is waiting for this rank's part. So requests
                    # must fail, and not wait for the interrupted step.
                    self._cannot_save = _IN_A_STEP
                raise self._unavailable(f"rank {self.rank} {self._activity}")
            try:
                self._activity = activity
                yield
            finally:
                self._activity = None
                self._cannot_save = None if self._cannot_save == _IN_A_STEP else self._cannot_save

    @contextmanager
    def changing(self, fence: bool = False) -> Iterator[None]:
        """
        Returns a context manager for a block in which every rank updates its part of the sharded training state, as in
        an optimizer step.

        No copy is made for another rank during the block, and the count of updates, by which the ranks match their
        parts, grows by one at the end. If the block raises, attempts to save this rank's part fail until an update or
        a load has succeeded.

        Args:
            fence: Whether to wait for all ranks before the block. That is needed if no collective keeps this rank from
                running ahead, and overwriting state that another rank is still saving.
        """
        with self._activity_lock:
            if fence:
                self._wait_for_all()
            with self._exclusively(_IN_A_STEP):
                try:
                    with self._state_lock:
                        self._is_changing = True
                        yield
                        self._last_change = Timestamp(self._device)
                        self._is_changing = False
                        self._version, self._expected_requests, self._cannot_save = self._version + 1, 0, None
                except BaseException:
                    self._cannot_save = "was interrupted in the middle of an optimizer step"
                    raise
                finally:
                    self._is_changing = False

    def _wait_for_all(self) -> None:
        """
        Blocks until all ranks have called this method. Raises if another rank has exited, or has declared with
        `release` that it is done.

        The wait happens in Python and before the sharded training state is updated, so a signal handler can interrupt
        the wait and can still save a checkpoint. If the wait was interrupted by an exception, the next call resumes
        the same barrier.
        """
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
        """
        Returns a context manager for a block in which this rank saves the sharded training state, and may call
        `collect` to fetch the other ranks' parts.

        An update on another thread of this rank waits until the block is over. Raises `StateUnavailable` if the
        calling thread is itself in the middle of an update, load or save, as a signal handler may be, or if this
        rank's last update was interrupted.
        """
        with self._exclusively("is in the middle of another save"):
            if self._cannot_save is not None:
                raise self._unavailable(f"rank {self.rank} {self._cannot_save}")
            yield

    @contextmanager
    def replacing(self) -> Iterator[None]:
        """
        Returns a context manager for a block in which this rank overwrites its whole part of the sharded training
        state, as from a checkpoint. No other thread of this rank saves, loads or updates the state meanwhile.

        If the block succeeds, this rank's part can be saved again even if an earlier update was interrupted, since the
        load has replaced all that the update left behind.
        """
        with self._exclusively("is in the middle of a load"):
            yield
            self._cannot_save = None

    def amending(self) -> AbstractContextManager:
        """
        Returns a lock to hold while this rank edits its part of the sharded training state, other than in an update
        that all ranks make together.

        While the lock is held, no copy of the part is made for another rank's checkpoint. Unlike `changing`, this does
        not add to the count of updates by which the ranks match their parts.
        """
        return self._state_lock

    def expect_requests(self, count: int) -> None:
        """
        Notes that other ranks are about to fetch this rank's part of the sharded training state for a checkpoint,
        `count` times in all.

        If this rank exits with an error before it has answered them, it stays for up to 20 seconds in place of 3.
        Raises `StateUnavailable` if the part cannot be saved now, as after an interrupted optimizer step.
        """
        with self.reading(), self._state_lock:
            self._expected_requests += count

    def collect(self, wanted: list) -> Iterator[tuple[int, Part]]:
        """
        Asks all ranks for their parts of the sharded training state, and yields `(rank, part)` in rank order,
        including this rank's own part.

        One rank may call this method alone, inside `with self.reading()`. Nothing is asked until the result is
        iterated. It blocks for each answer. If a rank cannot give its part, the other parts are still yielded, and
        `StateUnavailable` is raised at the end.

        Args:
            wanted: Says which parts of the state to send. It must be serializable as JSON, and is passed to the
                function that each rank has given to `publish`.
        """
        gloo, store, own = self._gloo, self._store, self._part
        if gloo is None or store is None or own is None:
            raise self._unavailable("another rank has exited")
        try:
            number = store.add("requests", 1)
            store.set(f"request/{number}", json.dumps([self.rank, self._version, wanted]))
        except RuntimeError as error:
            raise self._unavailable("the process that holds the store has exited") from error
        problems = []
        # Every answer is received even after one rank has failed, or the remaining senders would be left waiting.
        for peer in range(self.size):
            try:
                problem, part = (None, own(wanted)) if peer == self.rank else receive_data(gloo, peer, number)
            except RuntimeError as error:
                problem = f"is gone or does not answer ({error})"
            except pickle.UnpicklingError:
                problem = f"sent {NOT_PLAIN}"
            if problem:
                problems.append(f"rank {peer} {problem}")
            else:
                yield peer, part
        if problems:
            raise self._unavailable("; ".join(problems))

    def _unavailable(self, reason: str) -> StateUnavailable:
        """
        Returns, without raising it, the error which says that the sharded training state cannot be collected from all
        ranks. `reason` is a clause for the message, such as "another rank has exited".
        """
        return StateUnavailable(
            f"Cannot collect {self._what} from all ranks: {reason}. Save between steps, while every rank is alive. "
            "A signal handler should only set a flag that the loop checks."
        )

    def _answer(self, gloo: dist.ProcessGroup, store: dist.Store, number: int) -> None:
        """
        Answers one rank's request for this rank's part of the sharded training state. Runs on the background thread.

        Reads the request with the serial number `number` from `store`, and sends the part, or the reason why there is
        none, over `gloo` to the rank that asked. Skips requests that this rank has made itself.
        """
        requester, version, wanted = json.loads(store.get(f"request/{number}"))
        if requester != self.rank:
            self._is_answering = True
            try:
                send_data(gloo, self._part_at(version, wanted), requester, number)
            finally:
                self._is_answering = False

    def _part_at(self, version: int, wanted: list) -> tuple[str | None, Part]:
        """
        Waits until this rank has updated its part of the sharded training state `version` times, and returns `(None,
        part)` with a copy of that part. `wanted` is the asking rank's list of what to copy.

        Returns `(reason, {})` with a text for an error message if there is no such part: for example, if this rank has
        made more updates, its update was interrupted, or the group's timeout has passed. Runs on the background
        thread.
        """
        deadline, lag = time.monotonic() + self._timeout, None
        while self._cannot_save is None and time.monotonic() < deadline:
            if not self._state_lock.acquire(timeout=_POLL_SECONDS):
                # This rank has begun the next update. That update may be waiting for the very rank that asks, so
                # waiting for its end could deadlock.
                if self._version == version and self._is_changing:
                    return "has gone on to the next step", {}
                continue
            try:
                if self._version == version and self._part is not None and self._cannot_save is None:
                    part = self._copy_part(self._part, wanted)
                    self._expected_requests -= 1
                    return None, part
                if self._version > version or self._released.is_set():
                    break
            except NotCaughtUp as error:
                deadline, lag = min(deadline, time.monotonic() + _CATCH_UP_SECONDS), str(error)
            except Exception as error:
                return f"failed with {error!r}", {}
            finally:
                self._state_lock.release()
            time.sleep(_POLL_SECONDS / 10)
        return self._cannot_save or lag or f"is at step {self._version}, not {version}", {}

    def _copy_part(self, part: Callable[[list], Part], wanted: list) -> Part:
        """
        Returns `part(wanted)`, a copy on the CPU of the entries `wanted` from this rank's part of the sharded training
        state.

        On a GPU, this first waits until the device has finished the last update of the state. The copies then run on a
        separate stream, which never waits for a collective.
        """
        if self._stream is None:
            return part(wanted)
        adopt_device(self._device)
        # The default stream may be stuck in the next step's collective, which waits for the very rank that asks.
        self._last_change.wait()
        with torch.get_device_module(self._device).stream(self._stream):
            return part(wanted)

    def _serve_and_close(self) -> None:
        """
        Answers other ranks' requests for this rank's part of the sharded training state until the server stops. Then
        drops the server's gloo group and cancels its exit handler. This is the background thread's main function.
        """
        self._serve()
        # The group is dropped before the exit handler is cancelled, so that an exit still waits for this thread.
        # Exiting while a group is closing aborts the process.
        self._part = self._gloo = self._store = self._barrier = None
        self._at_exit.cancel()

    def _serve(self) -> None:
        """
        Polls torch.distributed's key-value store for other ranks' requests for this rank's part of the sharded
        training state, and answers them. Runs on the background thread.

        Returns once all ranks have declared with `release` that they will ask no more, the store or another rank has
        gone, or this rank has to exit.
        """
        assert self._gloo is not None and self._store is not None
        gloo, store, answered, polls = self._gloo, self._store, 0, 0
        stuck_ranks = StuckRankWatch(store)
        # A `RuntimeError` means that the store or another rank has gone. The next call of `collect` reports that.
        with suppress(RuntimeError):
            while not self._stopped.wait(_POLL_SECONDS):
                # This polls, because a blocking read would occupy the connection through which this rank posts its own
                # requests.
                while store.check([f"request/{answered + 1}"]):
                    answered += 1
                    self._answer(gloo, store, answered)
                if not self._released.is_set():
                    stuck_ranks.report_if_stuck()
                else:
                    # Only the first poll after `release` adds this rank to the count. Later polls add 0, to read the
                    # count.
                    if store.add("released", int(polls == 0)) == self.size:
                        self._leave(store)
                        break
                    if self._is_exiting and stuck_ranks.is_holding_up_a_rank():
                        break
                    if polls % _POLLS_PER_PROBE == _POLLS_PER_PROBE - 1:
                        # Starting a receive raises if the next rank has died. This server then closes, which the rank
                        # before it notices in the same way, and so on around the ring.
                        gloo.recv([torch.empty(1, device="cpu")], (self.rank + 1) % self.size, SILENT_TAG)
                    polls += 1

    def _leave(self, store: dist.Store) -> None:
        """
        Records in the key-value store `store` that this rank has stopped answering requests for its training state.

        Rank 0 may host the store, so it then waits for up to 2 seconds until all other ranks have recorded the same.
        """
        left, deadline = store.add("left", 1), time.monotonic() + 2
        while self.rank == 0 and left < self.size and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 10)
            left = store.add("left", 0)

    def release(self) -> None:
        """
        Declares that this rank will not fetch the other ranks' parts of the sharded training state again, and returns
        at once.

        This rank's background thread goes on answering the other ranks' requests until all ranks have declared the
        same.
        """
        self._released.set()

    def _linger(self) -> None:
        """
        Delays the exit of the process, so that other ranks can still fetch this rank's part of the sharded training
        state for a checkpoint. This is the server's exit handler.

        The wait ends once all ranks are done. After a success, it lasts about the process group's timeout at most.
        After an error, it lasts up to 3 seconds, or 20 if `expect_requests` has announced a save, or until an answer
        in progress has been sent.

        If the wait does not end promptly, this rank closes the gloo connections that training uses, so that a rank
        which waits for it in a collective fails.
        """
        start, failing = _start_of_exit(), is_failing(self._earlier_error)
        self._is_exiting = True
        self.release()
        try:
            self._thread.join(0 if failing else 1)
            if self._thread.is_alive():
                # A rank that is waiting for this rank in a collective must fail now, as it would if this process had
                # exited.
                hang_up_where_gloo([*all_groups(), *all_shared_subgroups()])
                if not failing:
                    self._thread.join(self._timeout)
            while self._thread.is_alive() and (
                self._is_answering
                or time.monotonic() < start + (_SAVE_GRACE_SECONDS if self._expected_requests > 0 else _GRACE_SECONDS)
            ):
                self._thread.join(_POLL_SECONDS)
        finally:
            self._stopped.set()
            if (gloo := self._gloo) is not None:
                hang_up(gloo)
            self._thread.join(5)
