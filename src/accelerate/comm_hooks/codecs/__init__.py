"""Tensor maths. A codec runs on any device, starts no collective and never reads a value back to the host."""
