"""
Declares the options (keys of `comm_state_option`) that several communication hooks share.

Every built-in hook takes `exclude`, which names parameters to send uncompressed, and `within_node`, which says what
the ranks of one machine send each other. Some hooks take `random_seed`.
"""

from collections.abc import Collection, Iterable

from ...utils.value_parsers import choose, number, patterns
from .schema import Hook, Option, Question


# The values of `within_node` that add no compression step of their own between the ranks of one machine.
UNROUNDED = ("auto", "exact", "flat")


def unrounded(within_node: str) -> str:
    """
    Returns `within_node` if it is "auto", "exact" or "flat", and otherwise returns "exact".

    The option `within_node` says what the ranks of one machine send each other. Its other values, such as "bf16", add
    a lossy compression step within the machine. Callers that must avoid that step use this function.
    """
    return within_node if within_node in UNROUNDED else "exact"


def within_node_choices(hooks: Iterable[Hook], hook: Hook | None = None) -> dict[str, str]:
    """
    Returns the values that the option `within_node` can take, as `{value: description}`.

    `within_node` says what the ranks of one machine send each other when training spans several machines.

    Args:
        hooks: All built-in hooks. The name of a hook that can also compress within a machine is a valid value.
        hook: The hook that is in use. If given, only the values that work together with this hook are returned.
    """
    # The hooks without a reduce-scatter use error feedback. That corrects the hook's own compression error in later
    # steps, but would not see the error of an earlier rounding within the machine.
    may_round = hook is None or hook.supports_reduce_scatter
    rounding = {each.name: each.as_intra_node for each in hooks if may_round and each.as_intra_node}
    return {
        "auto": "as `exact`, but on GPUs the 16-bit hooks use NCCL's own all-reduce",
        "exact": "average within each machine, and compress only between machines",
        **dict(reversed(rounding.items())),
        "flat": "treat all ranks alike, whatever their machine",
    }


def within_node_option(hooks: Collection[Hook]) -> Option:
    """
    Returns the declaration of the option `within_node`, which says what the ranks of one machine send each other.

    `hooks` are all built-in hooks. The name of each hook that can compress within a machine becomes a valid value of
    the option, beside "auto", "exact" and "flat".
    """
    return Option(
        "within_node",
        lambda value: choose(value, within_node_choices(hooks), "value"),
        "auto",
        "What the ranks of one machine send each other",
        question=Question(
            "What should the ranks of one machine send each other?",
            when=lambda interview: bool(interview.answers) and interview.num_machines > 1,
            menu=lambda interview: within_node_choices(hooks, interview.hook),
        ),
        outlasts_hook=True,
    )


EXCLUDE = Option("exclude", patterns, (), "Patterns of parameter names to send exact", in_wizard=True)
RANDOM_SEED = Option(
    "random_seed",
    number(0, 2**32 - 1, whole=True),
    0,
    "Seed of the hook's own random numbers. No global generator is touched",
)
