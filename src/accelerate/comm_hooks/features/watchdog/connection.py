"""Connects a background thread of the stall watchdog to the job's `TCPStore`, whose process may end first."""

import json
import socket

import torch.distributed as dist


class StoreClosed(ConnectionError):
    """Raised when the job's `TCPStore` is used after the process that hosted it has ended."""


class Connection:
    """
    A separate client of the `TCPStore` at `host` and `port`, through which the stall watchdog reads and writes JSON.
    Its keys get the prefix "comm_hooks/watchdog".

    The constructor raises `OSError` or `RuntimeError` if the store does not answer. `connect_seconds` limits the first
    attempt to reach the port.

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
        """
        The job's `TCPStore`, with the stall watchdog's prefix added to all keys.

        Reading this property raises `StoreClosed` if the store's process has ended, so read it anew for each call.
        """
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
        """
        Returns the decoded JSON under `key` in the job's `TCPStore`, or `None` if it is absent or invalid.

        Unlike `Store.get`, this method does not wait for the key.
        """
        # With two empty strings, `compare_set` changes no existing value, and returns that value in one round trip.
        return parse(self.store.compare_set(key, "", ""))

    def append(self, key: str, value: object) -> None:
        """Adds `value`, as a line of JSON, to `key` in the job's `TCPStore`. Several ranks may append to one key."""
        self.store.append(key, json.dumps(value) + "\n")  # type: ignore[attr-defined]

    def read_appended(self, key: str) -> list:
        """
        Returns the values that all ranks have added to `key` in the job's `TCPStore` with `append`, or `[]` if none.
        """
        return [parse(line) for line in self.store.compare_set(key, "", "").splitlines()]

    def has_torch_key(self, key: str) -> bool:
        """Returns whether `key` exists among torch's own keys in the `TCPStore`, which lack this class's prefix."""
        # Reading `self.store` raises if the store has gone.
        return self.store is not None and self._root.check([key])

    def close(self) -> None:
        self._idle_socket.close()
        del self._root, self._store


def parse(text: bytes) -> object:
    """Decodes JSON that a rank has written to the job's `TCPStore`. Returns `None` if `text` is not valid JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
