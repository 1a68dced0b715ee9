"""The checkpoint format of hook state: plain data, checked in full before any of it is used."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ..config.table import AUTO_CANDIDATES
from ..config.values import show


KEY = "ddp_comm_state"
FORMAT = 1


class Habit(NamedTuple):
    """
    How the training loop has lately treated one parameter's gradient.

    Args:
        is_stepped: Whether an optimizer has stepped on it.
        usual_factor: What the loop multiplies it by before that. If not `is_stepped`, one over the total norm.
        discards: Rises when the loop throws it away, and falls otherwise.
    """

    is_stepped: bool = False
    usual_factor: float = 0.0
    discards: int = 0


@dataclass
class HookState:
    """One model's state, as far as it concerns `parameters`. The defaults are those of a fresh start."""

    hook: str
    world_size: int
    parameters: list[Tensor]
    steps: int = 0
    residuals: dict[Tensor, Tensor] = field(default_factory=dict)
    factors: dict[Tensor, Tensor] = field(default_factory=dict)
    choice: str | None = None
    wait_seconds: float = 0.0
    habits: dict[Tensor, Habit] = field(default_factory=dict)

    @property
    def is_fresh(self) -> bool:
        return not (self.steps or self.residuals or self.choice)


def encode(states: Sequence[HookState], parameters: Sequence[Tensor]) -> dict[str, object]:
    """The states as plain data. As in the optimizer's own state, a parameter is named by its index."""
    index = {parameter: number for number, parameter in enumerate(parameters)}
    models = [
        {
            **{name: value for name, value in vars(state).items() if name != "habits"},
            "parameters": [index[parameter] for parameter in state.parameters],
            "residuals": {index[parameter]: tensor for parameter, tensor in state.residuals.items()},
            "factors": {index[parameter]: tensor for parameter, tensor in state.factors.items()},
            **({"habits": {index[p]: list(habit) for p, habit in state.habits.items()}} if state.habits else {}),
        }
        for state in states
    ]
    return {"format": FORMAT, "models": models}


class _Damage(Exception):
    pass


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise _Damage(fault)


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _is_habit(value: object) -> bool:
    return isinstance(value, list) and list(map(type, value)) == [bool, float, int] and 0 <= value[1] < math.inf


def decode(
    saved: Mapping, parameters: Sequence[Tensor], place: str = f"the key {KEY!r} from the optimizer's state dict"
) -> list[HookState]:
    """Undoes `encode`, and raises if anything in `saved` is damaged. `place` says what to delete in that case."""
    try:
        _require(isinstance(saved, Mapping) and _is_count(saved.get("format")) and saved["format"], "it has no format")
        if saved["format"] > FORMAT:
            raise ValueError(
                f"The communication hook's state in this checkpoint has format {saved['format']}, newer than this "
                f"version reads ({FORMAT}). It was not loaded. Upgrade accelerate, or delete {place} to resume "
                "without it."
            )
        _require(isinstance(saved.get("models"), (list, tuple)), "`models` is not a list")
        return [_decode_model(model, parameters) for model in saved["models"]]
    except _Damage as fault:
        raise ValueError(
            f"The communication hook's state in this checkpoint is damaged or belongs to another model: {fault}. "
            f"It was not loaded. To resume without it, delete {place}."
        ) from None


def _decode_model(model: Mapping, parameters: Sequence[Tensor]) -> HookState:
    checks = {
        "hook": lambda value: isinstance(value, str),
        "world_size": _is_count,
        "parameters": lambda value: isinstance(value, (list, tuple))
        and all(_is_count(index) and index < len(parameters) for index in value),
        "steps": _is_count,
        "residuals": lambda value: isinstance(value, Mapping),
        "factors": lambda value: isinstance(value, Mapping),
        "choice": lambda value: value is None or (isinstance(value, str) and value in AUTO_CANDIDATES),
        "wait_seconds": lambda value: isinstance(value, float) and math.isfinite(value),
    }
    # Printing every tensor would take far longer than loading it, so only a faulty value is shown.
    if not isinstance(model, Mapping):
        raise _Damage(f"a model's entry is {show(model)}")
    for name, check in checks.items():
        _require(name in model, f"`{name}` is missing")
        if not check(model[name]):
            raise _Damage(f"`{name}` is {show(model[name])}")
    fields = {name: model[name] for name in checks}
    fields["parameters"] = [parameters[index] for index in model["parameters"]]
    indices, habits = set(model["parameters"]), model.get("habits", {})
    _require(isinstance(habits, Mapping), f"`habits` is {show(habits)}")
    for index, habit in habits.items():
        _require(_is_count(index) and index in indices and _is_habit(habit), f"a habit is {show(habit)}")
    fields["habits"] = {parameters[index]: Habit(*habit) for index, habit in habits.items()}
    for name in ("residuals", "factors"):
        for index, tensor in model[name].items():
            where = f"`{name}[{show(index)}]`"
            _require(_is_count(index) and index in indices, f"{where} belongs to no parameter")
            _require(isinstance(tensor, Tensor) and tensor.is_floating_point(), f"{where} is no floating-point tensor")
            _require(not tensor.is_sparse and tensor.isfinite().all(), f"{where} is not finite")
            fits = _residual_fits if name == "residuals" else _factor_fits
            _require(fits(tensor, parameters[index]), f"{where} has the wrong shape, {tuple(tensor.shape)}")
        fields[name] = {parameters[index]: tensor for index, tensor in model[name].items()}
    return HookState(**fields)


def _residual_fits(residual: Tensor, parameter: Tensor) -> bool:
    return residual.shape == parameter.shape


def _factor_fits(factor: Tensor, parameter: Tensor) -> bool:
    """The parameter's memory layout decides which dimension gives the rows, and may have changed."""
    columns = {parameter.numel() // max(rows, 1) for rows in (*parameter.shape, *[1] * (parameter.dim() == 0))}
    return factor.dim() == 2 and len(factor) > 0 and factor.shape[1] in columns
