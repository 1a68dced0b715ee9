import shutil
import sys

import pytest
import torch
from comm_hooks.commands import ROOT, run
from comm_hooks.conftest import isolated  # noqa: F401

import accelerate
from fork.base import Base


def pytest_addoption(parser):
    parser.addoption("--require-gpus", action="store_true", help="fail unless the launcher tests can use NCCL")


def pytest_configure(config):
    assert "+commhooks." in accelerate.__version__, f"stock accelerate was imported from {accelerate.__file__}"
    if config.getoption("--require-gpus") and torch.cuda.device_count() < 2:
        raise pytest.UsageError("This needs two GPUs and a CUDA build of torch. `make test` runs on CPUs.")


def pytest_collection_modifyitems(items):
    """Starts the files of long tests first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: item.path.stem not in ("test_gpu_check", "test_clients", "test_launch", "test_build"))


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from a source archive, which is built from a copy of the checkout."""
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT, folder / "checkout", ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info"))
    variables = {"ACCELERATE_BASE_WHEEL": str(Base.pinned().wheel)}
    run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, folder / "checkout"], variables)
    return next(folder.glob("*.whl"))
