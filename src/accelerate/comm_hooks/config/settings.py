"""
Merges the communication settings from Python, launch flags, environment variables and the config file.

That order is their precedence, highest first. The result is one frozen `Settings`.
"""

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
    """
    Returns the entries of `options` (a `comm_state_option`) that stay in force whichever hook is chosen.

    An example is `within_node`, which says what the ranks of one machine send each other.
    """
    return {name: value for name, value in options.items() if OPTIONS[name].outlasts_hook}


def merge(layers: Layers) -> dict[str, tuple[Any, str]]:
    """
    Merges the communication settings of all sources, and returns `{field: (value, source)}` for each field that is
    set.

    A field is a setting such as `comm_hook`, and a source is a place where it can be set. `layers` is `{source:
    {field: value}}`.

    1. Each field takes its value from the first source that sets it, in this order: Python, a launch flag, the
       environment, the config file.
    2. If a source names a hook that loses to a different hook, that source's `comm_wrapper` and `comm_state_option`
       are ignored, because they were meant for the losing hook.
    3. The options in `comm_state_option` that apply under any hook, such as `within_node`, are then merged one by one
       from all sources.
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
    The communication settings that are in force, merged from Python, launch flags, environment variables and the
    config file, and checked.

    Args:
        hook: A built-in hook's name, or the import path or callable of the user's hook. `"no"` means no hook.
        wrapper: The value of `comm_wrapper`: "fp16" or "bf16" to make the hook send 16 bits, a callable that wraps the
            user's hook, or "no".
        options: The entries of `comm_state_option` that the user gave and that this hook takes.
        comm_state: The object that is passed to the user's hook as its `state`.
        bucket_cap_mb: DDP's bucket size, or `None` if the user did not set it.
        fields: The values of the other top-level settings, such as `shard_optimizer`, by name. Fields at their
            defaults are left out.
        source: Where the hook was set, such as "a launch flag".
        notices: Warnings to show to the user, about given settings that cannot take effect.
        sources: Where each top-level setting was set, even if it was set to its default.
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
        Merges the communication settings in `layers`, checks that they fit together, and returns the result.

        `layers` is `{source: {setting name: value}}`. The sources are Python, a launch flag, the environment and the
        config file, and the first that gives a setting wins. `comm_state` is the `state` for a hook that the user
        wrote.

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
        """
        Returns a copy of the settings without any `comm_wrapper` or options that the chosen hook does not take.

        The copy's `notices` holds warnings about what was removed, and about a `comm_state` that a built-in hook
        ignores. Raises `ValueError` if a callable wrapper is set without a hook that the user wrote.
        """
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
        """
        Returns a copy of the settings with the text `notice` added to the warnings that will be shown to the user.

        If `drop` is given, the copy lacks the entry of that name in `options` or `fields`.
        """
        options, fields = ({n: v for n, v in each.items() if n != drop} for each in (self.options, self.fields))
        return replace(self, options=options, fields=fields, notices=(*self.notices, notice))

    def without_hook(self) -> "Settings":
        """
        Returns a copy of the settings with no communication hook, no `comm_wrapper` and no `comm_state`.

        Of the hook's options, only those that apply under any hook are kept. Other settings, such as the bucket size,
        stay as they are.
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
        """
        The declaration (name, options and so on) of the chosen built-in hook, or `None` if the user wrote the hook.

        If no hook is set, this is the declaration of the hook named `no`, which is plain all-reduce.
        """
        return HOOKS.get(self.hook) if isinstance(self.hook, str) else None

    @property
    def all_options(self) -> dict[str, Any]:
        """
        `{name: value}` for every option that the chosen built-in hook takes, with defaults where the user gave none.

        The dictionary is empty if the user wrote the hook.
        """
        return self.built_in.with_defaults(self.options) if self.built_in else {}

    def option(self, name: str) -> Any:
        """
        Returns the value that the user gave for the key `name` of `comm_state_option`, or else that option's default.
        """
        return self.options.get(name, OPTIONS[name].default)

    @property
    def compressing_options(self) -> dict[str, Any]:
        """
        `{name: value}` for the hook options that the user gave and that compress something other than gradients.

        An example is `weights=int8`, which compresses the weights that ranks send each other. Options at their
        defaults are left out.
        """
        return {n: value for n, value in self.options.items() if OPTIONS[n].compresses and value != OPTIONS[n].default}

    @property
    def compresses(self) -> bool:
        """Whether a hook is set, or an option compresses without one, as `weights=int8` does for the weights sent."""
        return self.has_hook or bool(self.compressing_options)

    @property
    def needs_ddp(self) -> list[str]:
        """The names of the settings that are turned on and that work only under DDP, such as `shard_optimizer`."""
        return [name for name in self.fields if FEATURE_FIELDS[name].needs_ddp]

    @property
    def acts_on_optimizer(self) -> list[str]:
        """
        The names of the settings that are turned on and change how the optimizer steps, such as `shard_optimizer`.
        """
        return [name for name in self.fields if FEATURE_FIELDS[name].acts_on_optimizer]

    def describe(self, with_defaults: bool = False) -> str:
        """
        Returns the hook's name with its wrapper and options, in the form `name (option=value, ...)`.

        The text lists the options that the user gave, and the hook's main options, which `accelerate config` asks for.
        Empty values are left out. With `with_defaults`, the other options of a built-in hook are listed too. Two ranks
        then give the same text even if only one of them has spelled out a default, so the text can be used to compare
        ranks.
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
        """Returns the start-up message that names the hook, where the user set it, and when compression starts."""
        when = "it runs from step 0"
        if hook := self.built_in:
            when = f"compression starts at step {self.option(hook.start_option) if hook.start_option else 0}"
            when = (hook.describe_start and hook.describe_start(self.all_options)) or when
        return f"DDP communication hook: {self.describe()}, set by {self.source}; {when}."


def _review_shared_options(settings: Settings) -> Settings:
    """
    Returns `settings`, with a warning added to `notices` if the option `exclude` or `within_node` can have no effect.

    `exclude` names parameters to send uncompressed, and is removed if nothing is compressed. `within_node` says what
    the ranks of one machine send each other. If neither a built-in hook nor a setting such as `shard_optimizer` is on,
    `within_node` gets a warning but is kept, because a `ZeroRedundancyOptimizer` may still use the option. If one of
    those is on, and does not support the chosen value, the option is removed.
    """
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
