"""
Writes the series for upstream: each stored patch together with the files of ours that its `Files:` trailers name,
as `git format-patch` files against the base's source archive.
"""

import re
import shutil
from pathlib import Path

from . import BUILD, PATCHES, ROOT, BuildError
from .assemble import VERSION_FILE, own_files, stamp_version, write_files
from .base import Base
from .git import Repository
from .patching import apply_patch, split_patch, stored_patches


FILES_TRAILER = re.compile(r"^Files: (.*)\n?", re.MULTILINE)
VERSION_MESSAGE = """Mark the version as the fork's

A bug report must show whether it comes from the fork. Drop this patch when
merging upstream."""


def _named_files(message: str, patch: Path) -> list[Path]:
    paths = []
    for pattern in " ".join(FILES_TRAILER.findall(message)).split():
        found = [path for path in ROOT.glob(pattern) if path.is_file() and "__pycache__" not in path.parts]
        if not found:
            raise BuildError(f"{patch.name} lists {pattern}, which matches no file. Correct its `Files:` trailer.")
        paths += found
    return paths


def write_series(base: Base, destination: Path, work_tree: Path = BUILD / "series") -> None:
    """Writes `destination/series/*.patch` and `destination/cover-letter.txt`."""
    base.unpack_sdist(work_tree)
    repository = Repository.create(work_tree, f"accelerate {base.version}")
    files = base.files()
    for patch in stored_patches():
        message = split_patch(patch)[0]
        apply_patch(patch, files)
        files.update({path.relative_to(ROOT).as_posix(): path.read_bytes() for path in _named_files(message, patch)})
        write_files(files, work_tree)
        repository.commit(FILES_TRAILER.sub("", message))
    if orphans := [str(path) for path in own_files() if path.relative_to(ROOT).as_posix() not in files]:
        raise BuildError(f"No patch lists {', '.join(orphans)}. Add each to the `Files:` trailer of its topic.")
    write_files({VERSION_FILE: stamp_version(files[VERSION_FILE], base)}, work_tree)
    repository.commit(VERSION_MESSAGE)

    folder = destination.resolve() / "series"
    shutil.rmtree(folder, ignore_errors=True)
    repository.git("format-patch", "--quiet", "--no-signature", "--output-directory", str(folder), "base")
    subjects = repository.git("log", "--reverse", "--format=  %s", "base..HEAD")
    edits = repository.git("diff", "--stat", "--diff-filter=M", "base", "HEAD")
    letter = (PATCHES / "cover-letter.txt").read_text(encoding="utf-8")
    letter += f"\nThe patches, against accelerate {base.version}:\n\n{subjects}\nEdits to existing files:\n\n{edits}"
    (destination / "cover-letter.txt").write_text(letter, encoding="utf-8")
