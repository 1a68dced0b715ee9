"""
danling builds `Accelerator(**config.accelerate)`, so the hook is plain data in that section.

    pip install "danling[torch]==0.3.17" chanfig==0.0.109
    accelerate launch --cpu --num_processes 2 examples/danling_runner.py OUTPUT [--resume]
"""

import argparse
from pathlib import Path

import torch
from chanfig import Config
from danling import AccelerateRunner
from torch import nn


class Runner(AccelerateRunner):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 32))
        self.criterion = nn.MSELoss()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        inputs = torch.randn(96, 32, generator=torch.Generator().manual_seed(0))
        self.datasets["train"] = torch.utils.data.TensorDataset(inputs, inputs.flip(1))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("output", type=Path)
    parser.add_argument("--resume", action="store_true")
    arguments = parser.parse_args()

    hook = {"comm_hook": "power_sgd", "comm_state_option": {"matrix_approximation_rank": 2, "start_powerSGD_iter": 2}}
    runner = Runner(
        Config(
            accelerate={"comm_hook": hook},
            dataloader={"batch_size": 8, "shuffle": False},
            dir=str(arguments.output),
            seed=0,
            log_interval=0,
        )
    )
    if arguments.resume:
        runner.load_checkpoint(arguments.output / "checkpoints" / "latest.pth", weights_only=False)
    else:
        runner.train_epoch("train")
        runner.save_checkpoint()
    runner.train_epoch("train")
    runner.accelerator.save(runner.unwrap_model(runner.model).state_dict(), arguments.output / "final.pt")
    runner.accelerator.print(f"{runner.comm_stats()['compression_ratio']:.1f}x fewer bytes.")


if __name__ == "__main__":
    main()
