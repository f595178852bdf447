import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from diffhci.orbits.kepler import eccentric_anomaly
from diffhci.orbits.orbit import Orbit


@pytest.mark.parametrize("ecc", [0.0, 1e-6, 0.5, 0.95, 0.9999])
def test_solver_returns_the_anomaly_that_made_the_mean_anomaly(float64, ecc):
    anomaly = np.concatenate([np.linspace(-3.14159, 3.14159, 2001), np.geomspace(1e-8, 0.1, 50)])
    solved = eccentric_anomaly(anomaly - ecc * np.sin(anomaly), ecc)
    np.testing.assert_allclose(solved, anomaly, atol=1e-13, rtol=1e-11)


def test_solver_reduces_large_mean_anomalies_and_works_in_float32():
    rng = np.random.default_rng(0)
    mean, ecc = rng.uniform(-1000, 1000, 5000).astype("f4"), rng.uniform(0, 0.9999, 5000).astype("f4")
    anomaly = np.asarray(eccentric_anomaly(mean, ecc), float)
    assert np.abs(np.angle(np.exp(1j * (anomaly - ecc * np.sin(anomaly) - mean)))).max() < 2e-4


@pytest.mark.parametrize(("mean", "ecc"), [(0.0, 0.3), (0.02, 0.95), (2.0, 0.0), (1000.0, 0.6)])
def test_analytic_derivatives_match_finite_differences(float64, mean, ecc):
    check_grads(eccentric_anomaly, (jnp.array(mean), jnp.array(ecc)), order=2, eps=1e-6)


def test_positions_match_forty_digit_arithmetic(float64, data):
    elements = np.genfromtxt(data / "orbits/oracles/kepler_elements.csv", delimiter=",", names=True)
    exact = np.genfromtxt(data / "orbits/oracles/kepler_predictions.csv", delimiter=",", names=True)
    row = elements[exact["orbit"].astype(int)]
    angles = (np.degrees(row[name]) for name in ("inc", "aop", "pan"))
    orbit = Orbit(row["sma"], row["ecc"], *angles, row["tau"], row["mtot"], row["plx"])
    error = orbit.offset_mas(exact["mjd"]) - np.stack([exact["raoff_exact"], exact["decoff_exact"]], -1)
    worst = np.max(np.linalg.norm(error, axis=-1) / (row["sma"] * row["plx"]))
    print(f"{len(exact)} positions, worst error {worst:.1e} of the orbit's size")
    assert len(exact) == 2400
    assert worst < 1e-9


def test_a_published_orbit_of_alpha_cen_lands_on_its_candidate():
    orbit = Orbit(1.672, 0.359, 127.540, 137.052, 66.921, 0.61946, 1.079, 750.81)
    east, north = jax.jit(orbit.offset_mas)(60532.0)
    assert np.hypot(east, north) == pytest.approx(1563, abs=1)
    assert np.degrees(np.arctan2(east, north)) == pytest.approx(83.1, abs=0.1)
