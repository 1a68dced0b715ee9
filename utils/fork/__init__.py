"""Turns the base release, `patches/` and `src/` into a package or a series. It imports only the standard library."""

from pathlib import Path


ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
PATCHES = ROOT / "patches"


class BuildError(Exception):
    """A reason to stop, worded for whoever ran the build."""
