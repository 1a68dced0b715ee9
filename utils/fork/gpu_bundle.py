"""Writes the folder that checks the fork on a GPU, with no checkout and no network."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from . import ROOT, BuildError
from .base import Base


_MOST_BYTES = 30_000_000
# These belong to the machine, and are built for its Python.
_LEFT_TO_THE_MACHINE = ("torch", "numpy")


def _pip(*words: str | Path) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *words]).returncode:
        raise BuildError(f"`pip {words[0]}` failed. Its error is above.")


def write_gpu_check(base: Base, folder: Path, source: Path = ROOT) -> None:
    """The fork's wheel, those of its small dependencies, and the checks. `source` may be a wheel already."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT / "utils/gpu_check", folder / "gpu_check", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "examples/corpus.py", folder)
    (folder / "gpu_check/run").rename(folder / "run")
    (folder / "run").chmod(0o755)
    _pip("wheel", "--no-deps", "--wheel-dir", folder / "wheels", source)
    required = base.setup_arguments()["install_requires"]
    wanted = [name for name in required if re.split(r"[^\w-]", name)[0] not in _LEFT_TO_THE_MACHINE]
    _pip("download", "--only-binary=:all:", "--dest", folder / "wheels", *wanted)
    if (size := sum(path.stat().st_size for path in folder.rglob("*"))) > _MOST_BYTES:
        raise BuildError(f"{folder} takes {size:,} bytes, and the limit is {_MOST_BYTES:,}. Leave out a dependency.")
