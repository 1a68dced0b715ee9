"""Guards a sharded optimizer's state between steps, and saves and loads it in the plain optimizer's form."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from ...runtime.optimizers import parameters_of
from ...runtime.state_server import NotCaughtUp, StateServer
from ...runtime.torch_internals import version_of
from .guard import without_guard
from .guarded_state import History, StateShard
from .inner_optimizer import InnerOptimizer
from .placement import Placement
from .state_format import PER_ELEMENT, ParameterState, cut, cut_tensor, paste, require_whole, to_cpu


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

    def __init__(self, inner: InnerOptimizer, placements: Mapping[Tensor, Placement], server: StateServer) -> None:
        self._inner = inner
        self._placements = placements
        self._server = server
        # Set while every rank holds the whole state.
        self.is_whole = False
        # The whole state from the last load, until the next step: a peer may not have loaded it yet.
        self._loaded: dict[Tensor, ParameterState] | None = None
        # The state that this load replaced, which a slower rank may yet ask for.
        self._replaced: list[Mapping] = []
        # `optimizer.state`, to serve from once a script that is done has dropped the optimizer.
        self._latest: list[Mapping] = []
        # Counts steps and loads, to tell a shard of the present state from an older one.
        self._epoch = 0
        # Empty aliases of the tensors that state dicts have held since the last step or load, with their versions.
        self._handed_out: list[tuple[Tensor, int]] = []

    @property
    def _in_force(self) -> Mapping[Tensor, Placement]:
        return {} if self.is_whole else self._placements

    def _own_shards(self, optimizer: Optimizer) -> Iterator[tuple[ParameterState, str, Tensor, Tensor]]:
        """Each tensor in the state that is cut or should be: the dictionary, its name, itself, and its parameter."""
        for parameter in [p for p, placement in self._in_force.items() if placement.bounds]:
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
        rank, found = self._server.rank, list(self._own_shards(optimizer))
        _require_fit(found)
        # A rank that is still saving must find its peers' state as it was.
        with self._server.changing(fence=True):
            self._server.publish(None)
            guards = {}
            for values, name, value, parameter in found:
                if isinstance(value, StateShard):
                    values[name], guards[id(value.plain)] = value.plain, value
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

    def _guard(self, optimizer: Optimizer, guards: Mapping[int, StateShard]) -> dict[Tensor, ParameterState]:
        """Guards the shards, and returns them by parameter and name. `guards` has the old ones, by `id(plain)`."""
        self._epoch, self._latest[:] = self._epoch + 1, [optimizer.state]
        served: dict[Tensor, ParameterState] = {}
        for values, name, shard, parameter in self._own_shards(optimizer):
            own = served.setdefault(parameter, {})
            own[name] = shard
            origin, keep = f"{self._epoch}/{name}", partial(_keep_for_peers, own, name, shard)
            if (guard := guards.get(id(shard))) is not None and guard.history.parameter is parameter:
                # In place, for the aliases that the script may hold.
                guard.history.restart(origin, keep)
            else:
                own_shard = partial(self._placements[parameter].shard_of, rank=self._server.rank)
                guard = StateShard.of(shard, History(parameter, own_shard, self._server.amending(), origin, keep))
            values[name] = guard
        return served

    def _publish(self, optimizer: Optimizer, served: dict[Tensor, ParameterState]) -> None:
        reference, parameters, replaced = weakref.ref(optimizer), parameters_of(optimizer), self._replaced
        latest = self._latest

        def answer(wanted: list) -> dict[int, ParameterState]:
            """Each index comes with the revision of each shard, or with none for all that its owner holds."""
            state, found = getattr(reference(), "state", latest[0]), {}
            for index, revisions in wanted:
                parameter = parameters[index]
                shards = {
                    name: _at(state.get(parameter, {}).get(name), *revision) if revision else served[parameter][name]
                    for name, revision in revisions.items()
                }
                found[index] = to_cpu(shards or (replaced[0] if replaced else state).get(parameter, {}))
            return found

        self._server.publish(answer)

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
            with self._inner.holding(optimizer.param_groups, state) as inner:
                inner.load_state_dict(inner.state_dict())
                optimizer.state = inner.state

    def _collect(self, optimizer: Optimizer) -> dict[Tensor, ParameterState]:
        """The whole state, on the CPU."""
        _require_fit(self._own_shards(optimizer))
        parameters, placements = parameters_of(optimizer), self._in_force
        whole, wanted, loaded = {}, [], self._loaded
        for index, parameter in enumerate(parameters):
            is_elsewhere = parameter in placements and not placements[parameter].is_held_by(self._server.rank)
            values = dict(((loaded or {}) if is_elsewhere else optimizer.state).get(parameter, {}))
            # The revision of each shard. `None` asks for what the last step left, whatever a peer has done since.
            revisions: dict[str, tuple[str, int] | None] = {}
            for name, value in values.items():
                if isinstance(value, StateShard):
                    revision = value.history.origin, value.history.edits
                    is_edited = revision != (f"{self._epoch}/{name}", 0)
                    if is_edited or loaded is None:
                        values[name], revisions[name] = None, revision if is_edited else None
                    else:
                        values[name] = loaded[parameter][name]
            whole[parameter] = to_cpu(values)
            if revisions or (is_elsewhere and loaded is None):
                wanted.append((index, revisions))
        for rank, answer in self._server.collect(wanted) if wanted else ():
            for index, served in answer.items():
                paste(whole[parameters[index]], served, parameters[index], placements[parameters[index]], rank)
        return {parameter: values for parameter, values in whole.items() if values}

    def as_unsharded(self, optimizer: Optimizer, method: str = "state_dict") -> StateDict:
        """What `method` of an unsharded optimizer would return. One rank may call it alone, on any thread."""
        with self._server.reading():
            groups = [dict(group) for group in optimizer.param_groups]
            copy = self._inner.copy_holding(groups, self._collect(optimizer))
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
        whole = {index: values for index, values in state_dict["state"].items() if index in parameters and values}
        kept = {
            i: cut(v, parameters[i], self._in_force.get(parameters[i]), self._server.rank) for i, v in whole.items()
        }
        with self._server.replacing(), self._inner.holding(optimizer.param_groups, {}) as inner:
            inner.load_state_dict({**state_dict, "state": {index: values for index, values in kept.items() if values}})
            self._replaced[:] = self._replaced or [optimizer.state]
            optimizer.param_groups, optimizer.state = inner.param_groups, inner.state
            for index in whole:
                optimizer.state.setdefault(parameters[index], _HeldElsewhere())
            self._guard(optimizer, {})
            self._handed_out = []
            self._loaded = None if self.is_whole else {parameters[i]: to_cpu(v) for i, v in whole.items()}


def _require_fit(shards: Iterable[tuple[ParameterState, str, Tensor, Tensor]]) -> None:
    """Raises if the script has put a tensor into the state that is neither whole nor that parameter's own shard."""
    for _, name, value, parameter in shards:
        if not isinstance(value, StateShard):
            require_whole(name, value, parameter)
        elif value.history.parameter is not parameter:
            raise value.refusal("Moving it to another parameter")


def _at(shard: object, origin: str, edits: int) -> Tensor:
    """The values of `shard`, if the script has edited it as often as on the rank that asks."""
    if not isinstance(shard, StateShard) or shard.history.origin != origin or shard.history.edits < edits:
        raise NotCaughtUp("has not made the same edits to `optimizer.state`")
    if shard.history.edits > edits:
        raise RuntimeError("it has made further edits to `optimizer.state`. Call `wait_for_everyone` after the save")
    if shard.history.edited_at is not None:
        shard.history.edited_at.wait()
    return without_guard(shard)


def _keep_for_peers(served: ParameterState, name: str, shard: Tensor) -> None:
    """Serves a copy of `shard` from now on, since the script is about to change or move it."""
    if served[name] is shard:
        served[name] = shard.to("cpu", copy=True)
