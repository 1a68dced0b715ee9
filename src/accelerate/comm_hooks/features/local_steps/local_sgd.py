"""
Supports accelerate's `LocalSGD` context manager: decides which weights it averages, and compresses their changes with
the model's communication hook.
"""

from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.optim import Optimizer

from ...ddp.handle import DDPHandle
from ...preparation.registry import process_registry
from ...runtime.batched import copy_each
from ...runtime.clock import Timestamp
from ...runtime.optimizers import listen_to_steps
from ...runtime.torch_internals import version_of, without_compilation
from ...runtime.transport import all_reduce_bytes
from .exchange import WeightExchange
from .options import with_fixed_codec
from .replicas import local_steps_of


if TYPE_CHECKING:
    from ....accelerator import Accelerator


class LocalSGDWeights:
    """
    Tracks which weights are trained under one `LocalSGD` context, and averages them in compressed form if it can.

    Compression needs a DDP model with a built-in communication hook that can send any tensor, such as `int8`. What is
    sent is each weight's change since the last average, so this class then keeps a copy of the weights as they were
    before those steps. The model itself always holds this rank's own weights. If the script loads or edits weights,
    the copy is taken anew, so that compression does not round the edit as if it had been learned.

    The constructor raises `ValueError` if the model already takes local steps through `sync_every`.
    """

    _exchange: WeightExchange | None = None
    # Each parameter's version and address after the last step. Any edit changes them, except one through `data`.
    _versions: list[tuple[int, int]] = []

    def __init__(self, accelerator: "Accelerator", model: nn.Module) -> None:
        if local_steps_of(model.parameters()):
            raise ValueError("`sync_every` takes local steps already. Remove `LocalSGD`, or turn `sync_every` off.")
        self._model, self._trained = model, set[Tensor]()
        handle = process_registry().handle_of(without_compilation(model))
        hook = handle.settings.built_in if handle is not None and handle.has_hook else None
        if isinstance(handle, DDPHandle) and handle.bucket_hook and hook and hook.supports_reduce_scatter:
            self._handle = handle
            self._exchange = WeightExchange(handle, with_fixed_codec(handle.settings), handle.bucket_hook, 1)
            handle.expect_local_steps()
            listen_to_steps(self)
        else:
            accelerator._comm.expect_local_steps(accelerator)

    def _read_versions(self) -> list[tuple[int, int]]:
        """Returns each parameter's autograd version counter and memory address, which reveal edits of the weights."""
        return [(version_of(parameter), parameter.data_ptr()) for parameter in self._model.parameters()]

    def before_step(self, optimizer: Optimizer | None = None, parameters: object = None) -> None:
        """
        Copies the current weights as the starting point from which the next compressed average measures changes.

        Called before any optimizer's step, and before an average. The copy is taken only if no step has run since the
        last average, or if the weights were edited after the last step. Without compression, nothing is copied. The
        arguments are ignored.
        """
        if self._exchange is not None and self._versions != self._read_versions():
            pieces = [piece for chunk in self._exchange.chunks for piece in chunk.pieces]
            copy_each([piece.buffer for piece in pieces], [piece.weights for piece in pieces])

    def after_step(self, optimizer: Optimizer | None = None, parameters: object = None) -> None:
        """
        Records which parameters require gradients, and their version counters, so that a later edit can be noticed.

        `LocalSGD.step` calls this method. If the weights are averaged in compressed form, it is also called after any
        optimizer's step. The arguments are ignored.
        """
        self._trained.update(parameter for parameter in self._model.parameters() if parameter.requires_grad)
        self._versions = self._read_versions()

    def send_through_hook(self) -> list[Tensor]:
        """
        Averages weights in compressed form for `LocalSGD`, and returns the parameters that the caller must still
        average.

        If the model has no communication hook that can compress weights, nothing is sent, and the result is every
        parameter that is or has been trained. Otherwise all ranks must call this method, which blocks. The result is
        then only the trained parameters that the hook does not know, such as those unfrozen after DDP wrapped the
        model.
        """
        trained: list[Tensor] = [p for p in self._model.parameters() if p.requires_grad or p in self._trained]
        if self._exchange is None:
            return trained
        counters, transport, start = self._handle.counters, self._exchange.transport, Timestamp(self._handle.device)
        self.before_step()
        self._exchange.average_everything()
        # The next step fills the buffers anew, so an edit before it is noticed even through `data`.
        self._versions = []
        counters.count_plain(
            sum(all_reduce_bytes(each, transport.size) for each in trained), transport.all_reduce_fraction
        )
        counters.add_wait(start, Timestamp(transport.device))
        counters.end_step()
        # The hook knows only the parameters that were trained when DDP wrapped the model.
        return [parameter for parameter in trained if parameter not in self._handle.parameters]
