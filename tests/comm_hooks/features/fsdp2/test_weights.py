"""`weights=int8`: what the model computes with, and what stays exact."""

import torch
import torch.distributed as dist
from parameterized import parameterized
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from accelerate.test_utils.scripts.check_fsdp2_hooks import Net, batch, sharding_accelerator

from ...ranks import LAYOUTS, messages, on_ranks
from ...training import flat, noise, prepared_mlp, relative_error, the_same_everywhere
from .sharding import (
    fields_of,
    needs_2_16,
    needs_hooks,
    prepared_by_hand,
    prepared_net,
    train,
    under_fsdp2,
    whole_weights,
)


pytestmark = needs_hooks


class Witness(nn.Module):
    """Keeps the bytes of its weights, as forward and as backward find them."""

    def __init__(self, tensors):
        super().__init__()
        self.weights = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in tensors)
        for layer, tensor in zip(self.weights, tensors):
            layer.weight = nn.Parameter(tensor.clone(), tensor is tensors[0])
        self.seen = []

    def look(self):
        self.seen.append([weight.detach().clone() for weight in self.parameters()])

    def forward(self, inputs):
        self.look()
        product = inputs * self.weights[0].weight.sum()
        product.register_hook(lambda gradient: self.look())
        return product + 1


def bits(tensor):
    return tensor.flatten().view(torch.uint8)


def packed():
    """As bitsandbytes stores 4-bit weights. Read as floats, some are NaN."""
    codes = torch.randint(256, (4 * 3000,), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    return codes.view(torch.float32)[:, None]


def one_type():
    """With whether each is rounded. The third is excluded."""
    tensors = [noise((301, 70), 0), noise((41, 3, 3, 16), 1), noise((64, 64), 2), noise((5000,), 3), packed()]
    return tensors, [True, True, False, False, False]


def several_types():
    """FSDP2 gathers these as bytes. An odd number of bfloat16 puts the second-last out of line."""
    halves = [noise((64, 64), 1).bfloat16(), noise((64, 64), 2).bfloat16(), noise((1,), 3).bfloat16()]
    return [noise((300, 70), 0), *halves, noise((64, 64), 4), noise((1,), 5).bfloat16()], [True, True] + [False] * 4


@under_fsdp2
def weights_seen(make, reshard):
    tensors, _ = make()
    accelerator = sharding_accelerator(fields_of("no", weights="int8", exclude="weights.2"))
    mesh, model = dist.init_device_mesh("cpu", (dist.get_world_size(),)), nn.Sequential(Witness(tensors))
    fully_shard(model[0], mesh=mesh, reshard_after_forward=reshard)
    accelerator.prepare(fully_shard(model, mesh=mesh))(torch.ones(1, requires_grad=True)).backward()
    forward, backward = model[0].seen
    assert all(torch.equal(bits(first), bits(second)) for first, second in zip(forward, backward))
    assert all(torch.equal(bits(p.full_tensor()), bits(tensor)) for p, tensor in zip(model.parameters(), tensors))
    return forward


@parameterized.expand([(one_type, 3, True), (one_type, LAYOUTS[0], True), (one_type, 4, 2), (several_types, 2, True)])
def test_forward_and_backward_see_the_same_rounding_on_every_rank_and_shards_stay_exact(make, size, reshard):
    seen = the_same_everywhere(on_ranks(weights_seen, make, reshard, size=size))
    for ours, exact, is_rounded in zip(seen, *make(), strict=True):
        assert 1e-3 < relative_error(ours, exact) < 0.015 if is_rounded else torch.equal(bits(ours), bits(exact))


@under_fsdp2
def seen_with_one_weight_kept_in_float32():
    policy = MixedPrecisionPolicy(torch.bfloat16, param_dtype_override_fn=lambda p: p.dtype if len(p) == 64 else None)
    module = Witness([noise((300, 70), 0), noise((64, 64), 1)])
    prepared_by_hand(module, fields_of("no", weights="int8"), mp_policy=policy)[1](torch.ones(1))
    return module.seen[0]


@needs_2_16
def test_a_policy_for_each_parameter():
    seen = the_same_everywhere(on_ranks(seen_with_one_weight_kept_in_float32))
    assert [weight.dtype for weight in seen] == [torch.bfloat16, torch.float32]
    assert all(5e-3 < relative_error(ours, noise(ours.shape, key)) < 0.015 for key, ours in enumerate(seen))


@under_fsdp2
def state_after_evaluating():
    accelerator, model, _ = prepared_net(fields_of("int4", weights="int8"), reshard_after_forward=False)
    with torch.no_grad():
        model(batch(accelerator, 0))
    return accelerator.get_state_dict(model)


def test_the_state_dict_is_exact_even_while_rounded_weights_are_gathered():
    torch.manual_seed(0)
    torch.testing.assert_close(on_ranks(state_after_evaluating)[0], Net().state_dict(), rtol=0, atol=0)


@under_fsdp2
def resumed_and_uninterrupted(kind, folder):
    fields, results = fields_of("int2", weights="int8"), []
    for resumes in (False, True):
        accelerator, model, optimizer = prepared_net(fields, state_dict_type=kind)
        if resumes:
            accelerator.load_state(folder)
        else:
            train(accelerator, model, optimizer, range(2))
            accelerator.save_state(folder)
        train(accelerator, model, optimizer, range(2, 4))
        results.append(whole_weights(model))
    return results


def said_under_ddp():
    with messages() as said:
        prepared_mlp(fields_of("int4", weights="int8"))
    return said


def test_under_ddp_the_option_warns_that_it_is_idle():
    assert sum("`weights=int8`" in line and "DDP" in line for line in on_ranks(said_under_ddp)[0][1:]) == 1


def test_resuming_from_sharded_and_full_checkpoints_is_exact(tmp_path):
    for kind in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"):
        uninterrupted, resumed = on_ranks(resumed_and_uninterrupted, kind, tmp_path / kind)[0]
        assert torch.equal(resumed, uninterrupted) and flat([resumed]).isfinite().all()
