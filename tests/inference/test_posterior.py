import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS

import diffhci as dh
from diffhci.core.limits import LimitCurve
from diffhci.inference import anchored
from diffhci.inference.fold import folded
from tests.synthetic import kepler_offset, noise_map

B = (9.0, 0.3, 50.0, 30.0, 100.0, 0.3, 1.0, 30.0)
QUANTILES = [0.05, 0.16, 0.5, 0.84, 0.95]


def random_orbits(rng, count, sma_au=(6, 14)):
    shape = np.exp(rng.uniform(*np.log(sma_au), count)), rng.uniform(0, 1, count)
    angles = np.degrees(np.arccos(rng.uniform(-1, 1, count))), *rng.uniform(0, 360, (2, count))
    return dh.Orbit(*shape, *angles, rng.uniform(0, 1, count), np.ones(count), np.full(count, 30.0))


def assert_same_distribution(draws, reference, tolerance, weights=None):
    """The share of the draws below each of the reference's quantiles."""
    cuts = np.quantile(reference, QUANTILES, weights=weights, method="inverted_cdf")
    np.testing.assert_allclose(np.mean(np.ravel(draws)[:, None] < cuts, axis=0), QUANTILES, atol=tolerance)


def test_anchored_coordinates_invert_and_mirror(float64):
    orbits = random_orbits(np.random.default_rng(0), 200)
    points = jax.vmap(lambda orbit: anchored.from_orbit(orbit, 60000.0, (0, 1)))(orbits)
    to_orbits = jax.vmap(lambda point: anchored.to_orbit(point, 60000.0, 1.0, 30.0, (0, 1))[0])
    np.testing.assert_allclose(jax.tree.leaves(to_orbits(points)), jax.tree.leaves(orbits), atol=1e-6)
    mirrored = to_orbits(anchored.mirror(points))
    np.testing.assert_allclose(mirrored.offset_mas(52000.0), orbits.offset_mas(52000.0), atol=1e-6)
    np.testing.assert_allclose((mirrored.pan_deg - orbits.pan_deg) % 360, 180)


def test_anchored_density_is_the_jacobian_of_the_transformation(float64):
    def uniform_variables(point):
        o = anchored.to_orbit(point, 60000.0, 1.0, 30.0, (0, 1))[0]
        length = jnp.linalg.norm(point[4:])
        return jnp.array(
            [jnp.log(o.sma_au), o.ecc, jnp.cos(jnp.radians(o.inc_deg)), o.aop_deg, o.pan_deg, o.tau, length]
        )

    points = np.random.default_rng(1).normal(size=(50, 7))
    points[:, 4:] /= np.linalg.norm(points[:, 4:], axis=1, keepdims=True)
    stated = jax.vmap(lambda point: anchored.to_orbit(point, 60000.0, 1.0, 30.0, (0, 1))[1])(points)
    assert np.ptp(stated - np.linalg.slogdet(jax.vmap(jax.jacfwd(uniform_variables))(points))[1]) < 1e-8


def test_the_posterior_matches_importance_sampling_from_the_prior(float64):
    """One detection, then a deep limit that the planet survives only by hiding. Sampled with bounds on size."""
    detection = noise_map(np.random.default_rng(0), 58000, [(B, 9.0)], noise=0)
    curve = {"sep_mas": np.array([170.0, 900.0]), "flux_limit": np.array([9.0, 5.0]), "band": "K", "unit": "Jy"}
    limits = LimitCurve(threshold_sigma=3.0, completeness=0.5, epoch_mjd=59500.0, **curve)
    posterior = dh.fit(
        [detection], limits=[limits], mass_msun=1, parallax_mas=30, sma_au=(6, 14), priors={"flux": dist.Uniform(0, 20)}
    )

    rng, count = np.random.default_rng(1), 3_000_000
    orbits, flux = random_orbits(rng, count), rng.uniform(4, 14, count)
    first, later = (np.asarray(jax.jit(dh.Orbit.offset_mas)(orbits, mjd)) for mjd in (58000.0, 59500.0))
    # Orbits may turn freely about the line of sight, so that only the separation needs to match.
    sep_mas, later_mas, true_mas = (np.linalg.norm(x, axis=-1) for x in (first, later, kepler_offset(B, 58000)))
    across_mas = rng.uniform(-15, 15, count)
    snr = 9 * np.exp(-2 * np.log(2) * ((sep_mas - true_mas) ** 2 + across_mas**2) / 40**2)
    limit = np.where(later_mas > 168.3, 9 * (5 / 9) ** ((later_mas - 170) / 730), np.inf)
    weights = np.exp(flux * snr - flux**2 / 2) / sep_mas * jax.scipy.stats.norm.cdf(3 - 3 * flux / limit)
    weights = np.asarray(weights / weights.sum())
    assert 1 / np.sum(weights**2) > 3000
    for name in ("sma_au", "ecc", "inc_deg", "tau"):
        assert_same_distribution(posterior.draws[name], getattr(orbits, name), 0.05, weights)
    assert_same_distribution(posterior.draws["flux"], flux, 0.05, weights)
    assert 6 <= posterior.draws["sma_au"].min() <= posterior.draws["sma_au"].max() <= 14


def test_a_faint_planet_in_two_bands_gets_both_fluxes_and_both_mirror_images():
    rng, dates = np.random.default_rng(2), (58000, 58500, 59100, 59600, 60200, 60700)
    maps = [
        noise_map(rng, mjd, [(B, (4.0, 8e-6)[k % 2])], sigma=(1, 2e-6)[k % 2], band="KL"[k % 2])
        for k, mjd in enumerate(dates)
    ]
    posterior = dh.fit(maps, mass_msun=(1, 0.05), parallax_mas=30)
    assert not posterior.record.warnings
    low, high = np.quantile(posterior.draws["flux"], [0.002, 0.998], axis=(0, 1))
    assert np.all((low < [4, 8e-6]) & (high > [4, 8e-6]))
    assert np.abs(np.median(posterior.predict(59300).offsets_mas, axis=0) - kepler_offset(B, 59300)).max() < 12
    assert np.mean(posterior.draws["pan_deg"] < 180) == pytest.approx(0.5, abs=0.05)


def test_fixed_elements_and_a_one_sided_node_are_respected():
    rng = np.random.default_rng(3)
    maps = [noise_map(rng, mjd, [(B, 6.0)]) for mjd in (58000, 59100, 60200, 61500)]
    system = {"mass_msun": 1, "parallax_mas": 30, "sma_au": (5, 14), "draws": 250}
    fixed = dh.fit(maps, priors={"ecc": 0.3}, **system)
    assert np.all(fixed.draws["ecc"] == 0.3)
    assert np.median(fixed.draws["sma_au"]) == pytest.approx(9, abs=0.7)
    one_sided = dh.fit(maps, priors={"pan_deg": dist.Uniform(200, 380)}, **system)
    assert 200 <= one_sided.draws["pan_deg"].min() <= one_sided.draws["pan_deg"].max() <= 380
    assert np.median(one_sided.draws["pan_deg"]) == pytest.approx(280, abs=20)


def test_plain_numpyro_samples_the_default_prior_in_single_precision():
    def model():
        orbit = dh.sample_orbit("b", sma_au=dist.LogUniform(6, 14), mtot_msun=1.0, parallax_mas=30.0)
        numpyro.deterministic("east", orbit.offset_mas(60000.0)[0])

    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=4000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    reference = random_orbits(np.random.default_rng(4), 100_000)
    assert_same_distribution(mcmc.get_samples()["east"], reference.offset_mas(60000.0)[:, 0], 0.05)
    for name in ("inc_deg", "pan_deg", "tau"):
        assert_same_distribution(mcmc.get_samples()[f"b_{name}"], getattr(reference, name), 0.05)


def test_folding_joins_mirror_images_and_angles_across_zero():
    draws = {"pan_deg": np.array([359.0, 1, 179, 181]), "aop_deg": np.array([2.0, 358, 182, 178])}
    result = folded(draws | {"tau": np.array([0.99, 0.01, 0.98, 0.02])}, [""])
    assert [np.ptp(result[name]) for name in ("pan_deg", "aop_deg", "tau")] == pytest.approx([2, 4, 0.04])
