"""
The units in which residuals are kept. Each follows its gradient's size, in steps of a power of two.

While that size is steady, error feedback is exact. When it jumps, as under a new loss scale or in a spike, the
residual jumps with it, so nothing needs to know what the loop has done.
"""

import math
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from ...averaging.bucket import ParameterSpec
from ...codecs.transfer import to_device
from ...runtime.batched import sums_of_magnitudes


class Units:
    """
    Attributes:
        last: Each parameter's unit in its last step. It is the same on every rank.
        missing: The parameters whose residual was loaded without one, and so is in the gradient's own terms.
    """

    def __init__(self) -> None:
        self.last: dict[ParameterSpec, float] = {}
        self.missing: set[ParameterSpec] = set()

    def for_groups(self, groups: Sequence[Sequence[ParameterSpec]], norms: Tensor) -> Tensor:
        """A unit for each group of parameters. `norms` holds their gradients' L1 norms, as squares halve the range."""
        known = [next((self.last[spec] for spec in group if spec in self.last), 0) for group in groups]
        numbers = torch.tensor(known + [s.size for group in groups for s in group], dtype=norms.dtype, device="cpu")
        last, sizes = to_device(numbers, norms.device).split([len(groups), len(norms)])
        sizes = sizes * norms.ne(0)
        if len(norms) > len(groups):
            norms, sizes = (sums_of_magnitudes(each.split(list(map(len, groups)))) for each in (norms, sizes))
        means = norms / sizes.clamp(min=1)
        return torch.where(last == 0, means, last * (means / last).log2().round().exp2())

    def load(self, units: Mapping[Tensor, float], residuals: Collection[Tensor], specs: set[ParameterSpec]) -> None:
        self.last = {spec: unit for spec, unit in self.last.items() if spec not in specs}
        self.last.update({spec: units[spec.parameter] for spec in specs if spec.parameter in units})
        self.missing -= specs
        self.missing |= {spec for spec in specs if spec.parameter in residuals and spec not in self.last}

    def fill_missing(self, groups: Sequence[Sequence[ParameterSpec]], units: Tensor) -> dict[ParameterSpec, float]:
        """The first usable units of those that lacked one."""
        pairs = zip(groups, units.tolist() if self.missing else ())
        found = {spec: unit for group, unit in pairs for spec in group if spec in self.missing and 0 < unit < math.inf}
        self.last.update(found)
        self.missing.difference_update(found)
        return found
