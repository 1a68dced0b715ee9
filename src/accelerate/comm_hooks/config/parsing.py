"""Parses and validates communication settings, whether from Python, launch flags, environment variables or YAML."""

import enum
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ...utils.value_parsers import choose, fold, is_blank, is_off, named, number, show
from .schema import Field
from .table import FEATURE_FIELDS, HOOKS, OPTIONS, WRAPPERS


MAX_OPTION_BYTES = 64 * 1024
IMPORT_PATH = re.compile(r"(?!\d)\w+(\.\w+)*:\w+(\.\w+)*")


def _normalize_name(value: Any) -> Any:
    """
    Returns the plain name of a hook or wrapper that the user may have given in another form.

    An enum member gives its value. A string loses surrounding spaces and the prefix "DDPCommunicationHookType.".
    `False`, "off", "none" and "false" give "no". Anything else, such as a callable, is returned unchanged.
    """
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, str):
        value = value.strip().removeprefix("DDPCommunicationHookType.")
    return "no" if is_off(value) else value


def parse_hook(value: Any) -> str | Callable:
    """
    Parses a value of `comm_hook`, and returns a built-in hook's name, or the user's import path or callable.

    An import path has the form `package.module:function`, and is not imported here. Raises `ValueError` for an unknown
    name.
    """
    value = _normalize_name(value)
    if callable(value) or (isinstance(value, str) and IMPORT_PATH.fullmatch(value)):
        return value
    return choose(value, HOOKS, "DDP communication hook", ", or your own as package.module:function")


def parse_wrapper(value: Any) -> str | Callable:
    """
    Parses a value of `comm_wrapper`, and returns "no", "fp16", "bf16" or the user's callable.

    A wrapper changes how another communication hook sends its data, for example in 16 bits. Raises `ValueError` for an
    unknown name.
    """
    value = _normalize_name(value)
    return value if callable(value) else choose(value, WRAPPERS, "DDP communication wrapper")


def _check_size(text: str) -> None:
    if (size := len(text.encode(errors="replace"))) > MAX_OPTION_BYTES:
        raise ValueError(f"The hook's options take {size} bytes, and the limit is 64 KiB. Shorten them.")


def _split_options(text: str) -> Iterable[tuple[Any, Any]]:
    """
    Splits a JSON object, or text such as `a=1,b=2`, into `(name, value)` pairs. Repeated names are kept.

    In the second form, the values stay strings, and `exclude=bias,norm` is one pair. Raises `ValueError` if `text` is
    malformed or longer than 64 KiB.
    """
    _check_size(text)
    text = text.strip()
    if text.startswith("{"):
        try:
            return json.loads(text, object_pairs_hook=list)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"The hook's options {show(text)} are not valid JSON: {error}.") from None
    pairs: list[tuple[str, str]] = []
    for item in filter(str.strip, text.split(",")):
        name, equals, value = item.partition("=")
        if equals:
            pairs.append((name, value))
        elif pairs and fold(pairs[-1][0]) == "exclude":
            # The patterns of `exclude` are separated by commas too, as in `exclude=bias,norm`.
            pairs[-1] = ("exclude", f"{pairs[-1][1]},{item}")
        else:
            raise ValueError(f"Cannot read the hook option {show(item)}. Write `name=value,name=value` or JSON.")
    return pairs


def parse_options(value: Any) -> dict[str, Any]:
    """
    Parses `comm_state_option`, the options of a communication hook, and returns `{option name: parsed value}`.

    `value` is a mapping, a JSON object or text such as `a=1,b=2`. `False` or "off" gives no options, and an option set
    to `None` is left out. Raises `ValueError` for an unknown, repeated or invalid option. The options of every
    built-in hook are accepted here. `Settings` later drops the options that the chosen hook does not take.
    """
    if is_off(value):
        return {}
    if not isinstance(value, (str, Mapping)):
        raise ValueError(f"The hook's options must be a mapping, `name=value,name=value` or JSON, not {show(value)}.")
    options = {}
    for key, given in _split_options(value) if isinstance(value, str) else value.items():
        name = choose(key, OPTIONS, "hook option")
        if name in options:
            raise ValueError(f"The hook option `{name}` is given twice. Keep one.")
        if given is not None:
            options[name] = named(name, OPTIONS[name].parse, given)
    _check_size(options_text({name: given for name, given in options.items() if name != "process_group"}))
    return options


def options_text(options: Mapping[str, Any]) -> str:
    """Returns a hook's options as compact JSON, the form in which `ACCELERATE_DDP_COMM_STATE_OPTION` holds them."""
    return json.dumps(options, separators=(",", ":"), ensure_ascii=False)


def _with_name_in_errors(field: Field) -> Field:
    """Returns a copy of `field`, the declaration of a setting, whose `parse` names the setting in its errors."""
    return replace(field, parse=partial(named, field.name, field.parse))


_HOOK_LIST = "; ".join(f"`{hook.name}`: {hook.help}" for hook in HOOKS.values())
_OPTION_LIST = ", ".join(name for name in OPTIONS if name != "process_group")
# The settings that have a flag, a config key and a variable. `comm_state` exists in Python alone.
FIELDS = {
    field.name: field
    for field in (
        Field(
            "comm_hook",
            parse_hook,
            "no",
            f"The communication hook. {_HOOK_LIST}. Or your own, as package.module:function",
        ),
        Field(
            "comm_wrapper",
            parse_wrapper,
            "no",
            f"Sends what PowerSGD or your own hook sends in 16 bits. One of {', '.join(WRAPPERS)}",
        ),
        Field("comm_state_option", parse_options, {}, f"The hook's options, as `a=1,b=2` or JSON: {_OPTION_LIST}"),
        # DDP also accepts 0, which gives each parameter its own bucket. Only `parse_python_fields` allows that value.
        _with_name_in_errors(
            Field("bucket_cap_mb", number(1e-6, 2**40), 25, "The size of DDP's gradient buckets, in MiB")
        ),
        *map(_with_name_in_errors, FEATURE_FIELDS.values()),
    )
}


def parse_fields(values: Mapping[str, Any], where: Callable[[str], str], from_python: bool = False) -> dict[str, Any]:
    """
    Parses raw values of communication settings (fields, such as `comm_hook`), and returns `{field: parsed value}`.

    A value that is `None` or a blank string is left out. An invalid value raises `ValueError`.

    Args:
        values: The raw values, by field name.
        where: Takes a field's name, and says where the user set it, such as `--ddp_comm_hook`. Errors quote that text.
        from_python: Whether the values were set in Python. Only then may `bucket_cap_mb` be 0.
    """
    parsed = {}
    for field, value in values.items():
        if is_blank(value):
            continue
        try:
            keep = from_python and field == "bucket_cap_mb" and value == 0
            parsed[field] = value if keep else FIELDS[field].parse(value)
        except ValueError as error:
            raise ValueError(f"{str(error).rstrip('.')}. (From {where(field)}.)") from None
    return parsed


def parse_python_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    """
    Parses communication settings that the script has set in Python, and returns `{setting name: parsed value}`.

    A value that is `None` or a blank string is left out. An invalid value raises `ValueError`.
    """
    return parse_fields(values, lambda field: f"`{field}` in Python", from_python=True)


def parse_beneath(values: Mapping[str, Any], where: Callable[[str], str], above: Mapping[str, Any]) -> dict[str, Any]:
    """
    Parses the communication settings from one place, such as the config file, and returns `{name: parsed value}`.

    Blank values are left out. An invalid value raises `ValueError`, but is skipped if `above` overrides it. A config
    file may thus hold a placeholder for a setting that a flag gives. If `above` replaces the hook in `values` with
    another hook, `comm_wrapper` and `comm_state_option` count as overridden too.

    Args:
        values: The raw values, by setting name.
        where: Takes a setting's name, and returns text for error messages that says where the user set it.
        above: The parsed settings from the places of higher precedence, such as launch flags.
    """
    parsed: dict[str, Any] = {}
    replaced = set(above)
    for field in (field for field in FIELDS if field in values):
        try:
            parsed.update(parse_fields({field: values[field]}, where))
        except ValueError:
            if field not in replaced:
                raise
        # If this source's hook is overridden, its wrapper and options are not used, so they may be invalid too.
        if field == "comm_hook" and not is_blank(values[field]) and above.get(field) not in (None, parsed.get(field)):
            replaced |= {"comm_wrapper", "comm_state_option"}
    return parsed


def parse_config_section(section: Any, above: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """
    Parses the `ddp_config` section of accelerate's config file, and returns `{setting name: parsed value}`.

    The names lose their prefix, so the key `ddp_comm_hook` gives `comm_hook`. A missing section gives `{}`. An unknown
    key or an invalid value raises `ValueError`. `above` holds the settings that flags or environment variables give,
    and an invalid value in the file is skipped if `above` overrides it.
    """
    if is_blank(section) or is_off(section):
        return {}
    if not isinstance(section, Mapping):
        raise ValueError(f"`ddp_config` must hold indented keys such as `ddp_comm_hook: int8`, not {show(section)}.")
    keys = [f"ddp_{field}" for field in FIELDS]
    values = {choose(key, keys, "`ddp_config` key").removeprefix("ddp_"): value for key, value in section.items()}
    if len(values) < len(section):
        raise ValueError(f"`ddp_config` spells one key in two ways, among {list(section)}. Keep one.")
    return parse_beneath(values, lambda field: f"`ddp_{field}` in the config file", above or {})
