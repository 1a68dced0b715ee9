"""Runs a reducer as the communication hook of a `DistributedDataParallel` model."""
