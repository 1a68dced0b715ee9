import os

import pytest

from accelerate.state import AcceleratorState

from .ranks import close_pools


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """Keeps the user's own settings and saved config out, and traffic on loopback."""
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


@pytest.fixture
def fresh_state():
    """For tests that make an `Accelerator` in pytest's own process."""
    yield
    AcceleratorState._reset_state(True)
