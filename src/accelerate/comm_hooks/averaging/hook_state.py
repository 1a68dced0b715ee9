"""
Converts a hook's state to and from the form in which a checkpoint stores it.

The stored form is plain data and tensors: `{"format": FORMAT, "models": [...]}`, with one entry for each model. A
checkpoint is validated in full before any part of it is used.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch.distributed as dist
from torch import Tensor

from ...utils.value_parsers import show
from ..config.schema import SavedValues, StateKey
from ..config.table import HOOKS, STATE_KEYS


# The key under which the hook's state is added to an optimizer's state dict.
KEY = "ddp_comm_state"
# The version of the stored form. Raise it for a change that an older reader cannot safely ignore.
FORMAT = 1


@dataclass
class HookState:
    """
    The state of one model's hook, as it is saved to a checkpoint or loaded from one.

    Args:
        hook: The name of the hook that saved the state.
        world_size: The number of ranks in the run that saved the state.
        parameters: The parameters that the state covers. They may be only some of the model's, such as one
            optimizer's.
        values: The state, keyed by the name of each entry that a built-in hook declares as saved (a `StateKey`). A
            missing key gets the value that a new run starts with.
    """

    hook: str
    world_size: int
    parameters: list[Tensor]
    values: SavedValues = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.values = {name: self.values.get(name, key.fresh) for name, key in STATE_KEYS.items()}

    @property
    def is_fresh(self) -> bool:
        """Whether all values are empty or zero, as in a new run, so that dropping the state would lose nothing."""
        return not any(self.values.values())

    def warn_of_dropping(self) -> None:
        """
        Warns that this communication hook state, which was loaded from a checkpoint, is discarded because no hook will
        use it.

        Only rank 0, or a process that is not distributed, warns. There is no warning if all values are empty or zero.
        """
        if not self.is_fresh and (not dist.is_initialized() or dist.get_rank() == 0):
            message = (
                "The communication hook's state is dropped: "
                f"it was saved with {self.hook}, under settings that are not in force now."
            )
            warnings.warn(message, stacklevel=2)


def state_for(parameters: list[Tensor], states: list[HookState]) -> HookState | None:
    """
    Returns the first of `states`, the saved communication hook states of several models, whose `parameters` include at
    least one of the given `parameters`. Returns `None` if there is no such state.
    """
    wanted = set(parameters)
    return next((state for state in states if not wanted.isdisjoint(state.parameters)), None)


def encode(states: Sequence[HookState], parameters: Sequence[Tensor]) -> dict[str, object]:
    """
    Converts `states`, the communication hook state of each model, to the plain dictionary that a checkpoint stores:
    `{"format": FORMAT, "models": [...]}`.

    As in an optimizer's state dict, each parameter is replaced by its index in `parameters`. An entry of the state
    that is declared optional is left out if its value is empty or zero.
    """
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
    """
    Says what is wrong with a communication hook's state in a checkpoint. `decode` turns this exception into a
    `ValueError` for the user.
    """

    pass


def _require(condition: object, problem: str) -> None:
    """Raises `_Damage` with the text `problem` unless `condition` is true."""
    if not condition:
        raise _Damage(problem)


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def decode(
    saved: Mapping, parameters: Sequence[Tensor], place: str = f"the key {KEY!r} from the optimizer's state dict"
) -> list[HookState]:
    """
    Validates `saved`, the communication hooks' state as `encode` has stored it in a checkpoint, and returns one
    `HookState` for each model.

    Raises `ValueError` if anything in `saved` is damaged, does not fit `parameters`, or has a newer format.

    Args:
        parameters: The parameters to which the stored indices refer.
        place: Names, in the error message, what the user must delete to resume without the hook's state.
    """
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
    except _Damage as problem:
        raise ValueError(
            f"The communication hook's state in this checkpoint is damaged or belongs to another model: {problem}. "
            f"It was not loaded. To resume without it, delete {place}."
        ) from None


def _decode_entry(entry: Mapping, parameters: Sequence[Tensor]) -> HookState:
    """
    Validates `entry`, the state of one model's communication hook as a checkpoint stores it, and returns it as a
    `HookState`.

    The entry refers to parameters by their index in `parameters`. Raises `_Damage` if anything is missing or invalid.
    """
    checks = {
        "hook": lambda value: isinstance(value, str),
        "world_size": _is_count,
        "parameters": lambda value: isinstance(value, (list, tuple))
        and all(_is_count(index) and index < len(parameters) for index in value),
    }
    # These checks avoid `_require`, which would format the message even for a valid entry. Printing an entry's tensors
    # takes far longer than loading them.
    if not isinstance(entry, Mapping):
        raise _Damage(f"a model's entry is {show(entry)}")
    for name, check in checks.items():
        _require(name in entry, f"`{name}` is missing")
        if not check(entry[name]):
            raise _Damage(f"`{name}` is {show(entry[name])}")
    if entry["hook"] in HOOKS:
        for key in HOOKS[entry["hook"]].state:
            _require(key.name in entry or key.is_optional, f"`{key.name}` is missing")
    own = {index: parameters[index] for index in entry["parameters"]}
    values = {name: _decode_value(key, entry[name], own) for name, key in STATE_KEYS.items() if name in entry}
    return HookState(entry["hook"], entry["world_size"], list(own.values()), values)


def _decode_value(key: StateKey, value: object, parameters: Mapping[int, Tensor]) -> object:
    """
    Validates and returns `value`, one entry of a communication hook's state in a checkpoint. `key` declares the
    entry's name and how to check it. Raises `_Damage` if the value is invalid.

    A per-parameter value is stored as a dictionary keyed by index. It is returned keyed by the parameters themselves,
    which `parameters` gives for each index.
    """
    if not key.by_parameter:
        _require(not (problem := key.validate(value)), f"`{key.name}` {problem}")
        return value
    if not isinstance(value, Mapping):
        raise _Damage(f"`{key.name}` is {show(value)}")
    for index, each in value.items():
        where = f"`{key.name}[{show(index)}]`"
        _require(_is_count(index) and index in parameters, f"{where} belongs to no parameter")
        _require(not (problem := key.validate(each, parameters[index])), f"{where} {problem}")
    return {parameters[index]: each for index, each in value.items()}
