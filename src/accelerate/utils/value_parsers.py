"""Reads single values in the forms that people type them. Each parser raises a `ValueError` that says what fits."""

import difflib
import math
import numbers
import re
from collections.abc import Callable, Iterable
from typing import Any


_TRUE = ("true", "yes", "y", "on", "1")
_FALSE = ("false", "no", "n", "off", "0")


def show(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def fold(name: str) -> str:
    """Makes "PowerSGD", " power-sgd" and "POWER_SGD" equal."""
    return re.sub(r"[\s_-]", "", name).lower()


def choose(value: Any, choices: Iterable[str], what: str, note: str = "") -> str:
    """The choice that `value` spells."""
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
    return value is None or (isinstance(value, str) and not value.strip())


def is_off(value: Any) -> bool:
    """YAML reads a bare `no` or `off` as `False`."""
    return value is False or (isinstance(value, str) and fold(value) in ("no", "off", "none", "false"))


def is_boolean(value: Any) -> bool:
    return fold(str(value)) in _TRUE + _FALSE


def boolean(value: Any) -> bool:
    if not is_boolean(value):
        raise ValueError(f"expected true or false, got {show(value)}")
    return fold(str(value)) in _TRUE


def number(minimum: float, maximum: float = math.inf, whole: bool = False) -> Callable[[Any], Any]:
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
    if isinstance(value, str):
        text = value.strip()
        if text.startswith("[") and text.endswith("]"):
            text = text[1:-1]
        value = [pattern.strip("'\"") for pattern in re.split(r"[,;|\s]+", text)]
    if not isinstance(value, (list, tuple, set)) or not all(isinstance(pattern, str) for pattern in value):
        raise ValueError(f"expected a pattern of parameter names or a list of them, got {show(value)}")
    return sorted({pattern.strip() for pattern in value} - {""})


def named(name: str, parse: Callable[[Any], Any], value: Any) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise ValueError(f"Invalid `{name}`: {error}") from None
