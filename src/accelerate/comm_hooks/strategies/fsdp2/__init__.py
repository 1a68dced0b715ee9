"""Compresses the reduce-scatters and all-gathers of FSDP2."""
