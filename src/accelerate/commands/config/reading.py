"""
Reads accelerate's YAML or JSON config file, and tolerates hand edits such as quoted numbers or another letter case.
"""

import json
import warnings
from collections import Counter
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from ...utils.value_parsers import boolean, is_blank, named, number


_INTEGERS = {"num_processes", "num_machines", "machine_rank", "main_process_port"}
_BOOLEANS = {"use_cpu", "debug", "same_network", "enable_cpu_affinity", "tpu_use_cluster", "tpu_use_sudo"}
_UPPER_CASE = {"compute_environment", "distributed_type", "dynamo_backend"}
_LOWER_CASE = {"mixed_precision", "rdzv_backend"}
_MAX_ALIASED_CHARACTERS = 100_000
# Keys that `accelerate config` wrote in earlier releases, each with the reason why this release ignores it. Some stood
# at the top level of the file, and some inside a section.
_DROPPED_KEYS = {
    "ipex_config": "accelerate no longer uses Intel Extension for PyTorch",
    "tp_config": "tensor parallelism is now set in `parallelism_config`",
    "fsdp_backward_prefetch_policy": "it is now called `fsdp_backward_prefetch`",
    "mpirun_ccl": "accelerate no longer uses the oneCCL bindings",
}
_RENAMED_TYPES = {"TPU": "XLA", "MPS": "NO", "TP": "MULTI_GPU"}


def read_value(key: str, value: Any) -> Any:
    """
    Returns `value`, converted to an integer or a boolean if `key` takes one in accelerate's config file.

    For example, `num_processes: "2"` gives 2. Blank text gives `None` for an integer and `False` for a boolean. Only
    strings, and floats for an integer, are converted, and any other value is returned unchanged. Raises `ValueError`
    if the conversion fails.
    """
    if key in _INTEGERS and isinstance(value, (str, float)):
        return None if is_blank(value) else named(key, number(-1, whole=True), value)
    if key in _BOOLEANS and isinstance(value, str):
        return not is_blank(value) and named(key, boolean, value)
    return value


def _normalize(key: str, value: Any) -> Any:
    """
    Returns the value of the config key `key` in the type and letter case that the rest of accelerate expects.

    For example, `distributed_type: multi-gpu` gives "MULTI_GPU", and `gpu_ids: [0, 1]` gives "0,1". Text that should
    be a number or a boolean and is not stays text, because a launch flag may still replace it.
    """
    if isinstance(value, str):
        value = value.strip()
    if key in _UPPER_CASE | _LOWER_CASE and value is not None:
        # YAML reads a bare `no` or `off` as `False`.
        text = "no" if value is False or str(value).lower() == "off" else str(value)
        return text.upper().replace("-", "_") if key in _UPPER_CASE else text.lower()
    # A value that cannot be converted may be a placeholder that a flag replaces. `placeholders.py` checks it later.
    with suppress(ValueError):
        value = read_value(key, value)
    if key == "gpu_ids" and isinstance(value, (int, list)):
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)
    if key == "gpu_ids" and isinstance(value, str) and value.lower() == "all":
        return "all"
    if key == "dynamo_config" and isinstance(value, dict):
        return {name: _normalize(name, item) for name, item in value.items()}
    return value


def _repeated_keys(node: yaml.Node | None, section: str | None) -> list[str]:
    """
    Returns the keys that occur more than once within one mapping, in the YAML `node` or the mappings nested in it.

    If `section` is given, only the top-level key of that name and the mappings below it are examined. A key is listed
    once for each occurrence. The result is empty if `node` is not a mapping.
    """
    if not isinstance(node, yaml.MappingNode):
        return []
    keys = [str(key.value) for key, _ in node.value]
    repeated, counts = [], Counter(keys)
    for key, (_, value) in zip(keys, node.value):
        if section in (None, key):
            repeated += [key] if counts[key] > 1 else _repeated_keys(value, None)
    return repeated


def _expanded_size(node: yaml.Node, sizes: dict[int, int | None]) -> int:
    """
    Estimates how many characters the YAML `node` would take if all its aliases were written out.

    Nested aliases let a small file expand exponentially. `sizes` caches the result by the node's `id`, so that each
    node is visited once. It holds `None` for a node that is still being measured, which reveals an alias that contains
    itself. Such an alias raises `ValueError`.
    """
    if id(node) not in sizes:
        sizes[id(node)] = None
        if isinstance(node, yaml.ScalarNode):
            sizes[id(node)] = len(node.value) + 1
        else:
            children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            sizes[id(node)] = 1 + sum(_expanded_size(child, sizes) for child in children)
    if (size := sizes[id(node)]) is None:
        raise ValueError(f"the alias of line {node.start_mark.line + 1} holds itself. Write the value out")
    return size


def _read_yaml(data: bytes) -> Any:
    """
    Parses the YAML of accelerate's config file, and returns the contents as Python objects.

    Raises `ValueError` if the section `ddp_config` or a key inside it is given twice, or if YAML aliases would expand
    the text to more than twice its size plus 100,000 characters.
    """
    root = yaml.compose(data, yaml.SafeLoader)
    if root is not None and _expanded_size(root, {}) > 2 * len(data) + _MAX_ALIASED_CHARACTERS:
        raise ValueError(f"its aliases expand to over {_MAX_ALIASED_CHARACTERS:,} characters. Write the values out")
    # PyYAML silently keeps the last of two equal keys. Older files may rely on that in other sections.
    if repeated := _repeated_keys(root, "ddp_config"):
        raise ValueError(f"`{repeated[0]}` is given twice. Keep one")
    return yaml.safe_load(data)


def _without_dropped_settings(config: dict[str, Any], path: str | Path) -> dict[str, Any]:
    """
    Returns a copy of `config`, the contents of a config file, brought up to date from an earlier accelerate release.

    Keys that accelerate no longer reads, such as `ipex_config`, are removed. An outdated `distributed_type` is
    renamed, for example from "TPU" to "XLA".

    Warns about each change. `path` is used only in the warnings.
    """
    config = {key: dict(value) if isinstance(value, dict) else value for key, value in config.items()}
    changes = []
    for section in [config, *(value for value in config.values() if isinstance(value, dict))]:
        for key in [key for key in section if key in _DROPPED_KEYS]:
            del section[key]
            changes.append(f"`{key}` is ignored, because {_DROPPED_KEYS[key]}")
    if (kind := config.get("distributed_type")) in _RENAMED_TYPES:
        config["distributed_type"] = _RENAMED_TYPES[kind]
        changes.append(f"`distributed_type: {kind}` is read as `{_RENAMED_TYPES[kind]}`")
    for change in changes:
        # The file is read twice, and Python shows a warning from the same line only once.
        warnings.warn(
            f"The config file at {path} is from an earlier accelerate: {change}. To bring the file up to date, run "
            "`accelerate config update`, with `--config_file` unless it is the default one.",
            stacklevel=1,
        )
    return config


def read_config_file(path: str | Path, as_json: bool) -> dict[str, Any]:
    """
    Reads accelerate's config file at `path`, and returns its settings. The file is JSON if `as_json`, and else YAML.

    Common values are converted to the types and letter case that the rest of accelerate expects. Settings that only
    earlier releases know are dropped or renamed, with a warning. If the contents cannot be parsed, the `ValueError`
    names the file.
    """
    data = Path(path).read_bytes()
    cannot_read = f"Cannot read the config file at {path}"
    try:
        # Both readers find the encoding from the bytes, byte order mark included.
        config = json.loads(data) if as_json else _read_yaml(data)
        if not isinstance(config, dict):
            raise ValueError("it must hold `key: value` lines, as `accelerate config` writes them")
        config = {key: _normalize(key, value) for key, value in config.items()}
        # A number that is left blank gets its default, as if its line were missing.
        config = {key: value for key, value in config.items() if value is not None or key not in _INTEGERS}
        return _without_dropped_settings(config, path)
    except RecursionError:
        raise ValueError(f"{cannot_read}: its values or aliases are nested too deeply.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{cannot_read}: {error}.") from None
