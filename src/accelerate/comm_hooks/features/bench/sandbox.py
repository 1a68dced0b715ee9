"""
Has the Linux kernel keep a process, and every program that it starts, from changing the user's files.

`bootstrap.py` loads this module without accelerate, and calls `confine` before it runs the user's script. Two features
of the kernel work together, and neither needs any privilege:

1. Landlock denies every write outside a few folders (https://docs.kernel.org/userspace-api/landlock.html).
2. A seccomp filter pauses each system call that would change a file, until `write_guard.py` has looked at the call
   (https://docs.kernel.org/userspace-api/seccomp_filter.html). So `comm-bench` can name a blocked write, even
   if the script would ignore the error. The filter also protects what Landlock cannot: a file's mode, owner, times and
   extended attributes, and the user's files in `/dev/shm`, where data loaders and NCCL must be able to write.
"""

import ctypes
import errno
import os
import platform
import struct
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple


class Call(NamedTuple):
    """
    Describes a system call that can change files, and where its arguments name those files.

    Attributes:
        numbers: The call's number on x86-64 and on AArch64. The second is `None` for old calls that AArch64 lacks.
        verb: What the call does to a file, as a word for error messages.
        paths: One pair of argument indices, counted from 0, for each file that the call changes: (the folder's
            descriptor, the path). If the first is `None`, the path is relative to the working folder. If the second is
            `None`, the call acts on the descriptor itself. For `openat(dirfd, path, flags)` the pair is (0, 1).
        flags: The index of the argument that says whether a file is opened for writing, or `None` if there is none.
    """

    numbers: tuple[int, int | None]
    verb: str
    paths: tuple[tuple[int | None, int | None], ...]
    flags: int | None = None


WRITE, CREATE, DELETE, MOVE, ALTER = "write", "create", "delete", "move or replace", "change the attributes of"
# The common values of `Call.paths`, for calls of the forms `f(path)`, `f(dirfd, path)` and `f(fd)`.
_PATH, _AT, _DESCRIPTOR = ((None, 0),), ((0, 1),), ((0, None),)
_CALLS = {
    "open": Call((2, None), WRITE, _PATH, flags=1),
    "openat": Call((257, 56), WRITE, _AT, flags=2),
    "creat": Call((85, None), WRITE, _PATH),
    "truncate": Call((76, 45), WRITE, _PATH),
    "mkdir": Call((83, None), CREATE, _PATH),
    "mkdirat": Call((258, 34), CREATE, _AT),
    "mknod": Call((133, None), CREATE, _PATH),
    "mknodat": Call((259, 33), CREATE, _AT),
    "symlink": Call((88, None), CREATE, ((None, 1),)),
    "symlinkat": Call((266, 36), CREATE, ((1, 2),)),
    "link": Call((86, None), CREATE, ((None, 1),)),
    "linkat": Call((265, 37), CREATE, ((2, 3),)),
    "unlink": Call((87, None), DELETE, _PATH),
    "unlinkat": Call((263, 35), DELETE, _AT),
    "rmdir": Call((84, None), DELETE, _PATH),
    "rename": Call((82, None), MOVE, ((None, 0), (None, 1))),
    "renameat": Call((264, 38), MOVE, ((0, 1), (2, 3))),
    "renameat2": Call((316, 276), MOVE, ((0, 1), (2, 3))),
    "chmod": Call((90, None), ALTER, _PATH),
    "fchmod": Call((91, 52), ALTER, _DESCRIPTOR),
    "fchmodat": Call((268, 53), ALTER, _AT),
    "fchmodat2": Call((452, 452), ALTER, _AT),
    "chown": Call((92, None), ALTER, _PATH),
    "lchown": Call((94, None), ALTER, _PATH),
    "fchown": Call((93, 55), ALTER, _DESCRIPTOR),
    "fchownat": Call((260, 54), ALTER, _AT),
    "utime": Call((132, None), ALTER, _PATH),
    "utimes": Call((235, None), ALTER, _PATH),
    "futimesat": Call((261, None), ALTER, _AT),
    "utimensat": Call((280, 88), ALTER, _AT),
    "setxattr": Call((188, 5), ALTER, _PATH),
    "lsetxattr": Call((189, 6), ALTER, _PATH),
    "fsetxattr": Call((190, 7), ALTER, _DESCRIPTOR),
    "setxattrat": Call((463, 463), ALTER, _AT),
    "removexattr": Call((197, 14), ALTER, _PATH),
    "lremovexattr": Call((198, 15), ALTER, _PATH),
    "fremovexattr": Call((199, 16), ALTER, _DESCRIPTOR),
    "removexattrat": Call((466, 466), ALTER, _AT),
}
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class _Processor(NamedTuple):
    """
    The constants for a seccomp filter that differ between processor architectures.

    Attributes:
        column: Which of a system call's two numbers in `Call.numbers` applies: 0 on x86-64, and 1 on AArch64.
        audit_arch: The `AUDIT_ARCH_*` value by which the kernel tells a seccomp filter the architecture.
        seccomp: The number of the `seccomp` system call.
    """

    column: int
    audit_arch: int
    seccomp: int


_PROCESSORS = {"x86_64": _Processor(0, 0xC000003E, 317), "aarch64": _Processor(1, 0xC00000B7, 277)}
# The numbers of these system calls are the same on every processor.
_OPENAT2, _CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 437, 444, 445, 446
# Landlock's version 3 came with Linux 6.2. Earlier versions cannot keep a file from being truncated.
_LANDLOCK_VERSION = 3
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
# Bits 4 to 13 are the rights to remove, to make each kind of file, and to move a file to another folder.
_ALL_WRITES = _WRITE_FILE | _TRUNCATE | sum(1 << bit for bit in range(4, 14))
_PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 36, 38


@cache
def watched_calls() -> dict[int, tuple[str, Call]]:
    """
    Returns the system calls that can change files, which `comm-bench`'s seccomp filter pauses for a check.

    The result maps each call's number on this processor to (its name, a `Call` that says which arguments name files).
    """
    column = _PROCESSORS[platform.machine()].column
    return {number: (name, call) for name, call in _CALLS.items() if (number := call.numbers[column]) is not None}


def _call_libc(feature: str, function: str, *arguments: int | bytes | None) -> int:
    """
    Calls the C library's `function` and returns its result. If the result is negative, raises an `OSError` that says
    that `feature`, a kernel feature such as "Landlock", is not available.
    """
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    if (result := getattr(ctypes.CDLL(None, use_errno=True), function)(*words)) < 0:
        raise OSError(f"{feature} is not available ({os.strerror(ctypes.get_errno())})")
    return result


def restrict_writes(folders: Iterable[str]) -> None:
    """
    Has Landlock deny file writes to the calling thread and to all that it starts later. This cannot be undone.

    Any change stays allowed below `folders` and in `/dev/shm`. Existing files in `/dev` and `/proc` stay writable.
    Raises `OSError` if the kernel has no Landlock, or too old a version.
    """
    if (version := _call_libc("Landlock", "syscall", _CREATE_RULESET, None, 0, 1)) < _LANDLOCK_VERSION:
        raise OSError(f"Landlock has version {version}, and version {_LANDLOCK_VERSION} is needed")
    ruleset = _call_libc("Landlock", "syscall", _CREATE_RULESET, struct.pack("=Q", _ALL_WRITES), 8, 0)
    rights = dict.fromkeys(["/dev", "/proc"], _WRITE_FILE | _TRUNCATE) | dict.fromkeys(
        ["/dev/shm", *folders], _ALL_WRITES
    )
    for folder in filter(os.path.isdir, rights):
        descriptor = os.open(folder, os.O_PATH)
        _call_libc("Landlock", "syscall", _ADD_RULE, ruleset, 1, struct.pack("=Qi", rights[folder], descriptor), 0)
        os.close(descriptor)
    _call_libc("Landlock", "prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call_libc("Landlock", "syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _filter_program(processor: _Processor) -> bytes:
    """
    Returns the seccomp filter, as classic BPF code, that pauses the system calls that can change files
    (`watched_calls`) until a supervising process answers, and allows the others.

    `open` and `openat` are paused only if their flags ask for writing. `openat2`, and any call for another
    architecture, fail with ENOSYS. Each instruction is (opcode, instructions to skip if true, to skip if false,
    operand).
    """
    load, if_equal, if_any_bit, return_action = 0x20, 0x15, 0x45, 0x06
    allow, pause = (return_action, 0, 0, 0x7FFF0000), (return_action, 0, 0, 0x7FC00000)
    not_implemented = (return_action, 0, 0, 0x50000 | errno.ENOSYS)
    # `struct seccomp_data` has the call's number at byte 0, the processor at 4, and the arguments from 16 on.
    program = [(load, 0, 0, 4), (if_equal, 1, 0, processor.audit_arch), not_implemented, (load, 0, 0, 0)]
    # A filter cannot read the flags of `openat2`, which lie behind a pointer. So that call fails with ENOSYS, and its
    # callers fall back to `openat`, as they do on an older kernel.
    program += [(if_equal, 0, 1, _OPENAT2), not_implemented]
    for number, (_, call) in watched_calls().items():
        body = [pause]
        if call.flags is not None:
            body = [(load, 0, 0, 16 + 8 * call.flags), (if_any_bit, 0, 1, WRITE_FLAGS), pause, allow]
        program += [(if_equal, 0, len(body), number), *body]
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in [*program, allow])


def confine(folders: Iterable[str]) -> int:
    """
    Keeps the calling thread, and every thread and process that it starts later, from changing the user's files.

    Two features of the Linux kernel work together. Landlock denies every write outside `folders`. A seccomp filter
    also pauses each system call that would change a file, so that the parent process can examine the call, and can
    name the file when it blocks one.

    This cannot be undone. Threads that already run are not confined.

    Args:
        folders: The only folders in which Landlock allows writes.

    Returns:
        The seccomp listener, a file descriptor. The kernel pauses each system call that would change a file, and
            announces the call there. Send the descriptor to a `WriteGuard` in the parent process, which allows or
            blocks each call. Until the guard answers, every call that would change a file blocks, even inside
            `folders`.

    Raises:
        OSError: If this system cannot confine a process. The message says what is missing.
    """
    if platform.system() != "Linux" or platform.machine() not in _PROCESSORS:
        raise OSError(f"this is {platform.system()} on {platform.machine()}")
    restrict_writes(folders)
    # The guard reads a call's paths from the caller's memory, and may do so only for its own descendants. As a
    # subreaper, this process adopts orphaned programs, so they stay descendants of the guard.
    _call_libc("prctl", "prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    processor = _PROCESSORS[platform.machine()]
    program = ctypes.create_string_buffer(instructions := _filter_program(processor))
    description = struct.pack("@HP", len(instructions) // 8, ctypes.addressof(program))
    # The two numbers are `SECCOMP_SET_MODE_FILTER` and `SECCOMP_FILTER_FLAG_NEW_LISTENER`.
    return _call_libc("seccomp's notification", "syscall", processor.seccomp, 1, 8, description)
