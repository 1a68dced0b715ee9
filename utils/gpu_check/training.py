"""Trains the demo's GPT on the ranks, and counts what a backward pass asks of the device."""

from collections.abc import Callable

import torch
from corpus import byte_windows
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from accelerate import Accelerator
from accelerate.comm_hooks.features.bench.workload import ByteGPT


_CONTEXT, _BATCH_SIZE = 64, 16
_SHARDED: dict = {name: {name: True} for name in ("shard_optimizer", "shard_gradients")}
_NEVER_WAIT = ("fp16", "bf16", "int8", "int4", "int2", "int1")


class _Run:
    def __init__(self, fields: dict) -> None:
        self.accelerator = Accelerator(comm_hook=fields)
        torch.manual_seed(0)
        model = ByteGPT(width=128, layers=3, context=_CONTEXT)
        self.model, self._optimizer = self.accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-3))
        self._generator = torch.Generator().manual_seed(self.accelerator.process_index)

    def step(self, text: Tensor, backward: Callable[[Tensor], object] = Tensor.backward) -> None:
        rows = torch.randint(len(text), (_BATCH_SIZE,), generator=self._generator)
        backward(self.model(text[rows].to(self.accelerator.device)))
        self.accelerator.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()


def train_and_compare(steps: int) -> dict[str, float]:
    """The held-out loss before and after. Each way must gain nearly as much as plain DDP."""
    (text, held_out), losses = byte_windows(_CONTEXT + 1), {}
    for name, fields in {"plain DDP": {}, "int4": {"comm_hook": "int4"}, **_SHARDED}.items():
        run = _Run(fields)
        evaluate = torch.no_grad()(lambda run=run: run.model(held_out[:128].to(run.accelerator.device)).item())
        losses["untrained"] = evaluate()
        for _ in range(steps):
            run.step(text)
        losses[name] = evaluate()
        assert not fields or run.accelerator.comm_stats()["steps"] == steps, f"{name} did not run"
        gain, plain_gain = (losses["untrained"] - losses[key] for key in (name, "plain DDP"))
        assert plain_gain > 1 and gain > 0.97 * plain_gain, f"{name} has not learned: {losses}"
    return losses


def _count(loss: Tensor) -> dict[str, int]:
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * loss.is_cuda]) as trace:
        loss.backward()
    names = [event.name for event in trace.events() or ()]
    calls = [name for name in names if name.startswith(("cu", "hip"))]
    return {
        "operators": sum(name.startswith("aten::") for name in names),
        "launches": sum(any(word in name for word in ("Launch", "Memcpy", "Memset")) for name in calls),
        "synchronisations": sum("Synchronize" in name for name in calls),
        "pageable_copies": sum("Pageable" in name for name in names),
    }


def count_launches(backend: str) -> dict[str, dict[str, int]]:
    """For plain DDP and each hook, the profiler's counts in a backward pass that samples no error."""
    text, counts = byte_windows(_CONTEXT + 1)[0], {}
    power_sgd = {"comm_hook": "power_sgd", "comm_state_option": "start_powerSGD_iter=0"}
    # A CPU has no launches to count, so there one hook shows that the step works.
    hooks = {name: {"comm_hook": name} for name in ("no", *(_NEVER_WAIT if torch.cuda.is_available() else ["int4"]))}
    for name, fields in {**hooks, "power_sgd": power_sgd, **_SHARDED}.items():
        run = _Run(fields)
        for _ in range(2):
            run.step(text)
        found: list[dict[str, int]] = []
        run.step(text, lambda loss, found=found: found.append(_count(loss)))  # type: ignore[misc]
        counts[name] = found[0]
    # gloo itself copies through the host, and waits for that.
    for name in _NEVER_WAIT if backend == "nccl" else ():
        assert counts[name]["launches"] > 0, "the profiler sees no device"
        for kind in ("synchronisations", "pageable_copies"):
            assert counts[name][kind] <= counts["no"][kind], f"{name} makes the host wait: {counts}"
    return counts
