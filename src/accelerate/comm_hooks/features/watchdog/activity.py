"""
Finds out, from another thread, where the training thread is and whether it is blocked in a collective.

This module reads the call stacks of the process, and nothing else will do. Only the stack shows the script's current
line. A script may also wait in any of torch's collectives, and no hook sees those calls. Reading the stack from
another thread adds no code to the training thread.
"""

import gc
import linecache
import sys
import sysconfig
import traceback
from types import FrameType
from typing import NamedTuple

from ...runtime.recorder_internals import has_unfinished_collective


_COMMUNICATION_MODULES = ("torch.distributed.", "accelerate.comm_hooks.")
# The further modules wait inside C++ calls, where no `.wait(` is visible. DDP does so at the end of backward and in
# its forward pass, and so do functional collectives.
_WAITING_MODULES = (*_COMMUNICATION_MODULES, "torch.autograd", "torch.nn.parallel.", "torch._ops", "torch.futures")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Activity(NamedTuple):
    """
    A snapshot of what the training thread is doing, from which the stall watchdog tells whether a rank is stuck.

    Args:
        place: The file and line that the user's script has reached, as text for a message.
        instruction: The id of the innermost frame's code object, and the frame's bytecode offset. The pair stays the
            same while the training thread is inside one call.
        communicates: Whether any thread of the process is waiting for a collective or another transfer between ranks.
        is_blocked: Whether the training thread itself cannot continue until a transfer has finished.
    """

    place: str = ""
    instruction: tuple[int, int] | None = None
    communicates: bool = False
    is_blocked: bool = False


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _calls_wait(frame: FrameType) -> bool:
    """Returns whether the source line that `frame` is executing contains a call of `.wait(...)`."""
    return ".wait(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)


def _waits_for_transfer(frame: FrameType) -> bool:
    """Returns whether `frame` is in `torch.distributed` or `accelerate.comm_hooks`, on a line with `.wait(`."""
    return _module(frame).startswith(_COMMUNICATION_MODULES) and _calls_wait(frame)


def _waits_in_native_code(innermost: FrameType) -> bool:
    """
    Returns whether a thread whose innermost frame is `innermost` waits for other ranks in a way that torch's record of
    collectives does not show.

    `new_group` and `monitored_barrier` wait inside C++ calls. So does a script that calls `.wait()` on the result of
    `irecv`. Python's own ways to wait, such as `Event.wait` and `Popen.wait`, have frames of their own.
    """
    return _module(innermost) == "torch.distributed.distributed_c10d" or (
        _is_script(innermost) and _calls_wait(innermost)
    )


def _is_script(frame: FrameType) -> bool:
    """
    Returns whether `frame` runs the user's code: `__main__`, or a file outside Python's and any installed library.
    """
    path = frame.f_code.co_filename
    is_installed = path.startswith((_STANDARD_LIBRARY, "<")) or "site-packages" in path or "dist-packages" in path
    return _module(frame) == "__main__" or not (is_installed or _module(frame).startswith(("accelerate.", "torch.")))


def _place(innermost: FrameType) -> str:
    """
    Returns text such as "train.py, line 7, inside torch.futures.wait" for the call stack that ends in `innermost`.

    The file and line are those of the deepest frame of the user's own code, or of `innermost` if there is none. The
    part from "inside" on names the function of `innermost`, and is left out if that is the same frame.
    """
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    script = next(filter(_is_script, frames), innermost)
    inside = "" if script is innermost else f", inside {_module(innermost)}.{innermost.f_code.co_name}"
    return f"{script.f_code.co_filename}, line {script.f_lineno}{inside}"


def _innermost_frames() -> dict[int, FrameType]:
    """Returns the frame that each thread is executing, by thread id."""
    if sys.version_info >= (3, 11, 9) or not gc.isenabled():
        return sys._current_frames()
    # In earlier releases of Python, a garbage collection inside this call can deadlock (CPython's issue 106883).
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def activity_of(thread: int, on_cpu: bool, thorough: bool) -> Activity:
    """
    Returns where a thread is in the user's script, and whether the thread is blocked in a collective.

    The stall watchdog calls this function from a background thread. The `Activity` has its default values if the
    thread does not exist.

    Args:
        thread: The `ident` of the training thread.
        on_cpu: Whether the model is on the CPU. With a GPU, the host does not block in the collective itself but in
            any later read from the device, so the thread can be blocked on any line.
        thorough: Whether to read torch's whole record of recent collectives, which is slow. The quick check can take a
            finished collective for an unfinished one.
    """
    frames = _innermost_frames()
    # This function's frame would form a reference cycle with `frames`, and keep the other threads' tensors alive.
    frames = {key: each for key, each in frames.items() if each.f_globals is not globals()}
    frame = innermost = frames.get(thread)
    while frame is not None and _module(frame) == "threading":
        frame = frame.f_back
    if frame is None or innermost is None:
        return Activity()
    communicates = _waits_in_native_code(innermost) or any(map(_waits_for_transfer, [frame, *frames.values()]))
    # A script that has started a collective with `async_op=True` may be busy with something else.
    may_wait = not on_cpu or _module(frame).startswith(_WAITING_MODULES) or _calls_wait(frame)
    is_blocked = may_wait and (communicates or has_unfinished_collective(thorough))
    return Activity(_place(frame), (id(frame.f_code), frame.f_lasti), communicates or is_blocked, is_blocked)
