"""Loops that are right under plain DDP: between steps they must find one model, and it must be theirs to change."""

import copy
import io
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from ...ranks import messages, on_ranks
from ...training import flat, loss_on_batch, mlp, names_accelerate, noise, the_same_everywhere, train, weights_of
from .replicas import assert_has_learned_from_all, local, loss_on_own_outputs, prepared, versions_of


INPUTS = noise((8, 24), 0)


def validate(run):
    with torch.no_grad():
        for batch in run.loader:
            run.model(batch)
    return weights_of(run.model)


def drop_the_output(run):
    run.model(INPUTS).sum().item()
    return weights_of(run.model)


def keep_the_output_in_evaluation_mode(run):
    run.kept = run.model.eval()(INPUTS)
    run.model.train()
    return weights_of(run.model)


def keep_the_output_and_save_each_layer(run):
    run.kept = run.model(INPUTS)
    return flat(tensor for layer in run.model.module for tensor in layer.state_dict().values())


def keep_the_output_and_evaluate(run):
    run.kept = run.model(INPUTS)
    with torch.no_grad():
        run.model.eval()(INPUTS)
    run.model.train()
    return weights_of(run.model)


def take_the_gradient_of_the_inputs(run):
    torch.autograd.grad(run.model(inputs := INPUTS.clone().requires_grad_()).sum(), inputs)
    return weights_of(run.model)


def take_it_in_evaluation_mode_and_keep_the_output(run):
    run.kept = run.model.eval()(inputs := INPUTS.clone().requires_grad_())
    torch.autograd.grad(run.kept.sum(), inputs)
    run.model.train()
    return weights_of(run.model)


def go_back_through_the_frozen_model(run):
    run.kept = run.model.requires_grad_(False)(INPUTS.clone().requires_grad_())
    run.kept.sum().backward()
    run.model.requires_grad_(True)
    return weights_of(run.model)


def fail_in_forward(run):
    with pytest.raises(RuntimeError):
        run.model(INPUTS[:, :3])
    return weights_of(run.model)


def try_other_weights(run):
    own = copy.deepcopy(run.model.state_dict())
    run.model.load_state_dict({name: torch.zeros_like(tensor) for name, tensor in own.items()})
    validate(run)
    run.model.load_state_dict(own)
    run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
    return weights_of(run.model)


def pickle_the_model(run):
    torch.save(run.model, file := io.BytesIO())
    assert not names_accelerate(file.getvalue())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    loaded.load_state_dict(loaded.state_dict())
    with torch.no_grad():
        assert torch.equal(loaded(INPUTS), run.model(INPUTS))
    return weights_of(loaded)


LOOKS = [
    validate,
    drop_the_output,
    keep_the_output_in_evaluation_mode,
    keep_the_output_and_save_each_layer,
    keep_the_output_and_evaluate,
    take_the_gradient_of_the_inputs,
    take_it_in_evaluation_mode_and_keep_the_output,
    go_back_through_the_frozen_model,
    fail_in_forward,
    try_other_weights,
    pickle_the_model,
]


class Run:
    def __init__(self):
        self.accelerator, self.model, self.optimizer = prepared(local())
        self.loader = self.accelerator.prepare(DataLoader(INPUTS, 2))


def with_looks(look, saves_within_steps=False):
    """The first rank alone looks at the model after each step but the first, where DDP rebuilds its buckets."""
    run, history = Run(), []
    for step in range(10):
        loss = loss_on_batch(run.model, step)
        if saves_within_steps and dist.get_rank() == 0:
            assert step == 0 or torch.equal(flat(run.model.state_dict().values()), history[-1])
        run.accelerator.backward(loss)
        if saves_within_steps and dist.get_rank() == 0:
            run.model.state_dict()
        run.optimizer.step()
        run.optimizer.zero_grad()
        history.append(weights_of(run.model))
        if look and step and dist.get_rank() == 0:
            assert torch.equal(look(run), history[-1])
    assert run.accelerator.comm_stats()["local_step_share"] == 1
    return torch.stack(history)


@pytest.mark.parametrize("look", LOOKS)
def test_one_rank_sees_the_shared_weights_and_changes_no_bit_of_training(look):
    the_same_everywhere(on_ranks(with_looks, look) + on_ranks(with_looks, None))


def test_so_does_a_save_in_the_middle_of_a_step():
    the_same_everywhere(on_ranks(with_looks, None, True) + on_ranks(with_looks, None))


def skipping_and_pruning():
    accelerator, model, optimizer = prepared(local())
    weight, view = model.module[0].weight, model.state_dict()["module.0.weight"]
    mask = noise(weight.shape, 1) > 0
    for step in range(60):
        accelerator.backward(loss_on_own_outputs(model, step))
        if (step % 7, dist.get_rank()) != (3, 1):
            optimizer.step()
        model.zero_grad()
        weight.data *= mask
        assert versions_of(model) == 1 and torch.equal(view, weight) and not view[~mask].any()
    assert_has_learned_from_all(model)
    return accelerator.comm_stats()["compression_ratio"]


def test_edits_are_kept_and_cost_no_bytes_while_one_rank_skips_steps():
    assert on_ranks(skipping_and_pruning)[0] > 12


def adversarial():
    """The generator's backward pass reaches the discriminator's parameters, which get no step from it."""
    (_, judge, for_judge), (_, maker, for_maker) = prepared(local()), prepared(local())
    for step in range(6):
        for_judge.zero_grad()
        loss_on_batch(judge, step).backward()
        for_judge.step()
        for_maker.zero_grad()
        loss_on_batch(lambda inputs: judge(maker(inputs)), step).backward()
        for_maker.step()
        assert versions_of(judge) == versions_of(maker) == 1


def test_another_models_step_ends_the_pass_of_a_model_that_gets_none():
    on_ranks(adversarial)


def sam_on_two_models():
    """Each model is restored just before its own step, and so after the other model's."""
    runs = [prepared(local())[1:] for _ in range(2)]
    for step in range(6):
        sum(loss_on_batch(model, step) for model, _ in runs).backward()
        copies = {each: each.data.clone() for model, _ in runs for each in model.parameters()}
        for parameter in copies:
            parameter.data.add_(parameter.grad, alpha=0.01)
            parameter.grad = None
        sum(loss_on_batch(model, step) for model, _ in runs).backward()
        for model, optimizer in runs:
            for parameter in model.parameters():
                parameter.data.copy_(copies[parameter])
            optimizer.step()
            optimizer.zero_grad()
        assert [versions_of(model) for model, _ in runs] == [1, 1]


def test_but_not_the_passes_of_a_model_that_is_yet_to_be_restored():
    on_ranks(sam_on_two_models)


def gradients_with_a_penalty(looks_at_one_layer_first):
    accelerator, model, optimizer = prepared(local())
    train(accelerator, model, optimizer, range(3))
    output = model(inputs := INPUTS.clone().requires_grad_())
    (slope,) = torch.autograd.grad(output.sum(), inputs, create_graph=True)
    loss = output.square().mean() + slope.square().mean()
    if looks_at_one_layer_first:
        torch.autograd.grad(loss, model.module[5].weight, retain_graph=True)
    loss.backward()
    return flat(parameter.grad for parameter in model.parameters())


def test_a_look_at_one_gradient_within_a_step_leaves_the_replicas_weights_in():
    the_same_everywhere([on_ranks(gradients_with_a_penalty, looks)[0] for looks in (False, True)])


def evaluating_with_buffers_on_one_rank():
    accelerator, model, optimizer = prepared(local(), nn.Sequential(nn.BatchNorm1d(24), mlp()))
    for step in range(6):
        train(accelerator, model.train(), optimizer, [step])
        with torch.no_grad():
            model.eval()(INPUTS) if step and dist.get_rank() == 0 else None
    return versions_of(model)


def test_one_rank_may_evaluate_a_model_that_has_buffers():
    assert on_ranks(evaluating_with_buffers_on_one_rank, deadline=30) == [1, 1]


def after_unlike_edits():
    accelerator, model, optimizer = prepared(local(), optimizer_class=torch.optim.SGD, rate=0)
    train(accelerator, model, optimizer, range(2))
    nn.utils.vector_to_parameters(noise(weights_of(model).shape, dist.get_rank()), model.parameters())
    mean = accelerator.reduce(weights_of(model), "mean")
    with messages() as said:
        train(accelerator, model, optimizer, range(6))
    assert dist.get_rank() or any("replace those weights by their average" in each for each in said)
    return versions_of(model), (weights_of(model) - mean).abs().max() < 1e-6


def test_weights_that_ranks_have_edited_differently_return_to_their_exact_average():
    assert on_ranks(after_unlike_edits) == [(1, True)] * 2


class Recurrent(nn.Module):
    """Keeps its own list of its weights, and returns its result inside containers."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.head = nn.LSTM(24, 32), nn.Linear(32, 24)

    def forward(self, inputs):
        return {"outputs": [self.head(self.lstm(inputs[None])[0][0])]}


def recurrent_or_compiled(is_compiled):
    accelerator, model, optimizer = prepared(local(), mlp() if is_compiled else Recurrent())
    compiled = torch.compile(model, backend="eager")
    forward = compiled if is_compiled else lambda inputs: model(inputs)["outputs"][0]
    for step in range(60):
        with torch.autocast("cpu", enabled=is_compiled):
            loss = loss_on_own_outputs(forward, step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert versions_of(model) == 1
    assert (forward(INPUTS) - 1).square().mean() < 0.05


@pytest.mark.parametrize("is_compiled", [False, True], ids=["recurrent", "compiled_under_autocast"])
def test_other_ways_to_run_a_model(is_compiled):
    on_ranks(recurrent_or_compiled, is_compiled)


def with_two_models_and_three_optimizers():
    accelerator, model, first = prepared(local(), optimizer_class=lambda each, lr: torch.optim.SGD([next(each)], lr))
    second = torch.optim.Adam(list(model.parameters())[1:], 0.01)
    other = accelerator.prepare(mlp())
    third, before = accelerator.prepare(torch.optim.Adam(other.parameters(), 0.01)), model.module[0].weight.clone()
    for step in range(60):
        accelerator.backward(loss_on_own_outputs(model, step) + loss_on_own_outputs(other, step))
        for optimizer in (first, second, third):
            optimizer.step()
            optimizer.zero_grad()
        assert versions_of(model) == versions_of(other) == 1
    assert not torch.equal(model.module[0].weight, before)
    assert_has_learned_from_all(model), assert_has_learned_from_all(other)


def test_several_models_and_optimizers():
    on_ranks(with_two_models_and_three_optimizers)


def with_trainer(folder, resumes):
    import transformers

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = mlp()

        def forward(self, inputs):
            return {"loss": (self.inner(inputs) - inputs).square().mean()}

    os.environ.update(ACCELERATE_DDP_COMM_HOOK="int4", ACCELERATE_DDP_SYNC_EVERY="4")
    arguments = transformers.TrainingArguments(folder, use_cpu=True, max_steps=41, save_steps=38, disable_tqdm=True)
    trainer = transformers.Trainer(Net(), arguments, train_dataset=[{"inputs": row} for row in noise((400, 24), 0)])
    trainer.train(f"{folder}/checkpoint-38" if resumes else None)
    (saved,) = trainer.optimizer.state_dict()["ddp_comm_state"]["models"]
    return versions_of(trainer.model), saved["local_steps"], trainer.accelerator.comm_stats()["local_step_share"]


def test_trainer_ends_with_one_model_and_resumes(tmp_path):
    pytest.importorskip("transformers")
    assert [on_ranks(with_trainer, str(tmp_path), each)[0] for each in (False, True)] == [(1, 41, 9 / 41), (1, 41, 0)]
