"""
A Lightning callback that attaches a hook, logs its statistics, and keeps its state in Lightning's checkpoints.

    pip install lightning
    python examples/lightning_callback.py OUTPUT [STEPS]
"""

import sys
from pathlib import Path

import lightning
import torch
from torch import Tensor, nn

from accelerate.comm_hooks import attach


class CommHook(lightning.Callback):
    def __init__(self, comm_hook: str, **fields: object) -> None:
        self._comm_hook, self._fields = comm_hook, fields
        self._saved: dict | None = None

    def on_fit_start(self, trainer: lightning.Trainer, module: lightning.LightningModule) -> None:
        self.handle = attach(trainer.strategy.model, self._comm_hook, **self._fields)
        if self._saved is not None:
            self.handle.load_state_dict(self._saved)

    def on_train_batch_end(self, trainer: lightning.Trainer, module: lightning.LightningModule, *_: object) -> None:
        module.log("compression_ratio", self.handle.stats()["compression_ratio"])

    def state_dict(self) -> dict:
        return self.handle.state_dict()

    def load_state_dict(self, state_dict: dict) -> None:
        # Lightning restores callbacks before it wraps the model.
        self._saved = state_dict


class Reverser(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        (inputs,) = batch
        return nn.functional.mse_loss(self.layers(inputs), inputs.flip(1))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def main(output: str, steps: str = "20") -> None:
    torch.manual_seed(0)
    hook = CommHook("power_sgd", comm_state_option={"matrix_approximation_rank": 4, "start_powerSGD_iter": 2})
    trainer = lightning.Trainer(
        accelerator="cuda" if torch.cuda.device_count() > 1 else "cpu",
        devices=2,
        strategy="ddp",
        max_steps=int(steps),
        callbacks=[hook],
        default_root_dir=output,
    )
    path = Path(output, "last.ckpt")
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(640, 64)), batch_size=64)
    trainer.fit(Reverser(), batches, ckpt_path=path if path.exists() else None)
    trainer.save_checkpoint(path)
    trainer.print(f"Trained with {trainer.callback_metrics['compression_ratio']:.1f}x fewer bytes.")


if __name__ == "__main__":
    main(*sys.argv[1:])
