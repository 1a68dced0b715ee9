"""
Chooses the network interface for gloo.

By default, gloo listens on the address that the host name resolves to. On Ubuntu and Debian that is 127.0.1.1, which
no other machine can reach. Elsewhere the address may belong to a slow management network. This module sets
`GLOO_SOCKET_IFNAME` to the interface that reaches the main machine instead.
"""

import os
import socket
from contextlib import suppress
from ipaddress import ip_address

import psutil

from ...runtime.gloo import INTERFACE_VARIABLE


# This address is reserved for documentation. No machine has it, so the route to it is the default route.
_DISTANT_ADDRESS = "203.0.113.1"


def local_address_towards(host: str) -> str | None:
    """
    Returns the IP address from which this machine would reach `host`, or `None` if there is no route.

    It connects a UDP socket, which looks up the route but sends no packet to `host`.
    """
    with suppress(OSError, UnicodeError):
        # Sorting puts IPv4 first. The port does not affect the route.
        for family, kind, _, _, address in sorted(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0]
    return None


def _addresses_by_interface() -> dict[str, list[str]]:
    """Returns the IP addresses of each network interface. Given an interface, gloo uses its first address."""
    families = (socket.AF_INET, socket.AF_INET6)
    return {
        name: [each.address.partition("%")[0] for each in addresses if each.family in families]
        for name, addresses in psutil.net_if_addrs().items()
    }


def is_own_address(host: str) -> bool:
    """Returns whether the name or IP address `host` refers to this machine."""
    with suppress(OSError, UnicodeError):
        return socket.gethostbyname(host) == local_address_towards(host)
    return False


def _address_that_peers_reached(port: int) -> str | None:
    """
    Returns the local address at which another machine has connected to `port`, or `None` if none has.

    This is meant for the main machine, where the job's `TCPStore` listens on `port`.
    """
    with suppress(psutil.Error, OSError):
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_ESTABLISHED and connection.laddr and connection.laddr.port == port:
                address = connection.laddr.ip.removeprefix("::ffff:")
                if not ip_address(address).is_loopback:
                    return address
    return None


def has_one_machine() -> bool:
    """Returns whether the environment variables of torchrun or Open MPI say that all ranks run on this machine."""
    sizes = [("WORLD_SIZE", "LOCAL_WORLD_SIZE"), ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")]
    return any(total in os.environ and os.environ[total] == os.environ.get(local) for total, local in sizes)


def interface_towards(host: str, port: int) -> str | None:
    """
    Returns the name of the network interface that reaches the job's `TCPStore` at `host` and `port`.

    On the machine that hosts the store, this is the interface through which the other machines reach the store. The
    result is `None` if no interface is found, or if naming the interface would make gloo pick the wrong one of its
    addresses.
    """
    address = local_address_towards(host)
    if address is not None and ip_address(address).is_loopback:
        # This is the main machine, and the others know it by another address. If none has connected yet and `host` is
        # a name, the best guess is the default route, which any distant address reveals.
        is_name = host not in ("localhost", "0.0.0.0", address)
        address = _address_that_peers_reached(port) or (local_address_towards(_DISTANT_ADDRESS) if is_name else None)
    for name, addresses in _addresses_by_interface().items():
        if address in addresses:
            # gloo takes the first address of an interface. Its default is better if that address is a loopback
            # address, or if the host name already leads to the right address.
            is_misleading = address != addresses[0] and (
                ip_address(addresses[0]).is_loopback or local_address_towards(socket.gethostname()) == address
            )
            return None if is_misleading else name
    return None


def choose_gloo_interface(host: str, port: int) -> None:
    """
    Sets `GLOO_SOCKET_IFNAME` to the network interface that reaches the job's `TCPStore` at `host` and `port`.

    This affects every gloo process group that is opened afterwards. The function does nothing if the user has set the
    variable, if no suitable interface is found, if the system is not POSIX, or if all ranks run on one machine, where
    any address works.
    """
    if os.environ.get(INTERFACE_VARIABLE) or has_one_machine() or os.name != "posix":
        return
    if name := interface_towards(host, port):
        os.environ[INTERFACE_VARIABLE] = name
