"""
Simulated streams and a caching allocator, which tell whether a GPU could have run two uses of memory in either order.

Each stream has a vector clock: for every stream, the last of its operations that it is ordered after. The device is
taken to be as slow as can be, so the host learns that something is over only by waiting for it.
"""

import threading
import weakref
from collections import defaultdict, deque
from contextlib import contextmanager


def join(clock, other):
    for stream, tick in other.items():
        clock[stream] = max(clock.get(stream, 0), tick)


class Stream:
    def __init__(self, name):
        self.name, self.clock = name, {}

    def wait_event(self, event):
        join(self.clock, event.clock)

    wait_stream = wait_event

    def record_event(self):
        return Event(None).record(self)


class Event:
    def __init__(self, device, enable_timing=False):
        self._device, self.clock = device, {}
        if enable_timing:
            device.breaks_capture("a timing")

    def record(self, stream=None):
        self.clock = dict((stream or self._device.current).clock)
        return self

    def query(self):
        self._device.breaks_capture("a query")
        return False

    def synchronize(self):
        self._device.wait_on_host(self.clock, "an event")

    def elapsed_time(self, other):
        return 1.0


class Block:
    """One allocation: the stream whose pool it is from, or `None` on the host, and each stream's uses of it."""

    def __init__(self, stream, size):
        self.stream = stream
        self.uses = defaultdict(dict)
        self.last = {}
        self.size, self.is_recorded = size, False


def bytes_of(tensor):
    """The first byte, and the one after the last."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())) + 1
    return tensor.storage_offset() * tensor.itemsize, (tensor.storage_offset() + reach) * tensor.itemsize


class Device:
    """
    Attributes:
        withheld: Freed bytes that the allocator cannot hand out again, since `recordStream` was called on them.
        broken: While a graph is being captured, the calls that would have broken that. Otherwise `None`.
    """

    def __init__(self):
        self.withheld, self.broken, self._captured = 0, None, set()
        self.default, self.nccl, self.host = Stream("default"), Stream("nccl"), Stream("host")
        self.races, self.waits = set(), []
        self.local = threading.local()
        self._lock = threading.RLock()
        self._blocks = {}
        self._freed = defaultdict(deque)

    @property
    def current(self):
        return getattr(self.local, "stream", self.default)

    def breaks_capture(self, what):
        if self.broken is not None:
            self.broken.append(what)

    @contextmanager
    def capturing(self):
        """Yields a list of what would break the capture of the block."""
        self.broken, self._captured = [], set()
        try:
            yield self.broken
            for stream in self._captured:
                if self.default.clock.get(stream, 0) < stream.clock[stream]:
                    self.broken.append(f"{stream.name} is not joined")
        finally:
            self.broken = None

    def wait_on_host(self, clock, what):
        self.breaks_capture(what)
        with self._lock:
            join(self.host.clock, clock)
            self.waits.append(what)

    def block_of(self, tensor, stream):
        """The tensor's allocation, which is from `stream` if this is its first sight."""
        storage = tensor.untyped_storage()
        if storage._cdata not in self._blocks:
            self._blocks[storage._cdata] = Block(stream, storage.nbytes())
            weakref.finalize(storage, self._free, storage._cdata)
        return self._blocks[storage._cdata]

    def _free(self, key):
        block = self._blocks.pop(key)
        if block.is_recorded:
            self.withheld += block.size
        elif block.stream is not None:
            self._freed[block.stream].append(block)

    def mark_as_host(self, tensor):
        self.block_of(tensor, None).stream = None
        return tensor

    def is_on_host(self, tensor):
        return not tensor.is_sparse and self.block_of(tensor, self.default).stream is None

    def allocate(self, tensor, stream):
        """The pool of `stream` may hand out again whatever has been freed into it."""
        with self._lock:
            if tensor.untyped_storage()._cdata in self._blocks:
                return
            self.block_of(tensor, stream)
            while self._freed[stream]:
                for other, (tick, name) in self._freed[stream].popleft().last.items():
                    if tick > max(stream.clock.get(other, 0), self.host.clock.get(other, 0)):
                        self.races.add(f"{stream.name} may get memory that {name} on {other.name} still uses")

    def run(self, name, stream, reads, writes):
        """Notes an operation. `reads` and `writes` pair each tensor with a range of its storage's bytes."""
        with self._lock:
            if stream is not self.host:
                self._captured.add(stream)
            join(stream.clock, self.host.clock)
            stream.clock[stream] = tick = stream.clock.get(stream, 0) + 1
            for is_write, uses in ((False, reads), (True, writes)):
                for tensor, (start, stop) in uses:
                    block = self.block_of(tensor, self.default)
                    for other, (last, _) in block.last.items():
                        if last > (known := stream.clock.get(other, 0)):
                            for (low, high, wrote), (when, earlier) in block.uses[other].items():
                                if when > known and low < stop and start < high and (wrote or is_write):
                                    self.races.add(f"{name} on {stream.name} may overtake {earlier} on {other.name}")
                    block.uses[stream][start, stop, is_write] = block.last[stream] = (tick, name)
