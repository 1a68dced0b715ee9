"""Translates the hooks `fp16` and `bf16` into DeepSpeed's config. DeepSpeed averages gradients without DDP's hooks."""

from ..config.settings import Settings
from ..runtime.notices import Notices


_KEY = "communication_data_type"


def pass_hook_on(config: dict, settings: Settings, notices: Notices) -> None:
    """
    Applies the hook `fp16` or `bf16` under DeepSpeed, by setting `communication_data_type` in DeepSpeed's `config`.

    A value that `config` has already is kept. Any other hook leaves `config` unchanged. `notices`, which shows
    messages on the main rank, is used to announce an applied hook, and to warn about each hook or option that has no
    effect.
    """
    is_cast = settings.hook in ("fp16", "bf16")
    idle = f"The DDP communication hook {settings.name} has no effect under DeepSpeed"
    if is_cast and config.get(_KEY) is None:
        config[_KEY] = settings.hook
    if is_cast and str(config[_KEY]).lower() == settings.hook:
        notices.say(f"DDP communication hook: {settings.name}, set by {settings.source}; it is DeepSpeed's `{_KEY}`.")
        if options := [name for name in settings.options if name not in settings.compressing_options]:
            notices.warn(f"`comm_state_option` {', '.join(options)} has no effect under DeepSpeed.")
    elif is_cast:
        notices.warn(f"{idle}, whose config sets `{_KEY}` to {config[_KEY]}. Remove that to use the hook.")
    elif settings.has_hook:
        notices.warn(f"{idle}. Use `fp16` or `bf16`, or its own ZeRO++: `zero_quantized_gradients` in its config.")
    for name, value in settings.compressing_options.items():
        notices.warn(
            f"`{name}={value}` has no effect under DeepSpeed. Use ZeRO++: `zero_quantized_weights` in its config."
        )
