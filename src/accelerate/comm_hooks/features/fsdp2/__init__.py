"""Compresses the reduce-scatters and all-gathers of FSDP2."""

from ....utils.value_parsers import choose
from ...config.schema import Feature, Option, Question


# A sharded optimizer gathers weights too, and follows the same option. Only that feature can round them to `int4`.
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
