"""What the clients' scripts share: a tokenizer of bytes, text, and a record of how training ended."""

import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast


OUTPUT = Path(sys.argv[1])
ON_CPUS = torch.cuda.device_count() < 2
LINES = [line.strip()[:40] for line in topics["specialnames"].splitlines() if len(line.strip()) > 40][:256]
SIZES = dict(vocab_size=258, hidden_size=64, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2)
ARGUMENTS = dict(
    output_dir=str(OUTPUT),
    use_cpu=ON_CPUS,
    bf16=False,
    max_steps=12,
    save_steps=6,
    learning_rate=1e-3,
    per_device_train_batch_size=4,
    report_to="none",
)


def byte_tokenizer():
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<pad>", "<eos>"]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>")


def language_model():
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(**SIZES))


def weights_of(parameters):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in parameters])


def record(accelerator, optimizer, movement):
    """Saves how far the weights have moved, and the size of this rank's optimizer state."""
    held = sum(state["exp_avg"].numel() for state in optimizer.state.values())
    accelerator.save({"movement": movement, "held": held}, OUTPUT / "result.pt")


def train_and_record(trainer):
    start = weights_of(trainer.model.parameters())
    trainer.train()
    record(trainer.accelerator, trainer.optimizer, weights_of(trainer.model.parameters()) - start)
