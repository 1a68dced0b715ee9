"""
Chooses the *unit* in which each residual is stored, so that a residual grows and shrinks with its gradient.

A residual is the part of earlier gradients that PowerSGD has not sent yet. It is stored divided by its unit. The unit
follows the gradient's mean magnitude, but changes only by powers of two. While the gradient's size is steady, the unit
stays the same and error feedback is exact. When the size jumps, as after a new loss scale or a gradient spike, the
unit jumps and takes the residual with it. PowerSGD therefore does not need to be told about a `GradScaler`, clipping
or a skipped step.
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
    Tracks each parameter's *unit*, a number near the mean magnitude of its gradient.

    The parameter's residual (the part of earlier gradients that PowerSGD has not sent yet) is stored divided by the
    unit, so that the residual follows a changing loss scale.

    Attributes:
        last: Each parameter's unit in the last step that changed its residual. All ranks have the same units.
        missing: The parameters whose residual came from a checkpoint without a unit. Such a residual has not been
            divided by any unit yet.
    """

    def __init__(self) -> None:
        self.last: dict[ParameterSpec, float] = {}
        self.missing: set[ParameterSpec] = set()

    def for_groups(self, groups: Sequence[Sequence[ParameterSpec]], norms: Tensor) -> Tensor:
        """
        Returns this step's unit for each group of parameters, in one tensor on the device.

        A *unit* is the scale factor of PowerSGD's stored error feedback. The previous units in `self.last` are not
        changed. A group's unit is its previous unit, times the power of two that brings it nearest, by ratio, to the
        group's mean gradient magnitude. A group without a previous unit gets that mean itself. Gradients that are all
        zero are left out of the mean, and a group that has only such gradients gets 0.

        Args:
            groups: The parameters that share a unit.
            norms: The L1 norm of each parameter's gradient, in the order of `groups`. An L2 norm would overflow or
                underflow much sooner, because it squares the values.
        """
        known = [next((self.last[spec] for spec in group if spec in self.last), 0) for group in groups]
        numbers = torch.tensor(known + [s.size for group in groups for s in group], dtype=norms.dtype, device="cpu")
        last, sizes = to_device(numbers, norms.device).split([len(groups), len(norms)])
        sizes = sizes * norms.ne(0)
        if len(norms) > len(groups):
            norms, sizes = (sums_of_magnitudes(each.split(list(map(len, groups)))) for each in (norms, sizes))
        means = norms / sizes.clamp(min=1)
        return torch.where(last == 0, means, last * (means / last).log2().round().exp2())

    def load(self, units: Mapping[Tensor, float], residuals: Collection[Tensor], specs: set[ParameterSpec]) -> None:
        """
        Replaces the units of the parameters `specs` with a checkpoint's `units`.

        A unit is the number by which a parameter's stored residual (the part of earlier gradients that PowerSGD has
        not sent yet) must be multiplied. `residuals` holds the parameters for which the checkpoint has a residual. If
        such a parameter has no unit, it is added to `self.missing`, and gets a unit in a later step.
        """
        self.last = {spec: unit for spec, unit in self.last.items() if spec not in specs}
        self.last.update({spec: units[spec.parameter] for spec in specs if spec.parameter in units})
        self.missing -= specs
        self.missing |= {spec for spec in specs if spec.parameter in residuals and spec not in self.last}

    def fill_missing(self, groups: Sequence[Sequence[ParameterSpec]], units: Tensor) -> dict[ParameterSpec, float]:
        """
        Assigns a *unit* (a scale factor) to the parameters in `groups` whose residual (the part of earlier gradients
        that PowerSGD has not sent yet) was loaded without one.

        `self.missing` holds such parameters, and `units` has an entry for each of `groups`. A parameter gets its
        group's entry if that is positive and finite, and then leaves `self.missing`. Returns the units that were
        assigned, so that the caller can divide those parameters' residuals by them. Waits for the device only if
        `missing` is not empty.
        """
        pairs = zip(groups, units.tolist() if self.missing else ())
        found = {spec: unit for group, unit in pairs for spec in group if spec in self.missing and 0 < unit < math.inf}
        self.last.update(found)
        self.missing.difference_update(found)
        return found
