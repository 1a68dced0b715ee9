"""Random numbers that every rank can draw alike, without touching a global generator."""

import hashlib

import torch


def generator_for(*key: int | str) -> torch.Generator:
    digest = hashlib.blake2b(repr(key).encode(), digest_size=7).digest()
    return torch.Generator("cpu").manual_seed(int.from_bytes(digest, "little"))
