"""Hypothesis, seeded and quick. A test file that imports this is skipped without it."""

import pytest
import torch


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


def parameter_lists(*dtypes):
    """Draws a shape, a type and a kind of strides for each parameter of a model."""
    shapes = st.sampled_from(
        [(), (0,), (1,), (5, 3), (64,), (1023,), (1024,), (33, 47), (64, 64), (3, 17, 5, 9), (4099,)]
    )
    parameters = st.tuples(shapes, st.sampled_from(dtypes), st.sampled_from(["dense", "reversed", "strided"]))
    return st.lists(parameters, min_size=1, max_size=5).map(lambda drawn: [((41, 50), dtypes[0], "dense"), *drawn])


ANY_TYPE = parameter_lists(torch.float32, torch.float64, torch.bfloat16, torch.float16)
WIDE_TYPES = parameter_lists(torch.float32, torch.float64)
BUCKETS = st.sampled_from([1e-6, 0.004, 0.02, 25])
quick = settings(max_examples=5)
