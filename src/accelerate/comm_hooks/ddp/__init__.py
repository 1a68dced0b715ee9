"""Hooks a `DistributedDataParallel` model: takes its buckets to an averager, and hands the averages back."""
