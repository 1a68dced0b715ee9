"""
Redirects the file writes of a script that `comm-bench` times to a throwaway folder, SCRATCH, so that the script runs
although it may not change the user's files.

The Python functions that take a path are wrapped, and together give a copy-on-write view of the file system:

1. The first write to `/a/b` copies that file to `SCRATCH/changed/a/b`, and the write goes to the copy.
2. An empty marker file in `SCRATCH/hidden` records that the real `/a/b` is now hidden from the script.
3. A read of a hidden or newly created path goes to the copy. If the script has deleted the copy, the file appears to
   be gone. Any other read goes to the real file.
4. A folder's listing merges the copies with the real entries that are not hidden.

This view, called the overlay, is a convenience and gives no protection. `sandbox.py` blocks the writes that bypass the
wrappers. `bootstrap.py` loads this module before accelerate is imported, so it may import only the standard library.
"""

import errno
import fcntl
import hashlib
import importlib
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from pkgutil import resolve_name
from typing import NoReturn


_MAX_COPY_BYTES = 2**30
# Linux follows at most this many symbolic links in one path.
_MAX_SYMLINKS = 40
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class _CopiedEntry:
    """Stands in for `entry`, an `os.DirEntry` in the folder of copies, under the `path` that the script uses."""

    def __init__(self, entry: os.DirEntry, path: str) -> None:
        self._entry, self.path = entry, path

    def __fspath__(self) -> str:
        return self.path

    def __getattr__(self, name: str) -> object:
        return getattr(self._entry, name)


class _ScandirResult:
    """Stands in for the result of `os.scandir(folder)`: an iterator over `entries` that is also a context manager."""

    def __init__(self, folder: str, entries: list[os.DirEntry]) -> None:
        paths = (os.path.join(folder, entry.name) for entry in entries)
        self._entries: Iterator[object] = (
            entry if entry.path == path else _CopiedEntry(entry, path) for entry, path in zip(entries, paths)
        )

    def __next__(self) -> object:
        return next(self._entries)

    def __iter__(self) -> "_ScandirResult":
        return self

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __enter__, __exit__ = __iter__, close


class Overlay:
    """
    A copy-on-write view of the file system for this process: Python code that changes a file changes a copy in
    `scratch`, and later reads see that copy. `comm-bench` uses this to run a script without changing the user's files.
    It takes effect when `install` is called.

    Args:
        scratch: The folder that holds the copies. The ranks of a machine share it, and so see each other's changes.
        status_folder: A second folder whose files are written directly, without a copy.
        refuse: Called with the reason if a file that the script wants to change would have to be copied and is over 1
            GiB. It must not return.
    """

    def __init__(self, scratch: Path, status_folder: Path, refuse: Callable[[str], NoReturn]) -> None:
        self._scratch, self._status_folder, self._refuse = scratch, status_folder, refuse
        self._changed, self._markers = scratch / "changed", scratch / "hidden"
        # While `is_unredirected` is set on a thread, the wrappers leave that thread's paths alone. The overlay's own
        # code calls the wrapped functions, and must reach the real files.
        self._thread = threading.local()
        for folder in (self._changed, self._markers):
            folder.mkdir(exist_ok=True)

    def _is_directly_writable(self, path: Path) -> bool:
        """
        Returns whether a write to `path` goes to the real file, and is not redirected to a throwaway copy.

        That holds in the folder of those copies, in the folder of `comm-bench`'s status file, and in `/dev`, `/proc`
        and `/sys`, except for `/dev/shm`.
        """
        if path.is_relative_to(self._scratch) or path.is_relative_to(self._status_folder):
            return True
        return path.parts[1:2] in (("dev",), ("proc",), ("sys",)) and path.parts[2:3] != ("shm",)

    def _marker_of(self, path: Path) -> Path:
        """
        Returns the path of the empty marker file for `path`. The marker exists once the script's reads and writes of
        `path` go to a throwaway copy in place of the real file.
        """
        return self._markers / hashlib.sha256(bytes(path)).hexdigest()

    def _is_hidden(self, path: Path) -> bool:
        """
        Returns whether the real `path` is hidden from the script, whose file changes go to throwaway copies.

        That is so once the script has changed, replaced or deleted the real file, or has moved or deleted a parent
        folder.
        """
        return any(os.path.lexists(self._marker_of(each)) for each in (path, *path.parents))

    def _locate(self, name: str, follow_symlinks: bool) -> tuple[Path, Path]:
        """
        Resolves the path `name`, and returns (its absolute real path, the path of the throwaway copy that takes the
        script's changes to that file).

        Symbolic links are followed as the script sees them, which includes links that the script has made, which exist
        only among the copies. A link in the last component is followed only if `follow_symlinks` is true. Neither path
        needs to exist.
        """
        changed, path, links = str(self._changed), "/", 0
        parts = os.path.join(os.getcwd(), name).removeprefix(changed).split("/")
        while parts:
            path = os.path.normpath(os.path.join(path, parts.pop(0)))
            link = changed + path if os.path.islink(changed + path) else path
            is_link = os.path.islink(link) and (link != path or not self._is_hidden(Path(path)))
            if is_link and (parts or follow_symlinks) and links < _MAX_SYMLINKS and not path.startswith("/proc/"):
                target = os.path.join(os.path.dirname(path), os.readlink(link))
                parts, path, links = target.removeprefix(changed).split("/") + parts, "/", links + 1
        return Path(path), Path(changed + path)

    def _path_for_reading(self, name: str, follow_symlinks: bool = True) -> str:
        """
        Returns the path to read in place of the path `name`, for a script whose file changes go to throwaway copies.

        That is the copy's path if the script has created, changed or deleted the file, and otherwise the real
        file's path. `follow_symlinks` says whether a symbolic link in the last component is followed.
        """
        path, copy = self._locate(name, follow_symlinks)
        if self._is_hidden(path) or (os.path.lexists(copy) and not os.path.lexists(path)):
            return str(copy)
        return name if os.path.realpath(name) == os.path.realpath(path) else str(path)

    def _path_for_writing(
        self, name: str, keep_content: bool = True, follow_symlinks: bool = True, copy_children: bool = False
    ) -> str:
        """
        Returns the path of the throwaway copy that the script should change in place of the file `name`. On the first
        change, copies the real file, if there is one, to that path.

        A path that may be written directly, such as `/dev/null` or a path in the folder of copies, is not redirected.

        Args:
            keep_content: Whether the copy needs the file's content. If false, the copy is an empty file.
            follow_symlinks: Whether the change applies to a symbolic link's target, and not to the link.
            copy_children: Whether a folder is copied with all that it holds, as renaming the folder requires.
        """
        path, copy = self._locate(name, follow_symlinks)
        if not name:
            return name
        if self._is_directly_writable(path):
            return str(path)
        with open(self._scratch / "lock", "w") as lock, ExitStack() as unlocking:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # Closing would not unlock the file if another thread has forked meanwhile, as a data loader does.
            unlocking.callback(fcntl.flock, lock, fcntl.LOCK_UN)
            if os.path.isdir(self._path_for_reading(str(path.parent))):
                copy.parent.mkdir(parents=True, exist_ok=True)
            self._copy(path, copy, keep_content, copy_children)
        return str(copy)

    def _copy(self, path: Path, copy: Path, keep_content: bool, copy_children: bool) -> None:
        """
        Copies the real `path` to `copy`, and marks `path` as hidden, so that the script's later reads and writes go to
        the copy. Does nothing if `path` is hidden already or does not exist.

        Without `copy_children`, a folder gets an empty counterpart and is not hidden, so its files stay visible.
        Without `keep_content`, a file's copy is empty. If the content of a file over 1 GiB is needed, `comm-bench`
        stops the script.
        """
        if self._is_hidden(path) or not os.path.lexists(path):
            return
        if path.is_dir() and not path.is_symlink():
            copy.mkdir(exist_ok=True)
            if not copy_children:
                return
            for child in path.iterdir():
                self._copy(child, copy / child.name, keep_content, copy_children)
        elif not keep_content:
            copy.touch()
        elif path.lstat().st_size > _MAX_COPY_BYTES:
            self._refuse(f"it tried to change {path}, which is too large to copy to the scratch folder")
        else:
            shutil.copy2(path, copy, follow_symlinks=False)
        self._marker_of(path).touch()

    def _path_for_open(self, name: str, mode: str | int) -> str:
        """
        Returns the path to open in place of `name`: normally that of a throwaway copy if `mode` asks for writing or
        the script has changed the file before, and otherwise the real file's.

        `mode` is the mode string of `open` or the flags of `os.open`.
        """
        if isinstance(mode, int):
            return (
                self._path_for_writing(name, keep_content=not mode & os.O_TRUNC)
                if mode & _WRITE_FLAGS
                else self._path_for_reading(name)
            )
        return (
            self._path_for_writing(name, keep_content="w" not in mode)
            if set(mode) & set("wax+")
            else self._path_for_reading(name)
        )

    def _path_for_sqlite(self, name: str) -> str:
        """
        Copies the SQLite database at the path `name` and its journal files to a throwaway folder, unless that was done
        before. Returns the copy's path, which the script then opens in place of the real database.

        In-memory databases, temporary databases and `file:` URIs are not redirected: `name` is returned as it is.
        """
        if name in ("", ":memory:") or name.startswith("file:"):
            return name
        for journal in ("-wal", "-journal"):
            self._path_for_writing(name + journal)
        return self._path_for_writing(name)

    def _path_for_rmdir(self, name: str) -> str:
        """
        Returns the path of the throwaway copy that `os.rmdir` should remove in place of the real folder `name`. Raises
        `OSError` if the folder is not empty as the script sees it, after the script's own changes.

        The check comes first, so that a removal that must fail does not copy all of the folder's files.
        """
        if self._entries(name):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), name)
        return self._path_for_writing(name, copy_children=True)

    def _entries(self, name: str) -> list[os.DirEntry]:
        """
        Lists the folder `name` as a script sees it whose file changes go to throwaway copies.

        The list has the copies of files that the script has created or changed, and the real entries that the script
        has not changed or deleted.
        """
        (path, copy), seen = self._locate(name, True), self._path_for_reading(name)
        entries = {entry.name: entry for entry in os.scandir(seen)}
        if seen == str(copy) or not copy.is_dir():
            return list(entries.values())
        kept = {child: entry for child, entry in entries.items() if not self._marker_of(path / child).exists()}
        return list(({entry.name: entry for entry in os.scandir(copy)} | kept).values())

    def _call_unredirected(self, function: Callable, name: object, *arguments: object) -> object:
        """
        Returns `function(name, *arguments)`. During the call, this thread's file functions act on the paths that they
        are given, and are not redirected to throwaway copies. `name` is converted to `str` first.

        Returns `None` without calling `function` if `name` is not a path, as with a file descriptor. Also returns
        `None` if redirection is off already, which means that this class's own code has called a wrapped file
        function.
        """
        if getattr(self._thread, "is_unredirected", False) or not isinstance(name, str | bytes | os.PathLike):
            return None
        self._thread.is_unredirected = True
        try:
            return function(os.fsdecode(name), *arguments)
        finally:
            self._thread.is_unredirected = False

    def _wrap(self, target: str, **redirects: Callable | None) -> None:
        """
        Replaces the function with the dotted name `target` by a wrapper that redirects its path arguments.

        `redirects` names the function's leading parameters in order. Each value is a function that maps the given path
        to the path to use, or `None` for a parameter to leave alone. For example, `_wrap("os.symlink", src=None,
        dst=f)` passes the second argument through `f`. Nothing happens if `target` cannot be imported. A call that
        passes a `dir_fd` argument is not redirected.
        """
        owner, _, attribute = target.rpartition(".")
        try:
            original = getattr(holder := resolve_name(owner), attribute)
        except (ImportError, AttributeError):
            return

        @wraps(original, updated=())
        def redirected(*arguments: object, **keywords: object) -> object:
            given: dict = {**dict(enumerate(arguments)), **keywords}
            # For `open` and `stat`, the right path also depends on another argument.
            extra = []
            if attribute == "open":
                extra = [given.get(1, given.get("mode", given.get("flags", "r")))]
            elif attribute == "stat":
                extra = [given.get("follow_symlinks", True)]
            # A path that is relative to a folder's descriptor is not redirected. The sandbox still checks it.
            if not any(key.endswith("dir_fd") and value is not None for key, value in keywords.items()):
                for position, (keyword, redirect) in enumerate(redirects.items()):
                    key = position if position in given else keyword
                    new_path = self._call_unredirected(redirect, given.get(key), *extra) if redirect else None
                    if new_path and new_path != os.fsdecode(given[key]):
                        given[key] = new_path
            return original(*[given.pop(position) for position in range(len(arguments))], **given)

        setattr(holder, attribute, redirected)

    def _wrap_listing(self, attribute: str, convert: Callable[[str, list[os.DirEntry]], object]) -> None:
        """
        Replaces `os.scandir` or `os.listdir` by a function that lists a folder as if the script's file changes, which
        went to throwaway copies, had been made there. A `bytes` path or a file descriptor still gets the real listing.

        `attribute` is the function's name, and `convert` turns the folder and its entries into that function's result.
        """
        original = getattr(os, attribute)

        def listing(path: str = ".") -> object:
            entries = None if isinstance(path, bytes) else self._call_unredirected(self._entries, path)
            return convert(os.fsdecode(path), entries) if isinstance(entries, list) else original(path)

        setattr(os, attribute, listing)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """
        Returns the import spec of the module `name` if its file is among the throwaway copies that took the script's
        writes, and otherwise `None`. An example is model code that the script has downloaded.

        `install` puts this object last on `sys.meta_path`, so Python calls this only after its own finders have
        failed.
        """
        copies = [
            self._call_unredirected(lambda folder: str(self._locate(folder, True)[1]), each)
            for each in path or sys.path
        ]
        folders = [each for each in copies if isinstance(each, str) and os.path.isdir(each)]
        return PathFinder.find_spec(name, folders) if folders else None

    def install(self) -> None:
        """
        Wraps the file functions of Python and of common libraries, so that they change throwaway copies in place of
        the real files. This lasts for the rest of the process's life.

        Call this before other imports. A module that has done `from os import stat` keeps the unwrapped function.
        """
        read, write, wrap = self._path_for_reading, self._path_for_writing, self._wrap
        replace, on_link = partial(write, keep_content=False), partial(write, follow_symlinks=False)
        for owner in ("builtins", "io"):
            wrap(f"{owner}.open", file=self._path_for_open)
        wrap("os.open", path=self._path_for_open)
        for name in ("stat", "access", "chdir", "statvfs", "listxattr", "getxattr"):
            wrap(f"os.{name}", path=read)
        for name in ("lstat", "readlink"):
            wrap(f"os.{name}", path=partial(read, follow_symlinks=False))
        for name in ("mkdir", "truncate", "chmod", "chown", "utime", "setxattr"):
            wrap(f"os.{name}", path=write)
        for name in ("remove", "unlink"):
            wrap(f"os.{name}", path=partial(on_link, keep_content=False))
        for name in ("rename", "replace"):
            wrap(f"os.{name}", src=partial(on_link, copy_children=True), dst=partial(on_link, keep_content=False))
        wrap("os.rmdir", path=self._path_for_rmdir)
        wrap("os.link", src=write, dst=on_link)
        wrap("os.symlink", src=None, dst=on_link)
        self._wrap_listing("scandir", _ScandirResult)
        self._wrap_listing("listdir", lambda folder, entries: [entry.name for entry in entries])
        # `shutil` copies a symbolic link only if it finds `os.stat`, which is now the wrapper, in this set.
        os.supports_follow_symlinks.add(os.stat)
        # On reloading, `shutil` finds that the wrappers are not in `os.supports_dir_fd`. `rmtree` then works with
        # paths, which can be redirected, and not with descriptors. `bz2` and `tempfile` keep their own references to
        # `open` and `os.unlink`.
        for name in ("shutil", "bz2", "tempfile"):
            if name in sys.modules:
                importlib.reload(sys.modules[name])
        sys.meta_path.append(self)
        wrap("importlib.util.spec_from_file_location", name=None, location=read)
        # These functions open files in native code, which bypasses the wrappers above.
        for owner in ("sqlite3", "sqlite3.dbapi2"):
            wrap(f"{owner}.connect", database=self._path_for_sqlite)
        wrap("safetensors.serialize_file", tensor_dict=None, filename=replace)
        wrap("safetensors.safe_open", filename=read)
        wrap("tokenizers.Tokenizer.save", self_=None, path=replace)
        wrap("tokenizers.Tokenizer.from_file", path=read)
        for model, names in {"BPE": ("vocab", "merges"), "WordPiece": ("vocab",), "WordLevel": ("vocab",)}.items():
            wrap(f"tokenizers.models.{model}.read_file", **dict.fromkeys(names, read))
        wrap("sentencepiece.SentencePieceProcessor.LoadFromFile", self_=None, arg=read)
        wrap("pyarrow.memory_map", path=read)
        wrap("pyarrow.input_stream", source=read)
        wrap("io.open_code", path=read)
        for name in ("load", "jit.load", "export.load"):
            wrap(f"torch.{name}", f=read)
        wrap("torch._C.PyTorchFileWriter.__init__", self_=None, name=replace)
        for name in ("save", "_save_for_mobile"):
            wrap(f"torch._C.ScriptModule.{name}", self_=None, filename=replace)
