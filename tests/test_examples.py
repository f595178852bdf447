import runpy
from pathlib import Path

import arviz
import numpy as np
import pytest

from tests.synthetic import kepler_offset

EXAMPLES = Path(__file__).parents[1] / "examples"
ELEMENTS, FLUX_JY = (110.0, 0.2, 120.0, 40.0, 150.0, 0.4, 1.96, 9.30), 4e-5


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    return lambda name: runpy.run_path(str(EXAMPLES / name))


@pytest.mark.parametrize("name", ["archive_to_limits.py", "own_loss.py"])
def test_reductions_recover_the_simulated_planet(example, name):
    best = example(name)["result"].candidates[0]
    assert np.linalg.norm(best.offset_mas - kepler_offset(ELEMENTS, 60000)) < 20
    assert best.flux == pytest.approx(FLUX_JY, rel=0.15)


def test_a_model_of_ones_own_predicts_the_planet(example):
    posterior = example("own_model.py")["posterior"]
    low, high = np.quantile(posterior.predict(64000).offsets_mas, [0.001, 0.999], axis=0)
    assert np.all((low < kepler_offset(ELEMENTS, 64000)) & (kepler_offset(ELEMENTS, 64000) < high))
    assert posterior.summary["r_hat"].max() < 1.01
    with arviz.from_netcdf("posterior.nc") as saved:
        assert float(saved.posterior["flux_F444W"].median()) == pytest.approx(FLUX_JY, rel=0.15)
