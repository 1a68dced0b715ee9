"""
Compares the transfer rate that `--ddp_comm_report` has measured with the rated speed of the network interface, and
advises what to check.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import psutil

from ...runtime.gloo import gloo_interface
from ..watchdog.interface import has_one_machine, interface_towards


# Interfaces with these prefixes are virtual, as for containers, and the speed that they report means nothing.
_VIRTUAL_PREFIXES = ("lo", "docker", "veth", "br-", "virbr", "cali", "cni", "tap", "tun")


class Network(NamedTuple):
    """
    What `--ddp_comm_report` knows about this machine's network interfaces. The defaults describe a run on one machine.

    Args:
        interface: The name of the interface that gloo uses. It is `None` if that is unknown or the run has one
            machine.
        towards_main: The name of the interface that reaches the main machine (`MASTER_ADDR`), if known.
        speeds: The rated speed in Mbit/s of each interface that is up and reports a speed.
        is_gloo: Whether gloo carries the gradients. NCCL chooses an interface by itself, and does not say which.
    """

    interface: str | None = None
    towards_main: str | None = None
    speeds: Mapping[str, int] = {}
    is_gloo: bool = True

    @classmethod
    def find(cls, is_gloo: bool) -> "Network":
        """
        Returns this machine's network interfaces with their rated speeds, and which of them gloo uses. `is_gloo` says
        whether gloo, and not NCCL, carries the gradients.

        The result names no interface if all ranks are on one machine, or if gloo's interface is unknown.
        """
        if (interface := gloo_interface()) is None or has_one_machine():
            return cls()
        main, speeds = None, {}
        with suppress(KeyError, ValueError):
            main = interface_towards(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        with suppress(OSError):
            speeds = {name: each.speed for name, each in psutil.net_if_stats().items() if each.isup and each.speed}
        return cls(interface, main, speeds, is_gloo)

    def describe_rate(self, mbit: float) -> str:
        """
        Returns a sentence for `--ddp_comm_report` with the measured transfer rate `mbit`, in Mbit/s. If gloo carries
        the gradients, the sentence also gives its network interface and that interface's rated speed, where known.

        The sentence says "at least", because the link may have been idle during a part of the backward pass.
        """
        decimals = 0 if mbit >= 10 else 1
        reached = f"The exchanges reach at least {mbit:,.{decimals}f} Mbit/s"
        if self.interface is None or not self.is_gloo:
            return f"{reached}."
        rating = f", which is rated at {self.speeds[self.interface]:,} Mbit/s" if self.interface in self.speeds else ""
        return f"{reached} on the interface {self.interface}{rating}."

    def advice(self, mbit: float) -> str:
        """
        Returns advice for `--ddp_comm_report` on what to check about the network interface before compressing more.
        `mbit` is the measured transfer rate in Mbit/s.

        For example, gloo may use the wrong interface, or the machine may have a faster one. The text is empty if
        `interface` is `None`, as on one machine.
        """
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
        real = {other: speed for other, speed in self.speeds.items() if not other.startswith(_VIRTUAL_PREFIXES)}
        if (fastest := max(real, key=real.__getitem__, default=None)) and real[fastest] > self.speeds[name]:
            return (
                f"{first}: {fastest} is rated at {real[fastest]:,} Mbit/s. If it joins the machines too, make the "
                "main machine's address on it `main_process_ip`."
            )
        if mbit < self.speeds[name] / 2:
            return (
                f"{first}: {name} carries less than half of its rating. Look for a slower switch, cable or VPN on "
                "the way, a slower interface on another machine, or a long round trip."
            )
        return f"The network interface {name} is near its limit, and this machine has no faster one."
