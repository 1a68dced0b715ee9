"""`accelerate comm-bench train.py`."""

import ctypes
import errno
import json
import os
import runpy
import shutil
import signal
import struct
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from accelerate import PartialState
from accelerate.comm_hooks.features.bench.rows import Plan
from accelerate.comm_hooks.features.bench.runner import run_script
from accelerate.comm_hooks.runtime.torch_internals import default_group, group_store
from accelerate.commands.comm_bench import comm_bench_command_parser

from ...commands import ACCELERATE, finish, run, start
from ...ranks import TWO_BY_TWO, free_port, on_new_ranks, on_ranks
from ..fsdp2.sharding import needs_2_16
from .folders import contents_of


pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).with_name("scripts")
SCRIPT = str(SCRIPTS / "timed.py")
BYTES = 4 * 101 * 100
ON_CPUS = [*ACCELERATE, "comm-bench", "--cpu", "--num_processes", 2]


@pytest.fixture
def project(tmp_path):
    """A user's folder, which the test must leave as it is."""
    (folder := tmp_path / "project").mkdir()
    (folder / "weights.pt").write_text("trained")
    before = contents_of(folder)
    yield folder
    assert contents_of(folder) == before


def on_shared_ranks(folder, hooks, command, is_confined=True):
    """The results or the error of a rank of `comm-bench`."""
    home, store = os.getcwd(), dist.PrefixStore(str(folder), group_store(default_group()))
    os.chdir(folder)
    try:
        return run_script(
            command,
            Plan(hooks, "auto", 2, 5),
            store,
            dist.get_rank(),
            dist.get_world_size(),
            lambda *_: None,
            is_confined,
        )
    except ValueError as error:
        return str(error)
    finally:
        os.chdir(home)


def first_run(folder):
    os.chdir(folder)
    sys.argv[1:] = ["2"]
    runpy.run_path(str(SCRIPTS / "resuming.py"))


@pytest.mark.skipif(not (find_spec("transformers") and find_spec("tensorboard")), reason="needs both")
def test_a_trainer_that_resumes_gets_its_table_and_keeps_its_files(tmp_path):
    assert on_new_ranks(first_run, tmp_path) == [(0, None)] * 2
    before = contents_of(tmp_path)
    assert Path("run/checkpoint-1/model.safetensors") in before and list(tmp_path.rglob("events.*"))
    results = on_ranks(on_shared_ranks, tmp_path, ["bf16"], [str(SCRIPTS / "resuming.py"), "50"], deadline=300)[0]
    assert contents_of(tmp_path) == before and not isinstance(results, str), results
    _, plain, bf16 = results["rows"]
    assert bf16["bytes_per_step"] == pytest.approx(plain["bytes_per_step"] / 2, rel=0.02) and bf16["gradient_error"]


def test_accumulation_and_a_script_that_sets_its_own_hook(project):
    results = on_ranks(on_shared_ranks, project, ["fp16"], [SCRIPT, "--json", "fixed"])[0]
    floor, plain, fp16 = results["rows"]
    assert floor["bytes_per_step"] == 0 and plain["bytes_per_step"] == BYTES and plain["steps"] == 2
    assert fp16["bytes_per_step"] == pytest.approx(BYTES / 2, rel=0.01) and 0 < fp16["gradient_error"] < 1e-3
    assert results["sets_hook"]


def with_local_steps(start, *arguments):
    os.environ["ACCELERATE_DDP_SYNC_EVERY"] = "2"
    os.environ["ACCELERATE_DDP_COMM_STATE_OPTION"] = f"start_localSGD_iter={start}"
    return on_shared_ranks(*arguments)


@pytest.mark.parametrize("start", [0, 100])
def test_under_local_steps_a_row_is_that_of_local_steps_alone(project, start):
    _, plain, fp16, low_rank = on_ranks(with_local_steps, start, project, ["fp16", "power_sgd"], [SCRIPT])[0]["rows"]
    assert plain["bytes_per_step"] == BYTES and fp16["bytes_per_step"] == pytest.approx(BYTES / 4, rel=0.02)
    assert plain["gradient_error"] == 0 and fp16["gradient_error"] is None
    assert "takes only gradients" in low_rank["error"]


@pytest.mark.skipif(not hasattr(FSDPModule, "set_custom_all_gather"), reason="FSDP2 takes hooks from torch 2.9 on")
def test_a_module_under_fsdp2(project):
    flags = ["--use_fsdp", "--main_process_port", 0, "--hooks", "power_sgd,int8", "--json", "../report.json"]
    variables = {"PYTHONPATH": os.pathsep.join([str(SCRIPTS), os.environ.get("PYTHONPATH", "")])}
    output = run([*ON_CPUS, *flags, "--steps", 2, "-m", "timed"], variables, cwd=project)
    rows = {row["hook"]: row for row in json.loads((project.parent / "report.json").read_text())["results"]}
    assert rows.pop("power_sgd")["error"] == "it does not work under FSDP2" and "plain FSDP2" in output
    sent = [rows[name]["bytes_per_step"] for name in ("floor", "int8+weights", "int8", "no")]
    assert sent == sorted(set(sent)) and "leaves out loading data" in output and "own hook" not in output
    assert rows["int8"]["speedup"] == rows["no"]["step_ms"] / rows["int8"]["step_ms"]


@needs_2_16
def test_under_hsdp_a_hook_saves_bytes_between_the_machines_only(project):
    results = on_ranks(on_shared_ranks, project, ["int4"], [str(SCRIPTS / "hsdp.py")], size=TWO_BY_TWO)[0]
    assert not isinstance(results, str) and not results["could_step_locally"], results
    _, plain, int4 = results["rows"]
    assert plain["bytes_between_nodes"] == 4 * 401 * 200 > 7 * int4["bytes_between_nodes"] > 0
    assert int4["bytes_within_node"] == pytest.approx(plain["bytes_within_node"], rel=0.01)
    assert 0.05 < int4["gradient_error"] < 0.3


@pytest.mark.parametrize(
    "fault, words",
    [("short", "without a whole optimizer step"), ("unprepared", "Call `prepare`"), ("crash", "KeyError: 'no luck'")],
)
def test_every_rank_learns_why_a_script_cannot_be_timed(fault, words, project):
    first, second = on_ranks(on_shared_ranks, project, [], [SCRIPT, "--json", fault])
    assert words in first and first == second and ("failed on rank 1" in first) == (fault == "crash")


def test_workers_compilers_and_downloads_work_without_a_write_to_the_users_folders(project):
    if not shutil.which("g++"):
        pytest.skip("torch.compile needs a compiler")
    results = on_ranks(on_shared_ranks, project, [], [str(SCRIPTS / "busy.py")], deadline=300)[0]
    assert not isinstance(results, str) and results["rows"][1]["bytes_per_step"] == BYTES, results


def test_a_program_that_deletes_on_one_rank_stops_every_rank(project):
    (script := project.with_name("tidy.py")).write_text(
        "import os, shutil, time\n"
        "shutil.copy('weights.pt', 'backup.pt')\n"
        "os.system('rm -f weights.pt 2>/dev/null') if os.environ['RANK'] == '1' else time.sleep(600)\n"
    )
    first, second = on_ranks(on_shared_ranks, project, [], [str(script)])
    assert first == second and f"rank 1, because `rm` tried to delete {project / 'weights.pt'}." in first


def test_a_new_file_that_another_program_misses_is_explained(project):
    (script := project.with_name("lists.py")).write_text(
        "import os, subprocess\nos.makedirs('new', exist_ok=True)\nsubprocess.run(['ls'], cwd='new')\n"
    )
    assert "New files exist only in a scratch copy" in on_ranks(on_shared_ranks, project, [], [str(script)])[0]


def test_a_missing_file_is_not_blamed_on_comm_bench_if_writes_are_allowed(project):
    (script := project.with_name("reads.py")).write_text("open('absent')")
    failure = on_ranks(on_shared_ranks, project, [], [str(script)], False)[0]
    assert "FileNotFoundError" in failure and "scratch copy" not in failure


def without_landlock(*arguments):
    """A seccomp filter makes Landlock's first system call fail as on an older kernel, here and in every child."""
    program = [(0x20, 0, 0, 0), (0x15, 0, 1, 444), (6, 0, 0, 0x50000 | errno.ENOSYS), (6, 0, 0, 0x7FFF0000)]
    packed = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *each) for each in program))
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_long(0)
    PartialState(cpu=True)
    if dist.get_rank() == 1:
        assert prctl(38, ctypes.c_long(1), zero, zero, zero) == 0
        assert prctl(22, ctypes.c_long(2), struct.pack("@HP", len(program), ctypes.addressof(packed))) == 0
    outcome = on_shared_ranks(*arguments)
    # The first rank holds the store, and must outlast the other's use of it, as it does in the command.
    dist.barrier()
    return outcome


def test_a_kernel_that_cannot_protect_the_files_refuses_unless_writes_are_allowed(tmp_path):
    (script := tmp_path / "writes.py").write_text("open('written', 'w').close()\nimport time\ntime.sleep(600)")
    for _, refusal in on_new_ranks(without_landlock, tmp_path, [], [str(script)]):
        assert "rank 1 cannot protect your files from it: Landlock is not available" in refusal
        assert "built-in" in refusal and "--allow_writes" in refusal
    assert not (tmp_path / "written").exists()
    script.write_text("open('written', 'w').close()")
    for _, ending in on_new_ranks(without_landlock, tmp_path, [], [str(script)], False):
        assert "without a whole optimizer step" in ending
    assert (tmp_path / "written").exists()


def test_ctrl_c_leaves_no_process_and_no_file(project):
    (temporary := project.with_name("temporary")).mkdir()
    command = [*ON_CPUS, "--main_process_port", free_port(), SCRIPT, "--json", "hang"]
    bench = start(command, {"TMPDIR": str(temporary)}, cwd=project)
    while len(list(temporary.glob("*/waiting*"))) < 2 and bench.poll() is None:
        time.sleep(0.1)
    family = psutil.Process(bench.pid).children(recursive=True)
    os.killpg(bench.pid, signal.SIGINT)
    assert "Traceback" not in finish(bench, succeeds=False) and len(family) == 6
    assert not [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    assert not list(temporary.glob("comm-bench*"))


@pytest.mark.parametrize(
    "words, launcher_flags, script",
    [
        (
            "--steps 2 --ddp_comm_report a.py --help --steps 9",
            ["--ddp_comm_report"],
            ["a.py", "--help", "--steps", "9"],
        ),
        ("--config_file a.py --steps=2 a.py -- x", ["--config_file", "a.py"], ["a.py", "--", "x"]),
        ("--steps 2 --allow_writes a.py x", [], ["a.py", "x"]),
        ("--mixed_precision bf16 --steps 2", ["--mixed_precision", "bf16"], []),
    ],
)
def test_all_after_the_script_is_the_scripts(words, launcher_flags, script):
    args = comm_bench_command_parser().parse_args(words.split())
    assert (args.steps, args.launcher_flags, args.script) == (2, launcher_flags, script)
