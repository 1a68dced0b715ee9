"""Text for the examples: the user's own, or the language reference that ships with Python."""

from pathlib import Path
from pydoc_data.topics import topics

import torch


def read_text(path: str | None = None) -> bytes:
    if path is not None:
        return Path(path).read_bytes()
    # Topics repeat one another's paragraphs, which would leak training text into the held-out part.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    return "\n\n".join(paragraphs).encode()


def split_tokens(tokens: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Windows of `length` tokens: overlapping ones to train on, and separate ones from a held-out tenth."""
    cut = len(tokens) * 9 // 10
    if len(tokens) - cut < length:
        raise ValueError(f"The text has {len(tokens)} tokens, and needs at least {10 * length}.")
    return tokens[:cut].unfold(0, length, 1), tokens[cut:].unfold(0, length, length)


def byte_windows(length: int, path: str | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    return split_tokens(torch.tensor(list(read_text(path)), dtype=torch.long), length)


def language_model_rows(count: int, length: int = 32) -> list[dict[str, torch.Tensor]]:
    """Rows of bytes, as transformers' models take them."""
    return [{"input_ids": row, "labels": row} for row in byte_windows(length)[0][::length][:count]]
