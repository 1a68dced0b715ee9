"""
Collects the declarations of all built-in communication hooks, their options, the top-level settings (fields) and the
keys of saved hook state. Most come from the optional packages in `features/`.

The parser of settings, the questions of `accelerate config` and `--help` all read these tables, so each setting is
declared once.
"""

from dataclasses import replace
from importlib import import_module

from .cast_hooks import BF16, FP16, NO
from .engine_options import EXCLUDE, within_node_option
from .schema import Feature, Hook


# The folders of `features/`, in the order of their patches. `make series` needs each on a line of its own.
FEATURE_NAMES = [
    "quantization",
    "auto",
    "power_sgd",
    "fsdp2",
    "sharded_optimizer",
    "local_steps",
    "watchdog",
    "report",
    "bench",
]
# The core must work with any of the features left out, so it imports them by name, and only here.
FEATURES: list[Feature] = [import_module(f"..features.{name}", __package__).FEATURE for name in FEATURE_NAMES]

_ROWS = [*(hook for feature in FEATURES for hook in feature.hooks), BF16, FP16, NO]
WITHIN_NODE = within_node_option(_ROWS)


def _with_shared_options(hook: Hook) -> Hook:
    """
    Returns a copy of the declaration `hook`, extended by the options that it shares with other hooks.

    Every hook gets `exclude` (parameters to send uncompressed) and `within_node` (what the ranks of one machine send
    each other). It also gets each option that a package in `features/` declares for it.
    """
    from_features = [option for feature in FEATURES for option, is_taken_by in feature.options if is_taken_by(hook)]
    return replace(hook, options=(*hook.options, EXCLUDE, WITHIN_NODE, *from_features))


HOOKS = {hook.name: _with_shared_options(hook) for hook in sorted(_ROWS, key=lambda hook: hook.menu_position)}
NO_HOOK = HOOKS[NO.name]
OPTIONS = {option.name: option for hook in HOOKS.values() for option in hook.options}
WRAPPERS = ("no", "fp16", "bf16")
FEATURE_FIELDS = {field.name: field for feature in FEATURES for field in feature.fields}
_STATES = [hook.state for hook in HOOKS.values()] + [feature.state for feature in FEATURES]
STATE_KEYS = {key.name: key for keys in _STATES for key in keys}
# The kinds of parallel training that a hook can act on.
PARALLELISMS = ("DDP", *(parallelism for feature in FEATURES for parallelism in feature.handles))
