"""Decides whether the optimizers in use tolerate the noise of gradients that are quantized to fewer than 8 bits."""

import re

from torch import Tensor
from torch.optim import Optimizer

from ...runtime.optimizers import listen_to_steps


# The only hooks that `auto` tries, and that the report recommends, if an optimizer is not known to tolerate noise.
FINE_HOOKS = ("no", "fp16", "bf16", "int8")
# Matches the names of optimizers that update each element separately, so that noise averages out over the steps. Other
# optimizers may amplify the noise, as Muon's orthogonalization does. The prefixes and suffixes cover the variants in
# bitsandbytes, torchao, apex, DeepSpeed and torch's functional optimizers.
_ELEMENTWISE = re.compile(
    r"(_Functional|Paged|Fused|DeepSpeedCPU|Stable)?(A?SGD|(N|R|Sparse)?Adam(W|ax)?|Adadelta|Adagrad|RMSprop|Rprop)"
    r"(\d+bit|Fp8)?"
)


def tolerates_noise(optimizer: Optimizer) -> bool:
    """
    Returns whether `optimizer` is known to train well on gradients of fewer than 8 bits, as SGD and Adam do.

    The test is the name of the optimizer's class. For a `ZeroRedundancyOptimizer`, it is the name of the class that it
    wraps. An unknown name gives `False`.
    """
    optimizer_class = vars(optimizer).get("_optim_constructor", type(optimizer))
    return bool(_ELEMENTWISE.fullmatch(getattr(optimizer_class, "__name__", "")))


class OptimizerWatch:
    """
    Listens to all optimizer steps in this process, to learn whether the optimizers are known to train well on
    gradients of fewer than 8 bits. If not, the hook `auto` and the advice of `--ddp_comm_report` avoid such gradients.

    Attributes:
        tolerate_noise: `True` until an optimizer steps for which `tolerates_noise` returns `False`.
    """

    def __init__(self) -> None:
        self.tolerate_noise = True
        listen_to_steps(self)

    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        self.tolerate_noise &= tolerates_noise(optimizer)

    def after_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        return
