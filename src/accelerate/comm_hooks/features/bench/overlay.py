"""
Lets an ordinary script run although it may not write. `bootstrap.py` loads this module without accelerate.

The Python functions that take a path are wrapped, so that changes go to a scratch folder and the script reads them
back from there. This is a convenience, and no protection: `sandbox.py` stops every write that gets round the wrappers.
"""

import errno
import fcntl
import hashlib
import importlib
import os
import shutil
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from pkgutil import resolve_name
from typing import NoReturn


_LARGEST_COPY, _MOST_LINKS = 2**30, 40
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[os.DirEntry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> os.DirEntry:
        return next(self._entries)

    def __iter__(self) -> "_Entries":
        return self

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __enter__, __exit__ = __iter__, close


class Overlay:
    """
    A copy-on-write view of the file system. The ranks of a machine share `scratch`, and so see each other's changes.

    Args:
        own: Another folder that may be written.
        refuse: Called with the reason, in place of a write for which no copy can be made.
    """

    def __init__(self, scratch: Path, own: Path, refuse: Callable[[str], NoReturn]) -> None:
        self._scratch, self._own, self._refuse = scratch, own, refuse
        self._changed, self._marks = scratch / "changed", scratch / "hidden"
        # While its `is_inside` is set, this class is at work, and paths mean the real files.
        self._thread = threading.local()
        for folder in (self._changed, self._marks):
            folder.mkdir(exist_ok=True)

    def _is_free(self, path: Path) -> bool:
        """Whether `path` needs no copy, because it lies in the scratch folder or is a device."""
        if path.is_relative_to(self._scratch) or path.is_relative_to(self._own):
            return True
        return path.parts[1:2] in (("dev",), ("proc",), ("sys",)) and path.parts[2:3] != ("shm",)

    def _mark(self, path: Path) -> Path:
        return self._marks / hashlib.sha256(bytes(path)).hexdigest()

    def _is_hidden(self, path: Path) -> bool:
        """Whether the real file is out of the script's sight, as deleted or replaced."""
        return any(os.path.lexists(self._mark(each)) for each in (path, *path.parents))

    def _locate(self, name: str, follows: bool) -> tuple[Path, Path]:
        """The real path, by the links that the script sees, and where its changed copy belongs."""
        changed, path, links = str(self._changed), "/", 0
        parts = os.path.join(os.getcwd(), name).removeprefix(changed).split("/")
        while parts:
            path = os.path.normpath(os.path.join(path, parts.pop(0)))
            link = changed + path if os.path.islink(changed + path) else path
            is_link = os.path.islink(link) and (link != path or not self._is_hidden(Path(path)))
            if is_link and (parts or follows) and links < _MOST_LINKS and not path.startswith("/proc/"):
                target = os.path.join(os.path.dirname(path), os.readlink(link))
                parts, path, links = target.removeprefix(changed).split("/") + parts, "/", links + 1
        return Path(path), Path(changed + path)

    def _read(self, name: str, follows: bool = True) -> str:
        path, copy = self._locate(name, follows)
        if self._is_hidden(path) or (os.path.lexists(copy) and not os.path.lexists(path)):
            return str(copy)
        return name if os.path.realpath(name) == os.path.realpath(path) else str(path)

    def _write(self, name: str, keeps: bool = True, follows: bool = True, moves: bool = False) -> str:
        """Where to make a change. `keeps` says that the file's content matters, and `moves` that a folder's does."""
        path, copy = self._locate(name, follows)
        if not name or self._is_free(path):
            return name and str(path)
        with open(self._scratch / "lock", "w") as lock, ExitStack() as unlocking:
            fcntl.flock(lock, fcntl.LOCK_EX)
            # Closing would not unlock the file if another thread has forked meanwhile, as a data loader does.
            unlocking.callback(fcntl.flock, lock, fcntl.LOCK_UN)
            if os.path.isdir(self._read(str(path.parent))):
                copy.parent.mkdir(parents=True, exist_ok=True)
            self._copy(path, copy, keeps, moves)
        return str(copy)

    def _copy(self, path: Path, copy: Path, keeps: bool, moves: bool) -> None:
        if self._is_hidden(path) or not os.path.lexists(path):
            return
        if path.is_dir() and not path.is_symlink():
            copy.mkdir(exist_ok=True)
            if not moves:
                return
            for child in path.iterdir():
                self._copy(child, copy / child.name, keeps, moves)
        elif not keeps:
            copy.touch()
        elif path.lstat().st_size > _LARGEST_COPY:
            self._refuse(f"it tried to change {path}, which is too large to copy to the scratch folder")
        else:
            shutil.copy2(path, copy, follow_symlinks=False)
        self._mark(path).touch()

    def _open(self, name: str, how: str | int) -> str:
        if isinstance(how, int):
            return self._write(name, keeps=not how & os.O_TRUNC) if how & _WRITE_FLAGS else self._read(name)
        return self._write(name, keeps="w" not in how) if set(how) & set("wax+") else self._read(name)

    def _database(self, name: str) -> str:
        if name in ("", ":memory:") or name.startswith("file:"):
            return name
        for journal in ("-wal", "-journal"):
            self._write(name + journal)
        return self._write(name)

    def _empty_folder(self, name: str) -> str:
        """Removing a folder that is not empty must fail, without a copy of all that it holds."""
        if self._entries(name):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), name)
        return self._write(name, moves=True)

    def _entries(self, name: str) -> list[os.DirEntry]:
        (path, copy), seen = self._locate(name, True), self._read(name)
        entries = {entry.name: entry for entry in os.scandir(seen)}
        if seen == str(copy) or not copy.is_dir():
            return list(entries.values())
        kept = {last: entry for last, entry in entries.items() if not self._mark(path / last).exists()}
        return list(({entry.name: entry for entry in os.scandir(copy)} | kept).values())

    def _inside(self, function: Callable, name: object, *arguments: object) -> object:
        """Calls `function` on the real files. Gives `None` if `name` is no path, or if this class has asked itself."""
        if getattr(self._thread, "is_inside", False) or not isinstance(name, str | bytes | os.PathLike):
            return None
        self._thread.is_inside = True
        try:
            return function(os.fsdecode(name), *arguments)
        finally:
            self._thread.is_inside = False

    def _wrap(self, target: str, **routes: Callable | None) -> None:
        """Wraps the function `owner.name`. `routes` has its first parameters, each with what redirects that path."""
        owner, _, attribute = target.rpartition(".")
        try:
            original = getattr(holder := resolve_name(owner), attribute)
        except (ImportError, AttributeError):
            return

        @wraps(original, updated=())
        def redirected(*arguments: object, **keywords: object) -> object:
            given: dict = {**dict(enumerate(arguments)), **keywords}
            how = [given.get(1, given.get("mode", given.get("flags", "r")))] * (attribute == "open")
            how += [given.get("follow_symlinks", True)] * (attribute == "stat")
            # A path that is relative to a descriptor is left as it is, for the sandbox to judge.
            if not any(key.endswith("dir_fd") and value is not None for key, value in keywords.items()):
                for position, (keyword, route) in enumerate(routes.items()):
                    name = given.get(key := position if position in given else keyword)
                    if route and (place := self._inside(route, name, *how)) and place != os.fsdecode(given[key]):
                        given[key] = place
            return original(*[given.pop(position) for position in range(len(arguments))], **given)

        setattr(holder, attribute, redirected)

    def _wrap_listing(self, attribute: str, convert: Callable[[list[os.DirEntry]], object]) -> None:
        original = getattr(os, attribute)

        def listing(path: object = ".") -> object:
            entries = None if isinstance(path, bytes) else self._inside(self._entries, path)
            return convert(entries) if isinstance(entries, list) else original(path)

        setattr(os, attribute, listing)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        """
        Python's last resort for an import: finds a module that the script has written, such as a model's own code.
        """
        copies = [self._inside(lambda folder: str(self._locate(folder, True)[1]), each) for each in path or sys.path]
        folders = [each for each in copies if isinstance(each, str) and os.path.isdir(each)]
        return PathFinder.find_spec(name, folders) if folders else None

    def install(self) -> None:
        """Takes effect for good. It must come before other imports, which may keep the functions that they find."""
        read, write, wrap = self._read, self._write, self._wrap
        replace, on_link = partial(write, keeps=False), partial(write, follows=False)
        for owner in ("builtins", "io"):
            wrap(f"{owner}.open", file=self._open)
        wrap("os.open", path=self._open)
        for name in ("stat", "access", "chdir", "statvfs", "listxattr", "getxattr"):
            wrap(f"os.{name}", path=read)
        for name in ("lstat", "readlink"):
            wrap(f"os.{name}", path=partial(read, follows=False))
        for name in ("mkdir", "truncate", "chmod", "chown", "utime", "setxattr"):
            wrap(f"os.{name}", path=write)
        for name in ("remove", "unlink"):
            wrap(f"os.{name}", path=partial(on_link, keeps=False))
        for name in ("rename", "replace"):
            wrap(f"os.{name}", src=partial(on_link, moves=True), dst=partial(on_link, keeps=False))
        wrap("os.rmdir", path=self._empty_folder)
        wrap("os.link", src=write, dst=on_link)
        wrap("os.symlink", src=None, dst=on_link)
        self._wrap_listing("scandir", _Entries)
        self._wrap_listing("listdir", lambda entries: [entry.name for entry in entries])
        # `shutil` cannot copy a link unless it finds the function here.
        os.supports_follow_symlinks.add(os.stat)
        # `rmtree` then goes by paths, not descriptors.
        importlib.reload(shutil)
        sys.meta_path.append(self)
        wrap("importlib.util.spec_from_file_location", name=None, location=read)
        # Native code, which knows nothing of the scratch folder.
        for owner in ("sqlite3", "sqlite3.dbapi2"):
            wrap(f"{owner}.connect", database=self._database)
        wrap("safetensors.serialize_file", tensor_dict=None, filename=replace)
        wrap("safetensors.safe_open", filename=read)
        wrap("tokenizers.Tokenizer.save", self_=None, path=replace)
        wrap("tokenizers.Tokenizer.from_file", path=read)
        for model, names in {"BPE": ("vocab", "merges"), "WordPiece": ("vocab",), "WordLevel": ("vocab",)}.items():
            wrap(f"tokenizers.models.{model}.read_file", **dict.fromkeys(names, read))
        wrap("sentencepiece.SentencePieceProcessor.LoadFromFile", self_=None, arg=read)
        wrap("pyarrow.memory_map", path=read)
        wrap("pyarrow.input_stream", source=read)
        wrap("torch.load", f=read)
        wrap("torch._C.PyTorchFileWriter.__init__", self_=None, name=replace)
        for name in ("save", "_save_for_mobile"):
            wrap(f"torch._C.ScriptModule.{name}", self_=None, filename=replace)
