"""Hypothesis, seeded and quick. A test file that imports this is skipped without it."""

import pytest


hypothesis = pytest.importorskip("hypothesis")
given, settings, st = hypothesis.given, hypothesis.settings, pytest.importorskip("hypothesis.strategies")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    phases=["generate"],
    suppress_health_check=list(hypothesis.HealthCheck),
)
settings.load_profile("seeded")
