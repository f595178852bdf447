"""Long checks of the false-alarm probabilities, and of the flux of planets too faint to be fitted."""

import numpy as np
import pytest
from scipy import stats

import diffhci as dh
from diffhci.flip.paper import calibrate
from diffhci.flip.recipe import Recipe
from tests.jwst_injection import calints, independent_optics, inject
from tests.synthetic import noise_map, speckled_image


def check_rates(label, chances):
    """No more false alarms than stated, and not far fewer."""
    counts = {level: int(np.sum(np.array(chances) < level)) for level in (0.01, 0.05, 0.1, 0.5)}
    print(f"\n{label}: of {len(chances)}, below each level: {counts}")
    for level, count in counts.items():
        assert stats.binom.ppf(0.005, len(chances), level / 2) <= count <= stats.binom.isf(0.005, len(chances), level)


def test_candidates_in_empty_images():
    rng, options = np.random.default_rng(10), {"method": "residual", "fwhm_mas": 40, "pixel_scale_mas": 10}
    results = (dh.reduce(speckled_image(rng), **options) for _ in range(500))
    check_rates("candidates", [result.candidates[0].false_alarm_prob for result in results])


def test_candidates_in_empty_jwst_visits():
    rng, chances = np.random.default_rng(11), []
    for seed in range(20):
        telescope = dh.SimulatedTelescope(rng)
        reference = telescope.observe(0.5, epoch_mjd=6e4, angle_deg=0).cropped((45, 45), 40)
        telescope.drift(3.0)
        science = telescope.observe(0.12, epoch_mjd=6e4, angle_deg=0).cropped((45, 45), 40)
        chances.append(dh.reduce(science, reference=reference, seed=seed).candidates[0].false_alarm_prob)
    check_rates("flip-paper candidates", chances)


def test_tracks_in_empty_maps():
    rng, chances = np.random.default_rng(12), []
    for seed in range(100):
        maps = [noise_map(rng, mjd) for mjd in (58000, 58200, 58400, 58700, 59000)]
        chances.append(dh.search(maps, mass_msun=1, parallax_mas=30, sma_au=(8, 14), seed=seed).false_alarm_probs()[0])
    check_rates("tracks", chances)


def test_the_map_is_unbiased_for_faint_planets_in_g_7_34(data, tmp_path):
    """Planets of S/N 2.5 rest on the throughput curve alone. The same map without them is subtracted."""
    science, optics, rng = calints(data, 5), independent_optics(data), np.random.default_rng(13)
    visit = dh.read([science, calints(data, 3)], target="G-7-34")
    calibration = calibrate(visit.reference, Recipe.load())
    clean, ratios = dh.reduce(science, calibration=calibration).map, []
    for seed in range(12):
        sep_mas = 400 * 5 ** ((np.arange(4) + rng.uniform(size=4)) / 4)
        pa_deg = rng.uniform(0, 360) + 137.5 * np.arange(4)
        at = sep_mas[:, None] * np.c_[np.sin(np.radians(pa_deg)), np.cos(np.radians(pa_deg))]
        flux = 2.5 * clean.sigma_at(at)
        file = inject(optics, science, tmp_path / "faint.fits", zip(sep_mas, pa_deg, flux, strict=True))
        found = dh.reduce(file, calibration=calibration, seed=seed).map
        ratios += list((found.at(found.flux, at) - clean.at(clean.flux, at)) / flux)
    print(f"\n{len(ratios)} faint planets: flux ratio {np.mean(ratios):.3f} +/- {stats.sem(ratios):.3f}")
    assert np.mean(ratios) == pytest.approx(1, abs=0.15)
