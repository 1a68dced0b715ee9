"""The types of the table's rows, in which a feature declares what it adds."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

import torch


if TYPE_CHECKING:
    from .settings import Settings


# The values of `comm_state_option`, by name.
Options = Mapping[str, Any]
# A hook's state in a checkpoint, by the names of its `StateKey`s.
SavedValues = dict[str, Any]


def load(path: str) -> Any:
    """Imports `module:name` from under `comm_hooks`. Rows name their code in this way, so the launcher stays light."""
    return resolve_name(f"{__name__.removesuffix('.config.schema')}.{path}")


class Interview(NamedTuple):
    """
    What `accelerate config` knows when it comes to a question.

    Args:
        parallelism: `"DDP"`, or another key of `Feature.handles`.
        answers: The fields that earlier answers have set.
    """

    parallelism: str
    num_machines: int
    hook: "Hook"
    answers: Mapping[str, Any]


@dataclass(frozen=True)
class Question:
    """
    A question of `accelerate config`.

    Args:
        when: Whether to ask it.
        yes: The value that a yes sets. With `None`, the user types the value.
        menu: If set, gives the values to choose from, each with its description, in place of yes and no.
        otherwise: The question to try if this one is not due.
    """

    text: str
    when: Callable[[Interview], bool]
    yes: Any = True
    menu: Callable[[Interview], Mapping[str, str]] | None = None
    otherwise: "Question | None" = None


@dataclass(frozen=True)
class Field:
    """
    A field of `DistributedDataParallelKwargs`, which gets a `--ddp_*` flag, a config key and a variable.

    Args:
        needs_ddp: Whether any other kind of parallel training refuses it.
        acts_on_optimizer: Whether it changes how the optimizer steps, so that only `prepare` can follow it.
        needs_model: Whether it does nothing unless a prepared model is trained. `needs_ddp` implies that.
    """

    name: str
    parse: Callable[[Any], Any]
    default: Any
    help: str
    question: Question | None = None
    needs_ddp: bool = False
    acts_on_optimizer: bool = False
    needs_model: bool = False


@dataclass(frozen=True)
class Option:
    """
    A key of `comm_state_option`.

    Args:
        in_wizard: Whether `accelerate config` asks for it right after the hook, with `help` as the prompt.
        outlasts_hook: Whether it holds under any hook, and so stays when the hook is overridden.
        compresses: Whether a value other than the default compresses something even without a hook.
    """

    name: str
    parse: Callable[[Any], Any]
    default: Any
    help: str
    in_wizard: bool = False
    question: Question | None = None
    outlasts_hook: bool = False
    compresses: bool = False


@dataclass(frozen=True)
class StateKey:
    """
    One key of a hook's entry in a checkpoint.

    Args:
        fresh: Its value in a run that has just started.
        fault: Says what is wrong with a value, as in "is not finite", or returns `None`.
        by_parameter: Whether it holds a value for each parameter. `fault` is then given that parameter too.
        is_optional: Whether a checkpoint of this hook may lack it.
    """

    name: str
    fresh: Any
    fault: Callable[..., str | None]
    by_parameter: bool = False
    is_optional: bool = False


@dataclass(frozen=True)
class Hook:
    """
    A built-in hook.

    Args:
        implementation: `module:Class` of a `Codec` or an `Averager`. Without one, torch's hook of that name runs.
        state: What it keeps in a checkpoint.
        takes_wrapper: Whether `comm_wrapper` applies.
        costs_loss: Whether it is known to end at a higher loss, so that speed alone never recommends it.
        scatters: Whether it can reduce-scatter, as sharded gradients need.
        as_intra_node: If `within_node` may name it, the description of that choice.
        start_option: The option that holds the first compressed step, if there is a warm-up.
        timing: Says when compression starts, if that is not at a fixed step, or returns `None`.
        caveat: Gives a warning, or `None`, for these settings and gradients of these types on this device.
        gloo_bucket_cap_mb: The bucket size that measures best on gloo. Small buckets reach the wire early, but each
            costs collectives of its own.
        gloo_first_buckets_mb: Smaller sizes for the first buckets, before which a slow link has nothing to carry.
    """

    name: str
    help: str
    implementation: str | None = None
    options: tuple[Option, ...] = ()
    state: tuple[StateKey, ...] = ()
    takes_wrapper: bool = False
    costs_loss: bool = False
    scatters: bool = True
    as_intra_node: str | None = None
    start_option: str | None = None
    timing: Callable[[Options], str | None] | None = None
    caveat: Callable[["Settings", torch.device, Collection[torch.dtype]], str | None] | None = None
    gloo_bucket_cap_mb: int = 4
    gloo_first_buckets_mb: tuple[float, ...] = (0.25, 1, 2, 2)

    def with_defaults(self, options: Options) -> dict[str, Any]:
        return {option.name: options.get(option.name, option.default) for option in self.options}

    def load(self) -> type[Any]:
        """The class that `implementation` names."""
        if self.implementation is None:
            raise ValueError(f"The hook {self.name} runs only through `Accelerator.prepare`.")
        return load(self.implementation)


@dataclass(frozen=True)
class Feature:
    """
    All that a feature adds to the core. Code is named as `module:name`, and imported when it is needed.

    Args:
        hooks: Its rows of the table. One replaces an earlier row of the same name.
        options: Options that it adds to other features' hooks, each with a test of which hooks take it. One replaces
            an earlier option of the same name.
        state: What it keeps in a checkpoint, under any hook.
        review: Returns the settings with its own rules applied, such as a notice for an option that is idle.
        handles: By kind of parallel training, the subclass of `Handle` that hooks such a model.
        before_hook: A function that is called with each new handle, on every rank, before its hook is installed.
        on_attach: The same, once the hook is installed.
        codec_tables: A subclass of `CodecTables` to use in its place, such as one with fused kernels.
    """

    hooks: tuple[Hook, ...] = ()
    fields: tuple[Field, ...] = ()
    options: tuple[tuple[Option, Callable[[Hook], bool]], ...] = ()
    state: tuple[StateKey, ...] = ()
    review: Callable[["Settings"], "Settings"] | None = None
    handles: Mapping[str, str] = field(default_factory=dict)
    before_hook: str | None = None
    on_attach: str | None = None
    codec_tables: str | None = None
