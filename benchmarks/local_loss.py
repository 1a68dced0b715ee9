"""The loss of local steps on the small GPT and on LoRA, beside plain DDP, one replica alone and other tools."""

import contextlib
import io
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean

import torch
import torch.distributed as dist
from cluster import make_accelerator, run_ranks
from loss import download_pretrained, fine_tune_under
from network import Hosts, shape
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState, post_localSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

from accelerate.comm_hooks.features.bench.link import largest, seconds_of
from accelerate.comm_hooks.features.bench.workload import ByteGPT


PERIOD, TUNING_STEPS, SCRATCH_STEPS, WARM_UP = 16, 320, 600, 300
RATES = (1e-3, 2e-3, 4e-3, 8e-3)
PEERS = ("post_local_sgd", "diloco", "accumulate")
_LOCAL = {"comm_hook": "int4", "sync_every": PERIOD}
_FIELDS: dict[str, dict] = {
    "no": {},
    "alone": {"comm_hook": noop_hook},
    "int4": {"comm_hook": "int4"},
    "accumulate": {"comm_hook": "int4"},
    "local": _LOCAL,
    "averaging": {**_LOCAL, "comm_state_option": {"outer_momentum": 0}},
    "local_after_ddp": {**_LOCAL, "comm_state_option": {"start_localSGD_iter": WARM_UP}},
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


@contextlib.contextmanager
def stepping(method: str, module: nn.Module, rate: float) -> Iterator[Callable[[Tensor, int, float], None]]:
    """Gives a function that trains on a batch, given its number from 1 and a factor on the rate."""
    optimizer = torch.optim.AdamW(module.parameters(), lr=rate, fused=True)
    fields, model = _FIELDS.get(method, {}), module
    if method == "post_local_sgd":
        fields = {"comm_hook": post_localSGD_hook, "comm_state": PostLocalSGDState(None, None, 0, False)}
        averager = PeriodicModelAverager(PERIOD, warmup_steps=PERIOD - 1)
    accelerator = make_accelerator(fields)
    if method != "diloco":
        model, optimizer = accelerator.prepare(module, optimizer)

    def step(batch: Tensor, number: int, factor: float) -> None:
        if method == "accumulate" and number % PERIOD:
            with accelerator.no_sync(model):
                return (model(batch) / PERIOD).backward()
        (model(batch) / (PERIOD if method == "accumulate" else 1)).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rate * factor
        optimizer.step()
        if method == "post_local_sgd":
            averager.average_parameters(module.parameters())
        optimizer.zero_grad()

    with _diloco(module, optimizer) if method == "diloco" else contextlib.nullcontext():
        yield step
    accelerator.wait_for_everyone()


def _small_gpt(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return ByteGPT(width=128, layers=3, context=64)


def _train(method: str, module: nn.Module, windows: Tensor, rate: float, steps: int, seed: int) -> None:
    """Every number of ranks shares out the same batches of 16."""
    generator = torch.Generator().manual_seed(seed)
    with contextlib.redirect_stdout(io.StringIO()), stepping(method, module, rate) as step:
        for number in range(1, steps + 1):
            batch = windows[torch.randint(len(windows), (16,), generator=generator)]
            factor = min(number / 30, 1 - (number - 1) / steps)
            step(batch.chunk(dist.get_world_size())[dist.get_rank()], number, factor)


def pretrain(path: str) -> None:
    """On the first half of the training text. Tuning takes the second."""
    from corpus import byte_windows

    train = byte_windows(65)[0]
    _train("no", module := _small_gpt(0), train[: len(train) // 2 - 65], 2e-3, SCRATCH_STEPS, 0)
    if dist.get_rank() == 0:
        torch.save(module.state_dict(), path)


def loss_of(method: str, rate: float, steps: int, seed: int, pretrained: str | None) -> float:
    from corpus import byte_windows

    module, (train, held_out) = _small_gpt(seed), byte_windows(65)
    if pretrained:
        module.load_state_dict(torch.load(pretrained))
    _train(method, module, train[len(train) // 2 :] if pretrained else train, rate, steps, seed)
    with torch.no_grad():
        own = module(held_out[dist.get_rank() :: dist.get_world_size()])
    dist.all_reduce(own.div_(dist.get_world_size()))
    if dist.get_rank() == 0:
        print(f"{method}, rate {rate}, {steps} steps, seed {seed}: {own.item():.4f}", file=sys.stderr)
    return own.item()


def _steps_to(
    goal: float, losses: list[float], method: str, rate: float, steps: int, path: str | None
) -> float | None:
    """The length of schedule that ends at `goal`, read between longer runs of one seed, up to twice."""
    length, loss = steps, mean(losses)
    for longer in (steps * halves // 2 // PERIOD * PERIOD for halves in (3, 4)):
        if loss <= goal:
            break
        lower = loss_of(method, rate, longer, 0, path) + mean(losses) - losses[0]
        if lower <= goal:
            return length + (longer - length) * (loss - goal) / (loss - lower)
        length, loss = longer, lower
    return length if loss <= goal else None


def tune_on_two(path: str) -> dict:
    search = {rate: loss_of("no", rate, TUNING_STEPS, 0, path) for rate in RATES}
    best = min(search, key=search.__getitem__)
    results: dict = {"rate": best, "search": list(search.items())}
    for name, rate, others in (("best", best, PEERS), ("quarter", best / 4, ())):
        own = results[name] = {}
        for method in ("no", "alone", "local", *others):
            own[method] = {"loss": []}
            for seed in range(1 if method == "alone" else 3):
                is_known = method == "no" and seed == 0 and rate in search
                own[method]["loss"].append(
                    search[rate] if is_known else loss_of(method, rate, TUNING_STEPS, seed, path)
                )
    goal = mean(results["best"]["no"]["loss"])
    for method in ("no", "local", *PEERS):
        own = results["best"][method]
        own["steps"] = _steps_to(goal, own["loss"], method, best, TUNING_STEPS, path)
    return results


def tune_on_four(path: str, best: float) -> dict:
    return {
        name: {
            method: {"loss": [loss_of(method, rate, TUNING_STEPS, seed, path) for seed in range(seeds)]}
            for method, seeds in (("alone", 1), ("local", 3))
        }
        for name, rate in (("best", best), ("quarter", best / 4))
    }


def measure_local_tuning(hosts: Hosts) -> dict:
    """Plain DDP takes the same batches on any number of ranks, so it runs on two alone."""
    hosts.shape(None)
    with tempfile.TemporaryDirectory() as folder:
        run_ranks(hosts, pretrain, path := str(Path(folder, "pretrained.pt")))
        two = run_ranks(hosts, tune_on_two, path, environment=_QUIET)
        return {"2": two, "4": run_ranks(hosts, tune_on_four, path, two["rate"], ranks=4, nodes=1)}


def from_scratch() -> dict:
    results: dict = {
        method: {"loss": [loss_of(method, 2e-3, SCRATCH_STEPS, seed, None) for seed in range(2)]}
        for method in ("no", "alone", "local", "averaging", "local_after_ddp")
    }
    for method in ("no", "local", "local_after_ddp"):
        goal, own = mean(results["no"]["loss"]), results[method]
        own["steps"] = _steps_to(goal, own["loss"], method, 2e-3, SCRATCH_STEPS, None)
    return results


def measure_local_scratch(hosts: Hosts) -> dict:
    hosts.shape(None)
    return run_ranks(hosts, from_scratch)


def with_lora() -> dict:
    alone = {"comm_hook": f"{noop_hook.__module__}:{noop_hook.__name__}"}
    cases: dict[str, dict] = {"no": {}, "alone": alone, "local": _LOCAL}
    with contextlib.redirect_stdout(io.StringIO()):
        return {name: {"loss": [fine_tune_under(each, 0, 160, 2e-4, lora=True)]} for name, each in cases.items()}


def measure_local_lora(hosts: Hosts) -> dict:
    download_pretrained()
    hosts.shape(None)
    return run_ranks(hosts, with_lora)


def time_methods(mbit: int) -> dict:
    """Milliseconds a batch, as the mean over two periods that follow a first. A method without periods takes fewer."""
    results, batch = {}, torch.randint(256, (8, 65))
    for method in ("no", "int4", "local", *PEERS):
        period = 2 if method in ("no", "int4") else PERIOD
        shape(None)
        with contextlib.redirect_stdout(io.StringIO()), stepping(method, _small_gpt(0), 1e-3) as step:
            for number in range(1, period + 1):
                step(batch, number, 1)
            dist.barrier()
            shape(mbit)
            seconds = seconds_of(lambda: [step(batch, n, 1) for n in range(period + 1, 3 * period + 1)], _CPU)  # noqa: B023
            results[method] = 1000 * largest([seconds], _CPU)[0] / (2 * period)
    return results


def measure_local_peers(hosts: Hosts) -> dict:
    return {str(mbit): run_ranks(hosts, time_methods, mbit, environment=_QUIET) for mbit in (10, 100)}
