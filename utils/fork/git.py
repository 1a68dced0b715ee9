"""Runs git in the repositories that the tools make under `build/`."""

import os
import subprocess
from pathlib import Path

from . import ROOT, BuildError


class Repository:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def create(cls, path: Path, message: str) -> "Repository":
        """Makes the files in `path` the first commit of a new repository, tagged `base`."""
        repository = cls(path)
        repository.git("init", "--quiet", "--initial-branch=series")
        repository.git("config", "core.autocrlf", "false")
        repository.git("config", "commit.gpgsign", "false")
        for key, fallback in (("user.name", "accelerate commhooks"), ("user.email", "commhooks@example.invalid")):
            configured = subprocess.run(["git", "config", key], cwd=ROOT, capture_output=True, text=True)
            repository.git("config", key, configured.stdout.strip() or fallback)
        repository.commit(message)
        repository.git("tag", "base")
        return repository

    def git(self, *arguments: str) -> str:
        # Without the ceiling, git would fall back on the checkout around this folder.
        environment = {**os.environ, "GIT_CEILING_DIRECTORIES": str(self.path.parent)}
        result = subprocess.run(
            ["git", *arguments], cwd=self.path, env=environment, capture_output=True, encoding="utf-8"
        )
        if result.returncode:
            raise BuildError(f"`git {arguments[0]}` failed in {self.path}:\n{result.stdout}{result.stderr}")
        return result.stdout

    def commit(self, message: str) -> None:
        self.git("add", "--all", "--force")
        self.git("commit", "--quiet", "--allow-empty", "--no-verify", "--message", message)

    def commits(self) -> list[str]:
        return self.git("rev-list", "--reverse", "base..HEAD").split()
