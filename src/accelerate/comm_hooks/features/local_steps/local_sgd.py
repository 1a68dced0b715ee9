"""Decides which weights the base's `LocalSGD` averages, and sends their changes through the model's hook."""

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
    The weights that one `LocalSGD` has trained.

    Under `LocalSGD` the model always holds this rank's own weights. The exchange's buffers hold the weights as they
    were before the steps since the last average. If the script loads or edits weights, the buffers are filled anew, so
    that the codec does not round the edit as if it had been learned.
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
        return [(version_of(parameter), parameter.data_ptr()) for parameter in self._model.parameters()]

    def before_step(self, optimizer: Optimizer | None = None, parameters: object = None) -> None:
        if self._exchange is not None and self._versions != self._read_versions():
            pieces = [piece for chunk in self._exchange.chunks for piece in chunk.pieces]
            copy_each([piece.buffer for piece in pieces], [piece.weights for piece in pieces])

    def after_step(self, optimizer: Optimizer | None = None, parameters: object = None) -> None:
        """Records which weights are trained, and their versions. Called after any step, and by `LocalSGD.step`."""
        self._trained.update(parameter for parameter in self._model.parameters() if parameter.requires_grad)
        self._versions = self._read_versions()

    def send_through_hook(self) -> list[Tensor]:
        """Averages the trained weights if there is a hook. Returns those that are left for the caller to average."""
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
