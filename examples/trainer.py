"""
An ordinary Trainer script, which knows nothing of hooks. The launcher or the environment gives it one:

    pip install transformers peft
    accelerate launch --cpu --num_processes 2 --ddp_comm_hook int8 examples/trainer.py OUTPUT [--lora] [--resume]
    ACCELERATE_DDP_COMM_HOOK=int8 torchrun --nproc_per_node 2 examples/trainer.py OUTPUT
"""

import argparse
from pathlib import Path

import torch
from corpus import TINY_GPT2, language_model_rows
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("output", type=Path)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--resume", action="store_true")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(**TINY_GPT2))
    if arguments.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=16, target_modules=["c_attn"], fan_in_fan_out=True))
    settings = TrainingArguments(
        str(arguments.output),
        use_cpu=torch.cuda.device_count() < 2,
        max_steps=12,
        save_steps=6,
        learning_rate=1e-3,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
    )
    trainer = Trainer(model, settings, train_dataset=language_model_rows(256))
    trainer.train(resume_from_checkpoint=str(arguments.output / "checkpoint-6") if arguments.resume else None)
    trainer.accelerator.save(trainer.accelerator.get_state_dict(model), arguments.output / "final.pt")
    trainer.accelerator.print(f"{trainer.accelerator.comm_stats()['compression_ratio']:.1f}x fewer bytes.")


if __name__ == "__main__":
    main()
