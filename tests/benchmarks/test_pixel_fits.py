"""Fits to the pixels of a simulated JWST series, beside fits to its maps."""

import time

import numpy as np
import pytest

import diffhci as dh
from tests.synthetic import kepler_offset

ELEMENTS, DATES = (6.0, 0.2, 35.0, 60.0, 125.0, 0.3, 0.9, 180.0), (59900.0, 60400.0, 60950.0, 61500.0)
KNOWN = {"mass_msun": (0.9, 0.04), "parallax_mas": (180, 0.1), "sma_au": (3, 20)}


def series(seed, flux_jy):
    """The simulated optics are on a finer grid than the fit's, with their own aberrations, gains and pointing."""
    rng, reductions = np.random.default_rng(seed), []
    telescope, planet = dh.SimulatedTelescope(rng), dh.Planet(dh.Orbit(*ELEMENTS), flux_jy)
    for mjd in DATES:
        telescope.drift(9.0)
        reference = telescope.observe(0.5, epoch_mjd=mjd - 0.1, angle_deg=rng.uniform(0, 360))
        telescope.drift(3.0)
        science = telescope.observe(0.12, epoch_mjd=mjd, angle_deg=rng.uniform(0, 360), planets=[planet])
        reductions.append(dh.reduce(science, reference=reference))
    return reductions


def both_fits(seed, flux_jy):
    """For the maps and then the pixels: the mean less the truth, and the error, of the flux and each position."""
    reductions, found = series(seed, flux_jy), []
    truth = np.r_[1, np.ravel([kepler_offset(ELEMENTS, mjd) for mjd in DATES])]
    for label, images in (("maps", reductions), ("pixels", [r.pixels() for r in reductions])):
        start = time.process_time()
        posterior = dh.fit(images, seed=seed, **KNOWN)
        draws = np.hstack(
            [posterior.draws["flux"].reshape(-1, 1) / flux_jy, *(posterior.predict(d).offsets_mas for d in DATES)]
        )
        found.append((bias := draws.mean(axis=0) - truth, error := draws.std(axis=0)))
        snr, cpu_s = np.median([r.candidates[0].snr for r in reductions]), time.process_time() - start
        print(f"\nseed {seed}, S/N {snr:.0f}, {label}: flux {bias[0]:+.3f} +/- {error[0]:.3f}; {cpu_s:.0f} CPU-s")
        print(f"positions off by {bias[1:].round(1)} +/- {error[1:].mean():.1f} mas; ESS {posterior.ess:.0f}")
        assert not posterior.undetected()
        assert posterior.r_hat < 1.01
    return np.array(found)


@pytest.mark.parametrize("seed", [0, 1])
def test_pixels_and_maps_agree_on_a_faint_planet(seed):
    (map_bias, map_error), (bias, error) = both_fits(seed, 2.2e-6)
    print(f"means differ by {abs((bias - map_bias) / error).max():.2f} sigma; errors by {(error / map_error).round(2)}")
    assert abs((bias - map_bias) / error).max() < 0.5
    assert error / map_error == pytest.approx(1, abs=0.25)


def test_pixels_stay_unbiased_for_a_bright_planet():
    bias, error = np.transpose([both_fits(seed, 2e-4)[1] for seed in (2, 3, 4)], (1, 0, 2))
    print("rms of bias over error, of the flux and each position:", np.sqrt(np.mean((bias / error) ** 2, 0)).round(2))
    assert abs(bias / error).max() < 3
    assert abs(bias[:, 0].mean()) < 0.02
    # The errors allow 6 mas for the star's place, which these simulations get right.
    assert abs(bias[:, 1:]).max() < 1.5
