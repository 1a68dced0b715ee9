"""The commands behind the Makefile's targets."""

import argparse
import sys

from . import ROOT, BuildError
from .assemble import EDITABLE_TREE, assemble
from .base import Base
from .gpu_bundle import write_gpu_check
from .series import check_series, write_series
from .worktree import WORK_TREE, open_patches, rebase, save_patches


def main() -> None:
    parser = argparse.ArgumentParser(prog="fork", allow_abbrev=False)
    parser.add_argument("command", choices=["tree", "open", "save", "rebase", "series", "test-series", "gpu-check"])
    parser.add_argument("--onto", default="", help="for rebase: the release")
    parser.add_argument("--patches", type=int, nargs="+", help="for test-series, which passes other flags to pytest")
    arguments, others = parser.parse_known_args()
    base = Base.pinned()
    match arguments.command:
        case "tree":
            assemble(base, EDITABLE_TREE, link=True)
        case "open":
            open_patches(base)
            print(f"The series is open in {WORK_TREE}. Edit its commits with git, then run `make patches-save`.")
        case "save":
            save_patches(base)
        case "rebase":
            rebase(base, arguments.onto)
            print(f"patches/ and base.toml now describe accelerate {arguments.onto}.")
        case "series":
            write_series(base, ROOT / "dist")
            print("Wrote dist/series/ and dist/cover-letter.txt.")
        case "test-series":
            check_series(base, arguments.patches, others)
        case "gpu-check":
            write_gpu_check(base, ROOT / "dist/gpu-check")
            print("Wrote dist/gpu-check/. Copy it to a machine with a GPU, and start its `run`.")


if __name__ == "__main__":
    try:
        main()
    except BuildError as error:
        sys.exit(f"error: {error}")
