"""
Lists what PowerSGD keeps in a checkpoint, with the check that each value must pass before it is loaded.

Each `_validate_*` function returns `None` for a good value. For a bad value, it returns the end of a sentence that
says what is wrong, such as "is not finite".
"""

import math

from torch import Tensor

from ....utils.value_parsers import show
from ...config.schema import StateKey


def _validate_steps(value: object) -> str | None:
    return None if type(value) is int and value >= 0 else f"is {show(value)}"


def _validate_tensor(value: object) -> str | None:
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return "is no floating-point tensor"
    return "is not finite" if value.is_sparse or not value.isfinite().all() else None


def _validate_shape(tensor: Tensor, fits: bool) -> str | None:
    return None if fits else f"has the wrong shape, {tuple(tensor.shape)}"


def _validate_residual(residual: Tensor, parameter: Tensor) -> str | None:
    return _validate_tensor(residual) or _validate_shape(residual, residual.shape == parameter.shape)


def _validate_factor(factor: Tensor, parameter: Tensor) -> str | None:
    """
    Checks `factor`, the matrix from which PowerSGD's next power iteration for `parameter` starts, in a checkpoint.

    Returns `None` if it is valid, and otherwise the end of an error message, such as "is not finite". A valid factor
    is a dense, finite floating-point matrix with at least one row. Its number of columns must be `parameter.numel()`
    divided by the size of any one dimension of `parameter`, or 1 for a scalar.
    """
    # The parameter's memory format decides which dimension gives the rows. That format may have changed since the
    # save, so any dimension is accepted.
    columns = {parameter.numel() // max(rows, 1) for rows in parameter.shape or [1]}
    return _validate_tensor(factor) or _validate_shape(
        factor, factor.dim() == 2 and len(factor) > 0 and factor.shape[1] in columns
    )


def _validate_unit(value: object, parameter: Tensor) -> str | None:
    return None if isinstance(value, float) and 0 < value < math.inf else f"is {show(value)}"


def _validate_discard_count(value: object, parameter: Tensor) -> str | None:
    """
    Checks a checkpoint's record of how often the training loop cleared the gradient of `parameter` without a step.

    Returns `None` if `value` is valid, and otherwise the end of an error message, "is <value>". A valid record is a
    list `[bool, float, int]`: whether an optimizer has ever stepped the parameter, a finite float of at least 0 that
    nothing uses, and a score of recent discards. The check does not depend on `parameter`.
    """
    is_valid = isinstance(value, list) and list(map(type, value)) == [bool, float, int] and 0 <= value[1] < math.inf
    return None if is_valid else f"is {show(value)}"


STATE = (
    # The number of steps with finite gradients.
    StateKey("steps", 0, _validate_steps),
    # The mean of the ranks' residuals, in the parameter's shape and without the accelerator's loss scale.
    StateKey("residuals", {}, _validate_residual, by_parameter=True),
    # The right factor from which the next power iteration starts.
    StateKey("factors", {}, _validate_factor, by_parameter=True),
    # The unit in which the residual was last stored. See `units.py`.
    StateKey("units", {}, _validate_unit, by_parameter=True, is_optional=True),
    # How often the training loop has lately cleared the gradient without a step. See `discards.py`.
    StateKey("habits", {}, _validate_discard_count, by_parameter=True, is_optional=True),
)
