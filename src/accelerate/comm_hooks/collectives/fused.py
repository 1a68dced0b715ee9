"""Lets a feature replace a class of the core with a subclass that launches fused kernels."""

from functools import cache
from typing import TypeVar

from ..config.table import FEATURES


_Class = TypeVar("_Class", bound=type)


@cache
def _fused_subclasses() -> list[type]:
    return [each for feature in FEATURES if feature.fused_classes for each in feature.fused_classes()]


def fastest(core_class: _Class) -> _Class:
    """Returns the subclass of `core_class` that a feature provides, or else `core_class` itself."""
    return next((each for each in _fused_subclasses() if issubclass(each, core_class)), core_class)  # type: ignore[return-value]
