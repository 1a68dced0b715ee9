"""`make test-series`: runs `pytest tests/comm_hooks` in the base's own tree, after each patch."""

import argparse
import os
import subprocess
import sys

from .. import BUILD, BuildError
from ..base import Base
from .writing import WORK_TREE, commit_series


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to pytest.", allow_abbrev=False)
    parser.add_argument("--patches", type=int, nargs="+", help="the numbers of those to check; by default all")
    arguments, for_pytest = parser.parse_known_args()
    repository, failed = commit_series(Base.pinned()), []
    commits = dict(enumerate(repository.commits(), start=1))
    if unknown := set(arguments.patches or ()) - set(commits):
        parser.error(f"there is no patch {min(unknown)}; choose from 1 to {len(commits)}")
    environment = {**os.environ, "PYTHONPATH": str(WORK_TREE / "src")}
    pytest = [sys.executable, "-m", "pytest", "--quiet", "--numprocesses=2", "--dist=loadfile", "tests/comm_hooks"]
    for number in arguments.patches or commits:
        repository.git("checkout", "--quiet", commits[number])
        print(f"\nPatch {number}: {repository.git('show', '--no-patch', '--format=%s')}", end="", flush=True)
        if subprocess.run([*pytest, *for_pytest], cwd=WORK_TREE, env=environment).returncode:
            failed.append(str(number))
    if failed:
        sys.exit(f"Tests failed after patches {', '.join(failed)}. The commits are in {BUILD.name}/{WORK_TREE.name}.")


if __name__ == "__main__":
    try:
        main()
    except BuildError as error:
        sys.exit(f"error: {error}")
