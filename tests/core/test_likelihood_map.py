import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

from diffhci.core.limits import LimitCurve, LimitMap
from diffhci.core.sky import offset_from_pixel, offset_from_polar, pixel_from_offset
from diffhci.core.tails import significance, student_threshold
from diffhci.orbits.planet import FixedSource
from tests.synthetic import kepler_offset, noise_map

ORBIT = (9.0, 0.2, 40.0, 30.0, 100.0, 0.3, 1.0, 30.0)


def test_pixels_follow_vips_formula_and_invert():
    rng = np.random.default_rng(0)
    sep, pa, angle = rng.uniform(1, 900, 50), rng.uniform(0, 360, 50), rng.uniform(-400, 400, 50)
    xy = pixel_from_offset(offset_from_polar(sep, pa), np.array([50, 40.5]), 10.0, angle)
    turn = np.radians(pa - angle)
    np.testing.assert_allclose(xy, np.c_[50 - sep / 10 * np.sin(turn), 40.5 + sep / 10 * np.cos(turn)])
    np.testing.assert_allclose(offset_from_pixel(xy, np.array([50, 40.5]), 10.0, angle), offset_from_polar(sep, pa))


@pytest.mark.parametrize(("apertures", "threshold"), [(6, 62), (12, 11.7), (100, 5.4)])
def test_mawets_small_sample_thresholds(apertures, threshold):
    others = apertures - 1
    assert student_threshold(5, others - 1) * np.sqrt(1 + 1 / others) == pytest.approx(threshold, rel=0.01)
    assert significance(student_threshold(5, others - 1), others - 1) == pytest.approx(5)


def test_significance_keeps_rising_where_the_tail_underflows():
    assert np.all(np.diff(significance(np.geomspace(10, 1e4, 300), 500)) > 0)


def test_the_likelihood_is_quadratic_in_flux_at_pixels_and_zero_where_unseen(float64):
    likelihood = noise_map(np.random.default_rng(0), 58000, sigma=2.0)
    for y, x in ((60, 25), (10, 44), (40, 40), (0, 0), (40, 46)):
        source = FixedSource(np.array([(40 - x) * 10.0, (y - 40) * 10.0]), 3.0)
        expected = 3 * likelihood.b[y, x] - 9 * likelihood.a[y, x] / 2
        assert likelihood.log_likelihood([source]) == pytest.approx(expected, abs=1e-5)
    assert likelihood.log_likelihood([FixedSource(np.array([1e5, -1e5]), 3.0)]) == 0


def test_student_tails_equal_marginalising_the_noise_level(float64):
    plain = noise_map(np.random.default_rng(0), 58000, [(ORBIT, 6.0)], noise=0)
    likelihood = dataclasses.replace(plain, dof=np.full(plain.flux.shape, 8.0))

    def marginal(flux):
        def joint(precision):
            return stats.gamma.pdf(precision, 4, scale=1 / 4) * stats.norm.pdf(6, flux, precision**-0.5)

        return np.log(integrate.quad(joint, 0, np.inf)[0])

    found = likelihood.log_likelihood([FixedSource(kepler_offset(ORBIT, 58000), 4.0)])
    assert found == pytest.approx(marginal(4) - marginal(0), rel=0.01)


def test_a_bright_planet_keeps_its_precise_position_under_heavy_tails(float64):
    plain = noise_map(np.random.default_rng(0), 58000, [(ORBIT, 30.0)], noise=0)
    heavy, at = dataclasses.replace(plain, dof=np.full(plain.flux.shape, 15.0)), kepler_offset(ORBIT, 58000)

    def drop(likelihood):
        return np.diff([likelihood.log_likelihood([FixedSource(at + shift, 30.0)]) for shift in (1.5, 0.0)])[0]

    assert drop(heavy) > 0.6 * drop(plain) > 1


def test_subtracting_and_turning_a_source():
    likelihood, at = noise_map(np.random.default_rng(0), 58000, [(ORBIT, 10.0)], noise=0), kepler_offset(ORBIT, 58000)
    assert np.nanmax(np.abs(likelihood.without(at, 10.0).snr)) < 0.01
    turned = likelihood.turned(90)
    assert turned.at(turned.flux, np.array([at[1], -at[0]])) == pytest.approx(10, rel=0.01)


def test_a_source_at_the_limit_is_missed_as_often_as_the_completeness_says(float64):
    common = {"threshold_sigma": 5.0, "completeness": 0.95, "epoch_mjd": 58000.0}
    likelihood = noise_map(np.random.default_rng(0), 58000)
    curve = LimitCurve(sep_mas=np.array([70.0, 400.0]), flux_limit=np.full(2, 2.0), **common)
    for limits in (curve, LimitMap(flux_limit=2 * likelihood.sigma, grid=likelihood.grid, **common)):

        def log_prob(flux, east=200.0, limits=limits):
            return limits.log_likelihood([FixedSource(jnp.array([east, 0.0]), flux)])

        assert np.exp(log_prob(2.0)) == pytest.approx(0.05, rel=1e-4)
        assert log_prob(50.0, east=0.0) == log_prob(50.0, east=900.0) == pytest.approx(0, abs=1e-12)
        assert -np.inf < jax.grad(log_prob)(15.0) < -100  # 45 sigma into the tail
