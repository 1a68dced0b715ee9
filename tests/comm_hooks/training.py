"""Models, settings and comparisons that the multi-process tests share."""

import torch
import torch.distributed as dist
from torch import nn

from accelerate import Accelerator
from accelerate.comm_hooks.config.table import HOOKS
from accelerate.comm_hooks.registry import process_registry

from .traits import traits_of


# A row without an implementation runs torch's own hook.
ALL_HOOKS = [name for name, hook in HOOKS.items() if hook.implementation and name != "no"]
LOW_RANK = [name for name in ALL_HOOKS if HOOKS[name].start_option]
# The relative error of one step's gradient. Low-rank hooks reach theirs only with `lossless`.
ERROR = {name: HOOKS[name].load().average_error_bound for name in ("no", *ALL_HOOKS)}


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


class Dictated(nn.Module):
    """Its gradients are whatever it is called with. `None` leaves a parameter unused."""

    def __init__(self, tensors):
        super().__init__()
        self.weights = nn.ParameterList(tensors)

    def forward(self, gradients):
        pairs = zip(self.weights, gradients)
        return sum((weight * given.to(weight.dtype)).sum().double() for weight, given in pairs if given is not None)


def exchange(model, gradients, scale=1.0):
    """What the hook makes of `gradients`."""
    model.zero_grad()
    (model(gradients) * scale).backward()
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
    """The one model's entry, or for a hook without state a fresh one."""
    (saved,) = optimizer.state_dict().get("ddp_comm_state", {"models": [{"steps": 0, "residuals": {}}]})["models"]
    return saved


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
