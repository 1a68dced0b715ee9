"""What a rank of `comm-bench` and the script that it has started tell each other, through files in one folder."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from ..rows import Row


@dataclass
class _Message:
    def write(self, folder: Path) -> None:
        (folder / "draft").write_text(json.dumps(asdict(self)))
        (folder / "draft").replace(folder / type(self).__name__)

    @classmethod
    def read(cls, folder: Path) -> Self:
        return cls(**json.loads((folder / cls.__name__).read_text()))


@dataclass
class Plan(_Message):
    """
    Args:
        name: The row's.
        hook: What the environment sets, and so what the script must turn out to run.
        steps: The most to time.
        last_step: Where the plain run stopped, since the script may end soon after. `None` in that run itself.
    """

    name: str
    hook: str
    options: dict
    steps: int
    last_step: int | None


@dataclass
class Status(_Message):
    """
    Args:
        step: The optimizer steps so far.
        row: The result, once there is one.
        refusal: Why the script cannot be timed.
        setup: Of the plain run: `link`, `nodes`, `machines`, `device` and `is_fsdp2`.
    """

    step: int = 0
    row: Row | None = None
    refusal: str | None = None
    has_crashed: bool = False
    setup: dict = field(default_factory=dict)
