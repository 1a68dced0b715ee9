"""Trains with no hook set, under stock or the fork, then loads a sharded, hooked run's checkpoint."""

import os
import sys
import threading
from pathlib import Path

import torch

import accelerate


folder = Path(sys.argv[1])
accelerator = accelerate.Accelerator()
assert accelerator.num_processes == 2
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(24, 70), torch.nn.Tanh(), torch.nn.Linear(70, 24))
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
torch.manual_seed(accelerator.process_index)
for _ in range(5):
    accelerator.backward(model(torch.randn(8, 24)).square().mean())
    accelerator.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.zero_grad()
threads = threading.active_count(), len(os.listdir("/proc/self/task")), torch.distributed.get_pg_count()
accelerator.save(
    (model.state_dict(), optimizer.state_dict()["state"], threads), folder / f"{accelerate.__version__}.pt"
)

layers = [torch.nn.Linear(24, 70), torch.nn.Linear(70, 61), torch.nn.LayerNorm(61), torch.nn.Linear(61, 24)]
other = accelerator.prepare(torch.optim.AdamW(torch.nn.Sequential(*layers).parameters()))
other.load_state_dict(torch.load(folder / "hooked" / "optimizer.bin"))
assert [state["exp_avg"].shape for state in other.state.values()] == [p.shape for p in other.state] != []
accelerator.end_training()
