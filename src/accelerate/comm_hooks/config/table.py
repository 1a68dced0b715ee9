"""The one description of every built-in hook. Parsing, prompts, `--help`, `comm-bench` and the tests read it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import torch.distributed as dist

from .values import boolean, choose, is_off, number, patterns, show


# What `auto` chooses from, most exact first, with the bits that each sends for an element.
AUTO_CANDIDATES = {"no": 32, "bf16": 16, "int8": 8, "int4": 4, "int2": 2, "int1": 1}
WITHIN_NODE_CHOICES = {
    "exact": "average within each machine, and compress only between machines",
    "bf16": "the same, in 16 bits within a machine",
    "int8": "the same, in 8 bits within a machine, for one that is slow inside as well",
    "flat": "treat all ranks alike, whatever their machine",
}
# All that PowerSGD takes: its residual makes up for what the factors miss, and would not see them rounded.
UNROUNDED_WITHIN_NODE = ("exact", "flat")


# The values of `comm_state_option`, by name.
Options = Mapping[str, Any]


@dataclass(frozen=True)
class Option:
    """A key of `comm_state_option`."""

    name: str
    parse: Callable[[Any], Any]
    default: Any
    help: str
    in_wizard: bool = False


@dataclass(frozen=True)
class Hook:
    """
    A built-in hook.

    Args:
        implementation: `module:Class` under `comm_hooks`, a `Codec` or a `Reducer`. It is imported only when used.
        takes_wrapper: Whether `comm_wrapper` applies.
        costs_loss: Whether it is known to end at a higher loss, so that speed alone never recommends it.
        within_node_choices: The values of `within_node` that it can follow. Any other gets a warning.
        start_option: The option that holds the first compressed step, if there is a warm-up.
        gloo_bucket_cap_mb: The bucket size that measures best on gloo. Small buckets reach the wire early, but each
            costs collectives of its own.
        gloo_first_buckets_mb: Smaller sizes for the first buckets, before which a slow link has nothing to carry.
    """

    name: str
    help: str
    implementation: str
    options: tuple[Option, ...] = ()
    takes_wrapper: bool = False
    costs_loss: bool = False
    within_node_choices: tuple[str, ...] = tuple(WITHIN_NODE_CHOICES)
    start_option: str | None = None
    gloo_bucket_cap_mb: int = 4
    gloo_first_buckets_mb: tuple[float, ...] = (0.25, 1, 2, 2)

    @property
    def works_under_fsdp2(self) -> bool:
        return WEIGHTS in self.options

    def with_defaults(self, options: Options) -> dict[str, Any]:
        return {option.name: options.get(option.name, option.default) for option in self.options}

    def load(self) -> type[Any]:
        """The class that `implementation` names."""
        return resolve_name(f"{__name__.removesuffix('.config.table')}.{self.implementation}")


def _process_group(value: Any) -> "dist.ProcessGroup":
    if not isinstance(value, dist.ProcessGroup):
        raise ValueError(f"expected a process group of this rank, which only Python can pass, got {show(value)}")
    return value


def _auto_candidate(value: Any) -> str:
    return "no" if is_off(value) else choose(value, AUTO_CANDIDATES, "candidate")


_count = number(0, whole=True)
_seed = number(0, 2**32 - 1, whole=True)
_EXCLUDE = Option("exclude", patterns, (), "Patterns of parameter names to send exact", in_wizard=True)
WITHIN_NODE = Option(
    "within_node",
    lambda value: choose(value, WITHIN_NODE_CHOICES, "value"),
    "exact",
    "What the ranks of one machine send each other",
)
WEIGHTS = Option(
    "weights",
    lambda value: choose(value, ("exact", "int8"), "value"),
    "exact",
    "Under FSDP2, gather the weights `exact` or as `int8`",
)
_SEED = Option("random_seed", _seed, 0, "Seed of the hook's own random numbers")
_CAST = (_EXCLUDE, WITHIN_NODE, WEIGHTS)
_INT = (_EXCLUDE, _SEED, WITHIN_NODE, WEIGHTS)
_POWER_SGD = (
    Option("matrix_approximation_rank", number(1, whole=True), 1, "Rank of the approximation", in_wizard=True),
    Option("start_powerSGD_iter", _count, 1000, "Steps to run before compression starts", in_wizard=True),
    Option("min_compression_rate", number(0), 2, "Compress a matrix only if it shrinks by more than this factor"),
    Option("use_error_feedback", boolean, True, "Add what a step left out to the next step"),
    Option("warm_start", boolean, True, "Start each step from the last step's factor"),
    Option("orthogonalization_epsilon", number(0), 0, "Fade out directions this much weaker than the strongest"),
    _SEED,
    Option("compression_stats_logging_frequency", _count, 10_000, "Steps between log lines on the compression"),
    Option("batch_tensors_with_same_shape", boolean, False, "Orthogonalize factors of one shape in one call"),
    Option("process_group", _process_group, None, "Average over this group instead of the model's"),
    _EXCLUDE,
    WITHIN_NODE,
)
_AUTO = (
    Option("allow_int2", boolean, False, "Let int2 take part", in_wizard=True),
    Option("pin", _auto_candidate, None, "Use this candidate and never search"),
    *_INT,
)

NO_HOOK = Hook("no", "exact all-reduce, as in plain DDP", "codecs.cast:ExactCodec", _CAST)
HOOKS = {
    hook.name: hook
    for hook in (
        Hook("auto", "times your steps, then keeps the most exact fast hook", "reducers.auto:AutoReducer", _AUTO),
        Hook("int8", "4x fewer bytes, in 8-bit blocks", "codecs.quantized:Int8Codec", _INT),
        Hook("int4", "7x fewer bytes, in 4-bit blocks", "codecs.quantized:Int4Codec", _INT),
        Hook("int2", "14x fewer bytes, at some cost in loss", "codecs.quantized:Int2Codec", _INT, costs_loss=True),
        Hook("int1", "27x fewer bytes, at more cost in loss", "codecs.quantized:Int1Codec", _INT, costs_loss=True),
        Hook("bf16", "half the bytes, with float32's range", "codecs.cast:Bf16Codec", _CAST),
        Hook("fp16", "half the bytes, finer than bf16 but can overflow", "codecs.cast:Fp16Codec", _CAST),
        Hook(
            "power_sgd",
            "low rank: the fewest bytes, at a clear cost in loss",
            "reducers.power_sgd:PowerSGDReducer",
            _POWER_SGD,
            takes_wrapper=True,
            costs_loss=True,
            within_node_choices=UNROUNDED_WITHIN_NODE,
            start_option="start_powerSGD_iter",
            gloo_bucket_cap_mb=12,
            gloo_first_buckets_mb=(),
        ),
        Hook(
            "batched_power_sgd",
            "PowerSGD on whole buckets: cheaper and coarser",
            "reducers.power_sgd:BatchedPowerSGDReducer",
            _POWER_SGD,
            takes_wrapper=True,
            costs_loss=True,
            within_node_choices=UNROUNDED_WITHIN_NODE,
            start_option="start_powerSGD_iter",
            gloo_bucket_cap_mb=12,
            gloo_first_buckets_mb=(),
        ),
        NO_HOOK,
    )
}
OPTIONS = {option.name: option for hook in HOOKS.values() for option in hook.options}
WRAPPERS = ("no", "fp16", "bf16")
