"""
Parses single values of settings: booleans, bounded numbers, named choices, and patterns for parameter names. A value
may come as text, as from a flag, or as a Python object.

Each parser raises a `ValueError` that says which values it accepts.
"""

import difflib
import math
import numbers
import re
from collections.abc import Callable, Iterable
from typing import Any


_TRUE = ("true", "yes", "y", "on", "1")
_FALSE = ("false", "no", "n", "off", "0")


def show(value: Any) -> str:
    """Returns `repr(value)`, cut to 80 characters, for use in an error message."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def fold(name: str) -> str:
    """Returns `name` in lower case without spaces, `_` and `-`, so that "PowerSGD" and "power_sgd" compare equal."""
    return re.sub(r"[\s_-]", "", name).lower()


def choose(value: Any, choices: Iterable[str], what: str, note: str = "") -> str:
    """
    Returns the entry of `choices` that `value` names, ignoring letter case, spaces, `_` and `-`.

    If there is no such entry, raises a `ValueError` that lists the choices and suggests the nearest one.

    Args:
        what: What is being chosen, for the error's opening "Unknown {what}".
        note: Text that the error adds after the list of choices.
    """
    by_folded = {fold(choice): choice for choice in choices}
    folded = fold(str(value)[:200])
    if folded in by_folded:
        return by_folded[folded]
    # A fragment such as "rank" is far from its option by edit distance.
    nearest = difflib.get_close_matches(folded, by_folded, n=1, cutoff=0.6)
    nearest = nearest or [choice for choice in by_folded if folded and folded in choice]
    nearest = nearest or difflib.get_close_matches(folded, by_folded, n=1, cutoff=0.3)
    hint = f" Did you mean `{by_folded[nearest[0]]}`?" if nearest else ""
    raise ValueError(f"Unknown {what} {show(value)}.{hint} Choose from: {', '.join(by_folded.values())}{note}.")


def is_blank(value: Any) -> bool:
    """Returns whether `value` is `None`, or a string that is empty or only whitespace."""
    return value is None or (isinstance(value, str) and not value.strip())


def is_off(value: Any) -> bool:
    """
    Returns whether `value` turns a setting off: `False`, or "no", "off", "none" or "false" in any letter case.

    `False` counts because YAML reads a bare `no` or `off` as `False`. `None` and 0 do not count.
    """
    return value is False or (isinstance(value, str) and fold(value) in ("no", "off", "none", "false"))


def is_boolean(value: Any) -> bool:
    """Returns whether `value` spells true or false, as "yes", "off", `1` and `True` do."""
    return fold(str(value)) in _TRUE + _FALSE


def boolean(value: Any) -> bool:
    """Converts a value such as "yes", "off" or `1` to a `bool`, or raises `ValueError`."""
    if not is_boolean(value):
        raise ValueError(f"expected true or false, got {show(value)}")
    return fold(str(value)) in _TRUE


def number(minimum: float, maximum: float = math.inf, whole: bool = False) -> Callable[[Any], Any]:
    """
    Returns a parser for finite numbers from `minimum` to `maximum`, both included. `whole` allows only integers.

    The parser takes a number or a string, and raises `ValueError` for a boolean or any other value that does not fit.
    It returns an `int` for a whole value, and else a `float`.
    """

    def parse(value: Any) -> float:
        parsed = math.nan
        if isinstance(value, (str, numbers.Real)) and not isinstance(value, bool):
            try:
                parsed = float(value)
            except (ValueError, OverflowError):
                pass
        if not (math.isfinite(parsed) and minimum <= parsed <= maximum) or (whole and not parsed.is_integer()):
            limits = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
            raise ValueError(f"expected a {'whole ' if whole else ''}number {limits}, got {show(value)}")
        return int(parsed) if parsed.is_integer() else parsed

    return parse


def patterns(value: Any) -> list[str]:
    """
    Parses patterns of parameter names, and returns them as a sorted list without repeats.

    `value` is a list, tuple or set of strings, or one string such as `"bias,*.norm.*"`. In a string, the patterns are
    separated by commas, semicolons, `|` or spaces, and may be quoted and enclosed in square brackets.
    """
    if isinstance(value, str):
        text = value.strip()
        if text.startswith("[") and text.endswith("]"):
            text = text[1:-1]
        value = [pattern.strip("'\"") for pattern in re.split(r"[,;|\s]+", text)]
    if not isinstance(value, (list, tuple, set)) or not all(isinstance(pattern, str) for pattern in value):
        raise ValueError(f"expected a pattern of parameter names or a list of them, got {show(value)}")
    return sorted({pattern.strip() for pattern in value} - {""})


def named(name: str, parse: Callable[[Any], Any], value: Any) -> Any:
    """Returns `parse(value)`. If that raises `ValueError`, raises one whose message also names the setting `name`."""
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"Invalid `{name}`: {error}") from None
