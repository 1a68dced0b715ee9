"""How the watchdog words and prints its messages."""

import sys
from collections.abc import Iterable
from contextlib import suppress


def tell(message: str) -> None:
    """Prints to stderr, from any thread. Peers supply parts of `message`, so control characters are left out."""
    text = "".join(each for each in message if each.isprintable() or each == "\n")
    with suppress(OSError, ValueError):
        # In one write, as other ranks share the stream. A progress bar may have left its line open.
        sys.stderr.write(f"\n[accelerate] {text}\n")
        sys.stderr.flush()


def listed(noun: str, numbers: Iterable[int]) -> str:
    """As in "rank 1" or "ranks 1, 2, 3". A long list is cut short."""
    first, *others = sorted(numbers)
    more = f" and {len(others) - 7} more" if len(others) > 7 else ""
    return f"{noun}s {', '.join(map(str, [first, *others[:7]]))}{more}" if others else f"{noun} {first}"
