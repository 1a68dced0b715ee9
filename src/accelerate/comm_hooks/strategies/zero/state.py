"""Saves and loads a sharded optimizer's state in the plain optimizer's form."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from ...runtime.state_server import StateServer
from ..optimizers import parameters_of
from .placement import Placement
from .state_shards import ParameterState, cut, paste, to_cpu
from .stepping import Stepper


class ShardedState:
    """
    Keeps this rank's shards in `optimizer.state`, and serves them to a peer that saves.

    Args:
        placements: The assignment's, which may grow.
    """

    def __init__(self, stepper: Stepper, placements: Mapping[Tensor, Placement], server: StateServer) -> None:
        self._stepper = stepper
        self._placements = placements
        self._server = server
        # Set while every rank holds the whole state.
        self.is_whole = False
        # The whole state from the last load, until the next step: a peer may not have loaded it yet.
        self._loaded: dict[Tensor, ParameterState] | None = None

    @contextmanager
    def updating(self, optimizer: Optimizer) -> Iterator[None]:
        """A block in which all ranks change the state."""
        # A rank that is still saving must find its peers' state as it was.
        self._server.fence()
        with self._server.changing():
            yield
            self._loaded = None
            state, parameters = optimizer.state, parameters_of(optimizer)
            self._server.publish(lambda wanted: {index: to_cpu(state.get(parameters[index], {})) for index in wanted})

    def keep_own_shards(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """Cuts the whole state of `parameters` down to this rank's shards, and puts all state on the right device."""
        state = dict(optimizer.state)
        for parameter in parameters:
            if kept := cut(state.pop(parameter, {}), parameter, self._placements[parameter], self._server.rank):
                state[parameter] = kept
        inner = self._stepper.lend(optimizer.param_groups, state)
        inner.load_state_dict(inner.state_dict())
        with self.updating(optimizer):
            optimizer.state = inner.state

    def _collect(self, optimizer: Optimizer) -> dict[Tensor, ParameterState]:
        """The whole state, on the CPU."""
        if self._loaded is not None:
            return {parameter: to_cpu(values) for parameter, values in self._loaded.items()}
        parameters = parameters_of(optimizer)
        placements = {} if self.is_whole else self._placements
        whole = {p: {} if p in placements else to_cpu(optimizer.state.get(p, {})) for p in parameters}
        if wanted := [index for index, parameter in enumerate(parameters) if parameter in placements]:
            for rank, part in enumerate(self._server.collect(wanted)):
                for index, values in part.items():
                    paste(whole[parameters[index]], values, parameters[index], placements[parameters[index]], rank)
        return {parameter: values for parameter, values in whole.items() if values}

    def as_unsharded(self, optimizer: Optimizer, method: str = "state_dict") -> StateDict:
        """What `method` of an unsharded optimizer would return. One rank may call it alone."""
        try:
            return getattr(self._stepper.lend(optimizer.param_groups, self._collect(optimizer)), method)()
        finally:
            self._stepper.clear()

    def load(self, optimizer: Optimizer, state_dict: StateDict) -> None:
        """Keeps this rank's shards of an unsharded optimizer's `state_dict`."""
        saved = [index for group in state_dict["param_groups"] for index in group["params"]]
        parameters = dict(zip(saved, parameters_of(optimizer)))
        placements = {} if self.is_whole else self._placements
        whole = {index: values for index, values in state_dict["state"].items() if index in parameters and values}
        kept = {i: cut(v, parameters[i], placements.get(parameters[i]), self._server.rank) for i, v in whole.items()}
        inner = self._stepper.lend(optimizer.param_groups, {})
        inner.load_state_dict({**state_dict, "state": {index: values for index, values in kept.items() if values}})
        # The published state stays as it is, since a slower rank may yet ask for it.
        optimizer.param_groups, optimizer.state = inner.param_groups, inner.state
        self._loaded = None if self.is_whole else {parameters[i]: to_cpu(v) for i, v in whole.items()}
