"""Builds the fork: the base wheel from PyPI, plus `patches/`, plus `src/`."""

import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py
from setuptools.command.editable_wheel import editable_wheel


sys.path.insert(0, str(Path(__file__).resolve().parent / "utils"))

from fork import ROOT, BuildError  # noqa: E402
from fork.assemble import EDITABLE_TREE, assemble  # noqa: E402
from fork.base import Base  # noqa: E402


class BuildAssembled(build_py):
    def run(self) -> None:
        if not self.editable_mode:
            assemble(base, Path(self.build_lib))


class InstallAssembled(editable_wheel):
    """An editable install that pointed at `src/` would lack the base, so it points at an assembled tree."""

    def run(self) -> None:
        assemble(base, EDITABLE_TREE, link=True)
        self.package_dir = self.distribution.package_dir = {"": EDITABLE_TREE.relative_to(ROOT).as_posix()}
        super().run()


try:
    base = Base.pinned()
    base.patched_files()  # A patch that does not fit stops the build here, before setuptools can bury the reason.
    setup(
        name="accelerate",
        version=base.fork_version,
        description="A fork of accelerate with native DDP communication hooks",
        long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
        long_description_content_type="text/markdown",
        license_expression="Apache-2.0",
        license_files=["LICENSE", base.extract_licence().relative_to(ROOT).as_posix()],
        package_dir={"": "src"},
        packages=["accelerate"],
        cmdclass={"build_py": BuildAssembled, "editable_wheel": InstallAssembled},
        **base.setup_arguments(),
    )
except BuildError as error:
    sys.exit(f"error: {error}")
