"""Trainer prepares a model from `from_pretrained(distributed_config=...)` in evaluation mode, and then trains it."""

import os

import pytest
import torch

from ...ranks import messages, on_new_ranks
from ..fsdp2.sharding import needs_2_16, needs_hooks


pytestmark = [needs_hooks, pytest.mark.slow]


def trained(folder, sizes, variables):
    from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
    from transformers.distributed import DistributedConfig

    os.environ.update({f"ACCELERATE_DDP_{name}": value for name, value in variables.items()})
    config = LlamaConfig(
        vocab_size=96, hidden_size=64, num_hidden_layers=1, num_attention_heads=2, intermediate_size=96
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(own := folder / os.environ["RANK"])
    model = AutoModelForCausalLM.from_pretrained(own, distributed_config=DistributedConfig(**sizes))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(96, (64, 16))]
    arguments = TrainingArguments(own, use_cpu=True, max_steps=16, save_strategy="no", report_to=[], disable_tqdm=True)
    with messages() as said:
        (trainer := Trainer(model, arguments, train_dataset=rows)).train()
        stats = trainer.accelerator.comm_stats()
        trainer.accelerator.end_training()
    return stats, " ".join(said)


@pytest.mark.parametrize(
    "sizes", [{"fsdp_size": 2}, pytest.param({"dp_replicate_size": 2}, marks=needs_2_16)], ids=["FSDP2", "HSDP"]
)
def test_it_gets_the_hook_and_the_report(sizes, tmp_path):
    pytest.importorskip("transformers")
    outcomes = on_new_ranks(trained, tmp_path, sizes, {"COMM_HOOK": "int4", "COMM_REPORT": "true"})
    assert [code for code, _ in outcomes] == [0, 0], outcomes
    stats, said = outcomes[0][1]
    assert stats["steps"] == 16 and stats["compression_ratio"] > 1.5 and stats["relative_error"] > 0.05
    assert "It acts on FSDP2's gradients" in said and "A step takes" in said and "nothing has acted" not in said
