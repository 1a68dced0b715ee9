"""The config file's `ddp_config` section, and the questions that `accelerate config` asks to fill it."""

import difflib
from collections.abc import Callable, Iterable
from typing import Any

from ...comm_hooks.config.parsing import FIELDS
from ...comm_hooks.config.table import HOOKS, NO_HOOK, WEIGHTS, WITHIN_NODE, WITHIN_NODE_CHOICES, WRAPPERS, Hook
from ...comm_hooks.config.values import boolean, choose
from ...utils import DistributedType
from .config_utils import _ask_options


def refuse_stray_ddp_keys(unknown_keys: Iterable[object]) -> None:
    """The general error for an unknown key would advise an upgrade."""
    keys = [f"ddp_{field}" for field in FIELDS]
    for key in (str(key) for key in unknown_keys if key != "ddp_config"):
        for nearest in difflib.get_close_matches(key.lower(), ["ddp_config", *keys], n=1, cutoff=0.8):
            place = "" if nearest == "ddp_config" else ", indented under `ddp_config:`"
            raise ValueError(
                f"The config file has the unknown key `{key}`. Did you mean `{nearest}`{place}? "
                f"That section takes: {', '.join(keys)}."
            )


def _ask(question: str, parse: Callable[[str], Any], default: Any) -> Any:
    """Unlike `_ask_field`, it says what was wrong with an answer."""
    while True:
        answer = input(question).strip()
        try:
            return parse(answer) if answer else default
        except ValueError as error:
            print(f"Please try again: {error}")


def _shown(default: object) -> str:
    if isinstance(default, bool):
        return "YES/no" if default else "yes/NO"
    return "none" if default == () else str(default)


def _ask_hook(is_fsdp2: bool) -> dict[str, Any]:
    hooks = [hook for hook in HOOKS.values() if hook is not NO_HOOK and (hook.works_under_fsdp2 or not is_fsdp2)]
    lines = [f"{hook.name}: {hook.help}" for hook in hooks]
    hook = _ask_options("Which communication hook do you want to use?", lines, lambda index: hooks[int(index)])
    section: dict[str, Any] = {"ddp_comm_hook": hook.name}
    options = {}
    for option in hook.options:
        if option.in_wizard:
            value = _ask(f"{option.help} ({option.name}) [{_shown(option.default)}]: ", option.parse, option.default)
            if value not in ((), [], ["none"]):
                options[option.name] = value
    if is_fsdp2 and _ask("Do you want to gather the weights in 8 bits as well? (weights) [yes/NO]: ", boolean, False):
        options[WEIGHTS.name] = "int8"
    if options:
        section["ddp_comm_state_option"] = options
    if hook.takes_wrapper:
        question = f"Send the factors in 16 bits? Choose from {', '.join(WRAPPERS)} [no]: "
        if (wrapper := _ask(question, lambda answer: choose(answer, WRAPPERS, "wrapper"), "no")) != "no":
            section["ddp_comm_wrapper"] = wrapper
    return section


def _ask_within_node(hook: Hook) -> str:
    choices = hook.within_node_choices
    lines = [f"{choice}: {WITHIN_NODE_CHOICES[choice]}" for choice in choices]
    question = f"What should the ranks of one machine send each other? ({WITHIN_NODE.name})"
    return _ask_options(question, lines, lambda index: choices[int(index)])


def ask_ddp_config(
    distributed_type: DistributedType, num_machines: int = 1, fsdp_version: int | None = None
) -> dict[str, Any]:
    """The `ddp_config` section. It is empty, and so not written, if hooks do not apply or the user declines."""
    is_ddp = distributed_type.value.startswith("MULTI_")
    if not (is_ddp or fsdp_version == 2):
        return {}
    section = {}
    if _ask(
        f"Do you want to compress gradients with a {'DDP ' * is_ddp}communication hook? [yes/NO]: ", boolean, False
    ):
        section = _ask_hook(not is_ddp)
    if is_ddp and _ask(
        "Do you want to shard the optimizer's state across processes (ZeRO)? [yes/NO]: ", boolean, False
    ):
        section["ddp_shard_optimizer"] = True
    if section and num_machines > 1:
        hook = HOOKS[section.get("ddp_comm_hook", NO_HOOK.name)]
        section.setdefault("ddp_comm_state_option", {})[WITHIN_NODE.name] = _ask_within_node(hook)
    return section
