"""What an `Accelerator` says of a hook that has nothing to act on."""

import os
import pickle

import pytest
import torch
from parameterized import parameterized
from torch.nn.parallel import DistributedDataParallel

from accelerate import Accelerator
from accelerate.utils import DistributedType

from .config.setups import posing_as, said_by_prepare
from .ranks import messages, on_new_ranks, on_ranks
from .training import accelerator_for, mlp, prepared_mlp, train


pytestmark = pytest.mark.usefixtures("fresh_state")


def test_with_one_process_the_hook_is_idle():
    accelerator = Accelerator(cpu=True, comm_hook="fp16")
    with messages() as said:
        for _ in range(2):
            model = torch.nn.Linear(2, 2)
            model, optimizer = accelerator.prepare(model, torch.optim.LBFGS(model.parameters()))
    assert len(said) == 1 and "fp16 is idle" in said[0]
    assert set(optimizer.state_dict()) == {"state", "param_groups"} and accelerator.comm_stats()["steps"] == 0
    assert pickle.loads(pickle.dumps(accelerator)).ddp_handler.comm_hook.value == "fp16"


def said_without_a_group():
    """Leaves the variables that torchrun sets."""
    del os.environ["ACCELERATE_USE_CPU"]
    with messages() as said:
        Accelerator(comm_hook="fp16").prepare(torch.nn.Linear(1, 1))
    return " ".join(said)


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU the ranks do join")
def test_ranks_that_train_alone_are_told_the_fix():
    assert "set ACCELERATE_USE_CPU=true" in on_new_ranks(said_without_a_group)[0][1]


def test_fsdp1_warns_of_a_hook():
    (warning,) = said_by_prepare(posing_as(DistributedType.FSDP, "fp16"))
    assert "no effect under FSDP1" in warning


@parameterized.expand(
    [
        ("bf16", "", None, "bf16", ["it is DeepSpeed's `communication_data_type`"]),
        ("fp16", "exclude=head", "FP16", "FP16", ["it is DeepSpeed's", "exclude has no effect"]),
        ("fp16", "", "fp32", "fp32", ["whose config sets `communication_data_type` to fp32"]),
        ("power_sgd", "", None, None, ["ZeRO++: `zero_quantized_gradients`"]),
        ("no", "", None, None, []),
    ]
)
def test_deepspeed_takes_a_cast_unless_its_config_has_a_type(hook, options, before, after, lines):
    config = {"communication_data_type": before} if before else {}
    fields = {"comm_hook": hook, "comm_state_option": options}
    said = said_by_prepare(posing_as(DistributedType.DEEPSPEED, fields, config))
    assert config.get("communication_data_type") == after
    assert len(said) == len(lines) and all(words in line for words, line in zip(lines, said))


def said_in_training(how):
    # A model that an earlier accelerator has trained under the same hook must not hide the fault.
    train(*(earlier := prepared_mlp("bf16")), range(1))
    with messages() as said:
        accelerator, module = accelerator_for("bf16"), mlp()
        model, teacher = module, accelerator.prepare(mlp()) if how == "beside a teacher" else None
        if how == "in evaluation mode":
            model = accelerator.prepare_model(module, evaluation_mode=True)
        elif how == "by another accelerator":
            model = accelerator_for("no").prepare(module)
        elif how == "prepared":
            model = accelerator.prepare(module)
        else:
            model = DistributedDataParallel(module)
        # As `torch.distributed.checkpoint` does when it loads.
        module[0].bias.grad = torch.zeros(70)
        torch.optim.SGD(module.parameters(), lr=0).step()
        optimizer = torch.optim.SGD(module.parameters())
        if how == "by a step that clears the gradients":
            optimizer.register_step_post_hook(lambda *_: optimizer.zero_grad())
        train(accelerator, model, optimizer, range(3))
    del teacher, earlier
    return [line for line in said if "has stepped" in line]


@parameterized.expand(
    [
        "never prepared",
        "in evaluation mode",
        "beside a teacher",
        "by another accelerator",
        "by a step that clears the gradients",
        "prepared",
    ]
)
def test_a_step_that_the_hook_has_not_acted_on_is_reported_once(how):
    first, second = on_ranks(said_in_training, how)
    assert not second and len(first) == (how != "prepared")
    assert all("nothing has acted on the DDP communication hook bf16" in line for line in first)


def said_beside_an_unused_accelerator():
    os.environ.update(ACCELERATE_DDP_COMM_HOOK="bf16", ACCELERATE_DDP_BUCKET_CAP_MB="5")
    with messages() as said:
        unused, accelerator, model = Accelerator(cpu=True), Accelerator(cpu=True), mlp()
        train(accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters())), range(2))
    assert unused.ddp_handler is not None and accelerator.comm_stats()["compression_ratio"] > 1.5
    return [line for line in said if "has stepped" in line]


def test_variables_that_another_accelerator_has_acted_on_are_not_idle():
    assert on_ranks(said_beside_an_unused_accelerator) == [[], []]
