"""No program that runs in the sandbox changes a file of the user's, and the guard says what it has tried."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from accelerate.comm_hooks.features.bench import sandbox
from accelerate.comm_hooks.features.bench.write_guard import WriteGuard

from .folders import contents_of


CONFINED = """
import os, runpy, socket, sys
module, scratch, descriptor, command = sys.argv[1:]
sandbox = runpy.run_path(module)
if int(descriptor):
    socket.send_fds(socket.socket(fileno=int(descriptor)), [b"."], [sandbox["confine"]([scratch])])
else:
    sandbox["restrict_writes"]([scratch])
os.execvp("sh", ["sh", "-c", command])
"""
PYTHON = f"{sys.executable} -S -c"
ATTACH = (
    "import sqlite3; sqlite3.connect(':memory:').executescript('attach \\\"runs.db\\\" as a; create table a.t (x)')"
)
# Each command, with what the guard says of it. Landlock by itself stops these.
CONTENT = {
    "rm -rf run": "delete {}/run/weights",
    "cd run && : > weights": "write {}/run/weights",
    "echo more >> latest": "write {}/run/weights",
    'ln -s "$PWD/run" "$SCRATCH/link" && rm "$SCRATCH/link/weights"': "delete {}/run/weights",
    "exec 3< run/weights; echo gone > /dev/fd/3": "write {}/run/weights",
    'mv run "$SCRATCH"': "move or replace {}/run",
    'touch "$SCRATCH/new" && mv "$SCRATCH/new" run/weights': "move or replace {}/run/weights",
    f"{PYTHON} 'import os; os.truncate(\"run/weights\", 0)'": "write {}/run/weights",
    f'{PYTHON} "{ATTACH}"': "write {}/runs.db",
    "rm cache/models--mine/weights": "delete {}/cache/models--mine/weights",
    "mkdir outputs": "create {}/outputs",
    "(sleep 0.1; rm run/weights) & wait": "delete {}/run/weights",
}
ATTRIBUTES = {
    "chmod 600 run/weights": "change the attributes of {}/run/weights",
    "touch -c -d 2001-01-01 latest": "change the attributes of {}/run/weights",
    f"{PYTHON} 'import os; os.fchmod(os.open(\"runs.db\", 0), 0)'": "change the attributes of {}/runs.db",
}


def fill(folder):
    for name in ("run/weights", "cache/models--mine/weights"):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text("a week of training")
    (folder / "latest").symlink_to("run/weights")
    (folder / "runs.db").touch()
    return folder


def confined(command, project, scratch, has_guard=True):
    """Runs a shell command until it ends or is stopped, and checks the project. Returns its status and the guard."""
    before, (ours, theirs) = contents_of(project), socket.socketpair()
    scratch.mkdir()
    with ours, theirs:
        guard, descriptor = WriteGuard(ours, [scratch]), theirs.fileno() * has_guard
        words = [sys.executable, "-BSc", CONFINED, sandbox.__file__, scratch, str(descriptor), command]
        variables = {"SCRATCH": str(scratch), "PATH": os.defpath, "PYTHONDONTWRITEBYTECODE": "1"}
        shell = subprocess.Popen(words, cwd=project, env=variables, pass_fds=[theirs.fileno()], start_new_session=True)
        deadline = time.monotonic() + 60
        while shell.poll() is None and guard.denial is None and time.monotonic() < deadline:
            time.sleep(0.01)
        if (status := shell.poll()) is None:
            os.killpg(shell.pid, signal.SIGKILL)
            shell.wait()
    assert contents_of(project) == before
    return status, guard


@pytest.mark.parametrize("command, attempt", (CONTENT | ATTRIBUTES).items())
def test_a_change_is_stopped_and_named(command, attempt, tmp_path):
    status, guard = confined(command, project := fill(tmp_path / "project"), tmp_path / "scratch")
    assert status is None and guard.denial.endswith(f"` tried to {attempt.format(project)}")


def test_landlock_keeps_the_files_even_without_the_guard(tmp_path):
    commands = "; ".join(f"({command})" for command in CONTENT)
    command = f'{commands}; ln run/weights "$SCRATCH/hard"; echo ended > "$SCRATCH/hard"'
    assert confined(command, fill(tmp_path / "project"), tmp_path / "scratch", has_guard=False)[0] == 0


def test_a_project_in_shared_memory_is_kept_too(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        command = 'echo new > "$PWD.new" && rm "$PWD.new" && rm run/weights'
        _, guard = confined(command, fill(Path(name)), tmp_path / "scratch")
    assert guard.denial == f"`rm` tried to delete {name}/run/weights"


def test_what_changes_nothing_of_the_users_goes_on(tmp_path):
    harmless = [
        "mkdir -p run",
        "rm -f absent",
        "cat latest > /dev/null",
        "echo name > /proc/self/comm",
        'cp -a run latest "$SCRATCH" && chmod 600 "$SCRATCH/latest" && mv "$SCRATCH/run/weights" "$SCRATCH"',
        '(echo piped > /dev/stdout) | cat > "$SCRATCH/log"',
        "! mkdir __pycache__",
    ]
    status, guard = confined(" && ".join(harmless), fill(tmp_path / "project"), tmp_path / "scratch")
    assert (status, guard.denial) == (0, None) and guard.last_optional.endswith("project/__pycache__")
