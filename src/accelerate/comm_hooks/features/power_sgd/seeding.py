"""Makes random number generators that give the same numbers on every rank and leave torch's global generator alone."""

import hashlib

import torch


def generator_for(*key: int | str) -> torch.Generator:
    """Returns a new CPU generator whose seed is a hash of `key`. Equal keys give equal numbers in every process."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=7).digest()
    return torch.Generator("cpu").manual_seed(int.from_bytes(digest, "little"))
