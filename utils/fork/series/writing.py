"""Writes the series as `git format-patch` files against the base's source archive, with a cover letter."""

import shutil
import subprocess
import sys
from pathlib import Path

from .. import BUILD, PATCHES, ROOT
from ..assemble import VERSION_FILE, stamp_version, write_files
from ..base import Base
from ..git import Repository
from .stages import derive_stages


WORK_TREE = BUILD / "series"


def _format(paths: list[str]) -> None:
    """Mends the layout where something was taken out."""
    shared = ["--quiet", "--no-cache", f"--config={ROOT / 'pyproject.toml'}", *paths]
    for command in (["check", "--select=I", "--fix"], ["format"]):
        subprocess.run([sys.executable, "-m", "ruff", *command, *shared], cwd=WORK_TREE, check=True)


def commit_series(base: Base) -> Repository:
    """Leaves the series as commits in `WORK_TREE`."""
    stages = derive_stages(base)
    stages[-1].base_files[VERSION_FILE] = stamp_version(stages[-1].base_files[VERSION_FILE], base)
    base.unpack_sdist(WORK_TREE)
    repository = Repository.create(WORK_TREE, f"accelerate {base.version}")
    for stage in stages:
        write_files({**stage.base_files, **stage.own_files}, WORK_TREE)
        _format([path for path in stage.own_files if path.endswith(".py")])
        repository.commit(stage.message)
    return repository


def _added_lines(repository: Repository, commit: str, folder: str) -> int:
    counts = repository.git("show", "--numstat", "--format=", commit, "--", folder).splitlines()
    return sum(int(count) for line in counts if (count := line.split()[0]) != "-")


def write_series(base: Base, destination: Path) -> None:
    """Writes `destination/series/*.patch` and `destination/cover-letter.txt`."""
    repository, folder = commit_series(base), destination.resolve() / "series"
    shutil.rmtree(folder, ignore_errors=True)
    repository.git("format-patch", "--quiet", "--no-signature", "--output-directory", str(folder), "base")
    lines = [
        f"The patches, against accelerate {base.version}, with the lines that each adds:",
        "",
        "    source  tests",
    ]
    for number, commit in enumerate(repository.commits(), start=1):
        source, tests = (_added_lines(repository, commit, part) for part in ("src", "tests"))
        subject = repository.git("show", "--no-patch", "--format=%s", commit).strip()
        lines.append(f"{number:>3} {source:>6} {tests:>6}  {subject}")
    edits = repository.git("diff", "--stat=76", "--diff-filter=M", "base", "HEAD")
    letter = [(PATCHES / "cover-letter.txt").read_text(encoding="utf-8"), *lines, "", "Edits to existing files:", ""]
    (destination / "cover-letter.txt").write_text("\n".join([*letter, edits]), encoding="utf-8")
