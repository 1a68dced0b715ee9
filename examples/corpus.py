"""Text for the examples: the user's own, or the language reference that ships with Python."""

from pathlib import Path
from pydoc_data.topics import topics

import torch


# The arguments of a `GPT2Config` that fits `language_model_rows`.
TINY_GPT2 = dict(vocab_size=256, bos_token_id=0, eos_token_id=0, n_positions=32, n_embd=64, n_layer=2, n_head=2)


def read_text(path: str | None = None) -> bytes:
    if path is not None:
        return Path(path).expanduser().read_bytes()
    # Topics repeat one another's paragraphs, which would leak training text into the held-out part.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    return "\n\n".join(paragraphs).encode()


def split_tokens(tokens: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Windows of `length` tokens: overlapping ones to train on, and separate ones from a held-out tenth."""
    cut = len(tokens) * 9 // 10
    return tokens[:cut].unfold(0, length, 1), tokens[cut:].unfold(0, length, length)


def byte_windows(length: int, path: str | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    if len(text := read_text(path)) < 10 * length:
        raise ValueError(f"The text has {len(text)} bytes, and needs at least {10 * length}.")
    return split_tokens(torch.tensor(list(text), dtype=torch.long), length)


def language_model_rows(count: int, length: int = 32) -> list[dict[str, torch.Tensor]]:
    """Rows of bytes, as transformers' models take them."""
    return [{"input_ids": row, "labels": row} for row in byte_windows(length)[0][::length][:count]]
