"""
Asks the questions of `accelerate config` about gradient communication, such as which hook to use.

The answers fill the config file's `ddp_config` section. This module also reports keys of that section that are
misspelled or stand at the file's top level.
"""

import difflib
from collections.abc import Callable, Iterable
from typing import Any

from ...comm_hooks.config.parsing import FIELDS
from ...comm_hooks.config.schema import Field, Interview, Option
from ...comm_hooks.config.table import HOOKS, NO_HOOK, PARALLELISMS, WRAPPERS
from ...utils import DistributedType
from ...utils.value_parsers import boolean, choose
from .config_utils import _ask_options


def refuse_stray_ddp_keys(unknown_keys: Iterable[object]) -> None:
    """
    Raises `ValueError` if one of `unknown_keys`, from the top level of accelerate's config file, looks like a
    misspelled `ddp_config`, or like a key that belongs in that section, such as `ddp_comm_hook`.

    The error suggests the right key and its place. Accelerate's general error for an unknown key would advise an
    upgrade instead. Keys that resemble none of these are left for that general error.
    """
    keys = [f"ddp_{field}" for field in FIELDS]
    for key in (str(key) for key in unknown_keys if key != "ddp_config"):
        for nearest in difflib.get_close_matches(key.lower(), ["ddp_config", *keys], n=1, cutoff=0.8):
            place = "" if nearest == "ddp_config" else ", indented under `ddp_config:`"
            raise ValueError(
                f"The config file has the unknown key `{key}`. Did you mean `{nearest}`{place}? "
                f"That section takes: {', '.join(keys)}."
            )


def _ask(question: str, parse: Callable[[str], Any], default: Any) -> Any:
    """
    Asks `question` until `parse` accepts the answer, and returns the parsed value. An empty answer gives `default`.

    Unlike accelerate's `_ask_field`, this function says what was wrong with an answer.
    """
    while True:
        answer = input(question).strip()
        try:
            return parse(answer) if answer else default
        except ValueError as error:
            print(f"Please try again: {error}")


def _format_default(default: object) -> str:
    """Returns the text that shows a default in a prompt, such as "yes/NO" for `False`."""
    if isinstance(default, bool):
        return "YES/no" if default else "yes/NO"
    return "none" if default == () else str(default)


def _ask_hook(is_ddp: bool) -> dict[str, Any]:
    """
    Asks in `accelerate config` which communication hook to use, and for that hook's main options.

    For a hook that takes a `comm_wrapper`, it also asks whether to send 16 bits. Returns a dictionary with the key
    `comm_hook`, and with `comm_state_option` and `comm_wrapper` where these are set. Unless `is_ddp`, only the hooks
    that can reduce-scatter are offered, because FSDP2 needs that.
    """
    hooks = [hook for hook in HOOKS.values() if hook is not NO_HOOK and (is_ddp or hook.supports_reduce_scatter)]
    lines = [f"{hook.name}: {hook.help}" for hook in hooks]
    hook = _ask_options("Which communication hook do you want to use?", lines, lambda index: hooks[int(index)])
    answers: dict[str, Any] = {"comm_hook": hook.name}
    for option in (option for option in hook.options if option.in_wizard):
        value = _ask(
            f"{option.help} ({option.name}) [{_format_default(option.default)}]: ", option.parse, option.default
        )
        if value not in ((), [], ["none"]):
            answers.setdefault("comm_state_option", {})[option.name] = value
    if hook.takes_wrapper:
        question = f"Send the factors in 16 bits? Choose from {', '.join(WRAPPERS)} [no]: "
        if (wrapper := _ask(question, lambda answer: choose(answer, WRAPPERS, "wrapper"), "no")) != "no":
            answers["comm_wrapper"] = wrapper
    return answers


def _ask_setting(setting: Field | Option, interview: Interview, suffix: str = "") -> Any:
    """
    Asks the `accelerate config` question that `setting` declares, and returns the value that the user chose.

    `setting` declares a communication setting or an option of a hook. `interview` holds the answers so far, and
    `suffix` is added to the question's text. Returns `None` if the user keeps the default, or if no question applies.
    """
    question = setting.question
    while question is not None and not question.when(interview):
        question = question.otherwise
    if question is None:
        return None
    if question.menu is not None:
        menu = question.menu(interview)
        lines = [f"{value}: {description}" for value, description in menu.items()]
        value = _ask_options(question.text + suffix, lines, lambda index: list(menu)[int(index)])
    elif question.yes is None:
        value = _ask(f"{question.text}{suffix} [{setting.default}]: ", setting.parse, setting.default)
    else:
        value = question.yes if _ask(f"{question.text}{suffix} [yes/NO]: ", boolean, False) else setting.default
    return None if value == setting.default else value


def ask_ddp_config(
    distributed_type: DistributedType, num_machines: int = 1, fsdp_version: int | None = None
) -> dict[str, Any]:
    """
    Asks the user about gradient communication, and returns the `ddp_config` section for the config file.

    The section is empty, and so is not written, if hooks do not apply to this kind of training or the user declines
    everything.
    """
    is_ddp = distributed_type.value.startswith("MULTI_")
    parallelism = "DDP" if is_ddp else f"FSDP{fsdp_version}"
    if not (is_ddp or parallelism in PARALLELISMS):
        return {}
    kind = "DDP communication hook" if is_ddp else "communication hook"
    question = f"Do you want to compress gradients with a {kind}? [yes/NO]: "
    answers = _ask_hook(is_ddp) if _ask(question, boolean, False) else {}
    interview = Interview(parallelism, num_machines, HOOKS[answers.get("comm_hook", NO_HOOK.name)], answers)
    for field in FIELDS.values():
        if (value := _ask_setting(field, interview)) is not None:
            answers[field.name] = value
    for option in reversed(interview.hook.options):
        if (value := _ask_setting(option, interview, f" ({option.name})")) is not None:
            answers.setdefault("comm_state_option", {})[option.name] = value
    return {f"ddp_{name}": value for name, value in answers.items()}
