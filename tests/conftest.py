import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--require-gpus", action="store_true", help="fail unless the launcher tests can use NCCL")


def pytest_configure(config):
    if config.getoption("--require-gpus") and torch.cuda.device_count() < 2:
        raise pytest.UsageError("This needs two GPUs and a CUDA build of torch. `make test` runs on CPUs.")
