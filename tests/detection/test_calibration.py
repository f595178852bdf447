import numpy as np
import pytest
from scipy import stats

import diffhci as dh
from diffhci.core.spline import resample
from diffhci.stats.false_alarm import FieldLookElsewhere
from diffhci.stats.rescale import rescale
from tests.synthetic import gaussian, noise_map, speckled_image

RESIDUAL = {"method": "residual", "fwhm_mas": 40, "pixel_scale_mas": 10}
NO_SOURCES = np.zeros((0, 2)), np.zeros(0)


def test_false_alarm_probabilities_of_gaussian_fields_are_uniform():
    rng = np.random.default_rng(0)
    maps = (noise_map(rng, 58000) for _ in range(600))
    chances = [
        FieldLookElsewhere.of(m).false_alarm_prob(np.nanmax(m.snr) + 0.04) for m in maps
    ]  # peaks lie between pixels
    assert stats.kstest(chances, "uniform").pvalue > 0.01


@pytest.mark.slow
def test_candidates_in_empty_images_are_no_more_significant_than_they_claim():
    rng = np.random.default_rng(1)
    chances = np.array([dh.reduce(speckled_image(rng), **RESIDUAL).candidates[0].false_alarm_prob for _ in range(40)])
    assert np.sum(chances < 0.1) <= 8
    assert 0.35 < np.median(chances) < 0.7


@pytest.mark.slow
def test_rescaling_undoes_a_wrong_noise_profile_and_counts_its_samples():
    rng, variances, dofs = np.random.default_rng(2), [], []
    for _ in range(200):
        empty = noise_map(rng, 58000, half=30)
        wrong = 3 + empty.grid.separations_mas() / 300
        noise = rescale(empty.snr * wrong, empty.grid, 40, *NO_SOURCES)
        variances.append((noise.factor / wrong)[30, [42, 52]] ** 2)
        dofs.append(noise.dof[30, [42, 52]])
    np.testing.assert_allclose(np.mean(variances, axis=0), 1, atol=0.05)
    np.testing.assert_allclose(np.median(dofs, axis=0), 2 / np.var(variances, axis=0), rtol=0.3)


@pytest.mark.slow
def test_a_noise_model_adds_samples_near_the_star_unless_the_ring_contradicts_it():
    rng, chances = np.random.default_rng(7), []
    for _ in range(150):
        empty = noise_map(rng, 58000, half=30)
        inner = empty.grid.separations_mas() < 100
        raw = empty.snr * np.where(inner, 1.2 * np.exp(rng.normal(0, 0.2)), 1)
        noise = rescale(raw, empty.grid, 40, *NO_SOURCES, 8)
        chances.append(stats.t.sf(np.abs(raw / noise.factor), noise.dof)[inner & empty.seen] * 2)
    assert 0.003 < np.mean(np.array(chances) < 0.01) < 0.013
    for scale, added in ((1, 8), (10, 0)):
        raw = empty.snr * np.where(inner, scale, 1)
        alone, helped = (rescale(raw, empty.grid, 40, *NO_SOURCES, dof) for dof in (0, 8))
        assert helped.ring_dof[30, 38] - alone.ring_dof[30, 38] == pytest.approx(added, abs=0.5)


def test_a_disc_is_no_planet_and_a_planet_beyond_it_keeps_its_flux():
    rng, (y, x) = np.random.default_rng(8), np.indices((81, 81))
    disc = 60 * np.exp(-((y - 40) ** 2) / 8 - (np.abs(x - 40) - 14) ** 2 / 50)
    result = dh.reduce(speckled_image(rng) + disc + 30 * gaussian(disc.shape, 40, 72), **RESIDUAL)
    (planet,) = (own for own in result.candidates if own.false_alarm_prob < 0.1)
    assert {round(own.pa_deg, -1) for own in result.candidates if own.kind == "extended"} == {90, 270}
    assert (planet.sep_mas, planet.flux) == pytest.approx((320, 30), abs=3)
    assert any("extended light" in warning for warning in result.record.warnings)


def test_patchy_noise_lowers_the_degrees_of_freedom():
    empty = noise_map(np.random.default_rng(3), 58000, half=70)
    patchy = empty.snr * np.where(np.indices(empty.snr.shape)[0] % 40 < 8, 2.5, 1)
    assert rescale(empty.snr, empty.grid, 40, *NO_SOURCES).tail_dof > 100
    assert rescale(patchy, empty.grid, 40, *NO_SOURCES).tail_dof < 12


def test_a_bright_source_stays_in_the_flux_and_out_of_the_noise():
    image = speckled_image(np.random.default_rng(4))
    clean, bright = (dh.reduce(image + peak * gaussian(image.shape, 20.3, 51.6), **RESIDUAL) for peak in (0, 3000))
    assert [c.flux for c in bright.candidates if c.false_alarm_prob < 0.01] == pytest.approx([3000], abs=6)
    assert np.nanmax(np.abs(np.log(bright.map.sigma / clean.map.sigma))) < 0.25
    assert not bright.map.throughput_corrected


@pytest.mark.slow
def test_errors_and_limits_mean_what_they_say():
    rng, pulls, found = np.random.default_rng(5), [], []
    at = np.array([-183.0, 164.0])
    for _ in range(40):
        image = speckled_image(rng)
        limits = dh.reduce(image, **RESIDUAL).limits(completeness=0.8, false_alarm_prob=0.01, injections=0)
        flux = float(resample(np.nan_to_num(limits.map.flux_limit), limits.map.grid.pixel(at), order=1))
        best = dh.reduce(image + flux * gaussian(image.shape, 58.3, 56.4), **RESIDUAL).candidates[0]
        found.append(best.false_alarm_prob < 0.01)
        pulls.append([(best.flux - flux) / best.flux_err, (best.sep_mas - np.hypot(*at)) / best.sep_mas_err])
    assert 0.65 < np.mean(found) < 0.97
    assert np.all(np.abs(np.log(stats.median_abs_deviation(pulls, scale="normal"))) < 0.45)


def test_the_limit_is_higher_where_samples_are_few():
    result = dh.reduce(speckled_image(np.random.default_rng(6)), star_flux=1e4, **RESIDUAL)
    ratio, sep_mas = result.limits().map.flux_limit / result.map.sigma, result.map.grid.separations_mas()
    assert np.nanmedian(ratio[sep_mas < 60]) > 7
    assert 5 < np.nanmedian(ratio[sep_mas > 250]) < 5.6
    table = result.limits().table()
    np.testing.assert_allclose(table["contrast"], table["flux_limit"] / 1e4)
