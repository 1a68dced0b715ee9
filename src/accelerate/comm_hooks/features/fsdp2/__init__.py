"""Compresses the reduce-scatters and all-gathers of FSDP2."""

from ....utils.value_parsers import choose
from ...config.schema import Feature, Option, Question


WEIGHTS = Option(
    "weights",
    lambda value: choose(value, ("exact", "int8"), "value"),
    "exact",
    "Under FSDP2, gather the weights `exact` or as `int8`",
    question=Question(
        "Do you want to gather the weights in 8 bits as well?",
        when=lambda interview: interview.parallelism == "FSDP2" and "comm_hook" in interview.answers,
        yes="int8",
    ),
    compresses=True,
)

FEATURE = Feature(
    options=((WEIGHTS, lambda hook: hook.scatters),), handles={"FSDP2": "features.fsdp2.handle:FSDP2Handle"}
)
