"""Lets the communication report time the collectives that a script calls through accelerate."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import ParamSpec, TypeVar

import torch


_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
# Empty unless a report has been asked for. Then it holds a function that returns a context in which to time a call.
timers: list[Callable[[], AbstractContextManager]] = []


def timed_collective(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Marks a function of accelerate that waits for other ranks."""

    @wraps(function)
    def timed(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not timers or torch.compiler.is_compiling():
            return function(*args, **kwargs)
        with timers[0]():
            return function(*args, **kwargs)

    return timed
