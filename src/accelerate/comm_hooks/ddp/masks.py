"""
Finds the parameters whose gradients the script may be masking (setting partly to zero, as in pruning), so that a codec
which keeps zeros can be used for them.
"""

from collections.abc import Collection

import torch
import torch.distributed as dist

from ..averaging.bucket import ParameterSpec
from ..runtime.gloo import open_gloo, shared_name
from ..runtime.torch_internals import has_gradient_hook
from ..runtime.transport import Transport


class MaskWatch:
    """
    Finds the parameters that have an autograd hook on any rank. Such a hook may be zeroing a part of the gradient, as
    in pruning.

    The ranks must compare their findings, by calling `masked_keys`, in every backward pass, because a script may add a
    hook at any step, and a logger may add hooks on one rank only. They compare over gloo, with CPU tensors, so that no
    rank waits for its GPU. All ranks must construct the watch together, because it may open a gloo group.

    Args:
        specs: The descriptions of the parameters to check.
        transport: Carries the comparison if it uses gloo. Otherwise a gloo group is opened for the ranks of `group`.
    """

    def __init__(
        self, specs: Collection[ParameterSpec], group: dist.ProcessGroup, transport: Transport, device: torch.device
    ) -> None:
        self._specs = specs
        self._hosts = (
            transport if transport.is_gloo else Transport(open_gloo(group, device, shared_name(group, device)))
        )

    def masked_keys(self) -> frozenset[int]:
        """
        Returns the indices (`ParameterSpec.index`) of the parameters that have an autograd hook on any rank, which may
        be zeroing a part of the gradient. Parameters that have no elements, or that the option `exclude` names, are
        left out.

        Every rank must call this method. It blocks until all ranks have.
        """
        own = torch.tensor(
            [has_gradient_hook(spec.parameter) for spec in self._specs], dtype=torch.uint8, device="cpu"
        )
        work, everyone = self._hosts.gather_vectors(own)
        work.wait()
        flags = everyone.amax(0).tolist()
        return frozenset(spec.index for spec, flag in zip(self._specs, flags) if flag and spec.size and not spec.exact)
