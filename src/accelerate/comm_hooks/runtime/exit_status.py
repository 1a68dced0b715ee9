"""
Tells an exit handler whether an exception is ending the process.

In an ordinary script, an exit handler cannot see the status that was passed to `sys.exit`, so `sys.exit(1)` counts as
a success here. In a process that `multiprocessing` has started, the handler does see the status, and `sys.exit(1)`
counts as a failure.
"""

import sys


def last_error() -> BaseException | None:
    """Returns the last exception that the interpreter has printed as uncaught, or `None`."""
    return getattr(sys, "last_value", None)


def is_failing(earlier: BaseException | None) -> bool:
    """
    Returns whether an uncaught exception is ending the process. Call this function from an exit handler.

    Args:
        earlier: The last uncaught exception (`sys.last_value`), or `None`, at the time when the handler was
            registered. That exception is ignored, because the process has survived it, as a notebook does.
    """
    # Under `multiprocessing`, exit handlers run while the exception is being handled.
    error = sys.exc_info()[1] or last_error()
    return error not in (None, earlier) and not (isinstance(error, SystemExit) and not error.code)
