"""
Lets the communication report time the collectives that a script calls through accelerate, such as `gather`.

The setting `comm_report` turns on that report, which prints how much of a training step is spent waiting.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import ParamSpec, TypeVar

import torch


_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
# Empty unless the communication report is on. The report adds a function that returns a context manager, which times
# the code that runs inside it.
timers: list[Callable[[], AbstractContextManager]] = []


def timed_collective(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """
    Decorates a function that waits for other ranks, so that the communication report can time its calls.

    That report prints how much of a training step is spent waiting, and the setting `comm_report` turns it on. The
    function runs untimed if the report is off, or while `torch.compile` is tracing it.
    """

    @wraps(function)
    def timed(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not timers or torch.compiler.is_compiling():
            return function(*args, **kwargs)
        with timers[0]():
            return function(*args, **kwargs)

    return timed
