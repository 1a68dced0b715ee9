"""Lets a feature replace `CodecTables` or `Scaler` with a subclass that does the same work in fused kernels."""

from functools import cache
from typing import TypeVar

from ..config.table import FEATURES


_Class = TypeVar("_Class", bound=type)


@cache
def _fused_subclasses() -> list[type]:
    """Returns the subclasses that the features declare in `Feature.fused_classes`."""
    return [each for feature in FEATURES if feature.fused_classes for each in feature.fused_classes()]


def fastest_subclass(core_class: _Class) -> _Class:
    """
    Returns the subclass of `core_class` with fused kernels, if a feature provides one, and otherwise `core_class`.
    """
    return next((each for each in _fused_subclasses() if issubclass(each, core_class)), core_class)  # type: ignore[return-value]
