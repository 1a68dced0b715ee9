"""Helpers that format and print the stall watchdog's messages."""

import sys
from collections.abc import Iterable
from contextlib import suppress


def print_message(message: str) -> None:
    """
    Prints `message` to stderr with the prefix "[accelerate]". Any thread may call this function.

    Control characters other than newlines are removed, because parts of the message come from other ranks.
    """
    text = "".join(each for each in message if each.isprintable() or each == "\n")
    with suppress(OSError, ValueError):
        # One write keeps the message whole, as other ranks share the stream. The first newline ends a progress bar.
        sys.stderr.write(f"\n[accelerate] {text}\n")
        sys.stderr.flush()


def format_numbers(noun: str, numbers: Iterable[int]) -> str:
    """Returns text such as "rank 1" or "ranks 1, 2, 3". Numbers after the eighth are only counted."""
    first, *others = sorted(numbers)
    more = f" and {len(others) - 7} more" if len(others) > 7 else ""
    return f"{noun}s {', '.join(map(str, [first, *others[:7]]))}{more}" if others else f"{noun} {first}"
