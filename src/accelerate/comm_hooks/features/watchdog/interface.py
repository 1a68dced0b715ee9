"""
Chooses the network interface for gloo.

Left alone, gloo listens on whatever address the host name resolves to. On Ubuntu and Debian that is 127.0.1.1, which
no other machine can reach, and elsewhere it may belong to a slow management network.
"""

import os
import socket
from contextlib import suppress
from ipaddress import ip_address

import psutil

from ...runtime.gloo import INTERFACE_VARIABLE


# Reserved for documentation, so no machine has it.
_DISTANT = "203.0.113.1"


def local_address_towards(host: str) -> str | None:
    """This machine's address on the route to `host`, or `None` if there is no route. No packet is sent."""
    with suppress(OSError, UnicodeError):
        # Sorted to put IPv4 first. The port does not affect the route.
        for family, kind, _, _, address in sorted(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0]
    return None


def _addresses_by_interface() -> dict[str, list[str]]:
    """The first address in each list is the one that gloo takes if it is given that interface."""
    families = (socket.AF_INET, socket.AF_INET6)
    return {
        name: [each.address.partition("%")[0] for each in addresses if each.family in families]
        for name, addresses in psutil.net_if_addrs().items()
    }


def is_own_address(host: str) -> bool:
    """Whether `host` names this machine."""
    with suppress(OSError, UnicodeError):
        return socket.gethostbyname(host) == local_address_towards(host)
    return False


def _address_that_peers_reached(port: int) -> str | None:
    """On the main machine, the address at which another machine has connected to the store's `port`."""
    with suppress(psutil.Error, OSError):
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_ESTABLISHED and connection.laddr and connection.laddr.port == port:
                address = connection.laddr.ip.removeprefix("::ffff:")
                if not ip_address(address).is_loopback:
                    return address
    return None


def has_one_machine() -> bool:
    """Whether the launcher says that all ranks run on this machine."""
    sizes = [("WORLD_SIZE", "LOCAL_WORLD_SIZE"), ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")]
    return any(total in os.environ and os.environ[total] == os.environ.get(local) for total, local in sizes)


def interface_towards(host: str, port: int) -> str | None:
    """The name of the interface that reaches the store at `host` and `port`, or `None` if gloo could not use it."""
    address = local_address_towards(host)
    if address is not None and ip_address(address).is_loopback:
        # This is the main machine, and the others know it by another address. If none has connected yet and `host` is
        # a name, the best guess is the default route, which any distant address reveals.
        is_name = host not in ("localhost", "0.0.0.0", address)
        address = _address_that_peers_reached(port) or (local_address_towards(_DISTANT) if is_name else None)
    for name, addresses in _addresses_by_interface().items():
        if address in addresses:
            # Of several addresses on one interface, gloo takes the first. The host name may lead to a better one.
            is_misleading = address != addresses[0] and (
                ip_address(addresses[0]).is_loopback or local_address_towards(socket.gethostname()) == address
            )
            return None if is_misleading else name
    return None


def choose_gloo_interface(host: str, port: int) -> None:
    """
    Has every gloo group that opens from now on use the interface towards the store, unless the user has chosen one.
    Within one machine any address works, so there gloo's own choice stays.
    """
    if os.environ.get(INTERFACE_VARIABLE) or has_one_machine() or os.name != "posix":
        return
    if name := interface_towards(host, port):
        os.environ[INTERFACE_VARIABLE] = name
