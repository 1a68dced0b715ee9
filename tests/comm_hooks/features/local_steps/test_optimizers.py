"""Optimizers that do more than one plain update, and steps that raise."""

import pytest
import torch
import torch.distributed as dist

from ...ranks import messages, on_ranks
from ...training import flat, mlp
from .replicas import assert_has_learned_from_all, distinct, local, loss_on_own_outputs, prepared, versions_of


class SharpnessAware(torch.optim.Optimizer):
    """Takes the gradient at a point uphill, and restores a copy of the weights before it steps."""

    def __init__(self, parameters, lr):
        self.inner = torch.optim.Adam(parameters, lr)
        super().__init__(self.inner.param_groups, {})

    def step(self, closure):
        copies = {parameter: parameter.data.clone() for parameter in self.param_groups[0]["params"]}
        for parameter in copies:
            parameter.data.add_(parameter.grad, alpha=0.01)
        self.zero_grad()
        closure()
        for parameter, before in copies.items():
            parameter.data = before
        self.inner.step()


class SignDecay(torch.optim.Adam):
    """Goes on after its parent's step, with this replica's own gradients."""

    def step(self, closure=None):
        super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad.sign(), alpha=1e-4)


def under(optimizer_class):
    torch.optim.Adam(mlp().parameters())
    accelerator, model, optimizer = prepared(local(outer_momentum=0), optimizer_class=optimizer_class)
    with messages() as said:
        for step in range(60):
            closure = lambda: loss_on_own_outputs(model, step).backward()  # noqa: B023, E731
            with model.no_sync():
                closure() if optimizer_class is SharpnessAware else None
            optimizer.step(closure)
            assert versions_of(model) == 1
            optimizer.zero_grad()
    assert not said
    assert_has_learned_from_all(model)


def averaged_sgd(parameters, lr):
    """Its state holds a copy of the weights, which it never writes back."""
    return torch.optim.ASGD(parameters, 10 * lr)


@pytest.mark.parametrize("optimizer_class", [SharpnessAware, SignDecay, averaged_sgd])
def test_unusual_optimizers_learn_from_all_ranks(optimizer_class):
    on_ranks(under, optimizer_class)


def after_a_step_that_raises():
    accelerator, model, optimizer = prepared(local())
    for step in range(60):
        loss_on_own_outputs(model, step).backward()
        if (step, dist.get_rank()) == (9, 1):
            with pytest.raises(ZeroDivisionError):
                optimizer.step(lambda: 1 / 0)
        else:
            optimizer.step()
        assert distinct(flat(model.state_dict().values())) == 1
        optimizer.zero_grad()
    assert_has_learned_from_all(model)


def test_training_goes_on_after_an_error_in_one_ranks_step():
    on_ranks(after_a_step_that_raises)
