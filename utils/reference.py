"""
Rewrites the tables of settings, hooks and options in the manual's `reference.md` from their definitions in the code.

With `--check`, the script writes nothing, and fails if the page is out of date.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from accelerate.comm_hooks.config.environment import VARIABLES
from accelerate.comm_hooks.config.parsing import FIELDS
from accelerate.comm_hooks.config.table import HOOKS, OPTIONS


PAGE = Path(__file__).resolve().parents[1] / "docs/source/comm_hooks/reference.md"


def _settings() -> Iterator[Iterable[str]]:
    yield "Field of `DistributedDataParallelKwargs`", "Flag", "Variable", "Meaning"
    for name, field in FIELDS.items():
        # Two settings' help texts go on to list every hook or option. The other tables hold those, so cut them off.
        meaning = re.split(r"\. `|: \w+, \w+, ", field.help)[0]
        yield f"`{name}`", f"`--ddp_{name}`", f"`{VARIABLES[name]}`", meaning


def _hooks() -> Iterator[Iterable[str]]:
    yield "Hook", "Does", "Bucket on gloo, MiB"
    for name, hook in HOOKS.items():
        sizes = (*hook.gloo_first_buckets_mb, hook.gloo_bucket_cap_mb)
        yield f"`{name}`", hook.help[0].upper() + hook.help[1:], ", ".join(map(str, sizes))


def _options() -> Iterator[Iterable[str]]:
    yield "Option", "Default", "Hooks", "Meaning"
    for name, option in OPTIONS.items():
        takers = [f"`{hook.name}`" for hook in HOOKS.values() if option in hook.options]
        yield (
            f"`{name}`",
            f"`{option.default}`",
            "All" if len(takers) == len(HOOKS) else ", ".join(takers),
            option.help,
        )


def up_to_date(page: str) -> str:
    """Returns the text `page`, with the first table under each of the three headings generated anew."""
    for heading, (head, *rows) in {"Settings": _settings(), "Hooks": _hooks(), "Options": _options()}.items():
        table = "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---" for _ in head], *rows))
        found = re.compile(r"(?m)(^\|.*\n)+").search(page, page.index(f"## {heading}\n"))
        assert found, f"{PAGE} has no table under {heading}"
        page = page[: found.start()] + table + page[found.end() :]
    return page


if __name__ == "__main__":
    stored = PAGE.read_text(encoding="utf-8")
    if sys.argv[1:] != ["--check"]:
        PAGE.write_text(up_to_date(stored), encoding="utf-8")
    elif stored != up_to_date(stored):
        sys.exit(f"{PAGE.name} does not match the table of hooks. Run `make style`.")
