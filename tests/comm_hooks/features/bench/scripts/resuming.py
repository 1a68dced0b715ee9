"""A Trainer script that saves all it can before it trains, resumes by itself, and keeps two checkpoints."""

import logging
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


logging.basicConfig(filename="train.log", level=logging.INFO)
logging.info("starting")
sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
model = LlamaForCausalLM(LlamaConfig(vocab_size=97, **sizes))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(97, (400, 8))]
saving = {"save_steps": 1, "save_total_limit": 2, "logging_steps": 1, "report_to": "tensorboard"}
checks = {"eval_strategy": "epoch", "eval_on_start": True, "gradient_checkpointing": True}
arguments = TrainingArguments("run", use_cpu=True, max_steps=int(sys.argv[1]), **saving, **checks)
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:32])
trainer.save_model("run/start")
if trainer.is_world_process_zero():
    Tokenizer(models.WordLevel({sys.argv[1]: 0})).save("run/start/tokenizer.json")
trainer.accelerator.wait_for_everyone()
# Each rank reads what the first has written.
assert f'"{sys.argv[1]}"' in Path("run/start/tokenizer.json").read_text()
assert LlamaForCausalLM.from_pretrained("run/start").config.vocab_size == 97
trainer.train(resume_from_checkpoint=get_last_checkpoint("run"))
