"""Reads a config file as people type and save it."""

import json
from pathlib import Path
from typing import Any

import yaml

from ...comm_hooks.config.values import boolean, is_blank, named, number


_INTEGERS = {"num_processes", "num_machines", "machine_rank", "main_process_port"}
_BOOLEANS = {"use_cpu", "debug", "same_network", "enable_cpu_affinity", "tpu_use_cluster", "tpu_use_sudo"}
_UPPER_CASE = {"compute_environment", "distributed_type", "dynamo_backend"}
_LOWER_CASE = {"mixed_precision", "rdzv_backend"}


def _normalize(key: str, value: Any) -> Any:
    if isinstance(value, str):
        value = value.strip()
    if key in _UPPER_CASE | _LOWER_CASE and value is not None:
        # YAML reads a bare `no` or `off` as `False`.
        text = "no" if value is False or str(value).lower() == "off" else str(value)
        return text.upper().replace("-", "_") if key in _UPPER_CASE else text.lower()
    if key in _INTEGERS and isinstance(value, (str, float)):
        return None if is_blank(value) else named(key, number(-1, whole=True), value)
    if key in _BOOLEANS and isinstance(value, str):
        return not is_blank(value) and named(key, boolean, value)
    if key == "gpu_ids" and isinstance(value, (int, list)):
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)
    if key == "gpu_ids" and isinstance(value, str) and value.lower() == "all":
        return "all"
    if key == "dynamo_config" and isinstance(value, dict):
        return {name: _normalize(name, item) for name, item in value.items()}
    return value


def _repeated_keys(node: yaml.Node | None, section: str | None) -> list[str]:
    """The keys that repeat inside `section`, or anywhere if that is `None`."""
    if not isinstance(node, yaml.MappingNode):
        return []
    keys = [str(key.value) for key, _ in node.value]
    repeated = []
    for key, (_, value) in zip(keys, node.value):
        if section in (None, key):
            repeated += [key] if keys.count(key) > 1 else _repeated_keys(value, None)
    return repeated


def read_config_file(path: str | Path, as_json: bool) -> dict[str, Any]:
    """The file's settings, with the usual values in the types and letter case that the rest of accelerate expects."""
    data = Path(path).read_bytes()
    try:
        # Both readers find the encoding from the bytes, byte order mark included.
        config = json.loads(data) if as_json else yaml.safe_load(data)
        # YAML keeps the last of two equal keys without a word. Older files may rely on that in other sections.
        if not as_json and (repeated := _repeated_keys(yaml.compose(data, yaml.SafeLoader), "ddp_config")):
            raise ValueError(f"`{repeated[0]}` is given twice. Keep one")
        if not isinstance(config, dict):
            raise ValueError("it must hold `key: value` lines, as `accelerate config` writes them")
        return {key: _normalize(key, value) for key, value in config.items()}
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot read the config file at {path}: {error}.") from None
