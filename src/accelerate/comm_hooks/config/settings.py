"""Merges the places that settings come from into one frozen value."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from .table import HOOKS, UNROUNDED_WITHIN_NODE, WEIGHTS, WITHIN_NODE, Hook


PYTHON, FLAG, ENVIRONMENT, CONFIG_FILE = PRECEDENCE = ("Python", "a launch flag", "the environment", "the config file")

# Parsed fields, by the source that set them.
Layers = dict[str, dict[str, Any]]


def merge(layers: Layers) -> dict[str, tuple[Any, str]]:
    """The winning value of each field that is set, with its source."""
    merged: dict[str, tuple[Any, str]] = {}
    for source in PRECEDENCE:
        layer = layers.get(source, {})
        overridden = "comm_hook" in layer and "comm_hook" in merged and layer["comm_hook"] != merged["comm_hook"][0]
        for name, value in layer.items():
            if not (overridden and name in ("comm_wrapper", "comm_state_option")):
                merged.setdefault(name, (value, source))
    # `within_node` describes the machines, so it outlives the hook and the options that it came with.
    for source in PRECEDENCE:
        if within_node := layers.get(source, {}).get("comm_state_option", {}).get(WITHIN_NODE.name):
            options, winner = merged.get("comm_state_option", ({}, source))
            merged["comm_state_option"] = ({WITHIN_NODE.name: within_node, **options}, winner)
    return merged


def _label(hook: str | Callable) -> str:
    if isinstance(hook, str):
        return hook
    # A `partial` or a callable object has no name, and its `repr` differs between ranks.
    named = hook if hasattr(hook, "__qualname__") else getattr(hook, "func", type(hook))
    return getattr(named, "__qualname__", "a callable")


@dataclass(frozen=True)
class Settings:
    """
    The settings in force, once every source has been read.

    Args:
        hook: A name from the table, an import path or a callable.
        options: The options that were given and that this hook takes.
        notices: One warning for each thing that was given and cannot take effect.
    """

    hook: str | Callable = "no"
    wrapper: str | Callable = "no"
    options: Mapping[str, Any] = field(default_factory=dict)
    comm_state: Any = None
    bucket_cap_mb: float | None = None
    shard_optimizer: bool = False
    source: str = PYTHON
    notices: tuple[str, ...] = ()
    comm_report: bool = False

    @classmethod
    def from_layers(cls, layers: Layers, comm_state: Any = None) -> "Settings":
        merged = merge(layers)
        values = {name: value for name, (value, _) in merged.items()}
        hook, source = merged.get("comm_hook") or ("no", merged.get("comm_state_option", ({}, PYTHON))[1])
        wrapper = values.get("comm_wrapper", "no")
        given = values.get("comm_state_option", {})
        built_in = HOOKS.get(hook) if isinstance(hook, str) else None
        shards = values.get("shard_optimizer", False)
        # A sharded optimizer follows `within_node` under any hook.
        taken = {option.name for option in built_in.options} if built_in else {WITHIN_NODE.name}
        idles = hook == "no" and given.get(WEIGHTS.name, WEIGHTS.default) == WEIGHTS.default
        taken -= {"exclude"} if idles else set()
        reason = "no hook is set" if hook == "no" else f"the hook is {_label(hook)}"
        notices = []
        if built_in and callable(wrapper):
            raise ValueError("A callable `comm_wrapper` can only wrap your own hook. Use 'fp16' or 'bf16' instead.")
        if built_in and wrapper != "no" and not built_in.takes_wrapper:
            notices.append(f"`comm_wrapper` {wrapper} has no effect: it wraps PowerSGD or your own, and {reason}.")
            wrapper = "no"
        if ignored := sorted(set(given) - taken):
            notices.append(f"`comm_state_option` {', '.join(ignored)} has no effect: {reason}.")
        within_node = given.get(WITHIN_NODE.name)
        if within_node and not shards and (idles or not built_in):
            notices.append(f"`within_node` has no effect, unless on a `ZeroRedundancyOptimizer`: {reason}.")
        elif within_node and within_node not in (built_in.within_node_choices if built_in else UNROUNDED_WITHIN_NODE):
            notices.append(f"`within_node={within_node}` has no effect: {reason}, which takes `exact` or `flat`.")
            taken.remove(WITHIN_NODE.name)
        if built_in and comm_state is not None:
            notices.append(f"`comm_state` has no effect: it is passed to a hook of your own, and {reason}.")
        return cls(
            hook=hook,
            wrapper=wrapper,
            options=MappingProxyType({name: given[name] for name in sorted(given) if name in taken}),
            comm_state=comm_state,
            bucket_cap_mb=values.get("bucket_cap_mb"),
            shard_optimizer=shards,
            source=source,
            notices=tuple(notices),
            comm_report=values.get("comm_report", False),
        )

    @property
    def has_hook(self) -> bool:
        return self.hook != "no"

    @property
    def built_in(self) -> Hook | None:
        return HOOKS.get(self.hook) if isinstance(self.hook, str) else None

    @property
    def all_options(self) -> dict[str, Any]:
        return self.built_in.with_defaults(self.options) if self.built_in else {}

    @property
    def within_node(self) -> str:
        return self.options.get(WITHIN_NODE.name, WITHIN_NODE.default)

    @property
    def rounds_within_node(self) -> bool:
        return self.within_node not in UNROUNDED_WITHIN_NODE

    @property
    def compresses_weights(self) -> bool:
        return self.options.get(WEIGHTS.name, WEIGHTS.default) != WEIGHTS.default

    @property
    def compresses(self) -> bool:
        """Whether it asks for anything to be compressed: gradients, or FSDP2's weights."""
        return self.has_hook or self.compresses_weights

    @property
    def name(self) -> str:
        return _label(self.hook)

    def without_hook(self) -> "Settings":
        """Those under which a sharded optimizer's gradients travel when no hook is set."""
        return Settings(options=MappingProxyType({WITHIN_NODE.name: self.within_node}), source=self.source)

    def describe(self, with_defaults: bool = False) -> str:
        """The hook with its wrapper and options. Ranks that behave alike give the same text `with_defaults`."""
        parts = [] if self.wrapper == "no" else [f"wrapper={_label(self.wrapper)}"]
        for option in self.built_in.options if self.built_in else ():
            value = self.options.get(option.name, option.default)
            if option.name == "process_group":
                parts += [] if value is None else ["own process_group"]
            elif value not in (None, (), []) and (with_defaults or option.in_wizard or option.name in self.options):
                parts.append(f"{option.name}={value}")
        return f"{self.name} ({', '.join(parts)})" if parts else self.name

    def announcement(self) -> str:
        """The line that `prepare` prints."""
        option = self.built_in.start_option if self.built_in else None
        start = self.all_options[option] if option else 0
        when = f"compression starts at step {start}" if self.built_in else "it runs from step 0"
        if self.hook == "auto" and self.all_options["pin"] is None:
            when = "trials of compression start at step 2"
        return f"DDP communication hook: {self.describe()}, set by {self.source}; {when}."
