"""Hands DeepSpeed, which averages gradients itself, as much of a hook as its config can say."""

from collections.abc import Iterator

from ..config.settings import Settings


_KEY = "communication_data_type"


def configure(config: dict, settings: Settings) -> bool:
    """Sets the type that gradients travel in, unless `config` has one. Returns whether it now follows the hook."""
    if settings.hook in ("fp16", "bf16") and config.get(_KEY) is None:
        config[_KEY] = settings.hook
    return settings.hook in ("fp16", "bf16") and str(config[_KEY]).lower() == settings.hook


def announcement(settings: Settings) -> str:
    """The line that `prepare` prints if `configure` has succeeded."""
    return f"DDP communication hook: {settings.name}, set by {settings.source}; it is DeepSpeed's `{_KEY}`."


def caveats(config: dict, settings: Settings, follows_hook: bool) -> Iterator[str]:
    """A warning for each setting that DeepSpeed does not follow."""
    idle = f"The DDP communication hook {settings.name} has no effect under DeepSpeed"
    if follows_hook:
        if options := [name for name in settings.options if name != "weights"]:
            yield f"`comm_state_option` {', '.join(options)} has no effect under DeepSpeed."
    elif settings.hook in ("fp16", "bf16"):
        yield f"{idle}, whose config sets `{_KEY}` to {config[_KEY]}. Remove that to use the hook."
    elif settings.has_hook:
        yield f"{idle}. Use `fp16` or `bf16`, or its own ZeRO++: `zero_quantized_gradients` in its config."
    if settings.compresses_weights:
        yield "`weights=int8` has no effect under DeepSpeed. Use ZeRO++: `zero_quantized_weights` in its config."
