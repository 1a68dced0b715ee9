"""Real machines in miniature: each has a network namespace, a host name and an /etc/hosts of its own."""

import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from functools import cache

import psutil
import pytest
import torch

from ...ranks import _context


NAMES = ("left", "right", "third")
# Addresses that are reserved for documentation. `wire` holds the main address, and `side` is a second network.
NETWORKS = {"wire": "192.0.2", "side": "198.51.100"}
MAIN, PORT = "192.0.2.1", 29500
ON_WIRE, ON_SIDE = ("".join(f"{net}.{n} {name}\n" for n, name in enumerate(NAMES, 1)) for net in NETWORKS.values())
ON_LOOPBACK = "127.0.1.1 {own}\n"
DEADLINE = 90
_NEW_NET, _NEW_HOST_NAME, _NEW_MOUNTS, _BIND, _ALL_PRIVATE = 0x40000000, 0x04000000, 0x20000, 0x1000, 0x44000


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


@cache
def _why_no_namespaces():
    script = "ip link add type veth && ip link add type bridge && mount --bind /etc/hosts /etc/hosts"
    try:
        subprocess.run(["unshare", "--net", "--uts", "--mount", "sh", "-c", script], check=True, capture_output=True)
        ip(f"netns add probe{os.getpid()}")
        ip(f"netns del probe{os.getpid()}")
    except (OSError, subprocess.CalledProcessError) as error:
        return f"needs Linux, root and iproute2, to make network namespaces: {getattr(error, 'stderr', error)}"


def _live_on(namespace, name, hosts, log, environment, function, arguments):
    libc = ctypes.CDLL(None, use_errno=True)
    with open(f"/run/netns/{namespace}") as file:
        assert libc.setns(file.fileno(), _NEW_NET) == 0
    assert libc.unshare(_NEW_HOST_NAME | _NEW_MOUNTS) == 0
    assert libc.mount(None, b"/", None, _ALL_PRIVATE, None) == 0
    assert libc.mount(bytes(hosts), b"/etc/hosts", None, _BIND, None) == 0
    socket.sethostname(name)
    os.chdir(log.parent)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    sys.stdout.reconfigure(line_buffering=True)
    sys.dont_write_bytecode = False
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    function(*arguments)


class Cluster(ExitStack):
    """Machines on two switches. They are numbered from 0, and machine 0 has the address `MAIN`."""

    def __init__(self, folder, size=2, hosts=ON_WIRE):
        super().__init__()
        if reason := _why_no_namespaces():
            pytest.skip(reason)
        self.folder, self.size, self.hosts, self.processes = folder, size, hosts, {}
        self._switch, *self._namespaces = (f"watchdog{os.getpid()}-{name}" for name in ("switch", *NAMES[:size]))

    def __enter__(self):
        with ExitStack() as undo:
            for namespace in (self._switch, *self._namespaces):
                ip(f"netns add {namespace}")
                undo.callback(ip, f"netns del {namespace}")
                ip(f"-n {namespace} link set lo up")
            for link, net in NETWORKS.items():
                ip(f"-n {self._switch} link add {link} up type bridge")
                for machine, namespace in enumerate(self._namespaces):
                    ip(f"-n {self._switch} link add {link}{machine} type veth peer name {link} netns {namespace}")
                    ip(f"-n {self._switch} link set {link}{machine} master {link} up")
                    ip(f"-n {namespace} address add {net}.{machine + 1}/24 dev {link}")
                    ip(f"-n {namespace} link set {link} up")
            self.push(undo.pop_all())
        return self

    def start(self, machine, function, *arguments, **variables):
        """Runs the function in a new process on that machine, forked from a server that has imported torch."""
        hosts = self.folder / f"hosts{machine}"
        hosts.write_text(f"127.0.0.1 localhost\n{self.hosts.format(own=NAMES[machine])}")
        environment = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
        environment |= {name: str(value) for name, value in variables.items()}
        place = (self._namespaces[machine], NAMES[machine], hosts, self.folder / f"log{machine}", environment)
        self.processes[machine] = process = _context.Process(target=_live_on, args=(*place, function, arguments))
        process.start()
        self.callback(process.join)
        self.callback(self.signal, machine, signal.SIGKILL)

    def start_ranks(self, function, *arguments, machines=None, **variables):
        """One rank on each machine, as `srun` would start them: rank 0 itself hosts the store."""
        for rank in range(self.size) if machines is None else machines:
            own = {"RANK": rank, "LOCAL_RANK": 0, "GROUP_RANK": rank, "WORLD_SIZE": self.size, "LOCAL_WORLD_SIZE": 1}
            main = {"MASTER_ADDR": MAIN, "MASTER_PORT": PORT, "ACCELERATE_USE_CPU": "true"}
            self.start(rank, function, *arguments, **(own | main | variables))

    def signal(self, machine, number):
        """Signals the machine's process and all that it has started."""
        with suppress(psutil.NoSuchProcess):
            if self.processes[machine].is_alive():
                process = psutil.Process(self.processes[machine].pid)
                for each in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.send_signal(number)

    def plug(self, machine, is_in, link="wire"):
        """Pulls or puts back the cable at the switch. Packets are then lost without any error."""
        ip(f"-n {self._switch} link set {link}{machine} {f'master {link}' if is_in else 'nomaster'}")

    def slow_down(self, mbit):
        for namespace in self._namespaces:
            bucket = f"qdisc replace dev wire root tbf rate {mbit}mbit burst 32kb latency 20ms"
            subprocess.run(["tc", "-n", namespace, *bucket.split()], check=True)

    def bytes_sent(self, machine, link):
        command = [
            "ip",
            "netns",
            "exec",
            self._namespaces[machine],
            "cat",
            f"/sys/class/net/{link}/statistics/tx_bytes",
        ]
        return int(subprocess.check_output(command))

    def log(self, machine):
        path = self.folder / f"log{machine}"
        return path.read_text() if path.exists() else ""

    def expect(self, machine, pattern):
        """Waits until the machine has printed `pattern`."""
        deadline = time.monotonic() + DEADLINE
        while True:
            is_over = not self.processes[machine].is_alive() or time.monotonic() > deadline
            if re.search(pattern, log := self.log(machine), re.DOTALL):
                return
            assert not is_over, f"{NAMES[machine]} has not printed /{pattern}/:\n{log}"
            time.sleep(0.05)

    def status(self, machine):
        """Waits for the machine's process to exit."""
        self.processes[machine].join(DEADLINE)
        assert self.processes[machine].exitcode is not None, f"{NAMES[machine]} still runs:\n{self.log(machine)}"
        return self.processes[machine].exitcode

    def assert_healthy(self):
        for machine in self.processes:
            status, log = self.status(machine), self.log(machine)
            assert status == 0 and "TRAINED" in log, log
            assert not re.search(r"\[accelerate\]|differ|Traceback|Exception|TCPStore", log), log
