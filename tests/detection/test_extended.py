"""Discs and galaxies, made of grains by other code, through ``reduce`` and ``fit_disc``."""

import dataclasses

import jax
import numpy as np
import pytest
from astropy.io import fits

import diffhci as dh
from diffhci.core.sky import SkyGrid, offset_from_polar, pixel_positions
from tests import discs, speckle_noise
from tests.adi import with_planets
from tests.synthetic import gaussian, speckled_image

SEQUENCE = {"angles": speckle_noise.ANGLES_DEG, "psf": speckle_noise.PSF, "pixel_scale_mas": speckle_noise.SCALE_MAS}
IMAGE = {"method": "residual", "fwhm_mas": 40, "pixel_scale_mas": 10}
RING, FLUX, PLANET = (190, 72, 35), 3000, (200, 125, 90)
DUST = discs.grains(*RING, width_mas=12, g=0.3, height=0.01)


def detections(result):
    return [own for own in result.candidates if own.false_alarm_prob < 0.01]


@pytest.fixture(scope="module")
def result():
    cube = discs.with_disc(
        speckle_noise.empty_sequence(np.random.default_rng(0), None), **SEQUENCE, dust=DUST, flux=FLUX
    )
    return dh.reduce(with_planets(cube, **SEQUENCE, planets=[PLANET]), star_error_mas=0, **SEQUENCE)


@pytest.mark.parametrize("shape", [{}, {"ecc": 0.2, "aop_deg": 70}, {"height": 0.08}], ids=str)
def test_a_rings_image_is_that_of_its_grains(shape):
    grid = SkyGrid.centred(600, 8.0)
    dust = discs.grains(350, 65, 110, width_mas=25, g=0.4, **{"height": 0} | shape)
    beam = dh.LikelihoodMap(np.zeros(grid.shape), np.ones(grid.shape), grid, 50.0)
    true = discs.surface_brightness(dust, 1, beam)
    image = discs.through_beam(np.asarray(dh.Disc(1, 350, 25, 65, 110, 0.4, **shape).image(grid)), beam)
    assert np.abs(image - true).max() < (0.1 if "height" in shape else 0.04) * true.max()


def test_a_rings_flux_does_not_depend_on_the_grid():
    for disc in (
        dh.Disc(1, 350, 0, 60, 35),
        dh.Disc(1, 350, 30, 90, 10, 0.5),
        dh.Disc(1, 300, 40, 70, 0, ecc=0.2, height=0.1),
    ):
        whole, part = (np.asarray(disc.image(SkyGrid.centred(radius_mas, 10.0))) for radius_mas in (900, 200))
        assert whole.sum() == pytest.approx(1, abs=0.02)
        np.testing.assert_allclose(part, whole[70:-70, 70:-70], atol=1e-8)


@pytest.mark.slow
def test_two_planets_on_opposite_sides_are_no_ring():
    cube = speckle_noise.empty_sequence(np.random.default_rng(24), None)
    pair = dh.reduce(with_planets(cube, **SEQUENCE, planets=[(184, 59, 80), (194, 239, 80)]), **SEQUENCE)
    assert pair.extended is None and [own.flux for own in detections(pair)] == pytest.approx([80, 80], rel=0.2)


def test_a_disc_reaches_jwsts_pixels_as_its_grains_would_one_by_one():
    frames = dh.simulate(star_jy=0.3, rolls_deg=[20], references=0).light
    frames, disc, grid = frames.replace(data=0 * frames.data), dh.Disc(1e-3, 500, 40, 60, 30), SkyGrid.centred(700, 62)
    image = np.asarray(disc.image(grid))
    lit = image > 1e-3 * image.max()
    points = dh.inject(
        frames, list(map(dh.FixedSource, grid.offsets_mas()[lit], image[lit].tolist(), strict=True))
    ).data
    assert np.abs(dh.inject(frames, disc).data - points).max() < 0.05 * points.max()


@pytest.mark.slow
def test_a_planet_beside_a_ring_is_the_only_detection(result):
    (planet,) = detections(result)
    assert planet.kind == "point"
    assert np.linalg.norm(planet.offset_mas - offset_from_polar(*PLANET[:2])) < 8
    assert abs(planet.flux - PLANET[2]) < 3 * planet.flux_err < 0.5 * PLANET[2]
    ends_mas = offset_from_polar(RING[0], np.array([RING[2], RING[2] + 180]))
    assert np.all(result.map.sigma_at(ends_mas) > 2 * result.map.sigma_at(offset_from_polar(RING[0], RING[2] - 90)))
    with pytest.raises(dh.InputError, match="extended"):
        result.measure(result.candidates[-1])


@pytest.mark.slow
def test_the_ring_comes_back_whole(result):
    true, light = discs.surface_brightness(DUST, FLUX, result.map), result.extended
    on = result.map.seen & (true > true.max() / 4)
    assert light.brightness[on].mean() == pytest.approx(true[on].mean(), rel=0.1)
    assert 0.4 < np.sqrt(np.mean(((light.brightness - true) / light.error)[on] ** 2)) < 1.6
    assert light.deconvolved.sum() * 0.01**2 == pytest.approx(FLUX, rel=0.1)
    found = result.fit_disc()
    for name, value in zip(("flux", "radius_mas", "inc_deg", "pa_deg"), (FLUX, *RING), strict=True):
        assert abs(getattr(found.disc, name) - value) < 3 * getattr(found.errors, name) < 0.4 * value


@pytest.mark.slow
def test_the_ring_is_saved_and_stays_in_the_frames(result, tmp_path):
    result.save(tmp_path / "out")
    loaded = dh.load(tmp_path / "out")
    assert loaded.candidates == result.candidates and "extended" in loaded.table()["kind"]
    assert loaded.extended.ring == result.extended.ring == dh.load(tmp_path / "out/extended.fits").ring
    np.testing.assert_allclose(fits.getdata(tmp_path / "out/extended.fits", "ERROR"), result.extended.error, 1e-6)
    image = fits.getdata(tmp_path / "out/residual.fits")
    assert np.nansum(image) / speckle_noise.PSF.sum() == pytest.approx(FLUX + PLANET[2], rel=0.15)
    seen = result.map.seen
    assert np.abs((result.filter(result.frames.data).flux - result.map.flux) / result.map.sigma)[seen].max() < 0.05
    np.testing.assert_array_equal(result.inject(dh.FixedSource((100, 100), 0.0)).map.flux, result.map.flux)


@pytest.mark.slow
def test_a_discs_likelihood_has_its_own_slope_and_prefers_the_truth(result):
    log_likelihood, true = result.disc_likelihood(), dh.Disc(FLUX, RING[0], 12.0, *RING[1:], 0.3)

    def at(radius_mas):
        return log_likelihood(dataclasses.replace(true, radius_mas=radius_mas))

    assert at(190.0) > max(at(180.0), at(200.0)) + 5
    assert jax.grad(at)(185.0) == pytest.approx(at(185.5) - at(184.5), rel=0.05)


def test_a_galaxy_is_extended_and_a_close_pair_is_not():
    image, (y, x) = speckled_image(np.random.default_rng(2)), np.indices((81, 81))
    galaxy = dh.reduce(image + 25 * np.exp(-((x - 62) ** 2) / 50 - (y - 55) ** 2 / 18), **IMAGE)
    (listed,) = (own for own in galaxy.candidates if own.kind == "extended" and own.snr > 5)
    assert not detections(galaxy) and np.linalg.norm(listed.offset_mas - [-220, 150]) < 25
    with pytest.raises(dh.InputError, match="No ring"):
        galaxy.fit_disc()
    with pytest.raises(dh.InputError, match=r"radius_mas is 0\.4"):
        galaxy.fit_disc(dh.Disc(10, 0.4, 0.05, 60, 0))
    pair = dh.reduce(image + 40 * (gaussian(image.shape, 59, 55) + gaussian(image.shape, 65, 55)), **IMAGE)
    assert pair.extended is None and [own.flux for own in detections(pair)] == pytest.approx([40, 40], rel=0.15)


@pytest.mark.slow
def test_a_patch_of_noisy_pixels_raises_the_errors_there_alone():
    """The patch has about twice the noise that KLIP leaves there, and so five times the variance in all."""
    sim, rng = dh.simulate(star_jy=0.3, rolls_deg=[0]), np.random.default_rng(0)
    frames, at_mas = sim.science, np.array([900.0, 500.0])
    patch = np.linalg.norm(pixel_positions(frames.shape) - frames.pixel(at_mas)[0], axis=-1) < 4
    noisy = frames.replace(data=np.float32(frames.data + 7 * frames.sigma * patch * rng.normal(size=frames.shape)))
    clean, spoilt = (dh.reduce(own, reference=sim.reference, method="klip").map for own in (frames, noisy))
    assert spoilt.sigma_at(at_mas) > 2 * clean.sigma_at(at_mas)
    assert np.nanmedian(spoilt.sigma / clean.sigma) == pytest.approx(1, abs=0.05)
