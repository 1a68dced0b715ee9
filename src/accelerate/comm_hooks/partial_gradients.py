"""Keeps the path by which gradients pickled under a sharded optimizer may name their class."""

from .strategies.ddp.partial_gradients import PartialGradient


__all__ = ["PartialGradient"]
