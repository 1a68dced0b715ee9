"""
The gradient of a sharded parameter: a tensor of its shape that is right only where this rank owns it.

Views and copies keep track of who owns each value, so whatever works value by value gives plain DDP's result.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

import torch
import torch.distributed as dist
from torch import Tensor

from ...runtime.batched import scale_each
from ...runtime.torch_internals import is_in_backward, without_subclasses
from .optim_internals import Operator, alias_as, is_before_ddp_forward
from .slices import Slice, calls_in, is_elementwise, map_tensors, tensors_in, without_guard


# Builds a tensor of the rank that owns each value. It is the same on every rank, so all refuse alike.
Owners = Callable[[], Tensor]

_READS_NO_VALUES = {"is_pinned", "is_same_size", "record_stream"}
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias"}
# These move the values of their first argument about.
_REARRANGES = {"cat", "flip", "gather", "index", "index_select", "roll", "stack", "_unsafe_view"}
# These change chosen values of their first argument, each by itself.
_EDITS = {"fill_diagonal_", "index_add_", "index_copy_", "index_fill_", "index_put_", "normal_", "tril_", "triu_"}
# torch does not show us `weight.data = result`, so a new tensor may take no other whole operand than a mask or scale.
_MASKS = {"clamp", "clamp_max", "clamp_min", "div", "masked_fill", "mul", "where"}
_LINEAR = {"add", "div", "mul", "sub", "zero"}
_IDEMPOTENT = (dist.ReduceOp.AVG, dist.ReduceOp.MAX, dist.ReduceOp.MIN) if dist.is_available() else ()


@dataclass
class Contents:
    """
    What the memory behind a gradient and its views holds.

    Args:
        ranks: The global ranks that it is spread over, of which this is number `rank`.
        is_whole: Whether it has been overwritten, as by `zero_`, so that every value is right.
        is_untouched: Whether it is still the average that DDP wrote.
        is_unaveraged: Whether a backward pass has added to it since. No value is right until the next exchange.
        flag: Zero, or inf or NaN if some rank's slice holds one. Until an edit or a copy could lose it, this is only
            its place in the memory.
        moved_to: The view of a rebuilt bucket that DDP has put in the gradient's place.
    """

    parameter: Tensor
    ranks: list[int]
    rank: int
    size: int
    flag: Tensor | int
    is_whole: bool = False
    is_untouched: bool = True
    is_unaveraged: bool = False
    moved_to: Tensor | None = None


class GradientSlice(Slice):
    """A gradient, or a view or copy of one, of which this rank holds only its slice of the average."""

    owners: Owners
    contents: Contents

    @classmethod
    def of(cls, tensor: Tensor, owners: Owners, contents: Contents) -> "GradientSlice":
        guarded = alias_as(cls, tensor)
        guarded.owners, guarded.contents = owners, contents
        return guarded

    @classmethod
    def refusal(cls, use: str) -> RuntimeError:
        return RuntimeError(
            f"{use} would give a wrong result: under a sharded optimizer, each rank holds only a slice of this "
            "gradient. For its norm, call `accelerator.clip_grad_norm_` on every rank; with `max_norm=float('inf')` "
            "it only measures. To update weights, pass the optimizer to `accelerator.prepare`. You may edit a "
            "gradient in place value by value, and test it with `isfinite`. For anything else, turn `shard_optimizer` "
            "and `overlap_with_ddp` off. A plain `ZeroRedundancyOptimizer` shards the state and keeps gradients whole."
        )

    def is_cut_as(self, owners: Owners) -> bool:
        return self.owners is owners or torch.equal(self.owners(), owners())

    def keep_flag(self) -> Tensor:
        if not isinstance(flag := self.contents.flag, Tensor):
            self.contents.flag = flag = without_guard(self).as_strided((), (), flag).clone()
        return flag

    def _assign(self, data: Tensor) -> None:
        if isinstance(data, GradientSlice):
            self.owners, self.contents = data.owners, data.contents
        else:
            self.contents = replace(
                self.contents, flag=data.new_zeros(()), is_whole=True, is_untouched=False, is_unaveraged=False
            )

    @classmethod
    def __torch_function__(cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> object:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("isfinite", "isinf", "isnan") and args:
            return args[0]._test(func)
        if name == "all_reduce" and args[0].contents.is_untouched:
            return args[0]._reduce_again(*args[1:], **kwargs)
        return super().__torch_function__(func, types, args, kwargs)

    def _test(self, test: Callable[[Tensor], Tensor]) -> Tensor:
        """Tests for inf or NaN. Outside this rank's slice, the answer is that for the gradient as a whole."""
        values = without_guard(self)
        if self.contents.is_whole or self.contents.is_unaveraged:
            return test(values)
        flag = self.keep_flag().to(values.device)
        if self.numel() < self.contents.parameter.numel() and not flag.isfinite():
            raise self.refusal("Testing a part of a gradient that has overflowed")
        # A NaN hides an infinity from the other ranks, so it counts as one.
        elsewhere = ~flag.isfinite() if test.__name__ == "isinf" else test(flag)
        return torch.where(self.owners().to(values.device) == self.contents.rank, test(values), elsewhere)

    def _reduce_again(
        self, op: object = None, group: dist.ProcessGroup | None = None, async_op: bool = False
    ) -> dist.Work | None:
        """`all_reduce` of an average, which under plain DDP is the same on every rank."""
        sums = op is None or op == dist.ReduceOp.SUM
        ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
        if not ((sums or op in _IDEMPOTENT) and set(ranks) <= set(self.contents.ranks)):
            raise self.refusal("`all_reduce`")
        if sums:
            self.mul_(len(ranks))
        with without_subclasses():
            return dist.all_reduce(self.new_zeros(1), group=group, async_op=True) if async_op else None

    @classmethod
    def _run(cls, operator: Operator, args: tuple, kwargs: dict) -> object:
        name = operator.overloadpacket.__name__
        if name in _READS_NO_VALUES or name.endswith("_like") or name.startswith("new_"):
            return operator(*args, **kwargs)
        # In a backward pass, DDP copies gradients to its buckets and back.
        if name == "copy_" and is_in_backward():
            return operator(*args, **kwargs)
        if name == "copy_" and not isinstance(args[0], GradientSlice) and is_before_ddp_forward():
            args[1].contents.moved_to = args[0]
            return operator(*args, **kwargs)
        if name == _UNSCALE:
            for gradient in _slices(args[0]):
                gradient.contents.is_untouched = False
            if flags := [each.contents.flag for each in _partial(args[0]) if isinstance(each.contents.flag, Tensor)]:
                args[1].masked_fill_(~torch.stack(flags).isfinite().all(), 1)
            return operator(*args, **kwargs)
        if operator.is_view:
            return _rearrange(operator, args, kwargs)
        operands = [*args, *(value for key, value in kwargs.items() if key != "out")]
        writes = name.endswith("_") or "out" in kwargs
        if not writes and not _partial(operands):
            return operator(*args, **kwargs)
        if is_elementwise(name):
            return _elementwise(operator, args, kwargs, writes)
        if name in _EDITS:
            return _edit(operator, args, kwargs)
        if name in _REARRANGES and not writes and not _partial(operands[1:]):
            return _rearrange(operator, args, kwargs)
        # It writes to an ordinary tensor, or to a gradient that is whole, and reads no slice.
        if not _partial([*operands, kwargs.get("out")]):
            return operator(*args, **kwargs)
        return NotImplemented


def scale_all(gradients: list[Tensor], factor: Tensor) -> None:
    """Multiplies `gradients` in place, without a call of `_run` for each."""
    for gradient in _slices(gradients):
        gradient.contents.is_untouched = False
    scale_each([without_guard(gradient) for gradient in gradients], factor)


def _slices(values: object) -> list[GradientSlice]:
    return [tensor for tensor in tensors_in(values) if isinstance(tensor, GradientSlice)]


def _partial(values: object) -> list[GradientSlice]:
    return [tensor for tensor in _slices(values) if not tensor.contents.is_whole]


def _agree(slices: list[GradientSlice], shape: torch.Size) -> bool:
    """Whether all have `shape`, and one rank owns the values at each place."""
    return all(other.shape == shape and other.is_cut_as(slices[0].owners) for other in slices)


def _rearrange(operator: Operator, args: tuple, kwargs: dict) -> object:
    """Runs a view or a copy that moves values about, and moves their owners in the same way."""
    name, sources = operator.overloadpacket.__name__, _slices(args[0])
    if len(sources) < len(list(tensors_in(args[0]))) or name == "as_strided":
        return NotImplemented
    if not operator.is_view and any(source.contents.is_unaveraged for source in sources):
        return NotImplemented
    result = operator(*args, **kwargs)
    if name in ("detach", "alias"):
        return GradientSlice.of(result, sources[0].owners, sources[0].contents)
    # Not the tensors themselves, whose memory this would keep.
    maps, many = [source.owners for source in sources], isinstance(args[0], list)
    rest = map_tensors(lambda index: index.to("cpu", copy=True), args[1:])
    assert isinstance(rest, tuple)

    def wrap(tensor: Tensor, index: int | None) -> Tensor:
        shape = tensor.shape

        def owners() -> Tensor:
            if name in _RESHAPES:
                return maps[0]().reshape(shape)
            moved = operator([each() for each in maps] if many else maps[0](), *rest, **kwargs)
            return moved if index is None else moved[index]

        contents = sources[0].contents if operator.is_view else _of_copy(sources, tensor)
        return GradientSlice.of(tensor, owners, contents)

    return wrap(result, None) if isinstance(result, Tensor) else [wrap(*pair[::-1]) for pair in enumerate(result)]


def _of_copy(sources: list[GradientSlice], copy: Tensor) -> Contents:
    untouched = all(source.contents.is_untouched for source in sources)
    flag = reduce(torch.add, (source.keep_flag() for source in sources))
    return replace(sources[0].contents, size=copy.numel(), flag=flag, is_whole=False, is_untouched=untouched)


def _after(kind: str, flag: Tensor) -> Tensor:
    """The flag once all values have gone through that operator. Mending only some is taken to leave the overflow."""
    if kind == "nan_to_num":
        return torch.zeros_like(flag)
    return flag.masked_fill(flag.isinf(), 0) if kind in ("clamp", "clamp_max") else flag


def _elementwise(operator: Operator, args: tuple, kwargs: dict, writes: bool) -> object:
    name = operator.overloadpacket.__name__
    kind, calls = name.removeprefix("_foreach_").removesuffix("_"), calls_in(name, args)
    targets = [kwargs.get("out", call[0]) if writes else None for call in calls]
    overwrites = kind in ("copy", "fill", "zero")
    named = [value for key, value in kwargs.items() if key != "out"]
    reads = [list(tensors_in(call[overwrites:], named)) for call in calls]
    if not all(_may_write(kind, *pair) if writes else _may_combine(kind, pair[1]) for pair in zip(targets, reads)):
        return NotImplemented
    if writes:
        for target, read in zip(targets, reads):
            if isinstance(target, GradientSlice):
                _note_write(kind, target, _partial(read))
        return operator(*args, **kwargs)
    result = operator(*args, **kwargs)
    results = []
    for tensor, sources in zip(tensors_in(result), map(_partial, reads)):
        if sources:
            contents = _of_copy(sources, tensor)
            contents.is_untouched &= kind in ("clone", "_to_copy")
            contents.flag = _after(kind, reduce(torch.add, (source.keep_flag() for source in sources)))
            tensor = GradientSlice.of(tensor, sources[0].owners, contents)
        results.append(tensor)
    return results[0] if isinstance(result, Tensor) else results


def _shares_memory(tensor: Tensor, other: Tensor | None) -> bool:
    return other is not None and tensor.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def _may_write(kind: str, target: object, read: list[Tensor]) -> bool:
    sources = _partial(read)
    if not isinstance(target, GradientSlice):
        return not sources
    if target.contents.is_unaveraged:
        return kind in _LINEAR and all(source is target for source in sources)
    if sources and not _shares_memory(target, target.contents.parameter.grad) and not _may_combine(kind, read):
        return False
    return _agree([target, *sources], target.shape) and not any(other.contents.is_unaveraged for other in sources)


def _may_combine(kind: str, read: list[Tensor]) -> bool:
    if not (sources := _partial(read)):
        return True
    for tensor in read:
        if tensor.numel() > 1 and not isinstance(tensor, GradientSlice):
            is_mask = kind in _MASKS and (kind != "where" or tensor.dtype == torch.bool)
            if not is_mask or _shares_memory(tensor, sources[0].contents.parameter):
                return False
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in read))
    return _agree(sources, shape) and not any(source.contents.is_unaveraged for source in sources)


def _note_write(kind: str, target: GradientSlice, sources: list[GradientSlice]) -> None:
    """Notes that `target` is about to be computed from these slices, or with none to be overwritten."""
    contents, is_all = target.contents, target.numel() == target.contents.size
    contents.is_untouched = False
    if is_all and not sources:
        contents.is_whole, contents.is_unaveraged = True, False
    elif not (contents.is_unaveraged or (contents.is_whole and not sources)):
        flag = reduce(torch.add, (each.keep_flag() for each in (sources if is_all else _partial([target, *sources]))))
        contents.is_whole, contents.flag = False, _after(kind, flag) if is_all else flag


def _edit(operator: Operator, args: tuple, kwargs: dict) -> object:
    target, sources = args[0], _partial([*args[1:], *kwargs.values()])
    if not isinstance(target, GradientSlice):
        return NotImplemented if sources else operator(*args, **kwargs)
    if target.contents.is_unaveraged or (sources and not _puts_in_place(operator, args)):
        return NotImplemented
    target.keep_flag()
    target.contents.is_untouched = False
    target.contents.is_whole &= not sources
    return operator(*args, **kwargs)


def _puts_in_place(operator: Operator, args: tuple) -> bool:
    """Whether it is `gradient[test of gradient] = number`, or `gradient[index] = function of gradient[index]`."""
    if operator.overloadpacket.__name__ != "index_put_":
        return False
    target, indices, values = args[:3]
    if masks := _partial(indices):
        is_number = values.numel() == 1 and not _partial(values)
        return is_number and masks[0].dtype == torch.bool and _agree([target, *masks], target.shape)
    on_host = map_tensors(Tensor.cpu, indices)
    return values.is_cut_as(lambda: torch.ops.aten.index.Tensor(target.owners(), on_host))
