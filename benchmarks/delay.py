"""A link with latency, for kernels without netem: two TUN devices, and a thread that passes each packet on late."""

import fcntl
import os
import select
import struct
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress


# From Linux's if_tun.h: make a TUN device whose packets have no header of its own.
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
# Jumbo frames, so that the thread takes little of a core.
MTU = 9000


def _relay(ends: Sequence[int], seconds: float, stop: threading.Event) -> None:
    waiting: deque[tuple[float, int, bytes]] = deque()
    while not stop.is_set():
        pause = max(waiting[0][0] - time.monotonic(), 0) if waiting else 0.1
        for end in select.select(ends, [], [], pause)[0]:
            waiting.append((time.monotonic() + seconds, ends[end == ends[0]], os.read(end, MTU)))
        while waiting and waiting[0][0] <= time.monotonic():
            # The other end is down at first.
            with suppress(OSError):
                os.write(*waiting.popleft()[1:])


@contextmanager
def delayed_pair(names: Sequence[str], round_trip_ms: float) -> Iterator[None]:
    """Makes two devices of these names, joined until the block ends."""
    ends, stop = [os.open("/dev/net/tun", os.O_RDWR) for _ in names], threading.Event()
    for end, name in zip(ends, names):
        fcntl.ioctl(end, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER))
    (thread := threading.Thread(target=_relay, args=(ends, round_trip_ms / 2000, stop))).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        for end in ends:
            os.close(end)
