"""Lays out the `accelerate` package: the patched base, with our own files beside it."""

import shutil
from pathlib import Path

from . import BUILD, ROOT, BuildError
from .base import Base


EDITABLE_TREE = BUILD / "tree"
VERSION_FILE = "src/accelerate/__init__.py"


def own_files() -> list[Path]:
    return sorted((ROOT / "src" / "accelerate").rglob("*.py"))


def stamp_version(source: bytes, base: Base) -> bytes:
    """The version is no patch, since it would conflict with every new base."""
    stock = f'__version__ = "{base.version}"'.encode()
    if stock not in source:
        raise BuildError(f"{VERSION_FILE} of the base does not declare version {base.version}.")
    return source.replace(stock, f'__version__ = "{base.fork_version}"'.encode())


def write_files(files: dict[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def assemble(base: Base, target: Path, link: bool = False) -> None:
    """Writes `target/accelerate`. With `link`, our files are symlinks, so that edits to them apply at once."""
    files = base.patched_files()
    files[VERSION_FILE] = stamp_version(files[VERSION_FILE], base)
    shutil.rmtree(target / "accelerate", ignore_errors=True)
    write_files({name.removeprefix("src/"): content for name, content in files.items()}, target)
    for source in own_files():
        destination = target / source.relative_to(ROOT / "src")
        if destination.exists():
            raise BuildError(f"{source} would replace a file of the base. Rename it, or make the change a patch.")
        destination.parent.mkdir(parents=True, exist_ok=True)
        if link:
            destination.symlink_to(source)
        else:
            destination.write_bytes(source.read_bytes().replace(b"\r\n", b"\n"))
