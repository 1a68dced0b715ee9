"""Two hosts on one machine: network namespaces joined by a veth pair, with a token bucket on each end."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from delay import MTU, delayed_pair


INTERFACE = "wire0"


def _ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)


def sent_bytes() -> int:
    """The counter of the interface that gloo uses, from inside a namespace."""
    return int(Path("/sys/class/net", os.environ["GLOO_SOCKET_IFNAME"], "statistics/tx_bytes").read_text())


def shape(mbit: int | None, namespace: str | None = None) -> None:
    """Limits what one end sends, by default this process's own. `None` lifts the limit."""
    bucket = (
        ["tbf", "rate", f"{mbit}mbit", "burst", "128kb", "latency", "100ms"] if mbit else ["pfifo", "limit", "10000"]
    )
    where = ["-n", namespace] if namespace else []
    subprocess.run(["tc", *where, "qdisc", "replace", "dev", INTERFACE, "root", *bucket], check=True)


@dataclass(frozen=True)
class Hosts:
    namespaces: tuple[str, str]
    first_address = "10.77.0.1"

    def shape(self, mbit: int | None) -> None:
        for namespace in self.namespaces:
            shape(mbit, namespace)


@contextmanager
def two_hosts(round_trip_ms: float = 0) -> Iterator[Hosts]:
    """They start at 100 Mbit/s."""
    lacking = ["root"] * (os.geteuid() != 0) + ["iproute2 (`ip` and `tc`)"] * (
        not all(map(shutil.which, ("ip", "tc")))
    )
    if lacking:
        sys.exit(
            f"The benchmark shapes a link between network namespaces, for which it lacks {' and '.join(lacking)}."
        )
    hosts = Hosts((f"commhooks-{os.getpid()}-{round_trip_ms}-a", f"commhooks-{os.getpid()}-{round_trip_ms}-b"))
    first, second = hosts.namespaces
    with ExitStack() as stack:
        try:
            for namespace in hosts.namespaces:
                _ip("netns", "add", namespace)
                stack.callback(_ip, "netns", "delete", namespace)
            if round_trip_ms:
                stack.enter_context(delayed_pair(names := [f"late{os.getpid()}{end}" for end in "ab"], round_trip_ms))
                for name, namespace in zip(names, hosts.namespaces):
                    _ip("link", "set", name, "netns", namespace, "name", INTERFACE, "mtu", str(MTU))
            else:
                _ip("link", "add", INTERFACE, "netns", first, "type", "veth", "peer", INTERFACE, "netns", second)
            for number, namespace in enumerate(hosts.namespaces, start=1):
                _ip("-n", namespace, "address", "add", f"10.77.0.{number}/24", "dev", INTERFACE)
                _ip("-n", namespace, "link", "set", INTERFACE, "up")
                _ip("-n", namespace, "link", "set", "lo", "up")
            hosts.shape(100)
        except subprocess.CalledProcessError as error:
            sys.exit(f"The benchmark needs network namespaces, veth and tbf. `{' '.join(error.cmd)}`: {error.stderr}")
        yield hosts
