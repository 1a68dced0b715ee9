"""The checkpoint format of hook state: plain data, checked in full before any of it is used."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch.distributed as dist
from torch import Tensor

from ...utils.value_parsers import show
from ..config.schema import SavedValues, StateKey
from ..config.table import HOOKS, STATE_KEYS


KEY = "ddp_comm_state"
FORMAT = 1


@dataclass
class HookState:
    """
    One model's state, as far as it concerns `parameters`.

    Args:
        values: By the name of a `StateKey`. Those left out are as in a run that has just started.
    """

    hook: str
    world_size: int
    parameters: list[Tensor]
    values: SavedValues = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.values = {name: self.values.get(name, key.fresh) for name, key in STATE_KEYS.items()}

    @property
    def is_fresh(self) -> bool:
        return not any(self.values.values())

    def warn_of_dropping(self) -> None:
        if not self.is_fresh and (not dist.is_initialized() or dist.get_rank() == 0):
            message = (
                "The communication hook's state is dropped: "
                f"it was saved with {self.hook}, under settings that are not in force now."
            )
            warnings.warn(message, stacklevel=2)


def state_for(parameters: list[Tensor], states: list[HookState]) -> HookState | None:
    """The first of `states` that concerns any of `parameters`."""
    wanted = set(parameters)
    return next((state for state in states if not wanted.isdisjoint(state.parameters)), None)


def encode(states: Sequence[HookState], parameters: Sequence[Tensor]) -> dict[str, object]:
    """The states as plain data. As in an optimizer's own state, a parameter is named by its index."""
    index = {parameter: number for number, parameter in enumerate(parameters)}
    models = []
    for state in states:
        entry = {
            "hook": state.hook,
            "world_size": state.world_size,
            "parameters": [index[p] for p in state.parameters],
        }
        for name, value in state.values.items():
            if value or not STATE_KEYS[name].is_optional:
                entry[name] = {index[p]: each for p, each in value.items()} if STATE_KEYS[name].by_parameter else value
        models.append(entry)
    return {"format": FORMAT, "models": models}


class _Damage(Exception):
    pass


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise _Damage(fault)


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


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
        return [_decode_entry(entry, parameters) for entry in saved["models"]]
    except _Damage as fault:
        raise ValueError(
            f"The communication hook's state in this checkpoint is damaged or belongs to another model: {fault}. "
            f"It was not loaded. To resume without it, delete {place}."
        ) from None


def _decode_entry(entry: Mapping, parameters: Sequence[Tensor]) -> HookState:
    checks = {
        "hook": lambda value: isinstance(value, str),
        "world_size": _is_count,
        "parameters": lambda value: isinstance(value, (list, tuple))
        and all(_is_count(index) and index < len(parameters) for index in value),
    }
    # Printing every tensor would take far longer than loading it, so only a faulty value is shown.
    if not isinstance(entry, Mapping):
        raise _Damage(f"a model's entry is {show(entry)}")
    for name, check in checks.items():
        _require(name in entry, f"`{name}` is missing")
        if not check(entry[name]):
            raise _Damage(f"`{name}` is {show(entry[name])}")
    for key in HOOKS[entry["hook"]].state if entry["hook"] in HOOKS else ():
        _require(key.name in entry or key.is_optional, f"`{key.name}` is missing")
    own = {index: parameters[index] for index in entry["parameters"]}
    values = {name: _decode_value(key, entry[name], own) for name, key in STATE_KEYS.items() if name in entry}
    return HookState(entry["hook"], entry["world_size"], list(own.values()), values)


def _decode_value(key: StateKey, value: object, parameters: Mapping[int, Tensor]) -> object:
    if not key.by_parameter:
        _require(not (fault := key.fault(value)), f"`{key.name}` {fault}")
        return value
    if not isinstance(value, Mapping):
        raise _Damage(f"`{key.name}` is {show(value)}")
    for index, each in value.items():
        where = f"`{key.name}[{show(index)}]`"
        _require(_is_count(index) and index in parameters, f"{where} belongs to no parameter")
        _require(not (fault := key.fault(each, parameters[index])), f"{where} {fault}")
    return {parameters[index]: each for index, each in value.items()}
