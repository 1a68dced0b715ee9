"""
Gradients of which a rank holds only its shard of the average, and zeros elsewhere.

Another backward may add to such a gradient. Multiplying it by the world size first makes the next average come out
as the old average plus the new one, as under plain DDP.
"""

from collections.abc import Iterable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from ...averaging.base import GradientSync
from ...averaging.bucket import Bucket, ParameterSpec
from ...collectives.memory_order import flatten, memory_order, unflatten
from ...collectives.overflow import place_of_flag
from ...ddp.accumulation import AccumulationWatch
from ...ddp.handle import DDPHandle
from ...registry import process_registry
from ...runtime.torch_internals import after_backward, without_subclasses
from .gradient_slice import Contents, GradientSlice, Owners
from .optim_internals import is_view
from .slices import without_guard


def _owners(shape: torch.Size, order: tuple[int, ...], bounds: tuple[int, ...]) -> Tensor:
    flat = torch.empty(bounds[-1], dtype=torch.int16, device="cpu")
    for rank, (start, stop) in enumerate(zip(bounds, bounds[1:])):
        flat[start:stop] = rank
    return unflatten(flat, shape, order)


class PartialGradients:
    """
    Guards a model's sharded gradients between backward passes, and makes them fit for the next one.
    """

    def __init__(self, handle: DDPHandle) -> None:
        assert handle.bucket_hook is not None and handle.settings.built_in is not None
        self.handle, self.hook = handle, handle.bucket_hook
        self._ranks, self._rank = dist.get_process_group_ranks(handle.group), handle.group.rank()
        self._in_buckets = self.hook.gradients_are_bucket_views
        self._scatters = handle.settings.built_in.scatters
        self._requested: set[ParameterSpec] = set()
        self._watches: dict[ParameterSpec, AccumulationWatch] = {}
        self._owners: dict[ParameterSpec, Owners] = {}
        # By the address of each gradient that was last guarded.
        self._contents: dict[tuple[ParameterSpec, int], Contents] = {}
        # The last guard of each view of a bucket.
        self._views: dict[ParameterSpec, GradientSlice] = {}
        # Whether no backward has run since the last exchange. It is the same on every rank.
        self.are_averaged = False

    @property
    def in_use(self) -> bool:
        return any(spec.bounds is not None for spec in self._watches)

    def request(self, parameter: Tensor, bounds: tuple[int, ...] | None) -> None:
        """
        Asks for a gradient to be reduce-scattered at `bounds`, or with `None` to be whole on every rank. If two
        optimizers ask for different things, it stays whole.
        """
        spec = self.hook.specs[parameter]
        conflicts = spec in self._requested and spec.bounds != bounds or spec.order != memory_order(parameter)
        self._requested.add(spec)
        shardable = self._scatters and not (spec.sparse or parameter.is_complex())
        spec.bounds = bounds if shardable and not conflicts else None
        self.hook.layouts.clear()
        self.watch(spec)

    def before_sending(self, bucket: Bucket, sync: GradientSync) -> None:
        if bucket.is_first and sync.in_join and self.in_use:
            raise RuntimeError("A rank that has joined never steps its slices. Do not join with a sharded optimizer.")
        self.restore_in(bucket)
        if bucket.is_last:
            self.guard_after_backward()

    def watch(self, spec: ParameterSpec) -> None:
        if spec not in self._watches and spec.bounds is not None:
            self._watches[spec] = AccumulationWatch(spec.parameter, lambda: self._before_accumulating(spec))
            self._owners[spec] = partial(_owners, spec.parameter.shape, spec.order, spec.bounds)

    def _gradient(self, spec: ParameterSpec) -> Tensor | None:
        """The parameter's gradient, guarded again if DDP has moved it to a new bucket."""
        gradient, before = spec.parameter.grad, self._views.get(spec)
        if gradient is not None and before is not None and before.contents.moved_to is gradient:
            before.keep_flag()
            before.contents.moved_to = None
            spec.parameter.grad = self._views[spec] = GradientSlice.of(gradient, before.owners, before.contents)
        return spec.parameter.grad

    def _before_accumulating(self, spec: ParameterSpec) -> None:
        self.are_averaged = False
        gradient = self._gradient(spec)
        if isinstance(gradient, GradientSlice):
            if gradient.contents.is_whole:
                spec.parameter.grad = without_guard(gradient)
            elif not gradient.contents.is_unaveraged:
                self._restore(spec, gradient, without_guard(gradient))
                gradient.contents.is_unaveraged, gradient.contents.is_untouched = True, False
        elif gradient is not None and spec.bounds is not None and is_view(gradient) and not self._in_buckets:
            raise RuntimeError(
                "A gradient is a view of a buffer of the script's, which under a sharded optimizer would hold only "
                "this rank's slices. Let backward allocate the gradients, or turn `shard_optimizer` off."
            )

    def _restore(self, spec: ParameterSpec, gradient: GradientSlice, values: Tensor) -> None:
        """Makes `values`, which hold `gradient`, fit to be added to and averaged again."""
        self._require_own_slice(spec, gradient)
        if spec.bounds is None:
            values.masked_fill_(self._owners[spec]().to(values.device) != self._rank, 0)
        else:
            flat = flatten(values, spec.order)
            flat[: spec.bounds[self._rank]] = flat[spec.bounds[self._rank + 1] :] = 0
            if flat.data_ptr() != values.data_ptr():
                values.copy_(unflatten(flat, values.shape, spec.order))
        values.mul_(len(self._ranks))

    def _require_own_slice(self, spec: ParameterSpec, gradient: GradientSlice) -> None:
        if not gradient.is_cut_as(self._owners[spec]):
            raise gradient.refusal("Assigning one gradient's values to other places")

    def require_averaged(self, specs: Iterable[ParameterSpec]) -> None:
        """Raises unless each of their gradients is whole, or holds this rank's slice of an average."""
        for spec in specs:
            if isinstance(gradient := self._gradient(spec), GradientSlice) and not gradient.contents.is_whole:
                if gradient.contents.is_unaveraged:
                    raise RuntimeError(
                        "A backward pass that DDP did not synchronise has added to gradients of which this rank holds "
                        "only slices, so the sharded optimizer cannot step. Add that term to the loss, or run its "
                        "backward first."
                    )
                if spec not in self._owners:
                    raise gradient.refusal("Assigning it to a parameter that is not sharded")
                self._require_own_slice(spec, gradient)

    def restore_in(self, bucket: Bucket) -> bool:
        """Restores the gradients that this rank's backward never reached. Returns whether there were any."""
        restored = False
        for spec, span in bucket.layout.spans.items() if self._watches else ():
            gradient = self._gradient(spec)
            if isinstance(gradient, GradientSlice) and spec in self._owners:
                if not (gradient.contents.is_whole or gradient.contents.is_unaveraged):
                    self._restore(spec, gradient, unflatten(span.of(bucket.buffer), gradient.shape, spec.order))
                    restored = True
        return restored

    def guard_after_backward(self) -> None:
        """Makes the sharded gradients `GradientSlice`s once DDP has written them."""
        if self._watches:
            after_backward(self._guard)

    def _guard(self) -> None:
        self.are_averaged, known = True, {}
        for spec, owners in self._owners.items():
            if (gradient := spec.parameter.grad) is None:
                continue
            with without_subclasses():
                flag = int(gradient.storage_offset()) + place_of_flag(
                    spec.bounds or (0, 1), self._rank if spec.bounds else 0
                )
                address = gradient.data_ptr()
            contents = Contents(spec.parameter, self._ranks, self._rank, spec.size, flag, is_whole=spec.bounds is None)
            # In place, for the views and earlier guards of this memory that the script may hold.
            before = gradient.contents if isinstance(gradient, GradientSlice) else self._contents.get((spec, address))
            if before is not None:
                vars(before).update(vars(contents))
            known[spec, address] = contents = before or contents
            if isinstance(gradient, GradientSlice):
                gradient.owners = owners
            elif spec.bounds is not None:
                spec.parameter.grad = gradient = GradientSlice.of(gradient, owners, contents)
            if self._in_buckets and isinstance(gradient, GradientSlice):
                self._views[spec] = gradient
        self._contents = known

    def close(self) -> None:
        for watch in self._watches.values():
            watch.remove()
        self._watches.clear()
        self._views.clear()


def _listening_to(handle: object) -> PartialGradients | None:
    listeners = handle.bucket_hook.listeners if isinstance(handle, DDPHandle) and handle.bucket_hook else ()
    return next((listener for listener in listeners if isinstance(listener, PartialGradients)), None)


def any_in_use() -> bool:
    """Whether any model of this process has sharded gradients."""
    return any(each.in_use for each in filter(None, map(_listening_to, process_registry().handles())))


def partial_gradients_of(parameters: Iterable[Tensor]) -> dict[PartialGradients, list[Tensor]]:
    """That of each model whose buckets the engine averages, with its own of `parameters`."""
    found = {}
    for handle, own in process_registry().owners(parameters).items():
        if isinstance(handle, DDPHandle) and handle.bucket_hook is not None:
            if (gradients := _listening_to(handle)) is None:
                handle.bucket_hook.listeners.append(gradients := PartialGradients(handle))
            found[gradients] = own
    return found
