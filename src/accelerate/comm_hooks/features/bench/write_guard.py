"""Judges each system call by which a confined script would change a file. `sandbox.py` explains the confinement."""

import errno
import fcntl
import os
import re
import select
import socket
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from .sandbox import ALTER, CREATE, DELETE, MOVE, WRITE, Call, watched_calls


# From `linux/seccomp.h`: `struct seccomp_notif`, `struct seccomp_notif_resp`, and the requests that move them.
_NOTIFICATION, _RESPONSE = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")
_RECEIVE, _SEND, _IS_STILL_WAITING = 0xC0502100, 0xC0182101, 0x40082102
_CONTINUE = 1
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _LONGEST_PATH, _MOST_LINKS = -100, 0x100, 4096, 40
# The argument in which a call may have the flag that makes it act on a link, and not on the link's target.
_LINK_FLAGS = {"fchmodat2": 3, "fchownat": 4, "utimensat": 3, "setxattrat": 2, "removexattrat": 2}
_ON_LINKS = ("lchown", "lsetxattr", "lremovexattr")
_SHARED_MEMORY = Path("/dev/shm")


def _real_path(thread: int, name: str, follows: bool) -> Path:
    """
    Resolves the links in an absolute path as `thread` would. `realpath` would take `/proc/self` for this process.
    """
    path, parts, links = "/", name.split("/"), 0
    while parts:
        path = os.path.normpath(os.path.join(path, parts.pop(0)))
        if path in ("/proc/self", "/proc/thread-self"):
            path = f"/proc/{thread}"
        elif (parts or follows) and links < _MOST_LINKS and os.path.islink(path):
            target = os.path.join(os.path.dirname(path), os.readlink(path))
            path, parts, links = "/", target.split("/") + parts, links + 1
    return Path(path)


def _paths_of(thread: int, name: str, call: Call, arguments: Sequence[int]) -> Iterator[Path]:
    """The files that a paused call of `thread` would change."""
    is_on_link = name in _ON_LINKS or (name in _LINK_FLAGS and arguments[_LINK_FLAGS[name]] & _AT_SYMLINK_NOFOLLOW)
    for folder, path in call.paths:
        text = ""
        if path is not None and arguments[path]:
            with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
                text = os.fsdecode(os.pread(memory.fileno(), _LONGEST_PATH, arguments[path]).partition(b"\0")[0])
        # A descriptor is a signed number in the lower 32 bits.
        descriptor = _AT_FDCWD if folder is None else (arguments[folder] + 2**31) % 2**32 - 2**31
        start = f"/proc/{thread}/cwd" if descriptor == _AT_FDCWD else f"/proc/{thread}/fd/{descriptor}"
        yield _real_path(thread, os.path.join(start, text), follows=call.verb in (WRITE, ALTER) and not is_on_link)


def _changes_nothing(call: Call, arguments: Sequence[int], path: Path) -> bool:
    """Whether the call fails anyway, as in `mkdir -p` of a folder that exists or `rm -f` of a file that does not."""
    if os.path.lexists(path):
        return call.verb == CREATE
    return call.verb in (DELETE, ALTER) or (call.flags is not None and not arguments[call.flags] & os.O_CREAT)


def _is_optional(path: Path) -> bool:
    """
    Whether programs carry on when they cannot write `path`. So it is with Python's bytecode, the lock that `git
    status` takes, and the caches and settings that drivers and libraries keep in hidden folders of the home folder.
    """
    if "__pycache__" in path.parts or path.parts[-2:] == (".git", "index.lock"):
        return True
    hidden = re.escape(os.path.realpath(Path.home())) + r"/\."
    return bool(re.match(hidden, str(path))) and not os.path.lexists(path)


class WriteGuard:
    """
    Answers the paused calls of one confined script and of the programs that it starts, on a thread, until they end.

    A call that is allowed goes on, and Landlock still checks it. Any other stays paused until the script is killed, so
    the script cannot act on the failure. Only an optional write, such as that of a cache, fails and lets the script go
    on.

    Args:
        connection: The socket on which the script will send the descriptor that `confine` has returned.
        folders: Those in which the script may write.

    Attributes:
        denial: Once a call has been stopped, the program and what it tried to do.
        last_optional: The same for the latest optional write, in case that the script fails because of it.
    """

    def __init__(self, connection: socket.socket, folders: Sequence[Path]) -> None:
        self._folders = folders
        self._users_shared_memory = set(_SHARED_MEMORY.glob("*"))
        self.denial: str | None = None
        self.last_optional: str | None = None
        threading.Thread(target=self._serve, args=[connection.dup()], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection:
            listeners = socket.recv_fds(connection, 1, 1)[1]
        # There is none if the script could not be confined. Once a listener is closed, every paused call fails.
        for descriptor in listeners:
            with open(descriptor, "rb", buffering=0) as listener:
                (poller := select.poll()).register(listener, select.POLLIN)
                while poller.poll()[0][1] & select.POLLIN:
                    # A signal may have ended the call meanwhile, and the kernel then knows it no more.
                    with suppress(FileNotFoundError):
                        self._answer(descriptor)

    def _answer(self, listener: int) -> None:
        notification = fcntl.ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size))
        ticket, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
        name, call = watched_calls()[number]
        program, attempt, is_optional = "a program", None, False
        try:
            program = f"`{Path(f'/proc/{thread}/comm').read_text(errors='replace').strip()}`"
            paths = _paths_of(thread, name, call, arguments)
            denied = [
                each for each in paths if not (self._is_allowed(each) or _changes_nothing(call, arguments, each))
            ]
            if denied:
                attempt = f"{program} tried to {call.verb} {denied[0]}"
                is_optional = call.verb != MOVE and _is_optional(denied[0])
        except OSError as error:
            attempt = f"{program} tried to {call.verb} a file whose name cannot be read ({error})"
        fcntl.ioctl(listener, _IS_STILL_WAITING, struct.pack("=Q", ticket))
        if attempt is None:
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(ticket, 0, 0, _CONTINUE))
        elif is_optional:
            self.last_optional = attempt
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(ticket, 0, -errno.EACCES, 0))
        else:
            self.denial = self.denial or attempt

    def _is_allowed(self, path: Path) -> bool:
        if any(path.is_relative_to(folder) for folder in (*self._folders, Path("/proc"))):
            return True
        if path.is_relative_to(_SHARED_MEMORY):
            return path != _SHARED_MEMORY and Path(*path.parts[:4]) not in self._users_shared_memory
        return path.is_relative_to("/dev") and (path.is_char_device() or not os.path.lexists(path))
