"""Merges the settings from Python, launch flags, environment variables and the config file into one `Settings`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .engine_options import EXCLUDE, UNROUNDED, within_node_choices
from .schema import Hook
from .table import FEATURE_FIELDS, FEATURES, HOOKS, NO_HOOK, OPTIONS, WITHIN_NODE


# The sources of settings, highest precedence first. Messages quote these strings, as in "set by a launch flag".
PYTHON, FLAG, ENVIRONMENT, CONFIG_FILE = PRECEDENCE = ("Python", "a launch flag", "the environment", "the config file")

# The parsed fields that each source has set, as `{source: {field: value}}`.
Layers = dict[str, dict[str, Any]]


def _hook_independent(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries of `options` that apply under any hook, such as `within_node`."""
    return {name: value for name, value in options.items() if OPTIONS[name].outlasts_hook}


def merge(layers: Layers) -> dict[str, tuple[Any, str]]:
    """
    Merges the settings of all sources, and returns `{field: (value, source)}` for each field that is set.

    1. Each field takes its value from the first source in `PRECEDENCE` that sets it.
    2. If a source names a hook that loses to a different hook, that source's `comm_wrapper` and `comm_state_option`
       are ignored, because they were meant for the losing hook.
    3. Options that apply under any hook, such as `within_node`, are then merged one by one from all sources.
    """
    merged: dict[str, tuple[Any, str]] = {}
    for source in PRECEDENCE:
        layer = layers.get(source, {})
        overridden = "comm_hook" in layer and "comm_hook" in merged and layer["comm_hook"] != merged["comm_hook"][0]
        for name, value in layer.items():
            if not (overridden and name in ("comm_wrapper", "comm_state_option")):
                merged.setdefault(name, (value, source))
    for source in PRECEDENCE:
        if lasting := _hook_independent(layers.get(source, {}).get("comm_state_option", {})):
            options, winner = merged.get("comm_state_option", ({}, source))
            merged["comm_state_option"] = ({**lasting, **options}, winner)
    return merged


def _label(hook: str | Callable) -> str:
    """Returns a name for a hook or wrapper that is the same on every rank."""
    if isinstance(hook, str):
        return hook
    # A `partial` or a callable object has no name, and its `repr` differs between ranks.
    named = hook if hasattr(hook, "__qualname__") else getattr(hook, "func", type(hook))
    return getattr(named, "__qualname__", "a callable")


@dataclass(frozen=True)
class Settings:
    """
    The communication settings that are in force, after all sources have been merged and checked.

    Args:
        hook: A built-in hook's name, or the import path or callable of the user's hook. `"no"` means no hook.
        wrapper: The value of `comm_wrapper`.
        options: The entries of `comm_state_option` that the user gave and that this hook takes.
        comm_state: The object that is passed to the user's hook as its `state`.
        bucket_cap_mb: DDP's bucket size, or `None` if the user did not set it.
        fields: The fields that features add, such as `shard_optimizer`. Fields at their defaults are left out.
        source: Where the hook was set, such as "a launch flag".
        notices: Warnings still to be shown, one for each setting that the user gave and that cannot take effect.
        sources: Where each field was set, even if it was set to its default.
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
        """
        Merges `layers` by precedence, and returns the resulting settings after every feature has reviewed them.

        A setting that cannot take effect adds a warning to `notices`. A combination that cannot work raises
        `ValueError`.
        """
        merged = merge(layers)
        values = {name: value for name, (value, _) in merged.items()}
        if "comm_hook" in merged:
            hook, source = merged["comm_hook"]
        else:
            # An option can turn on compression without a hook, so messages then name the source of the options.
            hook = NO_HOOK.name
            _, source = merged.get("comm_state_option", ({}, PYTHON))
        settings = cls(
            hook=hook,
            wrapper=values.get("comm_wrapper", "no"),
            options=dict(sorted(values.get("comm_state_option", {}).items())),
            comm_state=comm_state,
            bucket_cap_mb=values.get("bucket_cap_mb"),
            fields={n: values[n] for n, each in FEATURE_FIELDS.items() if values.get(n, each.default) != each.default},
            source=source,
            sources={name: winner for name, (_, winner) in merged.items()},
        )._without_unused_parts()
        for feature in reversed(FEATURES):
            settings = feature.review(settings) if feature.review else settings
        return _review_shared_options(settings)

    def _without_unused_parts(self) -> "Settings":
        """Returns a copy without the wrapper and options that the hook does not take, and with a notice about them."""
        hook, reason, wrapper, notices = self.built_in, self.hook_clause, self.wrapper, []
        if hook and callable(wrapper):
            raise ValueError("A callable `comm_wrapper` can only wrap your own hook. Use 'fp16' or 'bf16' instead.")
        if hook and wrapper != "no" and not hook.takes_wrapper:
            notices.append(f"`comm_wrapper` {wrapper} has no effect: it wraps PowerSGD or your own, and {reason}.")
            wrapper = "no"
        taken = hook.with_defaults({}) if hook else _hook_independent(self.options)
        if ignored := [name for name in self.options if name not in taken]:
            notices.append(f"`comm_state_option` {', '.join(ignored)} has no effect: {reason}.")
        if hook and self.comm_state is not None:
            notices.append(f"`comm_state` has no effect: it is passed to a hook of your own, and {reason}.")
        options = {name: value for name, value in self.options.items() if name in taken}
        return replace(self, wrapper=wrapper, options=options, notices=tuple(notices))

    def with_notice(self, notice: str, drop: str | None = None) -> "Settings":
        """Returns a copy with `notice` added to its warnings, and without the option or field named `drop`."""
        options, fields = ({n: v for n, v in each.items() if n != drop} for each in (self.options, self.fields))
        return replace(self, options=options, fields=fields, notices=(*self.notices, notice))

    def without_hook(self) -> "Settings":
        """
        Returns a copy with no hook, wrapper or `comm_state`. Only the options that apply under any hook are kept.
        """
        options = _hook_independent(self.options)
        return replace(self, hook=NO_HOOK.name, wrapper="no", options=options, comm_state=None)

    @property
    def has_hook(self) -> bool:
        return self.hook != NO_HOOK.name

    @property
    def name(self) -> str:
        return _label(self.hook)

    @property
    def hook_clause(self) -> str:
        """A clause that ends a warning: "the hook is int8", for example, or "no hook is set"."""
        return f"the hook is {self.name}" if self.has_hook else "no hook is set"

    @property
    def built_in(self) -> Hook | None:
        """The declaration of the chosen hook, which may be the hook `no`. `None` if the user wrote the hook."""
        return HOOKS.get(self.hook) if isinstance(self.hook, str) else None

    @property
    def all_options(self) -> dict[str, Any]:
        """The value of every option that the built-in hook takes, defaults included. Empty for the user's hook."""
        return self.built_in.with_defaults(self.options) if self.built_in else {}

    def option(self, name: str) -> Any:
        """Returns the value that the user gave for the option `name`, or else the option's default."""
        return self.options.get(name, OPTIONS[name].default)

    @property
    def compressing_options(self) -> dict[str, Any]:
        """The given options that turn on compression of something other than gradients, such as `weights=int8`."""
        return {n: value for n, value in self.options.items() if OPTIONS[n].compresses and value != OPTIONS[n].default}

    @property
    def compresses(self) -> bool:
        """Whether a hook is set, or an option turns on compression without a hook."""
        return self.has_hook or bool(self.compressing_options)

    @property
    def needs_ddp(self) -> list[str]:
        """The names of the fields that are turned on and that work only under DDP."""
        return [name for name in self.fields if FEATURE_FIELDS[name].needs_ddp]

    @property
    def acts_on_optimizer(self) -> list[str]:
        """The names of the fields in force that change how the optimizer steps."""
        return [name for name in self.fields if FEATURE_FIELDS[name].acts_on_optimizer]

    def describe(self, with_defaults: bool = False) -> str:
        """
        Returns the hook's name with its wrapper and options, in the form `name (option=value, ...)`.

        With `with_defaults`, options at their defaults are listed too. Two ranks then give the same text even if only
        one of them has spelled out a default, so the text can be used to compare ranks.
        """
        parts = [] if self.wrapper == "no" else [f"wrapper={_label(self.wrapper)}"]
        for option in self.built_in.options if self.built_in else map(OPTIONS.__getitem__, self.options):
            value = self.option(option.name)
            if option.name == "process_group":
                parts += [] if value is None else ["own process_group"]
            elif value not in (None, (), []) and (with_defaults or option.in_wizard or option.name in self.options):
                parts.append(f"{option.name}={value}")
        return f"{self.name} ({', '.join(parts)})" if parts else self.name

    def announcement(self) -> str:
        """Returns the start-up line that says which hook runs, where it was set, and when compression starts."""
        when = "it runs from step 0"
        if hook := self.built_in:
            when = f"compression starts at step {self.option(hook.start_option) if hook.start_option else 0}"
            when = (hook.describe_start and hook.describe_start(self.all_options)) or when
        return f"DDP communication hook: {self.describe()}, set by {self.source}; {when}."


def _review_shared_options(settings: Settings) -> Settings:
    """Returns `settings`, with a notice added if `exclude` or `within_node` is set and can have no effect."""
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
