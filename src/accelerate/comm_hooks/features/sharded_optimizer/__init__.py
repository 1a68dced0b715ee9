"""The sharded optimizer, on top of DDP: each rank keeps the state of, and steps, a shard of every parameter."""

from ....utils.value_parsers import boolean
from ...config.schema import Feature, Field, Question


SHARD_OPTIMIZER = Field(
    "shard_optimizer",
    boolean,
    False,
    "Shards the optimizer's state across processes",
    Question(
        "Do you want to shard the optimizer's state across processes (ZeRO)?",
        when=lambda interview: interview.parallelism == "DDP",
    ),
    acts_on_optimizer=True,
)

FEATURE = Feature(fields=(SHARD_OPTIMIZER,))
