from ...ranks import TWO_BY_TWO
from ...traits import Traits


# Its candidates meet every case themselves. These change how often it is called, and with what.
_CASES = (
    "plain",
    "three_ranks",
    "one_bucket",
    "static_graph",
    "no_sync",
    "synced_accumulation",
    "sparse",
    "awkward",
    "unused",
)

TRAITS = {
    "auto": Traits(pin={"pin": "int4"}, ddp_cases=_CASES, machine_cases=(("clipping", TWO_BY_TWO),), fewer_bytes=7)
}
