"""Decides what the base's `LocalSGD` averages, and how."""

from typing import TYPE_CHECKING

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...ddp.parameters import names_of
from ...registry import process_registry
from ...runtime.clock import Timestamp
from ...runtime.torch_internals import without_compilation
from ...runtime.transport import all_reduce_bytes
from . import with_fixed_codec
from .replicas import local_steps_of
from .weight_average import WeightAverage


if TYPE_CHECKING:
    from ....accelerator import Accelerator


class LocalSGDWeights:
    """The weights that have been trained, which go through the model's hook if it has one that can send them."""

    def __init__(self, accelerator: "Accelerator", model: nn.Module) -> None:
        if local_steps_of(model.parameters()):
            raise ValueError("`sync_every` takes local steps already. Remove `LocalSGD`, or turn `sync_every` off.")
        self._model, self._trained, self._average = model, set[Tensor](), None
        self._handle = handle = process_registry().handle_of(replica := without_compilation(model))
        settings = None if handle is None or not handle.has_hook else handle.settings
        if handle and settings and settings.built_in and settings.built_in.scatters:
            assert isinstance(replica, DistributedDataParallel)
            self._average = WeightAverage(handle, with_fixed_codec(settings), names_of(replica))
            handle.expect_local_steps()
        else:
            accelerator._comm.expect_local_steps(accelerator)

    def after_step(self) -> None:
        self._trained.update(parameter for parameter in self._model.parameters() if parameter.requires_grad)
        if self._average is not None:
            self._average.after_training()

    def send_through_hook(self) -> list[Tensor]:
        """Averages the trained weights if there is a hook. Returns those that are left for the caller to average."""
        trained: list[Tensor] = [p for p in self._model.parameters() if p.requires_grad or p in self._trained]
        if self._average is None or self._handle is None:
            return trained
        meter, transport = self._handle.meter, self._average.transport
        start = Timestamp(transport.device)
        self._average.average()
        meter.count_plain(
            sum(all_reduce_bytes(each, transport.size) for each in trained), transport.all_reduce_fraction
        )
        meter.add_wait(start, Timestamp(transport.device))
        meter.end_step()
        return []
