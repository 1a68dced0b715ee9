"""How settings travel from the launcher to the ranks: in variables, each with a note of where it came from."""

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
    try:
        recorded = json.loads(environment.get(SOURCES_VARIABLE) or "{}")
        return {field: (source, checksum) for field, (source, checksum) in recorded.items() if source in PRECEDENCE}
    except (ValueError, TypeError, AttributeError):
        raise ValueError(f"{SOURCES_VARIABLE} is for `accelerate launch` alone to set. Unset it.") from None


def read_environment(environment: Mapping[str, str], above: Mapping[str, object] | None = None) -> Layers:
    """The settings in `environment`, each under the source that the launcher had it from. Flags set `above`."""
    texts = {field: environment.get(variable, "") for field, variable in VARIABLES.items()}
    values = parse_beneath(texts, VARIABLES.__getitem__, above or {})
    layers: Layers = {}
    for field, (source, checksum) in _recorded_sources(environment).items():
        if field in values and checksum == _checksum(texts[field]):
            layers.setdefault(source, {})[field] = values.pop(field)
        elif field == "comm_hook" and field in values and PRECEDENCE.index(source) > PRECEDENCE.index(ENVIRONMENT):
            # The script replaced the file's hook, so the file's options go with it.
            layers.setdefault(source, {})[field] = None
    if values:
        layers.setdefault(ENVIRONMENT, {}).update(values)
    return layers


def clear_variables(environment: MutableMapping[str, str]) -> dict[str, str]:
    """Removes our variables and returns them."""
    return {name: environment.pop(name) for name in (*VARIABLES.values(), SOURCES_VARIABLE) if name in environment}


def write_environment(layers: Layers, environment: MutableMapping[str, str]) -> None:
    """Leaves in `environment` the winning settings, and none that was overridden or never set."""
    clear_variables(environment)
    sources = {}
    for field, (value, source) in merge(layers).items():
        text = options_text(value) if isinstance(value, dict) else str(value)
        environment[VARIABLES[field]] = text = text.lower() if isinstance(value, bool) else text
        sources[field] = (source, _checksum(text))
    if sources:
        environment[SOURCES_VARIABLE] = json.dumps(sources)
