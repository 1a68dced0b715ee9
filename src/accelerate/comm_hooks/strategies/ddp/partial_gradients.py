"""
Gradients of which a rank holds only its shard of the average, and zeros elsewhere.

Another backward may add to such a gradient. Multiplying it by the world size first makes the next average come out
as the old average plus the new one, as under plain DDP.
"""

from collections.abc import Callable, Container

from torch import Tensor

from ...reducers.bucket import Bucket, ParameterSpec
from ...runtime.torch_internals import after_backward, without_subclasses
from .accumulation import AccumulationWatch


_NORMS = {"norm", "_foreach_norm", "linalg_norm", "linalg_vector_norm", "linalg_matrix_norm"}


def _holds_partial(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return any(isinstance(item, PartialGradient) for item in value)
    return isinstance(value, PartialGradient)


class PartialGradient(Tensor):
    """A gradient that refuses two uses that would be silently wrong: taking its norm, and updating weights."""

    @classmethod
    def __torch_function__(cls, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> object:
        name = getattr(func, "__name__", "")
        if name in _NORMS:
            raise RuntimeError(
                "With a sharded optimizer each rank holds only a slice of the averaged gradient, so its norm would be "
                "wrong. Call `accelerator.clip_grad_norm_` on every rank instead of `torch.nn.utils.clip_grad_norm_`. "
                "With `max_norm=float('inf')` it only measures."
            )
        in_place = name.endswith("_") and not name.endswith("__") and name != "copy_"
        if in_place and args and not _holds_partial(args[0]) and "amp" not in name:
            raise RuntimeError(
                f"`{name}` would update a tensor with a gradient of which this rank holds only a slice. Pass every "
                "optimizer of these parameters to `accelerator.prepare`, or do not shard the optimizer."
            )
        with without_subclasses():
            result = func(*args, **(kwargs or {}))
            if name == "detach" or func == Tensor.data.__get__:  # type: ignore[attr-defined]
                result.__class__ = cls
        return result


class PartialGradients:
    """Keeps track of which of a model's gradients are partial."""

    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._watches: dict[ParameterSpec, AccumulationWatch] = {}
        self._partial: set[ParameterSpec] = set()
        # Multiplied, and waiting for an exchange to average them.
        self._restored: set[ParameterSpec] = set()
        # Whether no backward has run since the last exchange. Unlike the sets, this is the same on every rank.
        self.are_averaged = False

    @property
    def in_use(self) -> bool:
        return any(spec.bounds is not None for spec in self._watches)

    def watch(self, spec: ParameterSpec) -> None:
        if spec not in self._watches:
            self._watches[spec] = AccumulationWatch(spec.parameter, lambda: self._restore(spec))

    def _restore(self, spec: ParameterSpec) -> None:
        """Makes a partial gradient fit to be added to and averaged again."""
        if spec in self._partial and (gradient := spec.parameter.grad) is not None:
            gradient.__class__ = Tensor
            gradient.detach().mul_(self._world_size)
            self._restored.add(spec)
        self._partial.discard(spec)
        self.are_averaged = False

    def require_exchanged(self, parameters: Container[Tensor]) -> None:
        """Raises if a backward pass has added to one of their partial gradients, and DDP has not averaged it."""
        if any(spec.parameter in parameters and spec.parameter.grad is not None for spec in self._restored):
            raise RuntimeError(
                "A backward pass that DDP did not synchronise has added to gradients of which this rank holds only "
                "slices, so the sharded optimizer cannot step. Add that term to the loss, or run its backward first."
            )

    def restore_in(self, bucket: Bucket) -> bool:
        """As `_restore`, for gradients that this rank's backward never reached. Returns whether there were any."""
        missed = self._partial.intersection(bucket.layout.spans) if self._partial else ()
        for spec in missed:
            bucket.layout.spans[spec].of(bucket.buffer).mul_(self._world_size)
        return bool(missed)

    def mark_after_backward(self) -> None:
        """Makes the sharded gradients `PartialGradient`s once DDP has written them."""
        if self._watches and (self._partial or self._restored or self.in_use):
            after_backward(self._mark)

    def _mark(self) -> None:
        self._restored, self.are_averaged = set(), True
        self._partial = {spec for spec in self._watches if spec.bounds is not None}
        for spec in self._watches:
            if spec.parameter.grad is not None:
                spec.parameter.grad.__class__ = PartialGradient if spec in self._partial else Tensor

    def close(self) -> None:
        for watch in self._watches.values():
            watch.remove()
        self._watches.clear()
