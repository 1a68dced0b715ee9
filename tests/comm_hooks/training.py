"""Models, settings and comparisons that the multi-process tests share."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn

import accelerate
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.comm_hooks.config.table import HOOKS
from accelerate.comm_hooks.preparation.registry import process_registry

from .ranks import messages
from .traits import traits_of


def _runs_on_the_engine(hook):
    """In the patch series, torch's own PowerSGD runs until the patch that brings ours."""
    try:
        return bool(hook.implementation())
    except ModuleNotFoundError:
        assert "+commhooks." not in accelerate.__version__
        return False


ALL_HOOKS = [name for name, hook in HOOKS.items() if name != "no" and _runs_on_the_engine(hook)]
DISTINCT_HOOKS = [name for name in ALL_HOOKS if not traits_of(name).is_variant]
# The most relative error of one step's gradient. Some hooks keep to it only with `lossless`.
ERROR = {name: HOOKS[name].implementation().average_error_bound for name in ("no", *ALL_HOOKS)}


def fields_for(hook, lossless=False, pinned=True, options=None, **fields):
    """Settings under which `hook` compresses from the start, in several buckets."""
    traits = traits_of(hook)
    options = traits.options | (traits.lossless if lossless else {}) | (traits.pin if pinned else {}) | (options or {})
    return {"comm_hook": hook, "comm_state_option": options, "bucket_cap_mb": 0.01, **fields}


def accelerator_for(fields, scaler=None, **keywords):
    accelerator = Accelerator(cpu=True, comm_hook=fields, **keywords)
    assert accelerator.num_processes == dist.get_world_size() > 1
    if scaler is not None:
        # On CPUs accelerate makes no scaler, and unscales only under fp16.
        accelerator.scaler = scaler
        accelerator.unscale_gradients = lambda: [scaler.unscale_(o.optimizer) for o in accelerator._optimizers]
    return accelerator


def assert_hook_ran(accelerator, exchanges, model=None):
    """Checks that a hook has taken each exchange, and has changed the values of the last one that it sampled."""
    stats = accelerator.comm_stats(model)
    assert stats["steps"] == exchanges and stats["bytes_sent"] > 0 and stats["relative_error"] > 1e-5, stats


def said_at_prepare(fields, dtype=torch.float32, **keywords):
    """The lines and warnings of preparing two models and an optimizer."""
    with messages() as said:
        accelerator, model = accelerator_for(fields, **keywords), mlp(dtype)
        accelerator.prepare(model, mlp(dtype), torch.optim.AdamW(model.parameters()))
    return said


def bucket_hook_of(model):
    return process_registry().handle_of(model).bucket_hook


def noise(shape, *key):
    generator = torch.Generator().manual_seed(hash(key) % 2**31)
    return torch.randn(shape, generator=generator)


def mlp(dtype=torch.float32):
    torch.manual_seed(0)
    layers = [nn.Linear(24, 70), nn.Tanh(), nn.Linear(70, 61), nn.LayerNorm(61), nn.Tanh(), nn.Linear(61, 24)]
    return nn.Sequential(*layers).to(dtype)


def loss_on_batch(model, step, dtype=torch.float32):
    inputs = noise((16, 24), step, dist.get_rank()).to(dtype)
    return (model(inputs) - inputs.flip(1)).square().mean()


def train(accelerator, model, optimizer, steps):
    losses = []
    for step in steps:
        loss = loss_on_batch(model, step)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def prepared_mlp(fields, optimizer_class=torch.optim.AdamW, **keywords):
    accelerator, model = accelerator_for(fields, **keywords), mlp()
    return accelerator, *accelerator.prepare(model, optimizer_class(model.parameters(), lr=0.01))


def trained_weights(fields, steps=3):
    accelerator, model, optimizer = prepared_mlp(fields)
    train(accelerator, model, optimizer, range(steps))
    return weights_of(model)


class Dictated(nn.Module):
    """Its gradients are whatever it is called with. `None` leaves a parameter unused."""

    def __init__(self, tensors):
        super().__init__()
        self.weights = nn.ParameterList(tensors)

    def forward(self, gradients):
        pairs = zip(self.weights, gradients)
        return sum((weight * given.to(weight.dtype)).sum().double() for weight, given in pairs if given is not None)


def backward(model, gradients, scale=1.0):
    model.zero_grad()
    (model(gradients) * scale).backward()


def exchange(model, gradients, scale=1.0):
    """What the hook makes of `gradients`."""
    backward(model, gradients, scale)
    return gradients_of(model)


def gradients_of(model):
    return [torch.zeros_like(p) if p.grad is None else p.grad.to_dense().clone() for p in model.parameters()]


def flat(tensors):
    parts = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in tensors]
    return torch.cat([part.detach().double().flatten() for part in parts])


def weights_of(model):
    return flat(model.parameters())


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm().clamp(min=1e-300)).item()


def the_same_everywhere(results):
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0, equal_nan=True)
    return results[0]


def hook_state_of(optimizer):
    """The one model's entry, with a fresh count of steps and no residuals if its hook keeps none."""
    (saved,) = optimizer.state_dict().get("ddp_comm_state", {"models": [{}]})["models"]
    return {"steps": 0, "residuals": {}, **saved}


def residual_of(optimizer):
    """The mean residual in the order of the parameters, and zeros where there is none."""
    saved = hook_state_of(optimizer)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return flat(saved["residuals"].get(index, torch.zeros_like(p)) for index, p in enumerate(parameters))


SHAPES = [(40, 33), (7,), (64, 50), (1500,)]


def dictated(fields, **keywords):
    accelerator, model = accelerator_for(fields, **keywords), Dictated([torch.zeros(shape) for shape in SHAPES])
    return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))


def own_gradients(step, rank=None):
    return [noise(shape, step, dist.get_rank() if rank is None else rank, i) for i, shape in enumerate(SHAPES)]


def mean_gradient(step, ranks=(0, 1)):
    return sum(flat(own_gradients(step, rank)) for rank in ranks) / dist.get_world_size()


def outputs(fields, steps=3, magnitude=1.0):
    """What the hook makes of each step's `own_gradients`."""
    model = dictated(fields)[1]
    return torch.stack([flat(exchange(model, [g * magnitude for g in own_gradients(step)])) for step in range(steps)])


def refusal(fields_by_rank):
    """The error of `prepare`, when each rank assigns its own fields or has no handler at all."""
    accelerator = Accelerator(cpu=True, kwargs_handlers=[DistributedDataParallelKwargs()])
    if fields_by_rank[dist.get_rank()] is None:
        accelerator.ddp_handler = None
    for name, value in (fields_by_rank[dist.get_rank()] or {}).items():
        setattr(accelerator.ddp_handler, name, value)
    with pytest.raises(ValueError) as caught:
        accelerator.prepare(mlp())
    return str(caught.value)


def bucket_size(fields):
    """DDP's, in MiB."""
    return accelerator_for(fields).prepare(mlp()).bucket_bytes_cap / 2**20


def names_accelerate(pickled):
    """Whether a pickle does, apart from the flag that `prepare` has always set on a model."""
    return b"accelerate" in pickled.replace(b"_is_accelerate_prepared", b"")


def accumulation_error(fields, passes=12):
    """The error of a step's summed gradient: if it is sent once, at each pass, and at each with halving between."""
    errors, ranks = [], range(dist.get_world_size())
    for syncs_each, factor in ((False, 1), (True, 1), (True, 0.5)):
        accelerator, model, optimizer = dictated(fields)
        expected = 0
        for step in range(passes):
            for gradient in (p.grad for p in model.parameters() if p.grad is not None and factor != 1):
                gradient.mul_(factor)
            with nullcontext() if syncs_each or step == passes - 1 else model.no_sync():
                model(own_gradients(step)).backward()
            expected = factor * expected + mean_gradient(step, ranks)
        optimizer.step()
        assert accelerator.comm_stats()["steps"] == (passes if syncs_each else 1)
        errors.append(relative_error(-10 * weights_of(model), expected))
    return errors
