"""
Lets an optional part of this package (a `Feature`) supply a subclass of `CodecTables` (encoding and decoding) or
`Scaler` (scaling for float16) that does the same work in fused kernels.
"""

from functools import cache
from typing import TypeVar

from ..config.table import FEATURES


_Class = TypeVar("_Class", bound=type)


@cache
def _fused_subclasses() -> list[type]:
    """
    Returns the classes with fused kernels that the optional parts of this package (`FEATURES`) offer, as faster
    subclasses of its encoding and scaling classes. The result is cached.
    """
    return [each for feature in FEATURES if feature.fused_classes for each in feature.fused_classes()]


def fastest_subclass(core_class: _Class) -> _Class:
    """
    Returns the subclass of `core_class` with fused kernels, if one of the optional parts of this package (`FEATURES`)
    declares one, and otherwise `core_class`.
    """
    return next((each for each in _fused_subclasses() if issubclass(each, core_class)), core_class)  # type: ignore[return-value]
