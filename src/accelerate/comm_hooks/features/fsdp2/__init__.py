"""
Compresses the collectives of FSDP2, and of HSDP, in which several replicas of a model are each sharded by FSDP2.

FSDP2 has no buckets and takes no DDP communication hook. It does let its user replace the collectives of each
parameter group, that is, of the parameters of one `fully_shard` call. This package installs such replacements:

1. The all-gather of the weights, before the forward and backward passes, sends 8 bits a value if `weights=int8`.
2. The reduce-scatter of the gradients is compressed as `comm_hook` says, for example to int8.
3. Under HSDP, so is the all-reduce between replicas, on torch 2.16 or later.

Start reading at `handle.py`, which installs the replacements, and go on to `comms.py`, which defines them. This file
only declares the option `weights` and the feature.
"""

from ....utils.value_parsers import choose
from ...config.schema import Feature, Option, Question


# The values of the option `weights`, as `accelerate config` describes them. The sharded optimizer gathers weights too,
# and follows the same option. `int4` works only there, and not under FSDP2.
_UPDATES = {
    "exact": "as the optimizer left them",
    "int8": "4x fewer bytes: each step's update, in 8 bits",
    "int4": "7x fewer bytes: the same in 4 bits",
}
WEIGHTS = Option(
    "weights",
    lambda value: choose(value, _UPDATES, "value"),
    "exact",
    "Gather FSDP2's weights as `int8`, or a sharded optimizer's updates as `int8` or `int4`",
    question=Question(
        "How should the sharded optimizer gather the new weights?",
        when=lambda interview: bool(interview.answers.get("shard_optimizer")),
        menu=lambda interview: _UPDATES,
        otherwise=Question(
            "Do you want to gather the weights in 8 bits as well?",
            when=lambda interview: interview.parallelism == "FSDP2" and "comm_hook" in interview.answers,
            yes="int8",
        ),
    ),
    compresses=True,
)


def _handle_class() -> type:
    from .handle import FSDP2Handle

    return FSDP2Handle


FEATURE = Feature(options=((WEIGHTS, lambda hook: True),), handles={"FSDP2": _handle_class})
