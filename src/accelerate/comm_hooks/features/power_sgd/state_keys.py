"""What PowerSGD keeps in a checkpoint, and the checks that each value must pass before it is loaded."""

import math

from torch import Tensor

from ....utils.value_parsers import show
from ...config.schema import StateKey


def _steps_fault(value: object) -> str | None:
    return None if type(value) is int and value >= 0 else f"is {show(value)}"


def _tensor_fault(value: object) -> str | None:
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return "is no floating-point tensor"
    return "is not finite" if value.is_sparse or not value.isfinite().all() else None


def _shape_fault(tensor: Tensor, fits: bool) -> str | None:
    return None if fits else f"has the wrong shape, {tuple(tensor.shape)}"


def _residual_fault(residual: Tensor, parameter: Tensor) -> str | None:
    return _tensor_fault(residual) or _shape_fault(residual, residual.shape == parameter.shape)


def _factor_fault(factor: Tensor, parameter: Tensor) -> str | None:
    # The parameter's memory layout decides which dimension gives the rows, and may have changed.
    columns = {parameter.numel() // max(rows, 1) for rows in parameter.shape or [1]}
    return _tensor_fault(factor) or _shape_fault(
        factor, factor.dim() == 2 and len(factor) > 0 and factor.shape[1] in columns
    )


def _unit_fault(value: object, parameter: Tensor) -> str | None:
    return None if isinstance(value, float) and 0 < value < math.inf else f"is {show(value)}"


def _habit_fault(value: object, parameter: Tensor) -> str | None:
    is_habit = isinstance(value, list) and list(map(type, value)) == [bool, float, int] and 0 <= value[1] < math.inf
    return None if is_habit else f"is {show(value)}"


STATE = (
    StateKey("steps", 0, _steps_fault),
    StateKey("residuals", {}, _residual_fault, by_parameter=True),
    StateKey("factors", {}, _factor_fault, by_parameter=True),
    StateKey("units", {}, _unit_fault, by_parameter=True, is_optional=True),
    StateKey("habits", {}, _habit_fault, by_parameter=True, is_optional=True),
)
