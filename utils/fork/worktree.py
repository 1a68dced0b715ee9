"""Opens the stored patches as commits, writes them back, and moves them to another base."""

import re
import shutil
import tempfile
from pathlib import Path

from . import BUILD, PATCHES, BuildError
from .assemble import write_files
from .base import Base
from .git import Repository
from .patching import apply_patch, split_patch, stored_patches


WORK_TREE = BUILD / "patches"
BASE_SUBJECT = "accelerate "
DIFF_FLAGS = ("--unified=0", "--full-index", "--no-color", "--no-ext-diff", "--src-prefix=a/", "--dst-prefix=b/")


def open_patches(base: Base) -> Repository:
    if WORK_TREE.exists():
        raise BuildError(f"{WORK_TREE} is open already. Run `make patches-save`, or delete it to drop its changes.")
    files = base.files()
    write_files(files, WORK_TREE)
    repository = Repository.create(WORK_TREE, BASE_SUBJECT + base.version)
    for patch in stored_patches():
        apply_patch(patch, files)
        write_files(files, WORK_TREE)
        repository.commit(split_patch(patch)[0])
    return repository


def _export(repository: Repository) -> dict[str, bytes]:
    patches = {}
    for number, commit in enumerate(repository.commits(), start=1):
        name = repository.git("show", "--no-patch", "--format=%f", commit).strip().lower()
        message = repository.git("show", "--no-patch", "--format=%B", commit).strip()
        diff = repository.git("diff", *DIFF_FLAGS, "--inter-hunk-context=0", f"{commit}^", commit)
        # git ends a hunk's header with a line of the base, which is not ours to store.
        diff = re.sub(r"(?m)^(@@ \S+ \S+ @@).*$", r"\1", diff)
        patches[f"{number:04}-{name}.patch"] = f"{message}\n\n{diff}".encode() if diff else f"{message}\n".encode()
    return patches


def save_patches(base: Base) -> None:
    """Replaces `patches/` with the work tree's commits, and closes the work tree."""
    if not WORK_TREE.exists():
        raise BuildError("No series is open. Run `make patches-open` first.")
    repository = Repository(WORK_TREE)
    if repository.git("status", "--porcelain") or not repository.git("branch", "--show-current").strip():
        raise BuildError(f"{WORK_TREE} has uncommitted changes or an unfinished rebase. Finish there first.")
    version = repository.git("log", "-1", "--format=%s", "base").strip().removeprefix(BASE_SUBJECT)
    target = base if version == base.version else Base(version, base.release)
    patches = _export(repository)
    with tempfile.TemporaryDirectory() as folder:
        write_files(patches, Path(folder))
        files = target.files()
        for name in patches:
            apply_patch(Path(folder) / name, files)
    if target is not base:
        target.pin()
    for stale in stored_patches():
        stale.unlink()
    write_files(patches, PATCHES)
    shutil.rmtree(WORK_TREE)


def rebase(base: Base, version: str) -> None:
    if not re.fullmatch(r"\d[\w.]*", version):
        raise BuildError("Name a release of accelerate, as in `make rebase BASE=1.17.0`.")
    files = Base(version, base.release).files()
    repository = open_patches(base)
    old_base = repository.git("rev-parse", "base").strip()
    repository.git("checkout", "--quiet", "--detach", "base")
    shutil.rmtree(WORK_TREE / "src")
    write_files(files, WORK_TREE)
    repository.commit(BASE_SUBJECT + version)
    repository.git("tag", "--force", "base")
    try:
        repository.git("rebase", "--keep-empty", "--empty=keep", "--onto", "base", old_base, "series")
    except BuildError as error:
        raise BuildError(
            f"{error}\nResolve the conflicts in {WORK_TREE}, run `git rebase --continue` there, and then "
            "`make patches-save`. To give up, delete that folder."
        ) from None
    save_patches(base)
