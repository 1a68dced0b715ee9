"""
Runs the tests of the base's source archive against the fork. Whatever does not pass is run again on stock: a test
that does not pass there either needs a GPU, a service or a file that is not here, and any other is our fault.
"""

import argparse
import os
import subprocess
import sys
import xml.etree.ElementTree as ElementTree
from collections import Counter
from pathlib import Path

from . import BUILD, BuildError
from .base import Base


FOLDER = BUILD / "upstream"
# The files that exercise what the patches touch.
QUICK = ["test_cli.py", "test_kwargs_handlers.py", "test_optimizer.py", "test_launch.py"]
# It reads `examples/`, which the archive lacks.
LEFT_OUT = ["test_examples.py"]


def _run(targets: list[str], on_stock: bool) -> dict[str, str]:
    """Each test's outcome, by node."""
    report = FOLDER / "report.xml"
    report.unlink(missing_ok=True)
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(FOLDER / "home"), "OMP_NUM_THREADS": "1"}
    environment["PYTHONPATH"] = str(FOLDER / "stock") if on_stock else ""
    options = ["-q", "--tb=no", "--continue-on-collection-errors", "-o", "junit_family=xunit1", f"--junitxml={report}"]
    subprocess.run([sys.executable, "-m", "pytest", *options, *targets], cwd=FOLDER, env=environment)
    if not report.exists():
        raise BuildError("pytest wrote no report.")
    outcomes = {}
    for case in ElementTree.parse(report).iter("testcase"):
        tags = {child.tag for child in case}
        outcomes[_node(case)] = (
            "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        )
    return outcomes


def _node(case: ElementTree.Element) -> str:
    if not case.attrib["classname"]:
        return case.attrib["file"]
    folder, module, *classes = case.attrib["classname"].split(".")
    return "::".join([f"{folder}/{module}.py", *classes, case.attrib["name"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    Base.pinned().unpack_sdist(FOLDER)
    (FOLDER / "src").rename(FOLDER / "stock")
    (FOLDER / "pytest.ini").write_text("[pytest]\n")
    names = QUICK if quick else sorted({path.name for path in Path(FOLDER, "tests").glob("test_*.py")} - set(LEFT_OUT))
    fork = _run([f"tests/{name}" for name in names], on_stock=False)
    others = {node: outcome for node, outcome in fork.items() if outcome != "passed"}
    stock = _run(list(others), on_stock=True) if others else {}
    broken = [node for node, outcome in others.items() if stock.get(node) != outcome]
    counts = Counter(fork.values())
    if broken or not counts["passed"]:
        sys.exit("These fail or are skipped on the fork alone:\n" + "\n".join(broken))
    print(
        f"{counts['passed']} upstream tests pass. As on stock, {counts['failed']} fail and {counts['skipped']} skip."
    )


if __name__ == "__main__":
    main()
