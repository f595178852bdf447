import os
from pathlib import Path

import jax
import pytest

DATA = Path(os.environ.get("DIFFHCI_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture(scope="session")
def data():
    """The folder of real observations and reference values."""
    if not DATA.is_dir():
        pytest.skip(f"no real data at {DATA}; set DIFFHCI_DATA to the folder")
    return DATA


@pytest.fixture
def float64():
    """Tests run in JAX's default precision, as users do, unless they ask for this."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Keep the command line's cache out of the user's home folder."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
