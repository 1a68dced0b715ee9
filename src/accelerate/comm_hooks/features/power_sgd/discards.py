"""
Removes from PowerSGD's residuals (the errors that it carries into later steps) what came from gradients that the
training loop cleared without an optimizer step.

Error feedback adds a part of each gradient to later steps. That is wrong for a gradient that the loop throws away. For
example, a GAN's generator loss also gives the discriminator gradients, which the loop clears.
"""

from collections.abc import Collection, Iterable, Mapping

from torch import Tensor

from ...averaging.bucket import ParameterSpec
from ...averaging.gradient_use import GradientUseTracker
from .residuals import Residuals


# A copy of a parameter's residual is kept while its gradient is discarded at least once in about this many steps.
_STEPS_REMEMBERED = 32


class Discards:
    """
    Keeps gradients that the training loop has discarded out of PowerSGD's residuals.

    A residual is the part of a parameter's earlier gradients that PowerSGD has not sent yet. A gradient counts as
    discarded if the loop cleared it without an optimizer step, and an optimizer has stepped the parameter before.
    A `GradientUseTracker` tells this class about such gradients at the start of the next backward pass. By default,
    the parameter's whole residual is then dropped. If a parameter's gradients are discarded often, a copy of its
    residual is kept, so that only the discarded gradient's part is removed. That copy doubles the residual's memory.
    """

    def __init__(self, gradient_use: GradientUseTracker, residuals: Residuals) -> None:
        self._gradient_use, self._residuals = gradient_use, residuals
        # A parameter's count rises by `_STEPS_REMEMBERED` with each discarded gradient, and falls by 1 with each used
        # gradient. The count passes `_STEPS_REMEMBERED` only if a second discard soon follows the first.
        self._discard_counts: dict[ParameterSpec, int] = {}
        # The parameters whose residual holds a part of a gradient that the loop may still use or discard.
        self._unjudged: set[ParameterSpec] = set()
        # The last result of `_judge`, for a save before the next exchange. A slower peer may not have applied it yet.
        self._shares: dict[ParameterSpec, float] = {}
        gradient_use.observers.append(self._settle)

    @property
    def undoable(self) -> list[ParameterSpec]:
        """
        The parameters whose residuals should be copied before they change, so that the change can be undone.

        A residual is the part of earlier gradients that PowerSGD has not sent yet. The list holds the parameters whose
        gradients the training loop has lately cleared more than once without an optimizer step, as a GAN does.
        """
        return [spec for spec, count in self._discard_counts.items() if count > _STEPS_REMEMBERED]

    def after_sync(self, changed: Iterable[ParameterSpec]) -> None:
        """
        Notes that the ranks have just averaged gradients, which changed PowerSGD's error feedback for the parameters
        `changed`.

        The next backward pass checks whether the training loop used those parameters' gradients or discarded them.
        """
        self._shares = {}
        self._unjudged.update(changed)

    def _judge(self, specs: Iterable[ParameterSpec]) -> tuple[dict[ParameterSpec, float], dict[ParameterSpec, int]]:
        """
        Decides whether the training loop used the last gradient of each parameter in `specs`. Changes nothing.

        Returns two dicts. The first holds, for each of `specs`, 1.0 if an optimizer stepped on its gradient, and 0.0
        if the gradient was discarded. The second holds the updated discard counts of all parameters. A count rises by
        `_STEPS_REMEMBERED` with a discard and falls by 1 with a use, and stays between 0 and three times that
        constant. A gradient counts as used if no optimizer has ever stepped its parameter, since the loop may be
        updating that parameter by hand.
        """
        discarded = self._gradient_use.unstepped & self._gradient_use.ever_stepped
        shares = {spec: float(spec not in discarded) for spec in specs}
        counts = dict(self._discard_counts)
        for spec, share in shares.items():
            count = counts.get(spec, 0) + (-1 if share else _STEPS_REMEMBERED)
            counts[spec] = min(max(count, 0), 3 * _STEPS_REMEMBERED)
        return shares, counts

    def _settle(self, kept: list[ParameterSpec]) -> None:
        """
        Removes from the residuals (the parts of earlier gradients that PowerSGD has not sent yet) what came from
        gradients that the training loop cleared without an optimizer step.

        Called when the next backward pass starts. Also updates the counts of how often each gradient is discarded.
        `kept` lists the parameters that were not stepped but still hold their gradient, and these are judged later.
        """
        # A gradient that is still in `.grad` is being accumulated, and is judged together with the next gradient.
        self._shares, self._discard_counts = self._judge(self._unjudged.difference(kept))
        self._unjudged.intersection_update(kept)
        self._residuals.settle(self._shares)

    def for_checkpoint(
        self, specs: Collection[ParameterSpec]
    ) -> tuple[dict[ParameterSpec, float], dict[Tensor, list]]:
        """
        Returns what a checkpoint needs to know about discarded gradients, for the parameters `specs`. Changes nothing.

        A resumed run starts without `.grad`, so a gradient on which no optimizer has stepped yet counts as discarded,
        unless no optimizer has ever stepped its parameter. Returns two dicts. The first holds, for each parameter, 1.0
        if its last gradient stays in PowerSGD's saved error feedback, and 0.0 if not. The second is the checkpoint's
        entry `habits`. It maps each parameter that has ever been stepped to `[True, 1.0, count]`, where `count` is a
        score of its recent discards.
        """
        shares, counts = self._judge(self._unjudged)
        # The stored form has a float in the middle, which nothing reads.
        discard_counts = {
            spec.parameter: [True, 1.0, counts.get(spec, 0)]
            for spec in specs
            if spec in self._gradient_use.ever_stepped
        }
        return {spec: shares.get(spec, self._shares.get(spec, 1.0)) for spec in specs}, discard_counts

    def load(self, discard_counts: Mapping[Tensor, list], specs: Collection[ParameterSpec]) -> None:
        """
        Restores from a checkpoint how often the training loop cleared the gradients of `specs` without an optimizer
        step.

        `discard_counts` maps a parameter to `[whether an optimizer has ever stepped it, an unused float, a score of
        recent discards]`. A parameter without an entry counts as never stepped, and gets the score 0.
        """
        for spec in specs:
            is_stepped, _, self._discard_counts[spec] = discard_counts.get(spec.parameter, (False, 1.0, 0))
            if is_stepped:
                self._gradient_use.ever_stepped.add(spec)
            else:
                self._gradient_use.ever_stepped.discard(spec)
            self._unjudged.discard(spec)
            self._shares.pop(spec, None)
