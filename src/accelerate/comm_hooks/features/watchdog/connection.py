"""A connection to the job's `TCPStore` for a background thread, which may outlive the store's process."""

import json
import socket

import torch.distributed as dist


class StoreClosed(ConnectionError):
    """Raised when the store is used after the process that hosted it has ended."""


class Connection:
    """
    A separate client of the `TCPStore` at `host` and `port`, which reads and writes JSON under the watchdog's prefix.

    The constructor raises `OSError` or `RuntimeError` if the store does not answer.

    Even in a healthy job, the process that hosts the store may end before the other ranks. torch prints a C++ stack
    trace for any call to the store after that. To avoid such a call, this class keeps a second, idle socket open to
    the same port. When the other side has closed that socket, the methods raise `StoreClosed` without calling the
    store.
    """

    def __init__(self, host: str, port: int, connect_seconds: float) -> None:
        self._idle_socket = socket.create_connection((host, port), connect_seconds)
        self._idle_socket.setblocking(False)
        self.address = f"{host}:{port}"
        try:
            # The timeout is long because a call that times out ruins the connection, and a dead link may come back.
            self._root = dist.TCPStore(host, port, wait_for_workers=False, timeout=dist.constants.default_pg_timeout)
        except RuntimeError:
            self._idle_socket.close()
            raise
        self._store = dist.PrefixStore("comm_hooks/watchdog", self._root)

    @property
    def store(self) -> dist.Store:
        """Returns the store, or raises `StoreClosed` if the store has gone. Read this property anew for each call."""
        try:
            self._idle_socket.recv(1)
        except BlockingIOError:
            return self._store
        except OSError:
            pass
        raise StoreClosed

    def write(self, key: str, value: object) -> None:
        self.store.set(key, json.dumps(value))

    def read(self, key: str) -> object:
        """Returns the value that `write` stored, or `None`. Unlike `Store.get`, it does not wait for the key."""
        # With two empty strings, `compare_set` changes no existing value, and returns that value in one round trip.
        return parse(self.store.compare_set(key, "", ""))

    def append(self, key: str, value: object) -> None:
        """Adds `value` to the list under `key`. Several ranks may append to the same key."""
        self.store.append(key, json.dumps(value) + "\n")  # type: ignore[attr-defined]

    def read_appended(self, key: str) -> list:
        """Returns all values that any rank has appended under `key` so far, without waiting for the key."""
        return [parse(line) for line in self.store.compare_set(key, "", "").splitlines()]

    def has_torch_key(self, key: str) -> bool:
        """Returns whether `key` exists outside the watchdog's prefix, where torch writes its own keys."""
        # Reading `self.store` raises if the store has gone.
        return self.store is not None and self._root.check([key])

    def close(self) -> None:
        self._idle_socket.close()
        del self._root, self._store


def parse(text: bytes) -> object:
    """Decodes the JSON that a rank has written to the store. Returns `None` if `text` is not valid JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
