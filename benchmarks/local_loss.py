"""The loss of local steps on the small GPT and on LoRA, beside plain DDP, one replica alone and other tools."""

import contextlib
import io
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

import torch
import torch.distributed as dist
from cluster import make_accelerator, run_ranks
from loss import download_pretrained, fine_tune_under, trainer_under
from network import Hosts, shape
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

from accelerate.comm_hooks import attach
from accelerate.comm_hooks.features.bench.link import largest
from accelerate.comm_hooks.features.bench.workload import ByteGPT


PERIOD, LORA_STEPS, LORA_RATE = 16, 160, 2e-4
# By workload: the rate, the steps, the seeds, and whether it starts from the pretrained model.
WORKLOADS = {"cautious": (1e-3, 320, 3, True), "best": (4e-3, 320, 3, True), "scratch": (2e-3, 600, 2, False)}
RATES = (1e-3, 2e-3, 4e-3, 8e-3)
PEERS = ("post_local_sgd", "diloco", "accumulate")
_LOCAL = {"comm_hook": "int4", "sync_every": PERIOD}
_FIELDS: dict[str, dict] = {
    "no": {},
    "alone": {"comm_hook": noop_hook},
    "int4": {"comm_hook": "int4"},
    "accumulate": {"comm_hook": "int4"},
    "local": _LOCAL,
    "always_local": {**_LOCAL, "comm_state_option": {"start_localSGD_iter": 0}},
}
_QUIET = {"RUST_LOG": "warn"}
_CPU = torch.device("cpu")


@contextlib.contextmanager
def _diloco(module: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """torchft's, with the outer step of its paper. Each rank is a replica."""
    from torchft import Manager, ProcessGroupGloo
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    rank, first = dist.get_rank(), os.environ["MASTER_ADDR"]
    own = first if first == "127.0.0.1" else f"{first[:-1]}{rank + 1}"
    lighthouse = LighthouseServer("[::]:0", dist.get_world_size()) if rank == 0 else None
    dist.broadcast_object_list(port := [lighthouse and lighthouse.address().rpartition(":")[2]])
    store = dist.TCPStore(own, 0, is_master=True, wait_for_workers=False)
    place = {"rank": 0, "world_size": 1, "store_addr": own, "store_port": store.port, "hostname": own}
    settings: dict = {"use_async_quorum": False, "init_sync": False, "lighthouse_addr": f"http://{first}:{port[0]}"}
    manager = Manager(ProcessGroupGloo(), None, None, dist.get_world_size(), replica_id=str(rank), **place, **settings)
    outer = torch.optim.SGD(module.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    with DiLoCo(manager, [module], optimizer, outer, PERIOD, pin_memory=False, use_bucketization=True):
        yield
    assert manager.current_step() > 0 and manager.num_participants() == dist.get_world_size()
    dist.barrier()
    manager.shutdown()
    if lighthouse:
        lighthouse.shutdown()


class Training:
    """Trains `module` by one method, inside a `with` block."""

    def __init__(self, method: str, module: nn.Module, rate: float) -> None:
        self._method, self._module, self._rate = method, module, rate
        self.model, self._optimizer = module, torch.optim.AdamW(module.parameters(), lr=rate, fused=True)
        fields = _FIELDS.get(method, {})
        if method == "post_local_sgd":
            fields = {"comm_hook": post_localSGD_hook, "comm_state": PostLocalSGDState(None, None, 0, False)}
            self._averager = PeriodicModelAverager(PERIOD, warmup_steps=PERIOD - 1)
        self.accelerator, self._stack = make_accelerator(fields), contextlib.ExitStack()

    def __enter__(self) -> "Training":
        self._stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        if self._method == "diloco":
            self._stack.enter_context(_diloco(self._module, self._optimizer))
        else:
            self.model, self._optimizer = self.accelerator.prepare(self._module, self._optimizer)
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def step(self, batch: Tensor, number: int, factor: float = 1) -> None:
        """Trains on a batch, given its number from 1 and a factor on the rate."""
        if self._method == "accumulate" and number % PERIOD:
            with self.accelerator.no_sync(self.model):
                return (self.model(batch) / PERIOD).backward()
        (self.model(batch) / (PERIOD if self._method == "accumulate" else 1)).backward()
        nn.utils.clip_grad_norm_(self._module.parameters(), 1.0)
        self._optimizer.param_groups[0]["lr"] = self._rate * factor
        self._optimizer.step()
        if self._method == "post_local_sgd":
            self._averager.average_parameters(self._module.parameters())
        self._optimizer.zero_grad()

    def run(self, windows: Tensor, steps: int, seed: int, decays: bool = True) -> None:
        """Every number of ranks shares out the same batches of 16."""
        generator = torch.Generator().manual_seed(seed)
        for number in range(1, steps + 1):
            batch = windows[torch.randint(len(windows), (16,), generator=generator)]
            factor = min(number / 30, 1 - decays * (number - 1) / steps)
            self.step(batch.chunk(dist.get_world_size())[dist.get_rank()], number, factor)


def _small_gpt(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return ByteGPT(width=128, layers=3, context=64)


def pretrain(path: str) -> None:
    """On the first half of the training text. Tuning takes the second."""
    from corpus import byte_windows

    train, (rate, steps, *_) = byte_windows(65)[0], WORKLOADS["scratch"]
    with Training("no", module := _small_gpt(0), rate) as training:
        training.run(train[: len(train) // 2 - 65], steps, 0)
    if dist.get_rank() == 0:
        torch.save(module.state_dict(), path)


@torch.no_grad()
def _held_out_loss(module: nn.Module) -> float:
    from corpus import byte_windows

    own = module(byte_windows(65)[1][dist.get_rank() :: dist.get_world_size()])
    dist.all_reduce(own.div_(dist.get_world_size()))
    return own.item()


def train_once(method: str, workload: str, seed: int, path: str, **changes: float) -> dict[str, float]:
    """The loss of the weights that the script would save. For local steps, also the loss after `close`."""
    from corpus import byte_windows

    rate, steps, _, is_pretrained = WORKLOADS[workload]
    module, train = _small_gpt(seed), byte_windows(65)[0]
    if is_pretrained:
        module.load_state_dict(torch.load(path))
    with Training(method, module, changes.get("rate", rate)) as training:
        windows = train[len(train) // 2 :] if is_pretrained else train
        training.run(windows, int(changes.get("steps", steps)), seed, bool(changes.get("decays", True)))
        results = {"loss": _held_out_loss(module)}
        if method == "local":
            results["share"] = training.accelerator.comm_stats()["local_step_share"]
            attach(training.model, "no", sync_every=1)
            results["after_close"] = _held_out_loss(module)
    if dist.get_rank() == 0:
        print(f"{method}, {workload} {changes}, seed {seed}: {results}", file=sys.stderr)
    return results


def _over_seeds(method: str, workload: str, path: str) -> dict:
    runs = [train_once(method, workload, seed, path) for seed in range(WORKLOADS[workload][2])]
    return {figure: [run[figure] for run in runs] for figure in runs[0]}


def _steps_to(goal: float, losses: list[float], method: str, workload: str, path: str) -> float | None:
    """The length of schedule that ends at `goal`, read between longer runs of one seed, up to twice."""
    steps = WORKLOADS[workload][1]
    length, loss = steps, mean(losses)
    for longer in (steps * halves // 2 // PERIOD * PERIOD for halves in (3, 4)):
        if loss <= goal:
            break
        lower = train_once(method, workload, 0, path, steps=longer)["loss"] + mean(losses) - losses[0]
        if lower <= goal:
            return length + (longer - length) * (loss - goal) / (loss - lower)
        length, loss = longer, lower
    return length if loss <= goal else None


def train_baselines(path: str) -> dict:
    """Plain DDP takes the same batches on any number of ranks, so it runs on two alone."""
    results: dict = {"search": [(rate, train_once("no", "best", 0, path, rate=rate)["loss"]) for rate in RATES]}
    for workload in WORKLOADS:
        alone = {"loss": [train_once("alone", workload, 0, path)["loss"]]}
        results[workload] = {"no": _over_seeds("no", workload, path), "alone": alone}
    for method in PEERS:
        own = results["best"][method] = _over_seeds(method, "best", path)
        own["steps"] = _steps_to(mean(results["best"]["no"]["loss"]), own["loss"], method, "best", path)
    cases: dict[str, dict] = {"no": {}, "alone": {"comm_hook": f"{noop_hook.__module__}:{noop_hook.__name__}"}}
    with contextlib.redirect_stdout(io.StringIO()):
        losses = {name: fine_tune_under(fields, 0, LORA_STEPS, LORA_RATE, True) for name, fields in cases.items()}
    return {**results, "lora": {name: {"loss": [loss]} for name, loss in losses.items()}}


def train_locally(path: str, goal: float | None) -> dict:
    """Trains each workload with the default options. With `goal`, the fine-tune at the best rate goes on to it."""
    results = {workload: _over_seeds("local", workload, path) for workload in WORKLOADS}
    if goal:
        results["best"]["steps"] = _steps_to(goal, results["best"]["loss"], "local", "best", path)
    with contextlib.redirect_stdout(io.StringIO()), trainer_under(_LOCAL, 0, LORA_STEPS, LORA_RATE, True) as trainer:
        trainer.train()
        share = trainer.accelerator.comm_stats()["local_step_share"]
        return {**results, "lora": {"loss": [trainer.evaluate()["eval_loss"]], "share": [share]}}


def at_a_constant_rate(path: str) -> dict:
    """The weights lag most where the rate does not decay."""
    return {method: train_once(method, "cautious", 0, path, decays=False) for method in ("no", "local")}


@contextlib.contextmanager
def _pretrained(hosts: Hosts) -> Iterator[str]:
    download_pretrained()
    hosts.shape(None)
    with tempfile.TemporaryDirectory() as folder:
        run_ranks(hosts, pretrain, path := str(Path(folder, "pretrained.pt")))
        yield path


def measure_local_baselines(hosts: Hosts) -> dict:
    with _pretrained(hosts) as path:
        return run_ranks(hosts, train_baselines, path, environment=_QUIET)


def measure_local_loss(hosts: Hosts, baselines: dict) -> dict:
    with _pretrained(hosts) as path:
        return {
            "2": run_ranks(hosts, train_locally, path, mean(baselines["best"]["no"]["loss"])),
            "4": run_ranks(hosts, train_locally, path, None, ranks=4, nodes=1),
            "constant_rate": run_ranks(hosts, at_a_constant_rate, path),
        }


def time_methods(mbit: int) -> dict:
    """Milliseconds a batch, as the mean over two periods that follow a first. A method without periods takes fewer."""
    results, batch = {}, torch.randint(256, (8, 65))
    for method in ("no", "int4", "always_local", *PEERS):
        period = 2 if method in ("no", "int4") else PERIOD
        shape(None)
        with Training(method, _small_gpt(0), 1e-3) as training:
            for number in range(1, period + 1):
                training.step(batch, number)
            dist.barrier()
            shape(mbit)
            start = time.perf_counter()
            for number in range(period + 1, 3 * period + 1):
                training.step(batch, number)
            seconds = time.perf_counter() - start
            results[method] = 1000 * largest([seconds], _CPU)[0] / (2 * period)
    return results


def measure_local_peers(hosts: Hosts) -> dict:
    return {str(mbit): run_ranks(hosts, time_methods, mbit, environment=_QUIET) for mbit in (10, 100)}
