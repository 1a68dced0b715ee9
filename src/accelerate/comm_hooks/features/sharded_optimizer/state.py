"""
Keeps a sharded optimizer's state between steps, and saves and loads that state in the unsharded optimizer's format.

One rank may call `state_dict()` alone, so a save cannot use a collective. It goes like this instead:

1. The saving rank lists the shards that it needs, each with a version number if the script has edited it.
   `EditHistory` explains why these versions are needed.
2. A background thread of every rank (`StateServer`) answers with CPU copies of that rank's shards.
3. The saving rank merges the shards into whole tensors.
4. A temporary, ordinary optimizer that holds these tensors builds the state dict.

A load sends nothing, because every rank is given the whole state dict and cuts out its own shards.
"""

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
from .guarded_state import EditHistory, StateShard
from .inner_optimizer import InnerOptimizer
from .placement import Placement
from .state_format import PER_ELEMENT, ParameterState, cut, cut_tensor, merge_into_whole, require_whole, to_cpu


class _HeldElsewhere(dict):
    """
    The empty entry in a sharded `optimizer.state` for a parameter whose state another rank holds. Looking up a missing
    name, such as `["exp_avg"]`, raises an error that explains this, in place of a `KeyError`.
    """

    def __missing__(self, name: str) -> object:
        raise RuntimeError(
            f"The optimizer is sharded, and another rank holds this parameter's state, with `{name}`. Loop over the "
            "items that are there, or read `optimizer.state_dict()`, which is whole, and load it back on every rank."
        )


class ShardedState:
    """
    Keeps this rank's shards of a sharded optimizer's state in `optimizer.state`, and sends them to any rank that asks
    for them in order to save. It also saves and loads that state in an unsharded optimizer's format.

    Args:
        inner: Wraps the ordinary torch optimizer whose `state_dict` and `load_state_dict` do the work.
        placements: Says how each parameter is divided among the ranks. The caller adds to this mapping as more
            parameters are sharded.
        server: Answers other ranks' requests on a background thread, and makes this rank's requests.
    """

    def __init__(self, inner: InnerOptimizer, placements: Mapping[Tensor, Placement], server: StateServer) -> None:
        self._inner = inner
        self._placements = placements
        self._server = server
        # True inside `join_uneven_inputs`, where every rank holds the whole state.
        self.is_whole = False
        # The whole state from the last load, kept until the next step. A save in between reads this copy, because a
        # peer may not have done its own load yet.
        self._loaded: dict[Tensor, ParameterState] | None = None
        # The state from before the load, which a slower rank may still ask for. This list and the next have at most
        # one item. They are lists so that `answer` sees a new item without holding on to `self`.
        self._replaced: list[Mapping] = []
        # `optimizer.state`, to serve from once a script that is done has dropped the optimizer.
        self._latest: list[Mapping] = []
        # Counts steps and loads, to tell a shard of the present state from an older one.
        self._generation = 0
        # An empty alias of each tensor that `state_dict()` has returned since the last step or load, with the tensor's
        # version counter at that time. `updating` raises if the script has edited such a copy in place.
        self._handed_out: list[tuple[Tensor, int]] = []

    @property
    def _active_placements(self) -> Mapping[Tensor, Placement]:
        return {} if self.is_whole else self._placements

    def _own_shards(self, optimizer: Optimizer) -> Iterator[tuple[ParameterState, str, Tensor, Tensor]]:
        """
        Yields each per-element tensor in `optimizer.state`, such as `exp_avg`, of the parameters that are cut into
        shards. The tensor is this rank's shard, or a whole tensor that the script has assigned and that has yet to be
        cut. Nothing is yielded inside `join_uneven_inputs`, where the state is whole.

        Each item is the parameter's state dictionary, the tensor's name in that dictionary, the tensor, and the
        parameter.
        """
        for parameter in [p for p, placement in self._active_placements.items() if placement.bounds]:
            values = optimizer.state.get(parameter, {})
            for name in PER_ELEMENT.intersection(values):
                if isinstance(values[name], Tensor):
                    yield values, name, values[name], parameter

    @contextmanager
    def updating(self, optimizer: Optimizer) -> Iterator[None]:
        """
        Returns a context manager in which all ranks change a sharded `optimizer.state` together, as a step does.

        On entry it waits for all ranks. It then replaces each `StateShard` (the tensor subclass that restricts the
        script's use of a shard) with an ordinary tensor, which a torch optimizer can work on. On exit it wraps the
        shards again and, unless the block raised, lets other ranks fetch the new state for a checkpoint. Entering
        raises if the script has edited a tensor from `state_dict()` in place, or has put an invalid tensor into
        `optimizer.state`.
        """
        handed_out, self._handed_out = self._handed_out, []
        if any(version_of(alias) != version for alias, version in handed_out):
            raise RuntimeError(
                "A tensor of `optimizer.state_dict()` was changed in place, but a sharded optimizer's state dict is a "
                "copy. Pass it to `load_state_dict` on every rank, or edit `optimizer.state`."
            )
        rank, found = self._server.rank, list(self._own_shards(optimizer))
        _require_valid_tensors(found)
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
        """
        Wraps each of this rank's shards in `optimizer.state` in a `StateShard`, after a step or a load. That tensor
        subclass refuses unsafe operators and counts the script's edits, starting from none.

        Returns the unwrapped shards as `{parameter: {name: shard}}`, to be sent to ranks that save a checkpoint.

        Args:
            guards: The wrappers from before the step, by the `id` of the ordinary tensor in each. They are reused.
        """
        self._generation, self._latest[:] = self._generation + 1, [optimizer.state]
        served: dict[Tensor, ParameterState] = {}
        for values, name, shard, parameter in self._own_shards(optimizer):
            own = served.setdefault(parameter, {})
            own[name] = shard
            origin, keep = f"{self._generation}/{name}", partial(_keep_for_peers, own, name, shard)
            if (guard := guards.get(id(shard))) is not None and guard.history.parameter is parameter:
                # The wrapper is reused, because the script may still hold a reference to it.
                guard.history.restart(origin, keep)
            else:
                own_shard = partial(self._placements[parameter].shard_of, rank=self._server.rank)
                guard = StateShard.of(shard, EditHistory(parameter, own_shard, self._server.amending(), origin, keep))
            values[name] = guard
        return served

    def _publish(self, optimizer: Optimizer, served: dict[Tensor, ParameterState]) -> None:
        """
        Installs the function with which a background thread answers other ranks' requests for this rank's optimizer
        state. Those ranks are saving a checkpoint. The function stays in use until the next step.

        Args:
            served: This rank's shards as the step left them, by parameter and name. They are sent if the requesting
                rank's script has not edited its own shard since the step.
        """
        reference, parameters, replaced = weakref.ref(optimizer), parameters_of(optimizer), self._replaced
        latest = self._latest

        def answer(wanted: list) -> dict[int, ParameterState]:
            """
            Returns CPU copies of the optimizer state that a saving rank has requested from this rank, as `{parameter
            index: {name: value}}`. A background thread calls it for other ranks' requests.

            Each item of `wanted` is a parameter's index, and a dictionary from names such as "exp_avg" to the version
            wanted. A version is `None` for the values that the last step left, or a pair that identifies the script's
            later edits. An empty dictionary asks for all the state that this rank holds for the parameter.
            """
            state, found = getattr(reference(), "state", latest[0]), {}
            for index, revisions in wanted:
                parameter = parameters[index]
                shards = {
                    name: _values_at_revision(state.get(parameter, {}).get(name), *revision)
                    if revision
                    else served[parameter][name]
                    for name, revision in revisions.items()
                }
                found[index] = to_cpu(shards or (replaced[0] if replaced else state).get(parameter, {}))
            return found

        self._server.publish(answer)

    def expect_saves(self, count: int) -> None:
        """
        Notes that `count` other ranks are about to fetch this rank's shards of the optimizer state for a checkpoint,
        so that this rank waits longer for them if it exits. Raises if this rank's state cannot be saved.

        Between a load and the next step no request is expected, because every rank still has the loaded state.
        """
        self._server.expect_requests(count if self._loaded is None else 0)

    def keep_own_shards(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """
        Replaces the full-size entries in `optimizer.state` of `parameters`, which have just been divided among the
        ranks, with this rank's shards of those entries. All ranks must call it.

        It also moves all state to the right device, by loading the state through the optimizer's `load_state_dict`.
        """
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
        """
        Returns the unsharded optimizer state, on the CPU, of every parameter that has any. One rank may call it alone.
        If shards are needed from other ranks, it blocks until their background threads have sent them.
        """
        _require_valid_tensors(self._own_shards(optimizer))
        parameters, placements = parameters_of(optimizer), self._active_placements
        whole, wanted, loaded = {}, [], self._loaded
        for index, parameter in enumerate(parameters):
            is_elsewhere = parameter in placements and not placements[parameter].is_held_by(self._server.rank)
            values = dict(((loaded or {}) if is_elsewhere else optimizer.state).get(parameter, {}))
            # The revision to ask the peers for, by the shard's name. `None` asks for the values that the last step
            # left, whatever a peer has done since.
            revisions: dict[str, tuple[str, int] | None] = {}
            for name, value in values.items():
                if isinstance(value, StateShard):
                    revision = value.history.origin, value.history.edits
                    is_edited = revision != (f"{self._generation}/{name}", 0)
                    if is_edited or loaded is None:
                        values[name], revisions[name] = None, revision if is_edited else None
                    else:
                        values[name] = loaded[parameter][name]
            whole[parameter] = to_cpu(values)
            if revisions or (is_elsewhere and loaded is None):
                wanted.append((index, revisions))
        for rank, answer in self._server.collect(wanted) if wanted else ():
            for index, served in answer.items():
                merge_into_whole(
                    whole[parameters[index]], served, parameters[index], placements[parameters[index]], rank
                )
        return {parameter: values for parameter, values in whole.items() if values}

    def as_unsharded(self, optimizer: Optimizer, method: str = "state_dict") -> StateDict:
        """
        Returns what `method`, which is `state_dict` or `__getstate__`, would return on an unsharded optimizer.

        The state's tensors are whole copies on the CPU. One rank may call this method alone, on any thread. If it
        needs other ranks' shards, it blocks until their background threads have sent them.
        """
        with self._server.reading():
            groups = [dict(group) for group in optimizer.param_groups]
            copy = self._inner.copy_holding(groups, self._collect(optimizer))
        for value in (value for values in copy.state.values() for value in values.values()):
            if isinstance(value, Tensor) and not value.is_sparse:
                alias = value.detach()
                # The alias goes on sharing the tensor's version counter, but no longer keeps its memory alive.
                alias.data = value.new_empty(0)
                self._handed_out.append((alias, version_of(alias)))
        return getattr(copy, method)()

    def load(self, optimizer: Optimizer, state_dict: StateDict) -> None:
        """
        Loads the `state_dict` of an unsharded optimizer, and keeps this rank's shards of it in `optimizer.state`.

        Every rank must load the same state dict, but the call does not wait for other ranks. A whole copy stays on the
        CPU until the next step, so that a save can read it. Inside `join_uneven_inputs` the state is loaded unsharded,
        and no copy is kept.
        """
        saved = [index for group in state_dict["param_groups"] for index in group["params"]]
        parameters = dict(zip(saved, parameters_of(optimizer)))
        whole = {index: values for index, values in state_dict["state"].items() if index in parameters and values}
        kept = {
            i: cut(v, parameters[i], self._active_placements.get(parameters[i]), self._server.rank)
            for i, v in whole.items()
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


def _require_valid_tensors(shards: Iterable[tuple[ParameterState, str, Tensor, Tensor]]) -> None:
    """
    Raises if the script has put a tensor of the wrong shape, or another parameter's shard, into a sharded
    `optimizer.state`. Each item of `shards` is a parameter's state dictionary, a name in that dictionary, the tensor
    of that name, and the parameter.
    """
    for _, name, value, parameter in shards:
        if not isinstance(value, StateShard):
            require_whole(name, value, parameter)
        elif value.history.parameter is not parameter:
            raise value.refusal("Moving it to another parameter")


def _values_at_revision(shard: object, origin: str, edits: int) -> Tensor:
    """
    Returns `shard`, this rank's shard of a tensor of optimizer state, as an ordinary tensor for a rank that is saving.
    The script must have made the same edits to the tensor here as on the saving rank.

    If this rank's script has yet to make those edits, the function raises `NotCaughtUp`, and the thread that answers
    the request tries again for a while. If the script has made further edits, the requested values are gone, and the
    function raises `RuntimeError`.

    Args:
        origin: Names the step or load that left the tensor, and the tensor, as in "7/exp_avg".
        edits: The serial number of the saving rank's last edit since then, or 0.
    """
    if not isinstance(shard, StateShard) or shard.history.origin != origin or shard.history.edits < edits:
        raise NotCaughtUp("has not made the same edits to `optimizer.state`")
    if shard.history.edits > edits:
        raise RuntimeError("it has made further edits to `optimizer.state`. Call `wait_for_everyone` after the save")
    if shard.history.edited_at is not None:
        shard.history.edited_at.wait()
    return without_guard(shard)


def _keep_for_peers(served: ParameterState, name: str, shard: Tensor) -> None:
    """
    Replaces `served[name]` with a CPU copy of `shard`, unless that entry has been replaced already.

    `served` holds one parameter's shards of optimizer state as the last step left them, which a slower rank may still
    request for a checkpoint. The function is called just before the script changes or moves `shard`.
    """
    if served[name] is shard:
        served[name] = shard.to("cpu", copy=True)
