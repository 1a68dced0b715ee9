"""What a script does to files under the overlay, it sees as it would without, and nobody else sees it."""

import bz2
import importlib.util
import os
import runpy
import shutil
import sqlite3
import sys
import tempfile
import warnings
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

import numpy
import pytest
import safetensors
import torch

from accelerate.comm_hooks.features.bench.overlay import Overlay

from ...ranks import on_new_ranks
from .folders import contents_of


def make_project(folder):
    (folder / "run/checkpoint-1").mkdir(parents=True)
    (folder / "run/checkpoint-1/weights").write_text("trained")
    (folder / "log").write_text("old\n")
    (folder / "latest").symlink_to("run/checkpoint-1")
    (folder / "linked log").symlink_to("log")
    torch.save("old", folder / "model.pt")
    with closing(sqlite3.connect(folder / "runs.db")) as database:
        database.executescript("create table runs (name); insert into runs values ('old');")
    return folder


def refuse(reason):
    raise SystemExit(reason)


def inside(project, action, scratch=None):
    os.chdir(project)
    if scratch:
        scratch.mkdir()
        Overlay(scratch, scratch, refuse).install()
    return action(), sorted(os.path.join(top, name) for top, *names in os.walk(".") for name in sum(names, []))


def appending():
    for name in ("log", "linked log"):
        with open(name, "a") as log:
            log.write("new\n")
    return Path("log").read_text()


def overwriting():
    Path("latest/weights").write_text("zeros")
    os.close(os.open("log", os.O_WRONLY | os.O_TRUNC))
    os.chmod("model.pt", 0o600)
    return Path("run/checkpoint-1/weights").read_text(), os.path.getsize("log"), os.stat("model.pt").st_mode


def rotating():
    shutil.copytree("run/checkpoint-1", "run/tmp")
    os.rename("run/tmp", "run/checkpoint-2")
    shutil.rmtree("run/checkpoint-1")
    os.remove("latest")
    os.symlink("run/checkpoint-2", "latest")
    return Path("latest/weights").read_text(), os.listdir("run")


def through_a_new_link():
    os.symlink(os.path.abspath("log"), "link")
    Path("link").write_text("new")
    return Path("log").read_text()


def moving_links():
    os.rename("latest", "previous")
    shutil.copy2("linked log", "another link", follow_symlinks=False)
    return Path("previous/weights").read_text(), Path("previous").is_symlink(), os.readlink("another link")


def starting_afresh():
    shutil.move("run", "backup")
    os.makedirs("run/empty/deeper")
    os.removedirs("run/empty/deeper")
    with pytest.raises(OSError, match="not empty"):
        os.rmdir("backup")
    return Path("backup/checkpoint-1/weights").read_text()


def in_a_new_working_folder():
    os.mkdir("outputs")
    os.chdir("outputs")
    Path("copy").write_text(Path("../log").read_text())
    os.chdir("..")
    return Path("outputs/copy").read_text()


def replacing_atomically():
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as draft:
        draft.write("new")
    os.replace(draft.name, "log")
    return Path("log").read_text()


def through_modules_that_were_imported_first():
    with tempfile.NamedTemporaryFile(dir="run") as temporary, bz2.open("log.bz2", "wt") as packed:
        return packed.write("new"), os.path.exists(temporary.name)


def cleaning_up_by_path():
    Path("run/best").write_text("new")
    for entry in os.scandir("run"):
        if entry.path != "run/best":
            shutil.rmtree(entry)
    shutil.copytree("run", "backup")
    return [(os.fspath(entry), entry.is_file(), Path(entry).read_text()) for entry in os.scandir(Path("backup"))]


def saving_natively():
    warnings.simplefilter("ignore", DeprecationWarning)
    torch.save("new", "model.pt")
    if hasattr(torch.jit, "script"):
        torch.jit.script(torch.nn.Identity()).save("run/script.pt")
        assert torch.jit.load("run/script.pt").original_name == "Identity"
    numpy.arange(3).tofile("log")
    safetensors.serialize_file({}, "run/model.safetensors", {"step": "1"})
    with safetensors.safe_open("run/model.safetensors", "pt") as saved:
        return torch.load("model.pt", mmap=True), saved.metadata(), numpy.fromfile("log", int).tolist()


def tracking_in_sqlite():
    with closing(sqlite3.connect("runs.db")) as database:
        database.executescript("pragma journal_mode=wal; insert into runs values ('new');")
        return database.execute("select * from runs").fetchall()


def importing_what_it_wrote():
    os.makedirs("code/written_package")
    Path("code/written_package/part.py").write_text("VALUE = 7")
    with patch.object(sys, "path", [*sys.path, "code"]), patch.dict(sys.modules):
        with patch.object(sys, "dont_write_bytecode", True):
            spec = importlib.util.spec_from_file_location("by_path", "code/written_package/part.py")
            spec.loader.exec_module(by_path := importlib.util.module_from_spec(spec))
            as_a_script = runpy.run_path("code/written_package/part.py")
            return importlib.import_module("written_package.part").VALUE, by_path.VALUE, as_a_script["VALUE"]


@pytest.mark.parametrize(
    "action",
    [
        appending,
        overwriting,
        rotating,
        through_a_new_link,
        moving_links,
        starting_afresh,
        in_a_new_working_folder,
        replacing_atomically,
        through_modules_that_were_imported_first,
        cleaning_up_by_path,
        saving_natively,
        tracking_in_sqlite,
        importing_what_it_wrote,
    ],
)
def test_only_the_script_sees_its_changes(action, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project, control = make_project(tmp_path / "project"), make_project(tmp_path / "control")
    before, control_before = contents_of(project), contents_of(control)
    assert on_new_ranks(inside, project, action, tmp_path / "scratch", size=1) == [(0, inside(control, action))]
    assert contents_of(project) == before and contents_of(control) != control_before


def too_large_to_copy():
    open("data.bin", "r+").close()


def test_a_change_to_a_file_too_large_to_copy_is_stopped_and_named(tmp_path):
    project = make_project(tmp_path / "project")
    with open(project / "data.bin", "w") as sparse:
        sparse.truncate(2**31)
    [(_, error)] = on_new_ranks(inside, project, too_large_to_copy, tmp_path / "scratch", size=1)
    assert f"tried to change {project / 'data.bin'}," in error


def writing_again_after_a_fork():
    """The child stands for a data loader's worker, which is forked while a logger's thread writes."""
    reading, writing = os.pipe()

    def fork(*_):
        if not os.fork():
            os.close(writing)
            os._exit(len(os.read(reading, 1)))

    with patch.object(Overlay, "_copy", fork):
        Path("first").write_text("")
    return Path("second").write_text("new")


def test_a_fork_during_a_write_does_not_block_later_writes(tmp_path):
    [(_, (written, _))] = on_new_ranks(
        inside, make_project(tmp_path / "project"), writing_again_after_a_fork, tmp_path / "scratch", size=1
    )
    assert written == 3
