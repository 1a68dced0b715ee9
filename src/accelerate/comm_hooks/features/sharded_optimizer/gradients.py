"""
Has DDP reduce-scatter a model's gradients, and guards them between backward passes.

Before another backward adds to such a gradient, its shard is multiplied by the world size and the rest is zeroed. The
next average is then the old one plus the new one, as under plain DDP.
"""

import math
from collections.abc import Iterable
from functools import cache, partial
from weakref import WeakSet

import torch
from torch import Tensor

from ...averaging.accumulation import AccumulationWatch
from ...averaging.base import GradientSync
from ...averaging.bucket import Bucket, ParameterSpec
from ...collectives.memory_order import flatten, memory_order, unflatten
from ...ddp.handle import DDPHandle
from ...preparation.registry import process_registry
from ...runtime.batched import scale_each
from ...runtime.clock import refuse_capture
from ...runtime.torch_internals import after_backward
from ...runtime.transport import Transport
from .guard import without_guard
from .guarded_gradient import Contents, ShardedGradient
from .optim_internals import is_view
from .placement import Placement
from .state import ShardedState


def _cut(rank: int, order: tuple[int, ...], bounds: tuple[int, ...]) -> tuple[Placement, tuple[int, int, int]]:
    """A gradient's placement, and how many of its values lie before, in and after the shard of `rank`."""
    return Placement(order, bounds), (bounds[rank], bounds[rank + 1] - bounds[rank], bounds[-1] - bounds[rank + 1])


class ModelGradients:
    """
    Listens to the buckets of one DDP model whose optimizer may be sharded.

    Attributes:
        states: Those of the model's sharded optimizers.
        are_averaged: Whether no backward has run since the last exchange. It is the same on every rank.
    """

    def __init__(self, handle: DDPHandle) -> None:
        assert handle.bucket_hook is not None and handle.settings.built_in is not None
        self.handle, self.hook = handle, handle.bucket_hook
        self.transport = Transport(handle.group, handle.topology, handle.meter.count_bytes, handle.device)
        self.states: WeakSet[ShardedState] = WeakSet()
        self.are_averaged = False
        self._scatters = handle.settings.built_in.scatters
        self._cut = cache(partial(_cut, handle.group.rank()))
        self._requested: set[ParameterSpec] = set()
        self._watches: dict[ParameterSpec, AccumulationWatch] = {}
        self._contents: dict[ParameterSpec, Contents] = {}
        # This rank's shards of averages that are being added to, which a lossy hook must not encode again.
        self._earlier: dict[ParameterSpec, Tensor] = {}

    @property
    def are_sharded(self) -> bool:
        return any(spec.bounds is not None for spec in self._watches)

    def request(self, parameter: Tensor, bounds: tuple[int, ...] | None) -> None:
        """Asks for a reduce-scatter at `bounds`. With `None`, or if two optimizers disagree, the gradient is whole."""
        spec = self.hook.specs[parameter]
        conflicts = spec in self._requested and spec.bounds != bounds or spec.order != memory_order(parameter)
        self._requested.add(spec)
        shardable = self._scatters and not (spec.sparse or parameter.is_complex())
        spec.bounds = bounds if shardable and not conflicts else None
        self.hook.layouts.clear()
        if spec not in self._watches and spec.bounds is not None:
            self._watches[spec] = AccumulationWatch(parameter, partial(self._before_accumulating, spec))

    def sharded(self, spec: ParameterSpec) -> ShardedGradient | None:
        """The parameter's gradient, unless it is whole. It is guarded again if DDP has moved it to a new bucket."""
        if (gradient := spec.parameter.grad) is None:
            return None
        if (contents := self._contents.get(spec)) is not None and contents.moved_to is gradient:
            spec.parameter.grad = gradient = ShardedGradient.of(gradient, contents)
            contents.moved_to = None
        if not isinstance(gradient, ShardedGradient) or gradient.is_whole:
            return None
        if gradient.contents.parameter is not spec.parameter:
            raise gradient.refusal("Assigning it to another parameter")
        return gradient

    def require_averaged(self, specs: Iterable[ParameterSpec]) -> None:
        """Raises unless each of their gradients is whole, or holds this rank's shard of an average."""
        if any(gradient.contents.state != "averaged" for gradient in map(self.sharded, specs) if gradient is not None):
            raise RuntimeError(
                "A backward pass that DDP did not synchronise has added to sharded gradients, so the optimizer cannot "
                "step. Add that term to the loss, run its backward first, or turn `shard_gradients` off."
            )

    def _before_accumulating(self, spec: ParameterSpec, new_gradients: tuple) -> None:
        self.are_averaged = False
        if not self._earlier and spec.parameter.grad is None:
            return
        if (gradient := self.sharded(spec)) is not None and gradient.contents.state == "averaged":
            self._prepare_to_average(spec, without_guard(gradient), gradient.contents.placement)
            gradient.contents.state = "accumulated"
        elif gradient is None:
            self._earlier.pop(spec, None)
        if type(plain := spec.parameter.grad) is Tensor and spec.bounds is not None and is_view(plain):
            if not self.hook.gradients_are_bucket_views:
                raise ShardedGradient.refusal("Keeping a gradient in a view of the script's own buffer")

    def _prepare_to_average(self, spec: ParameterSpec, values: Tensor, placement: Placement) -> None:
        flat, rank = flatten(values, placement.order), self.transport.rank
        if self.hook.is_lossy:
            self._earlier[spec] = flat[placement.bounds[rank] : placement.bounds[rank + 1]].clone()
        flat[: placement.bounds[rank]] = flat[placement.bounds[rank + 1] :] = 0
        if flat.data_ptr() != values.data_ptr():
            values.copy_(unflatten(flat, values.shape, placement.order))
        values.mul_(self.transport.size)

    def before_sending(self, bucket: Bucket, sync: GradientSync) -> None:
        if bucket.is_first and self._watches:
            refuse_capture(self.handle.device, "A backward pass under `shard_gradients`")
            # The gradients are guarded when the backward pass ends, where DDP would not have written them yet.
            if getattr(self.handle.model(), "require_manual_backward_finalization", False) and self.are_sharded:
                raise RuntimeError("With `shard_gradients`, turn `require_manual_backward_finalization` off.")
        if sync.in_join and (self.are_sharded or sync.joined and not all(state.is_whole for state in self.states)):
            raise RuntimeError(
                "A rank that has joined never steps its shards. Use `accelerator.join_uneven_inputs`, with "
                "`shard_gradients` off."
            )
        # Averages that this rank's backward did not reach.
        for spec, where in bucket.layout.slices.items() if self._watches else ():
            if (gradient := self.sharded(spec)) is not None and gradient.contents.state == "averaged":
                values = unflatten(bucket.buffer[where], gradient.shape, spec.order)
                self._prepare_to_average(spec, values, gradient.contents.placement)
            if gradient is not None and spec in self._earlier and spec.bounds is not None:
                shard = bucket.buffer[spec.segment(where.start).kept_by(self.transport.rank)]
                sync.take_out(shard, self._earlier[spec], times=self.transport.size)
        if bucket.is_last and self._watches:
            after_backward(self._guard)

    @torch.no_grad()
    def _guard(self) -> None:
        """Guards the gradients that DDP has just written, and fills them with NaN outside this rank's shards."""
        self._earlier.clear()
        self.are_averaged = True
        outside: list[Tensor] = []
        for spec in self._watches:
            gradient = spec.parameter.grad
            if spec.bounds is None and isinstance(gradient, ShardedGradient):
                gradient.contents.state = "whole"
            if spec.bounds is None or gradient is None:
                continue
            flat = flatten(values := without_guard(gradient), spec.order)
            placement, sizes = self._cut(spec.order, spec.bounds)
            before, own, after = flat.split_with_sizes(sizes)
            outside += before, after
            # A gradient that the script laid out in another order gives way to the copy.
            if flat.data_ptr() != values.data_ptr():
                outside.append(values)
                gradient = unflatten(flat, values.shape, spec.order)
            contents = Contents(spec.parameter, placement, self.transport)
            if isinstance(gradient, ShardedGradient):
                # In place, for the aliases that the script may hold.
                vars(gradient.contents).update(vars(contents))
            else:
                spec.parameter.grad = gradient = ShardedGradient.of(gradient, contents)
            self._contents[spec], gradient.own = gradient.contents, own
        # torch has no kernel that fills a list of tensors.
        scale_each(outside, torch.full((), math.nan, device=self.handle.device))

    def close(self) -> None:
        for watch in self._watches.values():
            watch.remove()
        self._watches.clear()
        self._contents.clear()


def gradients_of(parameters: Iterable[Tensor]) -> dict[ModelGradients, list[Tensor]]:
    """Groups `parameters` by model, leaving out models whose buckets the engine does not average."""
    found = {}
    for handle, own in process_registry().owners(parameters).items():
        if isinstance(handle, DDPHandle) and handle.bucket_hook is not None:
            listeners = handle.bucket_hook.listeners
            if not any(isinstance(listener, ModelGradients) for listener in listeners):
                listeners.append(ModelGradients(handle))
            found[next(listener for listener in listeners if isinstance(listener, ModelGradients))] = own
    return found
