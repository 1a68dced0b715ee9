"""Merges the places that settings come from into one frozen value."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .engine_options import EXCLUDE, UNROUNDED, within_node_choices
from .schema import Hook
from .table import FEATURE_FIELDS, FEATURES, HOOKS, NO_HOOK, OPTIONS, WITHIN_NODE


PYTHON, FLAG, ENVIRONMENT, CONFIG_FILE = PRECEDENCE = ("Python", "a launch flag", "the environment", "the config file")

# Parsed fields, by the source that set them.
Layers = dict[str, dict[str, Any]]


def _lasting(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if OPTIONS[name].outlasts_hook}


def merge(layers: Layers) -> dict[str, tuple[Any, str]]:
    """The winning value of each field that is set, with its source."""
    merged: dict[str, tuple[Any, str]] = {}
    for source in PRECEDENCE:
        layer = layers.get(source, {})
        overridden = "comm_hook" in layer and "comm_hook" in merged and layer["comm_hook"] != merged["comm_hook"][0]
        for name, value in layer.items():
            if not (overridden and name in ("comm_wrapper", "comm_state_option")):
                merged.setdefault(name, (value, source))
    for source in PRECEDENCE:
        if lasting := _lasting(layers.get(source, {}).get("comm_state_option", {})):
            options, winner = merged.get("comm_state_option", ({}, source))
            merged["comm_state_option"] = ({**lasting, **options}, winner)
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
        fields: The features' fields that are not at their defaults.
        sources: The source that set each field, also if it set the default.
        notices: One warning for each thing that was given and cannot take effect.
    """

    hook: str | Callable = NO_HOOK.name
    wrapper: str | Callable = "no"
    options: Mapping[str, Any] = field(default_factory=dict)
    comm_state: Any = None
    bucket_cap_mb: float | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    source: str = PYTHON
    notices: tuple[str, ...] = ()
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)

    @classmethod
    def from_layers(cls, layers: Layers, comm_state: Any = None) -> "Settings":
        merged = merge(layers)
        values = {name: value for name, (value, _) in merged.items()}
        hook, source = merged.get("comm_hook") or (NO_HOOK.name, merged.get("comm_state_option", ({}, PYTHON))[1])
        settings = cls(
            hook=hook,
            wrapper=values.get("comm_wrapper", "no"),
            options=dict(sorted(values.get("comm_state_option", {}).items())),
            comm_state=comm_state,
            bucket_cap_mb=values.get("bucket_cap_mb"),
            fields={n: values[n] for n, each in FEATURE_FIELDS.items() if values.get(n, each.default) != each.default},
            source=source,
            sources={name: winner for name, (_, winner) in merged.items()},
        )._without_idle_parts()
        for feature in reversed(FEATURES):
            settings = feature.review(settings) if feature.review else settings
        return _review_shared_options(settings)

    def _without_idle_parts(self) -> "Settings":
        """Drops the wrapper and the options that the hook does not take, with a notice for each."""
        hook, reason, wrapper, notices = self.built_in, self.hook_clause, self.wrapper, []
        if hook and callable(wrapper):
            raise ValueError("A callable `comm_wrapper` can only wrap your own hook. Use 'fp16' or 'bf16' instead.")
        if hook and wrapper != "no" and not hook.takes_wrapper:
            notices.append(f"`comm_wrapper` {wrapper} has no effect: it wraps PowerSGD or your own, and {reason}.")
            wrapper = "no"
        taken = hook.with_defaults({}) if hook else _lasting(self.options)
        if ignored := [name for name in self.options if name not in taken]:
            notices.append(f"`comm_state_option` {', '.join(ignored)} has no effect: {reason}.")
        if hook and self.comm_state is not None:
            notices.append(f"`comm_state` has no effect: it is passed to a hook of your own, and {reason}.")
        options = {name: value for name, value in self.options.items() if name in taken}
        return replace(self, wrapper=wrapper, options=options, notices=tuple(notices))

    def with_notice(self, notice: str, drop: str | None = None) -> "Settings":
        """A copy with one more notice, and without the option or field `drop`."""
        options, fields = ({n: v for n, v in each.items() if n != drop} for each in (self.options, self.fields))
        return replace(self, options=options, fields=fields, notices=(*self.notices, notice))

    def without_hook(self) -> "Settings":
        """A copy under which everything travels exact."""
        options = _lasting(self.options)
        return replace(self, hook=NO_HOOK.name, wrapper="no", options=options, comm_state=None)

    @property
    def has_hook(self) -> bool:
        return self.hook != NO_HOOK.name

    @property
    def name(self) -> str:
        return _label(self.hook)

    @property
    def hook_clause(self) -> str:
        """Names the hook, for the end of a notice."""
        return f"the hook is {self.name}" if self.has_hook else "no hook is set"

    @property
    def built_in(self) -> Hook | None:
        return HOOKS.get(self.hook) if isinstance(self.hook, str) else None

    @property
    def all_options(self) -> dict[str, Any]:
        return self.built_in.with_defaults(self.options) if self.built_in else {}

    def option(self, name: str) -> Any:
        """The option's value, or its default."""
        return self.options.get(name, OPTIONS[name].default)

    @property
    def compressing_options(self) -> dict[str, Any]:
        """The options that ask for something other than gradients to be compressed."""
        return {n: value for n, value in self.options.items() if OPTIONS[n].compresses and value != OPTIONS[n].default}

    @property
    def compresses(self) -> bool:
        return self.has_hook or bool(self.compressing_options)

    @property
    def needs_ddp(self) -> list[str]:
        """The names of the fields in force that work under DDP alone."""
        return [name for name in self.fields if FEATURE_FIELDS[name].needs_ddp]

    @property
    def acts_on_optimizer(self) -> list[str]:
        """The names of the fields in force that change how the optimizer steps."""
        return [name for name in self.fields if FEATURE_FIELDS[name].acts_on_optimizer]

    def describe(self, with_defaults: bool = False) -> str:
        """The hook with its wrapper and options. Ranks that behave alike give the same text `with_defaults`."""
        parts = [] if self.wrapper == "no" else [f"wrapper={_label(self.wrapper)}"]
        for option in self.built_in.options if self.built_in else map(OPTIONS.__getitem__, self.options):
            value = self.option(option.name)
            if option.name == "process_group":
                parts += [] if value is None else ["own process_group"]
            elif value not in (None, (), []) and (with_defaults or option.in_wizard or option.name in self.options):
                parts.append(f"{option.name}={value}")
        return f"{self.name} ({', '.join(parts)})" if parts else self.name

    def announcement(self) -> str:
        """The line that says which hook runs."""
        when = "it runs from step 0"
        if hook := self.built_in:
            when = f"compression starts at step {self.option(hook.start_option) if hook.start_option else 0}"
            when = (hook.timing and hook.timing(self.all_options)) or when
        return f"DDP communication hook: {self.describe()}, set by {self.source}; {when}."


def _review_shared_options(settings: Settings) -> Settings:
    """Adds a notice if `exclude` or `within_node` has nothing to act on."""
    hook, reason = settings.built_in, settings.hook_clause
    if EXCLUDE.name in settings.options and not settings.compresses:
        settings = settings.with_notice(f"`comm_state_option` exclude has no effect: {reason}.", drop=EXCLUDE.name)
    if (value := settings.options.get(WITHIN_NODE.name)) is None:
        return settings
    if not (settings.needs_ddp or (hook and settings.compresses)):
        return settings.with_notice(f"`within_node` has no effect, unless on a `ZeroRedundancyOptimizer`: {reason}.")
    if value not in (within_node_choices(HOOKS.values(), hook) if hook else UNROUNDED):
        notice = f"`within_node={value}` has no effect: {reason}, which takes `auto`, `exact` or `flat`."
        return settings.with_notice(notice, drop=WITHIN_NODE.name)
    return settings
