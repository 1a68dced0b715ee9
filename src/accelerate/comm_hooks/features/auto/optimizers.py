"""Tells which optimizers tolerate the noise of fewer than 8 bits."""

import re

from torch import Tensor
from torch.optim import Optimizer

from ...runtime.optimizers import listen_to_steps


# The hooks that `auto` and the advice stop at under any other optimizer.
FINE_HOOKS = ("no", "fp16", "bf16", "int8")
# Those that work value by value, where noise averages out. Muon's orthogonalization amplifies it. The affixes are
# those of bitsandbytes, torchao, apex, DeepSpeed and torch's functional optimizers.
_ELEMENTWISE = re.compile(
    r"(_Functional|Paged|Fused|DeepSpeedCPU|Stable)?(A?SGD|(N|R|Sparse)?Adam(W|ax)?|Adadelta|Adagrad|RMSprop|Rprop)"
    r"(\d+bit|Fp8)?"
)


def tolerates_noise(optimizer: Optimizer) -> bool:
    """Judges by the name of its class, or of the one that a `ZeroRedundancyOptimizer` was given."""
    optimizer_class = vars(optimizer).get("_optim_constructor", type(optimizer))
    return bool(_ELEMENTWISE.fullmatch(getattr(optimizer_class, "__name__", "")))


class OptimizerWatch:
    """Notes whether every optimizer that has stepped in this process, since it was made, tolerates noise."""

    def __init__(self) -> None:
        self.tolerate_noise = True
        listen_to_steps(self)

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        self.tolerate_noise &= tolerates_noise(optimizer)

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        return
