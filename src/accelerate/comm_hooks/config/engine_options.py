"""Options that several hooks share. Every hook takes `exclude` and `within_node`, and some take `random_seed`."""

from collections.abc import Collection, Iterable

from ...utils.value_parsers import choose, number, patterns
from .schema import Hook, Option, Question


# The values of `within_node` that round nothing.
UNROUNDED = ("auto", "exact", "flat")


def unrounded(within_node: str) -> str:
    """The nearest value that rounds nothing."""
    return within_node if within_node in UNROUNDED else "exact"


def within_node_choices(hooks: Iterable[Hook], hook: Hook | None = None) -> dict[str, str]:
    """
    The values of `within_node`, each with its description.

    Args:
        hooks: All built-in hooks. Some of them can also compress the traffic within a machine.
        hook: If given, only the values that this hook can follow are returned.
    """
    # Error feedback makes up for what the hook itself leaves out, and would not see an earlier rounding.
    may_round = hook is None or hook.scatters
    rounding = {each.name: each.as_intra_node for each in hooks if may_round and each.as_intra_node}
    return {
        "auto": "as `exact`, but on GPUs the 16-bit hooks use NCCL's own all-reduce",
        "exact": "average within each machine, and compress only between machines",
        **dict(reversed(rounding.items())),
        "flat": "treat all ranks alike, whatever their machine",
    }


def within_node_option(hooks: Collection[Hook]) -> Option:
    """Makes the option `within_node`, whose values depend on which built-in `hooks` there are."""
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
