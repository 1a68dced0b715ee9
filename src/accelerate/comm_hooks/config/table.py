"""The one table of hooks, options and fields, gathered from the features. Parsing, prompts and `--help` read it."""

from dataclasses import replace

from .. import FEATURES as FEATURE_NAMES
from .schema import Feature, Hook, load
from .torch_hooks import NO, TORCH_HOOKS


FEATURES: list[Feature] = [load(f"features.{name}:FEATURE") for name in FEATURE_NAMES]


def _with_added_options(hook: Hook) -> Hook:
    added = (option for feature in FEATURES for option, is_taken_by in feature.options if is_taken_by(hook))
    return replace(hook, options=tuple({option.name: option for option in (*hook.options, *added)}.values()))


# The newest feature's hooks come first in menus, and torch's last.
_ORDER = [hook.name for feature in reversed(FEATURES) for hook in feature.hooks]
_ORDER = [name for name in _ORDER if all(name != hook.name for hook in TORCH_HOOKS)] + [h.name for h in TORCH_HOOKS]
_ROWS = {hook.name: hook for hook in (*TORCH_HOOKS, *(hook for feature in FEATURES for hook in feature.hooks))}

HOOKS = {name: _with_added_options(_ROWS[name]) for name in _ORDER}
NO_HOOK = HOOKS[NO.name]
OPTIONS = {option.name: option for hook in HOOKS.values() for option in hook.options}
WRAPPERS = ("no", "fp16", "bf16")
FEATURE_FIELDS = {field.name: field for feature in FEATURES for field in feature.fields}
_STATES = [hook.state for hook in HOOKS.values()] + [feature.state for feature in FEATURES]
STATE_KEYS = {key.name: key for keys in _STATES for key in keys}
HANDLES = {parallelism: path for feature in FEATURES for parallelism, path in feature.handles.items()}
