"""The release of accelerate that the fork is built on: fetching it, checking it and reading it."""

import configparser
import email
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from . import BUILD, ROOT, BuildError
from .patching import apply_patch, stored_patches


PIN = ROOT / "base.toml"
DOWNLOADS = BUILD / "base"
OWN_EXTRAS = {"kernels": ["numba>=0.60"]}


def sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@dataclass
class Base:
    version: str
    release: int
    # None for a release that is not pinned yet.
    wheel_sha256: str | None = None
    sdist_sha256: str | None = None

    @classmethod
    def pinned(cls) -> "Base":
        return cls(**tomllib.loads(PIN.read_text(encoding="utf-8")))

    def pin(self) -> None:
        text = PIN.read_text(encoding="utf-8")
        values = {"version": self.version, "wheel_sha256": sha256(self.wheel), "sdist_sha256": sha256(self.sdist)}
        for key, value in values.items():
            text = re.sub(rf"(?m)^{key} = .*$", f'{key} = "{value}"', text)
        PIN.write_text(text, encoding="utf-8")

    @property
    def fork_version(self) -> str:
        return f"{self.version}+commhooks.{self.release}"

    @cached_property
    def wheel(self) -> Path:
        name = f"accelerate-{self.version}-py3-none-any.whl"
        return self._fetch(name, "--only-binary=:all:", "ACCELERATE_BASE_WHEEL", self.wheel_sha256)

    @cached_property
    def sdist(self) -> Path:
        name = f"accelerate-{self.version}.tar.gz"
        return self._fetch(name, "--no-binary=accelerate", "ACCELERATE_BASE_SDIST", self.sdist_sha256)

    def _fetch(self, name: str, format_flag: str, variable: str, expected: str | None) -> Path:
        given = os.environ.get(variable) if expected else None
        path = Path(given) if given else DOWNLOADS / name
        if given and not path.is_file():
            raise BuildError(f"{variable} names {path}, which is not a file. Give the full path of {name}.")
        if not path.is_file():
            self._download(path, format_flag, variable)
        if expected and sha256(path) != expected:
            raise BuildError(
                f"{path} has the wrong hash: its SHA-256 is {sha256(path)}, but base.toml expects {expected}. "
                f"Delete the file, or point {variable} at PyPI's {name}."
            )
        return path

    def _download(self, path: Path, format_flag: str, variable: str) -> None:
        # `===`, because `==` also matches the fork's own version. The user's constraints are about the fork too.
        command = [sys.executable, "-m", "pip", "download", "--no-deps", format_flag, f"accelerate==={self.version}"]
        environment = {key: value for key, value in os.environ.items() if key != "PIP_CONSTRAINT"}
        with tempfile.TemporaryDirectory() as folder:
            pip = subprocess.run([*command, "--dest", folder], env=environment, capture_output=True, text=True)
            if not (Path(folder) / path.name).is_file():
                raise BuildError(
                    f"pip could not download {path.name}:\n{pip.stderr.strip()}\n"
                    f"Set PIP_INDEX_URL to an index that has it, or {variable} to a copy of the file."
                )
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(Path(folder) / path.name, path)

    def files(self) -> dict[str, bytes]:
        """The package's files, keyed by their paths in upstream's repository."""
        with zipfile.ZipFile(self.wheel) as wheel:
            return {f"src/{name}": wheel.read(name) for name in wheel.namelist() if name.startswith("accelerate/")}

    def patched_files(self) -> dict[str, bytes]:
        files = self.files()
        for patch in stored_patches():
            apply_patch(patch, files)
        return files

    def unpack_sdist(self, target: Path) -> None:
        shutil.rmtree(target, ignore_errors=True)
        with tempfile.TemporaryDirectory() as folder, tarfile.open(self.sdist) as archive:
            archive.extractall(folder, filter="data")
            shutil.move(Path(folder) / f"accelerate-{self.version}", target)

    def _metadata_file(self, name: str) -> str:
        with zipfile.ZipFile(self.wheel) as wheel:
            return wheel.read(f"accelerate-{self.version}.dist-info/{name}").decode()

    def extract_licence(self) -> Path:
        path = DOWNLOADS / "LICENSE.accelerate"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(self._metadata_file("licenses/LICENSE"), encoding="utf-8")
        return path

    def setup_arguments(self) -> dict:
        """The metadata that the fork inherits, and its own extras. Some clients know accelerate by its home page."""
        metadata = email.message_from_string(self._metadata_file("METADATA"))
        required: list[str] = []
        extras: dict[str, list[str]] = {extra: [] for extra in metadata.get_all("Provides-Extra", [])}
        for requirement in metadata.get_all("Requires-Dist", []):
            if optional := re.fullmatch(r'(.*); extra == "(.*)"', requirement):
                extras[optional[2]].append(optional[1])
            else:
                required.append(requirement)
        entry_points = configparser.ConfigParser()
        entry_points.read_string(self._metadata_file("entry_points.txt"))
        return {
            "url": metadata["Home-page"],
            "project_urls": dict(link.split(", ", 1) for link in metadata.get_all("Project-URL", [])),
            "keywords": metadata["Keywords"],
            # setuptools refuses a licence's classifier beside a licence expression.
            "classifiers": [name for name in metadata.get_all("Classifier", []) if not name.startswith("License ::")],
            "python_requires": metadata["Requires-Python"],
            "install_requires": required,
            "extras_require": {**extras, **OWN_EXTRAS},
            "entry_points": {
                group: [f"{name} = {target}" for name, target in entry_points[group].items()]
                for group in entry_points.sections()
            },
        }
