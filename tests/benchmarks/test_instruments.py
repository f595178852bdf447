"""The figures of docs/validation.md that take too long for CI."""

import dataclasses
import functools
import time

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest
from astropy.io import fits
from scipy import optimize

import diffhci as dh
from diffhci.optics import outlines
from diffhci.optics.bank import centred_images
from diffhci.optics.instrument import Instrument
from diffhci.optics.response import OpticalResponse
from diffhci.scene.nominal import optics_for


@pytest.mark.parametrize(
    ("name", "band"),
    [
        ("MASK335R", "F444W"),
        ("MASKLWB_NARROW", "F410M"),
        ("MASKSWB", "F210M"),
        ("FQPM1140", "F1140C"),
        ("LYOT", "F2300C"),
    ],
)
def test_the_default_grid_and_the_bank(name, band):
    instrument, rng = Instrument.load(name), np.random.default_rng(0)
    half = instrument.spec["grid"]["half_width_px"]
    optics, fine = (
        instrument.coronagraph(band, (2 * half + 1,) * 2, **grid)
        for grid in ({}, {"pupil_px": 384, "n_wavelengths": 11})
    )
    found, expected = (np.asarray(centred_images(o, half * np.array([[0, 0], [-0.4, 0.5]]))) for o in (optics, fine))
    on_axis, off_axis = np.abs(found - expected).max(axis=(1, 2)) / expected.max(axis=(1, 2))

    response, start = OpticalResponse(optics, 1.0), time.process_time()
    bank, seconds = response.bank(), time.process_time() - start
    offsets_px = np.concatenate([rng.uniform(4 - half, half - 4, (100, 2)), rng.normal(0, 6, (60, 2))])
    offsets_px = offsets_px[response.visible(offsets_px)]
    centred_images(optics, offsets_px).block_until_ready()
    start = time.process_time()
    exact = np.asarray(centred_images(optics, offsets_px))
    each_ms = 1e3 * (time.process_time() - start) / len(exact)
    found = np.array([np.tensordot(bank.weights(*xy[:, None])[:, 0, 0], bank.kernels, axes=1) for xy in offsets_px])
    errors = np.abs(np.sum(found * exact, axis=(1, 2)) / np.sum(found**2, axis=(1, 2)) - 1)
    print(
        f"\n{name}: grid {on_axis:.1%} on axis, {off_axis:.2%} off axis; {each_ms:.1f} ms an image; "
        f"bank {seconds:.1f} s, flux error {np.median(errors):.2%} (median), {errors.max():.1%} (largest)"
    )
    assert on_axis < 0.025 and off_axis < 0.003 and errors.max() < 0.06


def test_flip_finds_hd_106906_b_and_the_disc(data):
    folder = data / "jwst/miri_f1140c"
    result = dh.reduce(folder / "jw01277019*", reference=sorted(folder.glob("jw01194015*"))[::3])
    print(result.headline(), result.extended.headline())
    assert result.extended.ring.pa_deg % 180 == pytest.approx(104, abs=10)
    assert result.candidates[0].sep_mas == pytest.approx(7110, abs=30)
    assert result.candidates[0].pa_deg == pytest.approx(307.5, abs=0.3)


def test_miris_packaged_lyot_alignment_is_the_best_fit_to_five_dithers(data):
    paths = sorted((data / "jwst/miri_f1140c").glob("jw01194015*"))[::2]
    frames = dh.read(paths, target="HD-218261", radius_mas=4400).science
    dithers_mas = 1e3 * np.array([[fits.getval(path, key) for key in ("XOFFSET", "YOFFSET")] for path in paths])
    optics, spec = optics_for(frames, pupil_px=96, n_wavelengths=2), Instrument.load("FQPM1140").spec
    packaged = [*(100 * np.array(spec["lyot_stop"]["shift"])), spec["lyot_stop"]["rotation_deg"]]
    image = eqx.filter_jit(lambda optics, offset_mas, xy: optics.image(optics.lyot_field(offset_mas), xy, 0.0, -2.0))
    weights = 1 / np.hypot(frames.sigma, 0.05 * frames.data).ravel()

    @functools.cache
    def aligned(x_percent, y_percent, rotation_deg):
        spec["lyot_stop"] |= {"shift": [x_percent / 100, y_percent / 100], "rotation_deg": rotation_deg}
        stop = outlines.block_mean(Instrument(spec, "moved").lyot_stop(192), 96)
        return dataclasses.replace(optics, lyot_stop=jnp.asarray(optics.cut(stop)))

    def misfit(p):
        offsets_mas = 10 * p[3:5] + dithers_mas - dithers_mas[0]
        model = np.ravel([image(aligned(*p[:3]), offset, frames.star_xy[0] + p[5:]) for offset in offsets_mas])
        design, values = (
            np.stack([model, np.ones_like(model)], axis=1) * weights[:, None],
            frames.data.ravel() * weights,
        )
        return design.astype(float) @ np.linalg.lstsq(design, values)[0] - values

    def slopes(p):
        return np.transpose([misfit(p + 0.03 * step) for step in np.eye(7)] - misfit(p)) / 0.03

    best = optimize.least_squares(misfit, np.zeros(7), slopes, ftol=1e-3).x
    print(f"shift {best[:2].round(2)}% of the pupil, rotation {best[2]:.2f} degrees")
    np.testing.assert_allclose(best[:3], packaged, atol=0.1)
