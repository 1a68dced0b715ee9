"""Finds the DDP model behind a parameter, and the sharder behind an optimizer, however the two were prepared."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from torch import Tensor

from .layout import averaged_parameters


if TYPE_CHECKING:
    from .attachment import Attachment
    from .sharding.sharder import Sharder


# Every DDP model, oldest first, with its attachment if it runs one of our reducers.
REPLICAS: "WeakKeyDictionary[Any, Attachment | None]" = WeakKeyDictionary()
SHARDERS: "WeakKeyDictionary[Any, Sharder]" = WeakKeyDictionary()


def add_replica(model: Any) -> None:
    averaged_parameters(model)
    REPLICAS[model] = None


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def replicas_of(parameters: Iterable[Tensor]) -> dict[Any, list[Tensor]]:
    """The DDP models that average `parameters`, each with its share. A module wrapped twice is the newer one's."""
    newest = {parameter: model for model in list(REPLICAS) for parameter in averaged_parameters(model)}
    found: dict[Any, list[Tensor]] = {}
    for parameter in parameters:
        if parameter in newest:
            found.setdefault(newest[parameter], []).append(parameter)
    return found


def attachments_of(parameters: Iterable[Tensor]) -> "dict[Attachment, list[Tensor]]":
    """As `replicas_of`, for the models that run one of our reducers."""
    replicas = replicas_of(parameters) if any(REPLICAS.values()) else {}
    return {attachment: share for model, share in replicas.items() if (attachment := REPLICAS[model])}
