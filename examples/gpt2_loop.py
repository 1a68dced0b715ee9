"""
A GPT-2 loop with accumulation, a scheduler and a tracker. It saves halfway, in both usual ways.

    pip install transformers tensorboard
    accelerate launch --cpu --num_processes 2 --ddp_comm_hook int8 examples/gpt2_loop.py OUTPUT [--resume state|hand]
"""

import argparse
from pathlib import Path

import torch
from corpus import TINY_GPT2, language_model_rows
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, get_linear_schedule_with_warmup

from accelerate import Accelerator


STEPS, ACCUMULATION, BATCH_SIZE = 12, 2, 4


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("output", type=Path)
    parser.add_argument("--resume", choices=["state", "hand"])
    arguments = parser.parse_args()
    output = arguments.output

    accelerator = Accelerator(gradient_accumulation_steps=ACCUMULATION, log_with="tensorboard", project_dir=output)
    accelerator.init_trackers("logs")
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(**TINY_GPT2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    ticks = STEPS * accelerator.num_processes
    scheduler = get_linear_schedule_with_warmup(optimizer, 2, ticks)
    loader = DataLoader(language_model_rows(ticks * ACCUMULATION * BATCH_SIZE), BATCH_SIZE)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    parts = {"model": accelerator.unwrap_model(model), "optimizer": optimizer, "scheduler": scheduler}

    if arguments.resume == "state":
        accelerator.load_state(output / "state")
    elif arguments.resume == "hand":
        for name, state in torch.load(output / "by_hand.pt").items():
            parts[name].load_state_dict(state)
    step = STEPS // 2 if arguments.resume else 0

    # Without dropout, which a checkpoint written by hand could not replay.
    model.eval()
    for batch in accelerator.skip_first_batches(loader, step * ACCUMULATION):
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            step += 1
            accelerator.log({"loss": loss.item(), **accelerator.comm_stats()}, step=step)
            if step == STEPS // 2:
                accelerator.save_state(output / "state")
                if accelerator.is_main_process:
                    torch.save({name: part.state_dict() for name, part in parts.items()}, output / "by_hand.pt")

    accelerator.save(parts["model"].state_dict(), output / "final.pt")
    accelerator.print(
        f"Loss {loss.item():.3f}, with {accelerator.comm_stats()['compression_ratio']:.1f}x fewer bytes."
    )
    accelerator.end_training()


if __name__ == "__main__":
    main()
