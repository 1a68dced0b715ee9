"""Checks the fork's CUDA paths on this machine, in under ten minutes, and writes one JSON report."""

import argparse
import json
import os
import signal
import sys
import tempfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from .processes import rank_variables, run_step


_SECONDS = 570
# Each compiles kernels of its own, so a GPU takes them side by side.
_CODECS = ["int8", "int4", "int2", "int1", "fp16"]
# A layout has a letter for each rank, which names its machine. Ranks that share a GPU take turns on it, so a
# collective may take tens of milliseconds. A test holds these steps to `MOST_COLLECTIVES`.
_ON_RANKS: dict[str, tuple[str, str, list]] = {
    "cluster of 2 ranks": ("aa", "cluster", [["int4", "bf16", "auto"]]),
    "graph capture": ("aa", "capture", []),
    "cluster of 2x2 ranks": ("aabb", "cluster", [["int8", "power_sgd"]]),
    "training and launches": ("aa", "train", [12]),
    "FSDP2 on 2x2 ranks": ("aabb", "fsdp2", [["int4"], 1]),
    "HSDP on 2x2 ranks": ("aabb", "fsdp2", [["int4"], 2]),
    "cluster of 3 ranks": ("aaa", "cluster", [["int1"]]),
}
MOST_COLLECTIVES = 10_000


def install(site: Path) -> None:
    """Unpacks the fork, and those of its dependencies that are missing, for the steps' processes alone."""
    for wheel in Path(__file__).parents[1].glob("wheels/*.whl"):
        name = wheel.name.partition("-")[0]
        try:
            if name != "accelerate" and version(name):
                continue
        except PackageNotFoundError:
            pass
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    os.environ["PYTHONPATH"] = f"{site}{os.pathsep}{os.environ['PYTHONPATH']}"
    for name in [name for name in os.environ if name.startswith("ACCELERATE_") or name == "TRITON_INTERPRET"]:
        del os.environ[name]


class Check:
    """Runs the steps, the most telling first. It goes on after one has failed, and rewrites `report` after each."""

    def __init__(self, rehearses: bool, report: Path) -> None:
        self._rehearses, self._report, self._lock = rehearses, report, threading.Lock()
        self._end = time.monotonic() + _SECONDS
        self.steps: dict[str, dict] = {}

    def write_report(self, passed: bool = False) -> None:
        with self._lock:
            report = {"rehearsal": self._rehearses, "passed": passed, "steps": dict(self.steps)}
            self._report.write_text(json.dumps(report, indent=2) + "\n")

    def _step(self, name: str, task: str, arguments: list, variables: list[dict[str, str]], seconds: float) -> dict:
        # A rehearsal on few cores is slower, and is not held to a step's share of the time.
        left = self._end - time.monotonic()
        self.steps[name] = outcome = run_step(
            task, arguments, variables, left if self._rehearses else min(seconds, left)
        )
        print(f"{name}: {'passed' if outcome['passed'] else 'FAILED, as ' + outcome['error']}", flush=True)
        if "output" in outcome:
            print(outcome["output"], flush=True)
        self.write_report()
        return outcome

    def _backend(self, gpus: int) -> str:
        if self._rehearses:
            return "gloo"
        trial = run_step("greet", ["nccl"], rank_variables("aa", gpus), 40)
        self.steps["machine"]["nccl"] = "works" if trial["passed"] else f"refused: {trial['output'][-500:]}"
        print(
            "Ranks use NCCL." if trial["passed"] else "NCCL refused, so ranks use gloo with CUDA tensors.", flush=True
        )
        return "nccl" if trial["passed"] else "gloo"

    def run(self) -> None:
        machine = self._step("machine", "describe", [self._rehearses], [{}], 40)
        if not machine["passed"]:
            return
        gpus, device = (0, "cpu") if self._rehearses else (machine["gpus"], "cuda")
        alone = [{"TRITON_INTERPRET": "1"} if self._rehearses else {}]
        codecs = [_CODECS] if self._rehearses else [[name] for name in _CODECS]
        kernels = [(f"kernels of {', '.join(names)}", "compare", [device, names], alone, 120) for names in codecs]
        with ThreadPoolExecutor(len(kernels)) as pool:
            list(pool.map(lambda step: self._step(*step), kernels))
        self._step("speed", "time", [device], alone, 70)
        backend = self._backend(gpus)
        for name, (layout, task, arguments) in _ON_RANKS.items():
            self._step(name, task, [backend, *arguments], rank_variables(layout, gpus), 120)


def main() -> None:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="take the same steps on CPUs, at a smaller size")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.json"), help="default: %(default)s")
    arguments = parser.parse_args()
    try:
        arguments.report.write_text("")
    except OSError as error:
        parser.error(f"cannot write the report: {error}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    check, passed = Check(arguments.rehearse, arguments.report), False
    try:
        with tempfile.TemporaryDirectory() as site:
            install(Path(site))
            check.run()
        passed = all(step["passed"] for step in check.steps.values())
    finally:
        check.write_report(passed)
    what = "The rehearsal, which has used no GPU," if arguments.rehearse else "The check"
    print(f"{what} has {'passed' if passed else 'FAILED'}. The report is in {arguments.report}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
