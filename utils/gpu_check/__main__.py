"""Checks the fork's CUDA paths on this machine, in under ten minutes, and writes one JSON report."""

import argparse
import json
import os
import signal
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from .processes import rank_variables, run_step


_SECONDS = 570
# Each compiles kernels of its own, so a GPU takes them side by side.
_CODECS = ["int8", "int4", "int2", "int1", "fp16"]
# With the hooks that a rehearsal tries on each. A GPU tries all on all.
_LAYOUTS = {
    "2 ranks": ("aa", ["bf16", "int4", "auto"]),
    "3 ranks": ("aaa", ["int1"]),
    "2x2 ranks": ("aabb", ["power_sgd"]),
}
# A rehearsal tries the first hook of the first.
_FSDP2_LAYOUTS = {"2 ranks": ("aa", ["int4", "int8", "int1", "bf16"]), "2x2 ranks": ("aabb", ["int2"])}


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
    """Runs the steps, and goes on after one has failed."""

    def __init__(self, rehearses: bool) -> None:
        self._rehearses = rehearses
        self._end = time.monotonic() + _SECONDS
        self.steps: dict[str, dict] = {}

    def _step(self, name: str, task: str, arguments: list, variables: list[dict[str, str]], seconds: float) -> dict:
        # A rehearsal on few cores is slower, and is not held to a step's share of the time.
        left = self._end - time.monotonic()
        self.steps[name] = outcome = run_step(
            task, arguments, variables, left if self._rehearses else min(seconds, left)
        )
        print(f"{name}: {'passed' if outcome['passed'] else 'FAILED, as ' + outcome['error']}", flush=True)
        if "output" in outcome:
            print(outcome["output"], flush=True)
        return outcome

    def _side_by_side(self, steps: list[tuple]) -> None:
        with ThreadPoolExecutor(1 if self._rehearses else len(steps)) as pool:
            list(pool.map(lambda step: self._step(*step), steps))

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
        self._side_by_side(
            [(f"kernels of {', '.join(names)}", "compare", [device, names], alone, 120) for names in codecs]
        )
        self._step("speed", "time", [device], alone, 70)
        backend = self._backend(gpus)
        self._side_by_side(
            [
                (
                    f"cluster of {name}",
                    "cluster",
                    [backend, hooks * self._rehearses],
                    rank_variables(layout, gpus),
                    210,
                )
                for name, (layout, hooks) in _LAYOUTS.items()
            ]
        )
        ranks = rank_variables("a" * min(max(gpus, 2), 8), gpus)
        fsdp2 = [
            (
                f"FSDP2 on {name}",
                "fsdp2",
                [backend, hooks[: self._rehearses or None]],
                rank_variables(layout, gpus),
                120,
            )
            for name, (layout, hooks) in list(_FSDP2_LAYOUTS.items())[: self._rehearses or None]
        ]
        training = ("training and launches", "train", [backend, 12 if self._rehearses else 150], ranks, 120)
        self._side_by_side([*fsdp2, training])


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
    check, passed = Check(arguments.rehearse), False
    try:
        with tempfile.TemporaryDirectory() as site:
            install(Path(site))
            check.run()
        passed = all(step["passed"] for step in check.steps.values())
    finally:
        report = {"rehearsal": arguments.rehearse, "passed": passed, "steps": check.steps}
        arguments.report.write_text(json.dumps(report, indent=2) + "\n")
    what = "The rehearsal, which has used no GPU," if arguments.rehearse else "The check"
    print(f"{what} has {'passed' if passed else 'FAILED'}. The report is in {arguments.report}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
