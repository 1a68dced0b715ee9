"""
Defines the classes that declare a built-in communication hook, a setting, or a key of a hook's saved state.

Each optional package in `features/` bundles its declarations in a `Feature`.
"""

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
    What the user has answered so far in `accelerate config`. It decides whether and how the next `Question` is asked.

    Args:
        parallelism: The kind of parallel training: `"DDP"`, or another kind that supports hooks, such as `"FSDP2"`.
        hook: The communication hook that the user chose. If there is none, this is the hook named `no`.
        answers: The settings that earlier answers have given, such as `{"comm_hook": "int8"}`.
    """

    parallelism: str
    num_machines: int
    hook: "Hook"
    answers: Mapping[str, Any]


@dataclass(frozen=True)
class Question:
    """
    A question that `accelerate config` asks in order to set one communication setting or one option of a hook.

    Args:
        when: Takes the answers so far, and returns whether to ask this question.
        yes: The value that the setting gets if the user answers yes. If `None`, the user types a value instead.
        menu: If set, the user picks from a menu instead. The function takes the answers so far, and returns `{value:
            description}`.
        otherwise: Another question for the same setting, which is tried if `when` returns `False`.
    """

    text: str
    when: Callable[[Interview], bool]
    yes: Any = True
    menu: Callable[[Interview], Mapping[str, str]] | None = None
    otherwise: "Question | None" = None


@dataclass(frozen=True)
class Field:
    """
    Declares a top-level communication setting, such as `comm_hook`.

    The setting is a field of `DistributedDataParallelKwargs`. This declaration gives it the launch flag
    `--ddp_<name>`, the config key `ddp_<name>` and the environment variable `ACCELERATE_DDP_<NAME>`.

    Args:
        parse: Converts what the user gave to the setting's value, or raises `ValueError`.
        question: What `accelerate config` asks in order to set the field, if anything.
        needs_ddp: Whether setting the field is an error under any other kind of parallel training than DDP.
        acts_on_optimizer: Whether the field changes how the optimizer steps. Only `Accelerator.prepare` can apply such
            a field, because `attach`, which installs a hook without an `Accelerator`, does not see the optimizer.
        needs_model: Whether the field has no effect unless a prepared model is trained. The user is then warned if an
            optimizer steps and the field has had no effect. `needs_ddp` implies this.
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
    Declares an option of a hook, which is a key that the user may put in `comm_state_option`.

    Args:
        parse: Converts what the user gave to the option's value, or raises `ValueError`.
        in_wizard: Whether `accelerate config` asks for the option right after the hook, with `help` as the prompt. The
            start-up message that names the hook shows such an option even at its default, unless the value is empty.
        question: What `accelerate config` asks in order to set the option, after its questions about top-level
            settings such as `shard_optimizer`.
        outlasts_hook: Whether the option applies under any hook. It is then kept when the hook that it was set with is
            overridden, for example when a flag replaces the config file's hook.
        compresses: Whether a value other than the default turns on compression even when no hook is set.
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
    Declares one key of the dictionary in which a checkpoint holds what a communication hook keeps between steps.

    Args:
        fresh: The key's value in a run that has just started.
        validate: Checks a loaded value. Returns what is wrong with it, such as "is not finite", or `None` if it is
            valid.
        by_parameter: Whether the key holds a dictionary with a value for each parameter. `validate` is then called for
            each value, with the parameter as a second argument.
        is_optional: Whether a checkpoint of this hook may lack the key.
    """

    name: str
    fresh: Any
    validate: Callable[..., str | None]
    by_parameter: bool = False
    is_optional: bool = False


@dataclass(frozen=True)
class Hook:
    """
    Declares a built-in communication hook: its name, its options, and what the rest of the code must know about it.

    Args:
        implementation: Imports and returns the hook's subclass of `Codec` (which encodes and decodes tensors) or of
            `Averager` (which averages whole buckets over the ranks). It is a function so that the launcher, which only
            parses settings, need not import that class.
        options: The hook's own options. `table.py` adds the options that all hooks take, such as `exclude`.
        state: A `StateKey` for each key of the dictionary that the hook saves in a checkpoint.
        takes_wrapper: Whether `comm_wrapper`, which makes a hook send 16 bits, applies to this hook.
        costs_loss: Whether training with this hook is known to end at a higher loss. Such a hook is never recommended
            for its speed alone.
        supports_reduce_scatter: Whether the hook can reduce-scatter, which sharded gradients need.
        as_intra_node: If set, the hook's name is a valid value of the option `within_node` (what the ranks of one
            machine send each other), and this text describes that value.
        start_option: For a hook that starts with uncompressed steps, the name of the option that holds the number of
            the first compressed step.
        describe_start: Takes the options, and returns the start-up message's clause on when compression starts.
            Returns `None` to keep the usual clause, which names the step in `start_option`, or else step 0.
        caveat: Takes the options, the device and the gradients' dtypes. Returns a warning to show at start-up, or
            `None`.
        menu_position: Menus and `--help` list hooks by this number, lowest first.
        gloo_bucket_cap_mb: The default bucket size on gloo, which is the size that measured fastest. Small buckets are
            sent earlier in the backward pass, but each bucket adds the overhead of its collectives.
        gloo_first_buckets_mb: Smaller sizes for the first buckets of a backward pass on gloo. The network is idle
            until the first bucket is full.
    """

    name: str
    help: str
    implementation: Callable[[], type[Any]]
    options: tuple[Option, ...] = ()
    state: tuple[StateKey, ...] = ()
    takes_wrapper: bool = False
    costs_loss: bool = False
    supports_reduce_scatter: bool = True
    as_intra_node: str | None = None
    start_option: str | None = None
    describe_start: Callable[[Options], str | None] | None = None
    caveat: Callable[[Options, torch.device, Collection[torch.dtype]], str | None] | None = None
    menu_position: int = 1
    gloo_bucket_cap_mb: int = 4
    gloo_first_buckets_mb: tuple[float, ...] = (0.25, 1, 2, 2)

    def with_defaults(self, options: Options) -> dict[str, Any]:
        """Returns a value for each option that this hook takes: the value in `options`, or else the default."""
        return {option.name: options.get(option.name, option.default) for option in self.options}


@dataclass(frozen=True)
class Feature:
    """
    Declares everything that a feature adds to `comm_hooks`. A feature is an optional package in `features/`, such as
    `power_sgd`, and its `__init__.py` defines one instance of this class, named `FEATURE`.

    The launcher imports every feature's `__init__.py`, so the functions here import their code only when they are
    called. Their arguments have the type `Any` because `Settings` and `Handle` import this module. A `Handle` is the
    object that manages one model's communication hook.

    Args:
        hooks: The built-in hooks that the feature adds.
        fields: The top-level settings that the feature adds.
        options: Options that the feature adds to other hooks, each with a function that says which hooks take it.
        state: The keys that the feature saves in a checkpoint, whichever hook is in use.
        review: Takes the `Settings`, and returns them with the feature's own rules applied. It may add a warning for
            an option that has no effect, or raise for a combination that cannot work.
        handles: For each kind of parallel training that the feature adds, a function that returns the subclass of
            `Handle` for such a model.
        before_hook: Called with each new `Handle`, on every rank, before the model's hook is installed.
        on_attach: Called with each new `Handle`, on every rank, after the hook is installed. Called again if `prepare`
            gives the handle other settings.
        fused_classes: Returns subclasses of `CodecTables` (encoding and decoding) or `Scaler` (scaling for float16)
            that do the same work in fused kernels. Each subclass is then used in place of its base class.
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
