"""Chooses the runs that compare hooks on a script, and turns them into rows."""

from collections.abc import Callable, Iterator, Sequence

from ....config.table import HOOKS, NO_HOOK
from ...fsdp2 import WEIGHTS
from ...report.recorder import WARM_UP_STEPS
from ..rows import FLOOR_NAME, WITH_WEIGHTS, Row, failed_row, options_for
from . import floor
from .messages import Plan, Status
from .runner import ScriptError, ScriptRunner


DEFAULT_STEPS = 6
# `auto` would only choose among the other rows, and needs some 30 steps to do so.
DEFAULT_HOOKS = [name for name in HOOKS if name not in (NO_HOOK.name, "auto")]
_WITH_WEIGHTS = ("int8", "int4")


def announcement(command: str, hooks: Sequence[str], steps: int) -> str:
    """What is about to be done."""
    longer = ", or some 30 more under `auto`" * ("auto" in hooks)
    return (
        f"About to start `{command}` once for each of: no hook, nothing sent, {', '.join(hooks)}.\n"
        f"Each run is killed after about {WARM_UP_STEPS + steps} optimizer steps{longer}. Whatever the script does "
        "before that, such as writing logs or checkpoints, it does each time, so give it a scratch folder."
    )


def _plans(hooks: Sequence[str], within_node: str, steps: int, plain: Status) -> Iterator[Plan]:
    is_fsdp2 = plain.setup["is_fsdp2"]
    silent = NO_HOOK.name if is_fsdp2 else f"{floor.__name__}:{floor.zeros_hook.__name__}"
    yield Plan(FLOOR_NAME, silent, {}, steps, plain.step)
    for hook in hooks:
        options = options_for(hook, within_node)
        yield Plan(hook, hook, options, steps, plain.step)
        if is_fsdp2 and hook in _WITH_WEIGHTS:
            yield Plan(hook + WITH_WEIGHTS, hook, {**options, WEIGHTS.name: "int8"}, steps, plain.step)


def compare_hooks(
    runner: ScriptRunner,
    hooks: Sequence[str],
    within_node: str,
    steps: int,
    show: Callable[[str, int, int, int], None],
) -> tuple[list[Row], dict]:
    """
    Returns the rows, and the plain run's `Status.setup`. A hook that fails gets a row that says so.

    Args:
        show: Takes the row's name, the script's step, the runs done, and the runs in all.
    """
    first = Plan(NO_HOOK.name, NO_HOOK.name, {}, steps, None)
    plain = runner.run(first, lambda step: show(first.name, step, 0, len(hooks) + 2))
    assert plain.row is not None
    if plain.row["error"]:
        raise ScriptError(f"The script cannot be timed: {plain.row['error']}, as it keeps compiling.")
    rows, plans = [], list(_plans(hooks, within_node, steps, plain))
    for done, plan in enumerate(plans, start=1):
        try:
            if plain.setup["is_fsdp2"] and not (plan.hook in HOOKS and HOOKS[plan.hook].scatters):
                raise ScriptError("it does not work under FSDP2")
            row = runner.run(plan, lambda step: show(plan.name, step, done, len(plans) + 1)).row  # noqa: B023
        except ScriptError as error:
            row = failed_row(plan.name, plan.options, str(error).splitlines()[-1])
        assert row is not None
        rows.append(row)
    show("done", 0, len(plans) + 1, len(plans) + 1)
    return [rows[0], plain.row, *rows[1:]], plain.setup
