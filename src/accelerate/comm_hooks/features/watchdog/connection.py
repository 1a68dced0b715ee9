"""A connection to the store for a background thread, which may outlive the process that hosts the store."""

import json
import socket

import torch.distributed as dist


class StoreClosed(ConnectionError):
    """The process that hosted the store has ended."""


class Connection:
    """
    A client of the `TCPStore` at `host` and `port`. Opening it raises `OSError` or `RuntimeError` if nothing answers.

    In a healthy job, the store's process may end before the others. torch prints a C++ stack trace for any call after
    that, so a second, idle socket is kept open to the same port, and its end tells that the store has gone.
    """

    def __init__(self, host: str, port: int, connect_seconds: float) -> None:
        self._idle = socket.create_connection((host, port), connect_seconds)
        self._idle.setblocking(False)
        self.address = f"{host}:{port}"
        try:
            # A long timeout, as a call that times out ruins the connection, and a link that is down may return.
            self._root = dist.TCPStore(host, port, wait_for_workers=False, timeout=dist.constants.default_pg_timeout)
        except RuntimeError:
            self._idle.close()
            raise
        self._store = dist.PrefixStore("comm_hooks/watchdog", self._root)

    @property
    def store(self) -> dist.Store:
        """The store, for one call. Raises `StoreClosed` if it has gone."""
        try:
            self._idle.recv(1)
        except BlockingIOError:
            return self._store
        except OSError:
            pass
        raise StoreClosed

    def write(self, key: str, value: object) -> None:
        self.store.set(key, json.dumps(value))

    def read(self, key: str) -> object:
        """The value that `write` has left, or `None`. Unlike `Store.get`, it does not wait for the key."""
        # With two empty values, this changes nothing that exists, and returns the current value in one round trip.
        return parse(self.store.compare_set(key, "", ""))

    def append(self, key: str, value: object) -> None:
        self.store.append(key, json.dumps(value) + "\n")  # type: ignore[attr-defined]

    def read_appended(self, key: str) -> list:
        return [parse(line) for line in self.store.compare_set(key, "", "").splitlines()]

    def has_foreign_key(self, key: str) -> bool:
        """Whether torch itself has written `key`."""
        return self.store is not None and self._root.check([key])

    def close(self) -> None:
        self._idle.close()
        del self._root, self._store


def parse(text: bytes) -> object:
    """What a peer has written, or `None` if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
