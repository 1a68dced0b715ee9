"""
Writes the series for upstream, and tests the library after each of its patches.

A patch is its message, its hunks on the base, and the whole files that the message's `Adds:` trailers name.
"""

import os
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path, PurePosixPath

from . import BUILD, PATCHES, ROOT, BuildError
from .assemble import VERSION_FILE, stamp_version, write_files
from .base import Base
from .git import Repository
from .patching import apply_patch, split_patch, stored_patches


WORK_TREE = BUILD / "series"
FEATURE_LIST = "src/accelerate/comm_hooks/config/table.py"
_FOLDERS = ("src/accelerate", "tests/comm_hooks", "docs/source/comm_hooks", "examples")
_TRAILER = re.compile(r"^Adds: (\S+)\n?", re.MULTILINE)


def own_files() -> dict[str, bytes]:
    """Our files that go upstream, by their paths."""
    paths = (path for folder in _FOLDERS for path in sorted((ROOT / folder).rglob("*")))
    kept = (path for path in paths if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(ROOT).as_posix(): path.read_bytes() for path in kept}


def _names(pattern: str, path: str) -> bool:
    """A pattern is a folder that ends in `/`, or a file, in which `*` stands for any part of one name."""
    return path.startswith(pattern) if pattern.endswith("/") else PurePosixPath(f"/{path}").match(f"/{pattern}")


def _files_by_patch() -> dict[Path, dict[str, bytes]]:
    """A file goes with the longest pattern that names it."""
    owners = {pattern: patch for patch in stored_patches() for pattern in _TRAILER.findall(split_patch(patch)[0])}
    added: dict[Path, dict[str, bytes]] = {patch: {} for patch in stored_patches()}
    unused = set(owners)
    for path, content in own_files().items():
        if (pattern := max((each for each in owners if _names(each, path)), key=len, default=None)) is None:
            raise BuildError(f"No patch adds {path}. Name it, or its folder, in an `Adds:` trailer of its patch.")
        added[owners[pattern]][path] = content
        unused.discard(pattern)
    for pattern in sorted(unused):
        raise BuildError(f"`Adds: {pattern}` in {owners[pattern].name} names no file. Correct or remove it.")
    return added


def _without_later_features(files: dict[str, bytes]) -> bytes:
    """The list of features, with only those whose folders are among `files`."""

    def keep(line: re.Match[bytes]) -> bytes:
        return line[0] * (f"src/accelerate/comm_hooks/features/{line[1].decode()}/__init__.py" in files)

    return re.sub(rb'(?m)^    "(\w+)",\n', keep, files[FEATURE_LIST])


def commit_series(base: Base) -> Repository:
    """Leaves the series as commits in `WORK_TREE`. The last one also marks the version as the fork's."""
    added, files = _files_by_patch(), base.files()
    base.unpack_sdist(WORK_TREE)
    repository = Repository.create(WORK_TREE, f"accelerate {base.version}")
    for patch in added:
        apply_patch(patch, files)
        files.update(added[patch])
        if patch == stored_patches()[-1]:
            files[VERSION_FILE] = stamp_version(files[VERSION_FILE], base)
        write_files(files, WORK_TREE)
        if FEATURE_LIST in files:
            write_files({FEATURE_LIST: _without_later_features(files)}, WORK_TREE)
        repository.commit(_TRAILER.sub("", split_patch(patch)[0]))
    return repository


def _added_lines(repository: Repository, commit: str, folder: str) -> int:
    counts = repository.git("show", "--numstat", "--format=", commit, "--", folder).splitlines()
    return sum(int(count) for line in counts if (count := line.split()[0]) != "-")


def write_series(base: Base, destination: Path) -> None:
    """Writes `destination/series/*.patch`, as `git format-patch` does, and `destination/cover-letter.txt`."""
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


def check_series(base: Base, numbers: list[int] | None, for_pytest: list[str]) -> None:
    """
    Runs each test of `tests/comm_hooks` in the base's own tree, after the patch that brings it or its hook. With
    `numbers`, it runs all that exist after those patches.
    """
    repository, failed = commit_series(base), []
    commits = dict(enumerate(repository.commits(), start=1))
    if unknown := set(numbers or ()) - set(commits):
        raise BuildError(f"There is no patch {min(unknown)}. Choose from 1 to {len(commits)}.")
    environment = {**os.environ, "PYTHONPATH": str(WORK_TREE / "src")}
    pytest = [sys.executable, "-m", "pytest", "--quiet", "--rootdir=."]
    run = partial(subprocess.run, cwd=WORK_TREE, env=environment, text=True)
    seen: set[str] = set()
    for number in numbers or commits:
        repository.git("checkout", "--quiet", commits[number])
        print(f"\nPatch {number}: {repository.git('show', '--no-patch', '--format=%s')}", end="", flush=True)
        collected = run([*pytest, "--collect-only", "tests/comm_hooks"], stdout=subprocess.PIPE)
        tests = [line for line in collected.stdout.splitlines() if line.startswith("tests/") and "::" in line]
        (chosen := WORK_TREE.with_name("series-tests.txt")).write_text("\n".join(t for t in tests if t not in seen))
        seen.update(() if numbers else tests)
        if collected.returncode:
            print(collected.stdout)
        arguments = ["--numprocesses=2", "--dist=loadfile", f"@{chosen}", *for_pytest]
        if collected.returncode or (chosen.stat().st_size and run([*pytest, *arguments]).returncode):
            failed.append(str(number))
    if failed:
        raise BuildError(f"Tests failed after patches {', '.join(failed)}. The commits are in build/{WORK_TREE.name}.")
