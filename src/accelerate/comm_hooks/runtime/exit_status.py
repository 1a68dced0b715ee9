"""
Tells an exit handler whether the process is failing.

Python shows such a handler an uncaught exception, but never the code of a `SystemExit`. So `sys.exit` is wrapped to
note it. A bare `raise SystemExit(1)` goes unnoticed.
"""

import sys
import threading
from functools import cache, wraps


class _FailingExit(SystemExit):
    """Notes when the interpreter itself reads the code, which it does not if the script catches the exception."""

    is_uncaught = False

    def __getattribute__(self, name: str) -> object:
        if name == "code" and sys._getframe().f_back is None:
            _FailingExit.is_uncaught = True
        return super().__getattribute__(name)


@cache
def watch_sys_exit() -> None:
    """In a launched process `import accelerate` calls this, as `sys.exit(main())` looks the function up first."""
    original = sys.exit

    @wraps(original)
    def exit(status: object = None, /) -> None:
        try:
            original(status)  # type: ignore[arg-type]
        except SystemExit as error:
            if error.code in (None, 0) or threading.current_thread() is not threading.main_thread():
                raise
            raise _FailingExit(*error.args) from None

    sys.exit = exit  # type: ignore[assignment]


def last_error() -> BaseException | None:
    """The last exception that the interpreter printed as uncaught."""
    return getattr(sys, "last_value", None)


def is_failing(earlier: BaseException | None) -> bool:
    """Whether an error or a status ends the process. `earlier` is a `last_error` that a notebook survived."""
    # Under `multiprocessing`, exit handlers run while the exception is being handled.
    error = sys.exc_info()[1] or last_error()
    is_error = error not in (None, earlier) and not (isinstance(error, SystemExit) and not error.code)
    return is_error or _FailingExit.is_uncaught
