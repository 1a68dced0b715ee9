"""
Tells, from another thread, where the training thread is and whether it is blocked in a collective.

It reads the call stacks, because nothing else knows the script's line, and because a script may wait in any of torch's
collectives, which no hook sees. It also costs the training thread nothing.
"""

import gc
import linecache
import sys
import sysconfig
import traceback
from types import FrameType
from typing import NamedTuple

from ...runtime.recorder_internals import has_unfinished_collective


_COMMUNICATES = ("torch.distributed.", "accelerate.comm_hooks.")
# These also wait inside C++ calls: DDP at the end of backward and in its forward pass, and functional collectives.
_MAY_WAIT = (*_COMMUNICATES, "torch.autograd", "torch.nn.parallel.", "torch._ops", "torch.futures")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Activity(NamedTuple):
    """
    Args:
        place: The script's file and line, for people to read.
        instruction: Stays the same for as long as the training thread is inside one call.
        communicates: Whether any thread is waiting for a transfer.
        is_blocked: Whether the training thread itself can go no further until a transfer has finished.
    """

    place: str = ""
    instruction: tuple[int, int] | None = None
    communicates: bool = False
    is_blocked: bool = False


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _calls_wait(frame: FrameType) -> bool:
    return ".wait(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)


def _waits_for_transfer(frame: FrameType) -> bool:
    return _module(frame).startswith(_COMMUNICATES) and _calls_wait(frame)


def _is_script(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    is_installed = path.startswith((_STANDARD_LIBRARY, "<")) or "site-packages" in path or "dist-packages" in path
    return _module(frame) == "__main__" or not (is_installed or _module(frame).startswith(("accelerate.", "torch.")))


def _place(innermost: FrameType) -> str:
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    script = next(filter(_is_script, frames), innermost)
    inside = "" if script is innermost else f", inside {_module(innermost)}.{innermost.f_code.co_name}"
    return f"{script.f_code.co_filename}, line {script.f_lineno}{inside}"


def _innermost_frames() -> dict[int, FrameType]:
    if sys.version_info >= (3, 11, 9) or not gc.isenabled():
        return sys._current_frames()
    # In earlier releases, a garbage collection inside this call can deadlock (CPython's issue 106883).
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def activity_of(thread: int, on_cpu: bool, is_sure: bool) -> Activity:
    """
    Args:
        thread: The identity of the training thread.
        on_cpu: Whether the model is. On a GPU the host does not block in the collective, but in any later read.
        is_sure: Whether to spend time on ruling out a collective that only seems to be unfinished.
    """
    frames = _innermost_frames()
    # Our own frame would make a cycle with `frames`, which would keep the other threads' tensors alive.
    frames = {key: each for key, each in frames.items() if each.f_globals is not globals()}
    frame = frames.get(thread)
    while frame is not None and _module(frame) == "threading":
        frame = frame.f_back
    if frame is None:
        return Activity()
    communicates = any(map(_waits_for_transfer, [frame, *frames.values()]))
    # A script that has started a collective with `async_op=True` may be busy with something else.
    may_wait = not on_cpu or _module(frame).startswith(_MAY_WAIT) or _calls_wait(frame)
    is_blocked = may_wait and (communicates or has_unfinished_collective(is_sure))
    return Activity(_place(frame), (id(frame.f_code), frame.f_lasti), communicates or is_blocked, is_blocked)
