"""The types of the table's rows, in which a feature declares what it adds."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


# The values of `comm_state_option`, by name.
Options = Mapping[str, Any]
# A hook's state in a checkpoint, by the names of its `StateKey`s.
SavedValues = dict[str, Any]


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
        implementation: Imports and returns the hook's subclass of `Codec` or `Averager`. It is a function so that the
            launcher, which only parses settings, need not import that class.
        options: The hook's own options. The table adds those that all hooks take, such as `exclude`.
        state: What it keeps in a checkpoint.
        takes_wrapper: Whether `comm_wrapper` applies.
        costs_loss: Whether it is known to end at a higher loss, so that speed alone never recommends it.
        scatters: Whether it can reduce-scatter, as sharded gradients need.
        as_intra_node: If `within_node` may name it, the description of that choice.
        start_option: The option that holds the first compressed step, if there is a warm-up.
        timing: Says when compression starts, if that is not at a fixed step, or returns `None`.
        caveat: Gives a warning, or `None`, for the hook's options and for gradients of these types on this device.
        menu_position: Menus and `--help` list hooks by this number, lowest first.
        gloo_bucket_cap_mb: The bucket size that measures best on gloo. Small buckets reach the wire early, but each
            costs collectives of its own.
        gloo_first_buckets_mb: Smaller sizes for the first buckets, before which a slow link has nothing to carry.
    """

    name: str
    help: str
    implementation: Callable[[], type[Any]]
    options: tuple[Option, ...] = ()
    state: tuple[StateKey, ...] = ()
    takes_wrapper: bool = False
    costs_loss: bool = False
    scatters: bool = True
    as_intra_node: str | None = None
    start_option: str | None = None
    timing: Callable[[Options], str | None] | None = None
    caveat: Callable[[Options, torch.device, Collection[torch.dtype]], str | None] | None = None
    menu_position: int = 1
    gloo_bucket_cap_mb: int = 4
    gloo_first_buckets_mb: tuple[float, ...] = (0.25, 1, 2, 2)

    def with_defaults(self, options: Options) -> dict[str, Any]:
        return {option.name: options.get(option.name, option.default) for option in self.options}


@dataclass(frozen=True)
class Feature:
    """
    All that a feature adds to the core. Each feature's `__init__.py` has one, named `FEATURE`.

    The launcher imports every feature's `__init__.py`, so the functions here import their code only when they are
    called. Their arguments have the type `Any` because `Settings` and `Handle` import this module.

    Args:
        hooks: The feature's rows of the table of hooks.
        options: Options that the feature adds to other hooks, each with a function that says which hooks take it.
        state: What the feature keeps in a checkpoint, under any hook.
        review: Takes the `Settings`, and returns them with the feature's own rules applied. It may add a notice for an
            option that has no effect, or raise for a combination that cannot work.
        handles: For each kind of parallel training that the feature adds, a function that returns the subclass of
            `Handle` for such a model.
        before_hook: Called with each new `Handle`, on every rank, before the model's hook is installed.
        on_attach: Called in the same way once the hook is installed.
        fused_classes: Returns subclasses of `CodecTables` or `Scaler`, which the core then uses in their place.
    """

    hooks: tuple[Hook, ...] = ()
    fields: tuple[Field, ...] = ()
    options: tuple[tuple[Option, Callable[[Hook], bool]], ...] = ()
    state: tuple[StateKey, ...] = ()
    review: Callable[[Any], Any] | None = None
    handles: Mapping[str, Callable[[], type[Any]]] = field(default_factory=dict)
    before_hook: Callable[[Any], None] | None = None
    on_attach: Callable[[Any], None] | None = None
    fused_classes: Callable[[], Collection[type]] | None = None
