"""
Passes communication settings from `accelerate launch` to the ranks, in `ACCELERATE_DDP_*` environment variables.

Each field (a top-level setting, such as `comm_hook`) has a variable. One more variable, `ACCELERATE_DDP_SOURCES`,
records for each field where the launcher got the value (a flag, for example) and a checksum of the value. A rank can
thus name the true source in its messages, and can tell whether the script has changed a variable since the launch.
"""

import json
import zlib
from collections.abc import Mapping, MutableMapping

from .parsing import FIELDS, options_text, parse_beneath
from .settings import ENVIRONMENT, PRECEDENCE, Layers, merge


VARIABLES = {field: f"ACCELERATE_DDP_{field.upper()}" for field in FIELDS}
SOURCES_VARIABLE = "ACCELERATE_DDP_SOURCES"


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _recorded_sources(environment: Mapping[str, str]) -> dict[str, tuple[str, int]]:
    """
    Reads the variable `ACCELERATE_DDP_SOURCES`, and returns `{setting name: (source, checksum)}`.

    `accelerate launch` writes that variable. The source says where the launcher got the setting, such as "a launch
    flag". The checksum is that of the text which the launcher put in the setting's own variable. The result is empty
    if `ACCELERATE_DDP_SOURCES` is unset. Raises `ValueError` if it is malformed.
    """
    try:
        recorded = json.loads(environment.get(SOURCES_VARIABLE) or "{}")
        return {field: (source, checksum) for field, (source, checksum) in recorded.items() if source in PRECEDENCE}
    except (ValueError, TypeError, AttributeError):
        raise ValueError(f"{SOURCES_VARIABLE} is for `accelerate launch` alone to set. Unset it.") from None


def read_environment(environment: Mapping[str, str], above: Mapping[str, object] | None = None) -> Layers:
    """
    Parses the communication settings in the `ACCELERATE_DDP_*` variables, and returns `{source: {field: value}}`.

    A field is a setting such as `comm_hook`, and a source is the place where the user set it. A variable that still
    holds what `accelerate launch` wrote is filed under the place where the launcher got it, such as "the config file".
    Any other variable is filed under "the environment". Raises `ValueError` for an invalid value.

    Args:
        above: The parsed fields that launch flags set. An invalid variable is skipped if these fields override it.
    """
    texts = {field: environment.get(variable, "") for field, variable in VARIABLES.items()}
    values = parse_beneath(texts, VARIABLES.__getitem__, above or {})
    layers: Layers = {}
    for field, (source, checksum) in _recorded_sources(environment).items():
        if field in values and checksum == _checksum(texts[field]):
            layers.setdefault(source, {})[field] = values.pop(field)
        elif field == "comm_hook" and field in values and PRECEDENCE.index(source) > PRECEDENCE.index(ENVIRONMENT):
            # The script has changed the variable, and so replaced the config file's hook. With `None` as that layer's
            # hook, `merge` sees the hook as overridden, and drops the wrapper and options that were meant for it.
            layers.setdefault(source, {})[field] = None
    if values:
        layers.setdefault(ENVIRONMENT, {}).update(values)
    return layers


def clear_variables(environment: MutableMapping[str, str]) -> dict[str, str]:
    """
    Removes the variables that carry communication settings from `environment`, and returns them as `{name: value}`.

    These are the variable of each setting, such as `ACCELERATE_DDP_COMM_HOOK`, and `ACCELERATE_DDP_SOURCES`.
    """
    return {name: environment.pop(name) for name in (*VARIABLES.values(), SOURCES_VARIABLE) if name in environment}


def write_environment(layers: Layers, environment: MutableMapping[str, str]) -> None:
    """
    Merges the communication settings in `layers`, and writes them to `environment` as `ACCELERATE_DDP_*` variables.

    `layers` is `{source: {setting name: value}}`, where a source is a place such as a launch flag or the config file.
    Earlier variables of these settings are removed, and `ACCELERATE_DDP_SOURCES` records each value's source. A
    setting that no source gives gets no variable, so the ranks can tell it from one that is set to its default.
    """
    clear_variables(environment)
    sources = {}
    for field, (value, source) in merge(layers).items():
        text = options_text(value) if isinstance(value, dict) else str(value)
        if isinstance(value, bool):
            text = text.lower()
        environment[VARIABLES[field]] = text
        sources[field] = (source, _checksum(text))
    if sources:
        environment[SOURCES_VARIABLE] = json.dumps(sources)
