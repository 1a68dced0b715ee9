"""Real clients, outside the checkout, against the built wheel. Each saves halfway, and a resume must end the same."""

import os
import re
import shutil
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import distributions
from pathlib import Path

import pytest
import torch
from comm_hooks.checkpoint.runs import leg
from comm_hooks.commands import HAS_GPUS, ROOT, SCRIPTS, launch, run, torchrun
from comm_hooks.features.fsdp2.sharding import needs_hooks
from comm_hooks.ranks import close_pools, free_port, on_ranks
from comm_hooks.training import flat, relative_error, the_same_everywhere

from fork.base import Base


pytestmark = pytest.mark.slow
HARDWARE = ["--multi_gpu" if HAS_GPUS else "--cpu", "--num_processes", "2"]
FSDP2 = [*["--cpu"] * (not HAS_GPUS), "--use_fsdp", "--fsdp_version", "2", "--num_processes", "2"]
LOW_RANK = "matrix_approximation_rank=2,start_powerSGD_iter=2"


class Installation:
    """A virtual environment that borrows torch and the clients, and has its own accelerate."""

    def __init__(self, folder, wheel):
        venv.create(folder / "venv", symlinks=True)
        self.python, self.accelerate = folder / "venv/bin/python", [folder / "venv/bin/accelerate"]
        site = next(folder.glob("venv/lib/*/site-packages"))
        for archive in (Base.pinned().wheel, wheel):
            self.pip("install", "--no-deps", archive)
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        self.site, self.examples = site, Path(shutil.copytree(ROOT / "examples", folder / "examples"))

    def pip(self, *words):
        return run([sys.executable, "-m", "pip", "--python", self.python, *words, "--no-index"])

    def launch(self, *flags):
        return launch(*flags, accelerate=self.accelerate)

    def final_weights(self, starter, script, output, *flags, variables=None):
        """Also checks that the hook saved bytes."""
        # As without the extra. numba would compile anew for this installation.
        variables = {"NUMBA_DISABLE_JIT": "1", **(variables or {})}
        printed = run([*starter, self.examples / script, output, *flags], variables, cwd=output)
        assert float(printed.split("x fewer bytes")[0].split()[-1]) > 1.5, printed
        weights = flat(torch.load(output / "final.pt").values())
        (output / "final.pt").unlink()
        return weights


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    return Installation(tmp_path_factory.mktemp("user"), wheel)


SAVE_PREPARED_MODELS = """
import sys, torch
from accelerate import Accelerator
models = []
for fields in ({"comm_hook": "power_sgd", "static_graph": True}, {"comm_report": True}, {"shard_gradients": True}):
    accelerator, model = Accelerator(cpu=True, comm_hook=fields), torch.nn.Linear(1, 1)
    models.append(accelerator.prepare(model, torch.optim.SGD(model.parameters()))[0])
    # Loaded from a later pickle, torch's own static graph would not average in its first step.
    if not fields.get("static_graph"):
        models[-1](torch.ones(1)).backward()
        assert accelerator.comm_stats()["steps"] == 1
torch.save(models, f"{sys.argv[1]}/{accelerator.process_index}.pt")
"""
TRAIN_WITHOUT_ACCELERATE = """
import sys, torch
sys.modules["accelerate"] = None
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
for model in torch.load(f"{sys.argv[1]}/{rank}.pt", weights_only=False):
    model(torch.full((1,), 2.0 * rank)).backward()
    print(f"<{model.module.weight.grad.item()}>")
torch.distributed.destroy_process_group()
"""


def test_a_pickled_model_trains_where_the_fork_is_missing(tmp_path):
    for script in (SAVE_PREPARED_MODELS, TRAIN_WITHOUT_ACCELERATE):
        output = run([*torchrun(), "--no_python", sys.executable, "-c", script, tmp_path])
    assert output.count("<1.0>") == 6


def test_the_wheel_replaces_stock_and_survives_installing_clients(installed):
    assert [path.name for path in installed.site.glob("accelerate-*")] == [
        f"accelerate-{Base.pinned().fork_version}.dist-info"
    ]
    assert (installed.site / "accelerate/comm_hooks/session.py").is_file()
    (metadata,) = (found.metadata for found in distributions(name="accelerate", path=[str(installed.site)]))
    assert metadata["Home-page"].endswith("/huggingface/accelerate") and "fork" in metadata["Summary"]
    assert metadata["Keywords"] and metadata.get_all("Classifier") and not metadata.get_all("Author")
    plan = installed.pip("install", "--dry-run", "peft", "transformers[torch]")
    assert "Would install" not in plan and f"in {installed.site}" in plan


@pytest.mark.parametrize("section", ["", "ddp_config:\n  ddp_comm_hook: bf16\n  ddp_shard_optimizer: true\n"])
def test_accelerate_test_passes_on_two_cpu_ranks(section, installed, tmp_path):
    head = f"distributed_type: MULTI_CPU\nuse_cpu: true\nnum_processes: 2\nmain_process_port: {free_port()}\n"
    (tmp_path / "config.yaml").write_text(head + section)
    path = {"PATH": f"{installed.python.parent}{os.pathsep}{os.environ['PATH']}"}
    output = run([*installed.accelerate, "test", "--config_file", "config.yaml"], path, cwd=tmp_path)
    assert "Test is a success" in output and "Num processes: 2" in output
    assert ("agree under the communication hook" in output) == bool(section)


def test_gpt2_loop(installed, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    starter = installed.launch(*HARDWARE, "--ddp_comm_hook", "int2")
    whole = installed.final_weights(starter, "gpt2_loop.py", tmp_path)
    logged = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert [event.value for event in logged.Scalars("steps")] == list(range(1, 13))
    assert 0.1 < logged.Scalars("relative_error")[-1].value < 0.7
    for way in ("state", "hand"):
        assert torch.equal(installed.final_weights(starter, "gpt2_loop.py", tmp_path, "--resume", way), whole)


def test_trainer_under_torchrun_resumes_under_accelerate_launch(installed, tmp_path):
    settings = {"comm_hook": "power_sgd", "comm_state_option": LOW_RANK}
    variables = {f"ACCELERATE_DDP_{name.upper()}": value for name, value in settings.items()}
    whole = installed.final_weights(torchrun(installed.python), "trainer.py", tmp_path, variables=variables)
    section = "".join(f"  ddp_{name}: {value}\n" for name, value in settings.items())
    kind = "MULTI_GPU" if HAS_GPUS else "MULTI_CPU"
    (tmp_path / "config.yaml").write_text(f"distributed_type: {kind}\nnum_processes: 2\nddp_config:\n{section}")
    resumed = installed.final_weights(
        installed.launch("--config_file", "config.yaml"), "trainer.py", tmp_path, "--resume"
    )
    assert relative_error(resumed, whole) < 1e-5


def test_trainer_with_lora_and_a_sharded_optimizer(installed, tmp_path):
    starter = installed.launch(*HARDWARE, "--ddp_comm_hook", "int4", "--ddp_shard_gradients")
    whole = installed.final_weights(starter, "trainer.py", tmp_path, "--lora")
    assert torch.equal(installed.final_weights(starter, "trainer.py", tmp_path, "--lora", "--resume"), whole)


@needs_hooks
def test_trainer_with_lora_under_fsdp2(installed, tmp_path):
    hook = ["--ddp_comm_hook", "int4", "--ddp_comm_state_option", "weights=int8"]
    starter = installed.launch(*FSDP2, "--fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP", *hook)
    whole = installed.final_weights(starter, "trainer.py", tmp_path, "--lora")
    assert torch.equal(installed.final_weights(starter, "trainer.py", tmp_path, "--lora", "--resume"), whole)


@needs_hooks
def test_the_fsdp2_example(installed):
    hook = ["--ddp_comm_hook", "int4", "--ddp_comm_state_option", "weights=int8"]
    printed = run([*installed.launch(*FSDP2, *hook), installed.examples / "fsdp2.py"], {"NUMBA_DISABLE_JIT": "1"})
    first, last, ratio = map(float, re.search(r"from (\S+) to (\S+)\. (\S+)x fewer", printed).groups())
    assert last < first / 5 and ratio > 4


def test_danling(installed, tmp_path):
    whole, resumed = (
        installed.final_weights(installed.launch(*HARDWARE), "danling_runner.py", tmp_path, *flags)
        for flags in ([], ["--resume"])
    )
    assert relative_error(resumed, whole) < 1e-5


def test_the_sharded_optimizer_example(installed):
    printed = run([*installed.launch(*HARDWARE), installed.examples / "sharded_optimizer.py"])
    first, last = map(float, printed.split("Loss went from ")[1].split(". ")[0].split(" to "))
    assert last < first / 5 and "holds 50% of the state" in printed


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_without_a_hook_the_fork_is_stock_and_stock_loads_our_checkpoint(tmp_path):
    fields = {"comm_hook": "power_sgd", "comm_state_option": LOW_RANK, "shard_optimizer": True}
    on_ranks(leg, fields, range(4), save=tmp_path / "hooked")
    close_pools()
    with zipfile.ZipFile(Base.pinned().wheel) as archive:
        archive.extractall(tmp_path / "stock")
    for path in (tmp_path / "stock", ""):
        run(
            [*torchrun(), SCRIPTS / "without_hook.py", tmp_path],
            {"ACCELERATE_USE_CPU": "true", "PYTHONPATH": str(path)},
        )
    base = Base.pinned()
    the_same_everywhere([torch.load(tmp_path / f"{version}.pt") for version in (base.version, base.fork_version)])
