"""Finds the parameters that have a gradient hook of their own, with which the script may be masking them."""

from collections.abc import Collection

import torch
import torch.distributed as dist

from ..averaging.bucket import ParameterSpec
from ..runtime.gloo import open_gloo, shared_name
from ..runtime.torch_internals import has_gradient_hook
from ..runtime.transport import Transport


class MaskWatch:
    """
    Asks all ranks in each sync, since a script may add a hook at any step, and a logger on one rank only. The hosts
    talk over gloo, so none waits for its device. All ranks must construct it together.
    """

    def __init__(
        self, specs: Collection[ParameterSpec], group: dist.ProcessGroup, transport: Transport, device: torch.device
    ) -> None:
        self._specs = specs
        self._hosts = (
            transport if transport.is_gloo else Transport(open_gloo(group, device, shared_name(group, device)))
        )

    def masked_keys(self) -> frozenset[int]:
        own = torch.tensor(
            [has_gradient_hook(spec.parameter) for spec in self._specs], dtype=torch.uint8, device="cpu"
        )
        work, everyone = self._hosts.gather_vectors(own)
        work.wait()
        flags = everyone.amax(0).tolist()
        return frozenset(spec.index for spec, flag in zip(self._specs, flags) if flag and spec.size and not spec.exact)
