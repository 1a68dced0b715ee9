import os

import pytest
from hypothesis import HealthCheck, settings

import accelerate

from .ranks import close_pools


settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    phases=["generate"],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """Keeps the user's own settings and saved config out, and traffic on loopback."""
    assert "+commhooks." in accelerate.__version__, f"stock accelerate was imported from {accelerate.__file__}"
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("ACCELERATE_") and "_BASE_" not in name]:
            patch.delenv(name)
        patch.delenv("GROUP_RANK", raising=False)
        # Or each launched process would compile the package anew.
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
        patch.setenv("OMP_NUM_THREADS", "1")
        yield
    close_pools()
