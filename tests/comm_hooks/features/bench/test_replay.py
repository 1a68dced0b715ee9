"""A replay gives each optimizer the gradients that the recorded step gave it, by as many exchanges and passes."""

from collections import Counter
from dataclasses import dataclass
from itertools import count

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import checkpoint

from accelerate.comm_hooks import attach
from accelerate.comm_hooks.features.bench.probe import Probe

from ...ranks import on_ranks


@dataclass
class Cache:
    keys: list


class Net(nn.Module):
    """Returns a loss, the logits that it came from and a cache, as a language model does."""

    calls = Counter()

    def __init__(self, reentrant=None):
        super().__init__()
        self.body, self.head, self.reentrant = nn.Linear(8, 8), nn.Linear(8, 8), reentrant

    def forward(self, inputs, cache=None):
        if not torch.compiler.is_compiling():
            self.calls[torch.is_grad_enabled()] += 1
        hidden, cache = self.body(inputs), cache or Cache([])
        cache.keys.append(hidden)
        hidden = sum(cache.keys)
        plain = self.reentrant is None
        logits = self.head(hidden) if plain else checkpoint(self.head, hidden, use_reentrant=self.reentrant)
        return {"loss": logits.square().mean(), "logits": logits, "cache": cache}


def batch():
    return torch.randn(4, 8)


def replicated(module=None, hook="no", **arguments):
    model = DistributedDataParallel(module or Net())
    return model, torch.optim.SGD(model.parameters(), lr=0, **arguments), attach(model, hook)


# Each loop yields the handles of its models, and then trains. Any later `yield` says that a step starts there.
def accumulation():
    model, optimizer, handle = replicated()
    yield [handle]
    with model.no_sync():
        model(batch())["loss"].backward()
    (model(batch())["loss"] / 2).backward()
    optimizer.step()


def two_outputs_and_a_cache():
    model, optimizer, handle = replicated(hook="bf16")
    yield [handle]
    output = model.forward(batch(), cache=Cache([batch()]))
    (output["loss"] + output["logits"].sin().sum()).backward()
    optimizer.step()


def a_parameter_used_outside_forward():
    (module := Net()).temperature = nn.Parameter(torch.ones(()))
    model, optimizer, handle = replicated(module)
    yield [handle]
    (model(batch())["logits"] * module.temperature).square().sum().backward()
    optimizer.step()


def reentrant_checkpoints():
    model, optimizer, handle = replicated(Net(reentrant=True))
    yield [handle]
    model(batch())["loss"].backward()
    optimizer.step()


def other_checkpoints():
    model, optimizer, handle = replicated(Net(reentrant=False))
    yield [handle]
    model(batch())["loss"].backward()
    optimizer.step()


def compiled():
    model, optimizer, handle = replicated()
    yield [handle]
    torch.compile(model, backend="aot_eager")(batch())["logits"].sin().sum().backward()
    optimizer.step()


def overflowing(**arguments):
    model, optimizer, handle = replicated(**arguments)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24)
    yield [handle]
    for step in count():
        yield
        with torch.autocast("cpu", torch.float16):
            loss = model(batch())["logits"].float().square().mean()
        scaler.scale(loss).backward()
        assert step or not model.module.head.weight.grad.isfinite().all()
        # The replay leaves out the scaler's unscaling, which a fused optimizer does itself.
        optimizer.unscaled_by = 1 if arguments else scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def autocast_and_a_scaler():
    yield from overflowing()


def a_scaler_and_a_fused_optimizer():
    yield from overflowing(fused=True)


def a_gan():
    (generator, for_generator, first), (critic, for_critic, second) = replicated(), replicated()
    yield [first, second]
    fake = generator(batch())["logits"]
    critic(fake.detach())["loss"].backward()
    for_critic.step()
    critic.module.requires_grad_(False)
    critic.module(fake)["loss"].backward()
    for_generator.step()


def an_evaluation_first_and_a_teacher():
    (model, optimizer, handle), teacher = replicated(), Net().eval().requires_grad_(False)
    yield [handle]
    with torch.no_grad():
        for _ in range(3):
            model.eval().module(batch())
    yield
    with torch.no_grad():
        target = teacher(batch())["logits"]
    (model.train()(batch())["logits"] - target).square().sum().backward()
    optimizer.step()


def an_evaluation_in_training_mode_first():
    model, optimizer, handle = replicated()
    yield [handle]
    with torch.no_grad():
        model.module(torch.randn(512, 8))
    yield
    model(batch())["loss"].backward()
    optimizer.step()


def a_reference_pass_over_the_batch():
    model, optimizer, handle = replicated()
    yield [handle]
    inputs = batch()
    with torch.no_grad():
        reference = model.module(inputs)["logits"]
    (model(inputs)["logits"] * reference).sum().backward()
    optimizer.step()


def a_model_that_no_optimizer_steps():
    (model, optimizer, handle), idle = replicated(), replicated()
    yield [handle, idle[2]]
    inputs = batch()
    while True:
        yield
        model(inputs)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()


def accumulation_under_fsdp2():
    model = fully_shard(Net(), mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    yield [attach(model, "no")]
    for syncs in (False, True):
        model.set_requires_gradient_sync(syncs)
        model(batch())["loss"].backward()
    optimizer.step()


class Over(Exception):
    pass


def recorded_and_replayed(loop):
    """The gradients, bytes and forward passes of the step, from the loop's last `yield` on, and of two replays."""
    torch.manual_seed(dist.get_rank())
    gradients, steps = {}, []

    def take():
        steps.append((list(gradients.values()), [h.stats(True)["bytes_sent"] for h in handles], dict(Net.calls)))
        gradients.clear()
        Net.calls.clear()

    def after_step(optimizer, *_):
        scale = vars(optimizer).pop("unscaled_by", 1)
        own = [scale * p.grad for p in optimizer.param_groups[0]["params"]]
        gradients[optimizer] = [each.to_local() if hasattr(each, "to_local") else each for each in own]
        probe.after_step(optimizer)

    def replay(recording):
        del steps[:]
        take()
        for handle in handles:
            handle.model().zero_grad()
        for _ in range(2):
            recording.prepare_replay()()
            take()
        raise Over

    probe = Probe(replay, pytest.fail)
    handles = next(running := loop())
    # After the hooks' own, which must see the recorded step end.
    hook = register_optimizer_step_post_hook(after_step)
    with pytest.raises(Over):
        take()
        for _ in running:
            take()
    for each in handles:
        each.close()
    hook.remove()
    # Leaving a scaler's step puts the wrappers back. comm-bench never returns from there.
    probe._recording.stop()
    return steps


@pytest.mark.parametrize(
    "loop",
    [
        accumulation,
        two_outputs_and_a_cache,
        a_parameter_used_outside_forward,
        reentrant_checkpoints,
        other_checkpoints,
        compiled,
        autocast_and_a_scaler,
        a_scaler_and_a_fused_optimizer,
        a_gan,
        an_evaluation_first_and_a_teacher,
        an_evaluation_in_training_mode_first,
        a_reference_pass_over_the_batch,
        a_model_that_no_optimizer_steps,
        pytest.param(
            accumulation_under_fsdp2,
            marks=pytest.mark.skipif(not hasattr(FSDPModule, "set_custom_all_gather"), reason="needs torch 2.9"),
        ),
    ],
)
def test_a_replay_does_what_the_step_did(loop):
    for (gradients, sent, calls), *replays in on_ranks(recorded_and_replayed, loop):
        assert sent[0] > 0 and all(each.any() for own in gradients for each in own) and len(replays) == 2
        for replay in replays:
            torch.testing.assert_close(replay[0], gradients)
            assert replay[1:] == (pytest.approx(sent, rel=0.02), calls)
