"""
Makes DDP reduce-scatter a model's gradients, and keeps those gradients safe to use between backward passes.

After a reduce-scatter, a gradient holds the average only in this rank's shard. On W ranks it is treated like this:

1. When the backward pass ends, the rest of the gradient is filled with NaN, and `.grad` becomes a `ShardedGradient`,
   which raises on any use that needs the rest.
2. If another backward pass is about to add to the gradient, the shard is multiplied by W and the rest is zeroed. The
   mean of these tensors over the ranks is then the old average.
3. So the next reduce-scatter gives the old average plus the new one, as gradient accumulation does under plain DDP.

Under a lossy hook, the old average is subtracted before step 3 and added back afterwards, so that it is not rounded a
second time.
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
from .guarded_gradient import GradientContents, ShardedGradient
from .optim_internals import is_view
from .placement import Placement
from .state import ShardedState


def _cut(rank: int, order: tuple[int, ...], bounds: tuple[int, ...]) -> tuple[Placement, tuple[int, int, int]]:
    """
    Returns a `Placement` (a record of how a gradient is divided among the ranks), and how many of the gradient's
    values lie before, in and after the shard of `rank`. The gradient is flattened with its dimensions in `order`, and
    rank `r` owns the values `bounds[r]:bounds[r + 1]`.
    """
    return Placement(order, bounds), (bounds[rank], bounds[rank + 1] - bounds[rank], bounds[-1] - bounds[rank + 1])


class ModelGradients:
    """
    Manages one DDP model's gradients for sharded optimizers. After a reduce-scatter, it protects each `.grad` from
    uses that need other ranks' shards, and keeps gradient accumulation correct.

    Optimizers say through `request` how each gradient is to be divided. This package's DDP communication hook calls
    `before_sending` for each bucket.

    Args:
        handle: This package's record of the prepared model, which holds the hook and the process group.

    Attributes:
        states: The `ShardedState` (the keeper of `optimizer.state`) of each sharded optimizer of this model.
        are_averaged: Whether the sharded gradients have been reduce-scattered, and no backward pass has added to them
            since. The value is the same on every rank.
    """

    def __init__(self, handle: DDPHandle) -> None:
        assert handle.bucket_hook is not None and handle.settings.built_in is not None
        self.handle, self.hook = handle, handle.bucket_hook
        self.transport = Transport(handle.group, handle.topology, handle.counters.count_bytes, handle.device)
        self.states: WeakSet[ShardedState] = WeakSet()
        self.are_averaged = False
        self._supports_reduce_scatter = handle.settings.built_in.supports_reduce_scatter
        self._cut = cache(partial(_cut, handle.group.rank()))
        self._requested: set[ParameterSpec] = set()
        self._watches: dict[ParameterSpec, AccumulationWatch] = {}
        self._contents: dict[ParameterSpec, GradientContents] = {}
        # During gradient accumulation, copies of this rank's shards of the earlier average. A lossy hook must not
        # round those values a second time.
        self._earlier: dict[ParameterSpec, Tensor] = {}

    @property
    def are_sharded(self) -> bool:
        """Whether any gradient of the model is reduce-scattered."""
        return any(spec.bounds is not None for spec in self._watches)

    def request(self, parameter: Tensor, bounds: tuple[int, ...] | None) -> None:
        """
        Asks that the gradient of `parameter` be reduce-scattered, with rank `r` getting `bounds[r]:bounds[r + 1]`.

        The gradient is all-reduced instead, and so stays whole, in these cases:

        - `bounds` is `None`, or an earlier request asked for something else.
        - The hook cannot reduce-scatter.
        - The gradient is sparse or complex, or the bucket stores it in another memory order than the parameter has.
        """
        spec = self.hook.specs[parameter]
        conflicts = (spec in self._requested and spec.bounds != bounds) or spec.order != memory_order(parameter)
        self._requested.add(spec)
        shardable = self._supports_reduce_scatter and not (spec.sparse or parameter.is_complex())
        spec.bounds = bounds if shardable and not conflicts else None
        self.hook.layouts.clear()
        if spec not in self._watches and spec.bounds is not None:
            self._watches[spec] = AccumulationWatch(parameter, partial(self._before_accumulating, spec))

    def sharded(self, spec: ParameterSpec) -> ShardedGradient | None:
        """
        Returns the `.grad` of the parameter that `spec` describes, if only this rank's shard of it is valid. Returns
        `None` if the gradient is missing or whole, and raises if it is another parameter's sharded gradient.

        When DDP rebuilds its buckets, it may replace `.grad` with a plain view of a new bucket. This method then wraps
        that view again in `ShardedGradient`, the tensor subclass that refuses unsafe operators.
        """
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
        """
        Raises if a backward pass has added to a sharded gradient since that gradient's last reduce-scatter. Each of
        `specs` describes one parameter to check.
        """
        if any(gradient.contents.state != "averaged" for gradient in map(self.sharded, specs) if gradient is not None):
            raise RuntimeError(
                "A backward pass that DDP did not synchronise has added to sharded gradients, so the optimizer cannot "
                "step. Add that term to the loss, run its backward first, or turn `shard_gradients` off."
            )

    def _before_accumulating(self, spec: ParameterSpec, new_gradients: tuple) -> None:
        """
        Makes a reduce-scattered gradient ready for gradient accumulation. Autograd calls it just before adding to the
        `.grad` of the parameter that `spec` describes. `new_gradients` is not used.

        If `.grad` holds this rank's shard of an average, the shard is multiplied by the world size and the rest is
        zeroed. The next average over the ranks then includes the old one. The method raises if a gradient that is to
        be sharded is a view of a buffer of the script's own.
        """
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
        """
        Multiplies this rank's shard of `values` by the world size and zeroes the rest, in place, so that averaging
        over the ranks gives back every rank's shard.

        `values` is the reduce-scattered gradient of the parameter that `spec` describes, and `placement` says where
        the shards lie. If the communication hook is lossy, a copy of the shard is saved first, so that those values
        can bypass the next compression.
        """
        flat, rank = flatten(values, placement.order), self.transport.rank
        if self.hook.is_lossy:
            self._earlier[spec] = flat[placement.bounds[rank] : placement.bounds[rank + 1]].clone()
        flat[: placement.bounds[rank]] = flat[placement.bounds[rank + 1] :] = 0
        if flat.data_ptr() != values.data_ptr():
            values.copy_(unflatten(flat, values.shape, placement.order))
        values.mul_(self.transport.size)

    def before_sending(self, bucket: Bucket, sync: GradientSync) -> None:
        """
        Prepares the gradients in a DDP bucket for the reduce-scatter, so that averages left by an earlier backward
        pass are carried over correctly. The communication hook calls it for each bucket. `sync` is the record of this
        backward pass's gradient exchange.

        The method raises in situations that sharding cannot handle, such as sharded gradients under torch's `Join`. If
        the model has sharded gradients, the last bucket also schedules them to be wrapped, when the backward pass
        ends, in a tensor subclass that refuses unsafe operators.
        """
        if bucket.is_first and self._watches:
            refuse_capture(self.handle.device, "A backward pass under `shard_gradients`")
            # `_guard` runs when the backward pass ends. With manual finalization, DDP has not written the gradients by
            # then.
            if getattr(self.handle.model(), "require_manual_backward_finalization", False) and self.are_sharded:
                raise RuntimeError("With `shard_gradients`, turn `require_manual_backward_finalization` off.")
        if sync.in_join and (self.are_sharded or (sync.joined and not all(state.is_whole for state in self.states))):
            raise RuntimeError(
                "A rank that has joined never steps its shards. Use `accelerator.join_uneven_inputs`, with "
                "`shard_gradients` off."
            )
        # A gradient that is still "averaged" belongs to a parameter that this rank's backward pass did not use.
        # `_before_accumulating` has not run for it, so it is prepared here, in the bucket.
        for spec, where in bucket.layout.slices.items() if self._watches else ():
            if (gradient := self.sharded(spec)) is not None and gradient.contents.state == "averaged":
                values = unflatten(bucket.buffer[where], gradient.shape, spec.order)
                self._prepare_to_average(spec, values, gradient.contents.placement)
            if gradient is not None and spec in self._earlier and spec.bounds is not None:
                shard = bucket.buffer[spec.segment(where.start).result_slice(self.transport.rank)]
                sync.take_out(shard, self._earlier[spec], times=self.transport.size)
        if bucket.is_last and self._watches:
            after_backward(self._guard)

    @torch.no_grad()
    def _guard(self) -> None:
        """
        Fills each gradient that was just reduce-scattered with NaN outside this rank's shard, and wraps it in
        `ShardedGradient`, a tensor subclass that raises on uses that need the other shards.

        It runs at the end of the backward pass, after DDP has written the results to `.grad`.
        """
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
            # If the script gave the gradient another memory order, `flat` is a copy. The copy becomes the gradient,
            # and the original is filled with NaN.
            if flat.data_ptr() != values.data_ptr():
                outside.append(values)
                gradient = unflatten(flat, values.shape, spec.order)
            contents = GradientContents(spec.parameter, placement, self.transport)
            if isinstance(gradient, ShardedGradient):
                # Updated in place, because the script may hold aliases that share this object.
                vars(gradient.contents).update(vars(contents))
            else:
                spec.parameter.grad = gradient = ShardedGradient.of(gradient, contents)
            self._contents[spec], gradient.own = gradient.contents, own
        # torch has no kernel that fills a list of tensors, so they are multiplied by NaN.
        scale_each(outside, torch.full((), math.nan, device=self.handle.device))

    def close(self) -> None:
        for watch in self._watches.values():
            watch.remove()
        self._watches.clear()
        self._contents.clear()


def gradients_of(parameters: Iterable[Tensor]) -> dict[ModelGradients, list[Tensor]]:
    """
    Groups `parameters` by their prepared DDP model. Returns a dictionary from each model's `ModelGradients` (the
    manager of its sharded gradients) to the parameters of that model.

    A `ModelGradients` is created on first use. Parameters of models that do not run this package's DDP communication
    hook are left out.
    """
    found = {}
    for handle, own in process_registry().owners(parameters).items():
        if isinstance(handle, DDPHandle) and handle.bucket_hook is not None:
            listeners = handle.bucket_hook.listeners
            if not any(isinstance(listener, ModelGradients) for listener in listeners):
                listeners.append(ModelGradients(handle))
            found[next(listener for listener in listeners if isinstance(listener, ModelGradients))] = own
    return found
