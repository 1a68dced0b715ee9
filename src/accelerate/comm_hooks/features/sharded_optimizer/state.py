"""Guards a sharded optimizer's state between steps, and saves and loads it in the plain optimizer's form."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from ...runtime.optimizers import parameters_of
from ...runtime.state_server import StateServer
from ...runtime.torch_internals import version_of
from .inner_optimizer import InnerOptimizer
from .placement import Placement
from .slices import Slice, without_guard
from .state_shards import PER_ELEMENT, ParameterState, cut, cut_tensor, paste, require_whole, to_cpu
from .state_slice import Fetch, Source, StateSlice


class _HeldElsewhere(dict):
    """Stands for the state of a parameter that another rank steps."""

    def __missing__(self, name: str) -> object:
        raise RuntimeError(
            f"The optimizer is sharded, and another rank holds this parameter's state, with `{name}`. Loop over the "
            "items that are there, or read `optimizer.state_dict()`, which is whole, and load it back on every rank."
        )


class ShardedState:
    """
    Keeps this rank's shards in `optimizer.state`, and serves them to a peer that saves.

    Args:
        placements: The assignment's, which may grow.
    """

    def __init__(self, worker: InnerOptimizer, placements: Mapping[Tensor, Placement], server: StateServer) -> None:
        self._worker = worker
        self._placements = placements
        self._server = server
        # Set while every rank holds the whole state.
        self.is_whole = False
        # The whole state from the last load, until the next step: a peer may not have loaded it yet.
        self._loaded: dict[Tensor, ParameterState] | None = None
        # The state that this load replaced, which a slower rank may yet ask for.
        self._replaced: list[Mapping] = []
        # Counts steps and loads, to tell a copy of the present state from an older one.
        self._epoch = 0
        # Empty aliases of the tensors that state dicts have held since the last step or load, with their versions.
        self._handed_out: list[tuple[Tensor, int]] = []

    def _cut(self) -> dict[Tensor, Placement]:
        return {} if self.is_whole else {p: placement for p, placement in self._placements.items() if placement.bounds}

    def _own_slices(self, optimizer: Optimizer) -> Iterator[tuple[ParameterState, str, Tensor, Tensor]]:
        """Each tensor in the state that is cut or should be: the dictionary, its name, itself, and its parameter."""
        for parameter in self._cut():
            values = optimizer.state.get(parameter, {})
            for name in PER_ELEMENT.intersection(values):
                if isinstance(values[name], Tensor):
                    yield values, name, values[name], parameter

    @contextmanager
    def updating(self, optimizer: Optimizer) -> Iterator[None]:
        """A block in which all ranks change the state. Meanwhile it holds this rank's shards as ordinary tensors."""
        handed_out, self._handed_out = self._handed_out, []
        if any(version_of(alias) != version for alias, version in handed_out):
            raise RuntimeError(
                "A tensor of `optimizer.state_dict()` was changed in place, but a sharded optimizer's state dict is a "
                "copy. Pass it to `load_state_dict` on every rank, or edit `optimizer.state`."
            )
        rank, found = self._server.rank, list(self._own_slices(optimizer))
        for _, name, value, parameter in found:
            if not isinstance(value, StateSlice):
                require_whole(name, value, parameter)
            elif value.source.parameter is not parameter:
                raise value.refusal("Moving it to another parameter")
        # A rank that is still saving must find its peers' state as it was.
        with self._server.changing(fence=True):
            self._server.publish(None)
            guards = {}
            for values, name, value, parameter in found:
                if isinstance(value, StateSlice):
                    values[name] = shard = without_guard(value)
                    guards[parameter, name] = (shard, value)
                else:
                    values[name] = cut_tensor(name, value, parameter, self._placements[parameter], rank)
            del found
            try:
                yield
            finally:
                served = self._guard(optimizer, guards)
            for parameter, placement in self._placements.items():
                if not placement.is_held_by(rank) and (parameter.grad is not None or parameter in optimizer.state):
                    optimizer.state[parameter] = _HeldElsewhere()
            self._loaded, self._replaced = None, []
            self._publish(optimizer, served)

    def _guard(self, optimizer: Optimizer, guards: Mapping[tuple, tuple]) -> dict[Tensor, ParameterState]:
        """Guards the shards, in the tensors of `guards` if they are the same. Returns them by parameter and name."""
        self._epoch += 1
        served: dict[Tensor, ParameterState] = {}
        for values, name, shard, parameter in self._own_slices(optimizer):
            own = served.setdefault(parameter, {})
            own[name] = shard
            source = Source(
                parameter,
                partial(self._placements[parameter].shard_of, rank=self._server.rank),
                partial(_fetch, (self._epoch, parameter, name)),
                partial(_keep_for_peers, self._server, own, name, shard),
            )
            before, guard = guards.get((parameter, name), (None, None))
            if before is shard:
                # In place, for the aliases that the script may hold.
                vars(guard.source).update(vars(source))
            values[name] = guard if before is shard else StateSlice.of(shard, source)
        return served

    def _publish(self, optimizer: Optimizer, served: dict[Tensor, ParameterState]) -> None:
        reference, parameters, replaced = weakref.ref(optimizer), parameters_of(optimizer), self._replaced
        last_seen, is_cut = optimizer.state, self._cut()

        def part(wanted: list[int]) -> dict[int, ParameterState]:
            state = replaced[0] if replaced else getattr(reference(), "state", last_seen)
            pairs = ((index, parameters[index]) for index in wanted)
            return {index: to_cpu((served if p in is_cut else state).get(p, {})) for index, p in pairs}

        self._server.publish(part)

    def expect_saves(self, count: int) -> None:
        """Notes that `count` other ranks are saving. It raises if this rank could not serve them."""
        self._server.expect_requests(count if self._loaded is None else 0)

    def keep_own_shards(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """Cuts the whole state of `parameters` down to this rank's shards, and puts all state on the right device."""
        rank, placements = self._server.rank, self._placements
        kept = {p: cut(optimizer.state[p], p, placements[p], rank) for p in parameters if p in optimizer.state}
        for parameter in parameters:
            optimizer.state.pop(parameter, None)
        with self.updating(optimizer):
            state = {p: values for p, values in {**optimizer.state, **kept}.items() if values}
            with self._worker.holding(optimizer.param_groups, state) as worker:
                worker.load_state_dict(worker.state_dict())
                optimizer.state = worker.state

    def _from_all_ranks(self, optimizer: Optimizer) -> dict[Tensor, ParameterState]:
        """What is spread over the ranks, as of the last step or load."""
        if self._loaded is not None:
            return self._loaded
        parameters, placements = parameters_of(optimizer), {} if self.is_whole else self._placements
        sliced = {parameter for _, _, value, parameter in self._own_slices(optimizer) if isinstance(value, StateSlice)}
        whole: dict[Tensor, ParameterState] = {
            p: {} for p, placement in placements.items() if p in sliced or not placement.is_held_by_all
        }
        if wanted := [index for index, parameter in enumerate(parameters) if parameter in whole]:
            for rank, part in self._server.collect(wanted):
                for index, values in part.items():
                    paste(whole[parameters[index]], values, parameters[index], placements[parameters[index]], rank)
        return whole

    def _collect(self, optimizer: Optimizer) -> dict[Tensor, ParameterState]:
        """The whole state, on the CPU."""
        spread, is_cut, whole = self._from_all_ranks(optimizer), self._cut(), {}

        def fetch(epoch: int, parameter: Tensor, name: str) -> Tensor:
            if epoch != self._epoch or not isinstance(value := spread[parameter][name], Tensor):
                raise StateSlice.refusal("Saving a copy from before the last step")
            return value.clone()

        for parameter in parameters_of(optimizer):
            own = dict(optimizer.state.get(parameter, {}))
            if not self.is_whole and parameter in self._placements:
                if not self._placements[parameter].is_held_by(self._server.rank):
                    own = spread.get(parameter, {})
            values = to_cpu({name: value for name, value in own.items() if not isinstance(value, Slice)})
            for name, value in own.items():
                if isinstance(value, Slice) and not isinstance(value, StateSlice):
                    raise value.refusal("Saving it in the optimizer's state")
                if isinstance(value, StateSlice):
                    values[name] = value.source.whole(fetch)
                elif parameter in is_cut and name in PER_ELEMENT and isinstance(value, Tensor):
                    require_whole(name, value, parameter)
            if values:
                whole[parameter] = {name: values[name] for name in own}
        return whole

    def as_unsharded(self, optimizer: Optimizer, method: str = "state_dict") -> StateDict:
        """What `method` of an unsharded optimizer would return. One rank may call it alone, on any thread."""
        with self._server.reading():
            copy = self._worker.copy_holding(
                [dict(group) for group in optimizer.param_groups], self._collect(optimizer)
            )
        for value in (value for values in copy.state.values() for value in values.values()):
            if isinstance(value, Tensor) and not value.is_sparse:
                alias = value.detach()
                # It goes on sharing the version, but not the memory.
                alias.data = value.new_empty(0)
                self._handed_out.append((alias, version_of(alias)))
        return getattr(copy, method)()

    def load(self, optimizer: Optimizer, state_dict: StateDict) -> None:
        """Keeps this rank's shards of an unsharded optimizer's `state_dict`."""
        saved = [index for group in state_dict["param_groups"] for index in group["params"]]
        parameters = dict(zip(saved, parameters_of(optimizer)))
        placements = {} if self.is_whole else self._placements
        whole = {index: values for index, values in state_dict["state"].items() if index in parameters and values}
        kept = {i: cut(v, parameters[i], placements.get(parameters[i]), self._server.rank) for i, v in whole.items()}
        with self._server.replacing(), self._worker.holding(optimizer.param_groups, {}) as worker:
            worker.load_state_dict(
                {**state_dict, "state": {index: values for index, values in kept.items() if values}}
            )
            self._replaced[:] = self._replaced or [optimizer.state]
            optimizer.param_groups, optimizer.state = worker.param_groups, worker.state
            for index in whole:
                optimizer.state.setdefault(parameters[index], _HeldElsewhere())
            self._guard(optimizer, {})
            self._handed_out = []
            self._loaded = None if self.is_whole else {parameters[i]: to_cpu(v) for i, v in whole.items()}


def _fetch(key: tuple, fetch: Fetch) -> Tensor:
    return fetch(*key)


def _keep_for_peers(server: StateServer, served: ParameterState, name: str, shard: Tensor) -> None:
    """Serves a copy of `shard` from now on, since the script is about to change or move it."""
    with server.amending():
        if served[name] is shard:
            served[name] = shard.to("cpu", copy=True)
