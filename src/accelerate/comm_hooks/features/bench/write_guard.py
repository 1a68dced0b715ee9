"""
Allows or blocks each system call by which a script that `comm-bench` times would change a file.

This code runs in the script's parent process, which the kernel does not restrict. `sandbox.py` explains how the kernel
pauses the script's calls.
"""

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
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _LONGEST_PATH, _MAX_SYMLINKS = -100, 0x100, 4096, 40
# For each of these calls, the index of the argument that may hold `AT_SYMLINK_NOFOLLOW`. That flag makes the call act
# on a symbolic link itself, and not on the link's target.
_NOFOLLOW_FLAG_ARGUMENT = {"fchmodat2": 3, "fchownat": 4, "utimensat": 3, "setxattrat": 2, "removexattrat": 2}
_CALLS_THAT_NEVER_FOLLOW_LINKS = ("lchown", "lsetxattr", "lremovexattr")
_SHARED_MEMORY = Path("/dev/shm")


def _real_path(thread: int, name: str, follow_symlinks: bool) -> Path:
    """
    Resolves the symbolic links in the absolute path `name`, as the thread with the id `thread` in another process (the
    script that `comm-bench` times) would.

    `os.path.realpath` will not do, because it would resolve `/proc/self` to this process. A link in the last
    component is followed only if `follow_symlinks` is true.
    """
    path, parts, links = "/", name.split("/"), 0
    while parts:
        path = os.path.normpath(os.path.join(path, parts.pop(0)))
        if path in ("/proc/self", "/proc/thread-self"):
            path = f"/proc/{thread}"
        elif (parts or follow_symlinks) and links < _MAX_SYMLINKS and os.path.islink(path):
            target = os.path.join(os.path.dirname(path), os.readlink(path))
            path, parts, links = "/", target.split("/") + parts, links + 1
    return Path(path)


def _paths_of(thread: int, name: str, call: Call, arguments: Sequence[int]) -> Iterator[Path]:
    """
    Yields the absolute path of each file that a system call, which seccomp has paused in another process, would
    change.

    `thread` is the id of the calling thread, `name` is the call's name, `arguments` are its raw arguments, and `call`
    says which of them name files. A path argument is a pointer, so the path is read from that thread's memory.
    """
    is_on_link = name in _CALLS_THAT_NEVER_FOLLOW_LINKS or (
        name in _NOFOLLOW_FLAG_ARGUMENT and arguments[_NOFOLLOW_FLAG_ARGUMENT[name]] & _AT_SYMLINK_NOFOLLOW
    )
    for folder, path in call.paths:
        text = ""
        if path is not None and arguments[path]:
            with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
                text = os.fsdecode(os.pread(memory.fileno(), _LONGEST_PATH, arguments[path]).partition(b"\0")[0])
        # A descriptor is a signed number in the lower 32 bits.
        descriptor = _AT_FDCWD if folder is None else (arguments[folder] + 2**31) % 2**32 - 2**31
        start = f"/proc/{thread}/cwd" if descriptor == _AT_FDCWD else f"/proc/{thread}/fd/{descriptor}"
        yield _real_path(
            thread, os.path.join(start, text), follow_symlinks=call.verb in (WRITE, ALTER) and not is_on_link
        )


def _changes_nothing(call: Call, arguments: Sequence[int], path: Path) -> bool:
    """
    Returns whether a system call of the kind `call`, with the raw `arguments`, would fail on `path` even if nothing
    blocked it. Such a call changes no file, so it is safe to let through.

    Examples are `mkdir -p` of a folder that exists, and `rm -f` of a file that does not exist.
    """
    if os.path.lexists(path):
        return call.verb == CREATE
    return call.verb in (DELETE, ALTER) or (call.flags is not None and not arguments[call.flags] & os.O_CREAT)


def _is_optional(path: Path) -> bool:
    """
    Returns whether `path` is a kind of file that programs do without when they cannot write it.

    Those are Python's bytecode, the lock that `git status` takes, and new files under a hidden entry of the home
    folder, such as `~/.cache`, where drivers and libraries keep caches and settings.
    """
    if "__pycache__" in path.parts or path.parts[-2:] == (".git", "index.lock"):
        return True
    hidden = re.escape(os.path.realpath(Path.home())) + r"/\."
    return bool(re.match(hidden, str(path))) and not os.path.lexists(path)


class WriteGuard:
    """
    Keeps a script that `comm-bench` times from changing the user's files, by allowing or blocking each file-changing
    system call of the script and of the programs that the script starts. The script must have called
    `sandbox.confine`.

    Creating the guard starts a background thread, which runs until those programs have ended. The kernel pauses each
    such call, and the guard does one of three things:

    - A call that stays within the writable folders, or that would change nothing, continues. Landlock still checks it.
    - A write that programs can do without, such as that of a cache, fails with EACCES, and the script goes on.
    - Any other call stays paused until the script is killed, so the script cannot react to a failure. The guard sets
      `denial`, and the guard's owner must then kill the script.

    Args:
        connection: The socket on which the script's process will send the seccomp listener, the file descriptor that
            `confine` has returned.
        folders: The folders in which the script may write.

    Attributes:
        denial: Describes the first blocked call, as in "`rm` tried to delete /data/x". It is `None` until then.
        last_optional: Describes the latest write that was failed with EACCES, in case the script crashes because of
            it.
    """

    def __init__(self, connection: socket.socket, folders: Sequence[Path]) -> None:
        self._folders = folders
        # What lies in `/dev/shm` before the script starts is the user's. The script may change only newer entries.
        self._users_shared_memory = set(_SHARED_MEMORY.glob("*"))
        self.denial: str | None = None
        self.last_optional: str | None = None
        threading.Thread(target=self._serve, args=[connection.dup()], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        """
        Receives the seccomp listener (a file descriptor) from the script's process over `connection`. Then allows or
        blocks each file-changing system call that the kernel pauses, until the script and its child programs have
        ended.

        This runs on a background thread. It returns at once if the script is not confined, and so sends no descriptor.
        """
        with connection:
            listeners = socket.recv_fds(connection, 1, 1)[1]
        # The list is empty if the script is not confined. Once the listener is closed, every paused call fails.
        for descriptor in listeners:
            with open(descriptor, "rb", buffering=0) as listener:
                (poller := select.poll()).register(listener, select.POLLIN)
                while poller.poll()[0][1] & select.POLLIN:
                    # A signal may have interrupted the paused call meanwhile. The kernel then answers with ENOENT.
                    with suppress(FileNotFoundError):
                        self._answer(descriptor)

    def _answer(self, listener: int) -> None:
        """
        Reads one system call that seccomp has paused from the file descriptor `listener`, and decides on the call.

        A call that changes only permitted paths, or nothing, continues. A write that programs can do without, such as
        that of a cache, fails with EACCES. Any other call stays paused, and the first such call is described in
        `self.denial`, which tells `comm-bench` to kill the script.
        """
        notification = fcntl.ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size))
        notification_id, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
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
        # This raises if the call is gone, in which case what was read from `/proc` may belong to something else.
        fcntl.ioctl(listener, _IS_STILL_WAITING, struct.pack("=Q", notification_id))
        if attempt is None:
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(notification_id, 0, 0, _CONTINUE))
        elif is_optional:
            self.last_optional = attempt
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(notification_id, 0, -errno.EACCES, 0))
        else:
            self.denial = self.denial or attempt

    def _is_allowed(self, path: Path) -> bool:
        """
        Returns whether the script that `comm-bench` times may change `path`.

        It may in the folders that were given to the constructor, in `/proc`, and in entries of `/dev/shm` that did not
        exist when this object was created. Elsewhere in `/dev`, character devices and paths that do not exist are let
        through.
        """
        if any(path.is_relative_to(folder) for folder in (*self._folders, Path("/proc"))):
            return True
        if path.is_relative_to(_SHARED_MEMORY):
            return path != _SHARED_MEMORY and Path(*path.parts[:4]) not in self._users_shared_memory
        return path.is_relative_to("/dev") and (path.is_char_device() or not os.path.lexists(path))
