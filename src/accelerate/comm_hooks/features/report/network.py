"""Sets the rate that the exchanges have reached beside what the network interface is made for."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import psutil

from ...runtime.gloo import gloo_interface
from ..watchdog.interface import has_one_machine, interface_towards


# These join only containers or virtual machines, and claim a rate that they make up.
_VIRTUAL = ("lo", "docker", "veth", "br-", "virbr", "cali", "cni", "tap", "tun")


class Network(NamedTuple):
    """
    Args:
        interface: The one that gloo uses, or `None` if the job has one machine.
        towards_main: The interface that reaches the main address.
        speeds: In Mbit/s, of the interfaces that are up and for which Linux tells one.
        is_gloo: Whether gloo carries the exchanges. NCCL chooses an interface by itself, and does not tell which.
    """

    interface: str | None = None
    towards_main: str | None = None
    speeds: Mapping[str, int] = {}
    is_gloo: bool = True

    @classmethod
    def find(cls, is_gloo: bool) -> "Network":
        if (interface := gloo_interface()) is None or has_one_machine():
            return cls()
        main, speeds = None, {}
        with suppress(KeyError, ValueError):
            main = interface_towards(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        with suppress(OSError):
            speeds = {name: each.speed for name, each in psutil.net_if_stats().items() if each.isup and each.speed}
        return cls(interface, main, speeds, is_gloo)

    def describe_rate(self, mbit: float) -> str:
        """`mbit` is a lower bound, as the link may have been idle for a part of backward."""
        reached = f"The exchanges reach at least {mbit:,.{0 if mbit >= 10 else 1}f} Mbit/s"
        if self.interface is None or not self.is_gloo:
            return f"{reached}."
        rating = f", which is rated at {self.speeds[self.interface]:,} Mbit/s" if self.interface in self.speeds else ""
        return f"{reached} on the interface {self.interface}{rating}."

    def advice(self, mbit: float) -> str:
        """What to check before sending fewer bytes over a slow link. There is no text on one machine."""
        name, first = self.interface, "First check the network interface"
        if name is None:
            return ""
        if not self.is_gloo:
            return f"{first}: `NCCL_DEBUG=INFO` shows which one NCCL uses, and `NCCL_SOCKET_IFNAME` names another."
        if self.towards_main not in (None, *name.split(",")):
            return (
                f"{first}: `GLOO_SOCKET_IFNAME` names {name}, but {self.towards_main} reaches the main machine. Unset "
                "that variable, unless you know that it names the faster of the two."
            )
        if name not in self.speeds:
            return f"{first}: is {name} the fastest between the machines? `main_process_ip` chooses it."
        real = {other: speed for other, speed in self.speeds.items() if not other.startswith(_VIRTUAL)}
        if faster := [other for other, speed in real.items() if speed > self.speeds[name]]:
            return (
                f"{first}: {faster[0]} is rated at {real[faster[0]]:,} Mbit/s. If it joins the machines too, make the "
                "main machine's address on it `main_process_ip`."
            )
        if mbit < self.speeds[name] / 2:
            return (
                f"{first}: {name} carries less than half of its rating. Look for a slower switch, cable or VPN on "
                "the way, a slower interface on another machine, or a long round trip."
            )
        return f"The network interface {name} is near its limit, and this machine has no faster one."
