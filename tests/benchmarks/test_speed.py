"""Timings. Run alone, on an idle machine: ``bin/run pytest -s tests/benchmarks/test_speed.py``."""

import functools
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import diffhci as dh
from diffhci.core.sky import MAS_PER_RADIAN
from diffhci.flip.descent import Descent
from diffhci.flip.recipe import Stage
from diffhci.optics.instrument import Instrument
from diffhci.scene.psf_model import PSFModel, render
from tests.jwst_injection import calints

PUBLISHED_STEPS = 11_000


def timed(function):
    """Wall and CPU seconds."""
    start = np.array([time.perf_counter(), time.process_time()])
    jax.block_until_ready(function())
    return np.array([time.perf_counter(), time.process_time()]) - start


def plain_twin(instrument):
    """The star at the published sizes: 1024-pixel pupil, 2048-pixel FFTs, 21 wavelengths, 2 x 2 subpixels."""
    grid_m, throughput = instrument.filter_curve("F444W")
    wavelengths = np.linspace(grid_m[0], grid_m[-1], 43)[1::2]
    photons = np.interp(wavelengths, grid_m, throughput) / wavelengths
    pupil, stop, before = instrument.pupil(1024), instrument.lyot_stop(1024), instrument.telescope_opd_m(1024)
    after = instrument.static_opd_m(1024) + instrument.chromatic_opd_m(1024, wavelengths, photons / photons.sum())
    step_m, cycles = instrument.diameter_m / 1024, np.fft.fftfreq(2048)
    radii_arcsec = np.hypot(cycles, cycles[:, None]) * wavelengths[:, None, None] / step_m * MAS_PER_RADIAN / 1e3
    s = np.clip(instrument.spec["mask"]["sigma_per_arcsec"] * radii_arcsec, 1e-9, 7.01558667)
    angles = np.outer(instrument.pixel_scale_mas, np.arange(162) - 80.5) / 2 / MAS_PER_RADIAN
    weights = photons * wavelengths**-2 / np.sum(photons * wavelengths**-2)
    fixed = jax.device_put((pupil, stop, before, (wavelengths, weights, 1 - (2 * special.j1(s) / s) ** 2, after)))

    def image(opds, fixed):
        pupil, stop, before, by_wavelength = fixed

        def one(inputs):
            wavelength, weight, mask, after = inputs
            field = pupil / jnp.linalg.norm(pupil) * jnp.exp(2j * np.pi * (before + opds[0]) / wavelength)
            field = jnp.fft.ifft2(mask * jnp.fft.fft2(field, (2048, 2048)))[:1024, :1024]
            field *= stop * jnp.exp(2j * np.pi * (after + opds[1]) / wavelength)
            x, y = jnp.exp(2j * np.pi * angles[..., None] * (np.arange(1024) - 511.5) * step_m / wavelength)
            return weight * jnp.abs(y @ field @ x.T * step_m / wavelength) ** 2 * np.prod(angles[:, 1] - angles[:, 0])

        return jax.lax.map(one, by_wavelength).sum(axis=0).reshape(81, 2, 81, 2).sum(axis=(1, 3))

    return image, fixed


@pytest.fixture(scope="module")
def twin():
    """Wall and CPU seconds of its gradient step."""
    instrument = Instrument.load("MASK335R")
    model = PSFModel.nominal(instrument.coronagraph("F444W", (81, 81)), [[40, 40]], 1.0)
    ours = np.asarray(render(model))
    with jax.enable_x64(True):
        image, fixed = plain_twin(instrument)
        opds = jnp.zeros((2, 1024, 1024))
        theirs = np.asarray(jax.jit(image)(opds, fixed)) / float(model.optics.throughput)
        gradient = jax.jit(jax.grad(lambda opds, fixed: jnp.abs(image(opds, fixed) - ours).sum()))
        twin_cold, *twin = (timed(lambda: gradient(opds, fixed)) for _ in range(4))
    twin = np.min(twin, axis=0)
    print(f"\ntwin: cold {twin_cold[0]:.1f} s, warm {twin[0]:.2f} s ({twin[1]:.2f} CPU)")
    assert np.corrcoef(ours.ravel(), theirs.ravel())[0, 1] > 0.99  # the twin leaves out the detector's blur
    assert theirs.sum() == pytest.approx(ours.sum(), rel=0.03)
    return twin


def test_a_whole_reduction_against_the_published_run(data, twin):
    """From the files to the saved report. It comes first, so that the first run of each compiles what it needs."""
    jobs = {"one reference": ([5], [3]), "two rolls, library": ([5, 6], [1, 2, 3, 4])}
    for name, numbers in jobs.items():
        science, reference = ([calints(data, number) for number in part] for part in numbers)
        with tempfile.TemporaryDirectory() as folder:
            job = functools.partial(dh.reduce, science, reference=reference, out=Path(folder) / "out", overwrite=True)
            cold, warm = (timed(lambda job=job: job().headline())[0] for _ in range(2))
        published = PUBLISHED_STEPS * twin[0]
        print(f"{name}: cold {cold:.1f} s, {published / cold:.0f}x; warm {warm:.1f} s, {published / warm:.0f}x")
        assert published / cold > 500


def test_a_flip_step_against_the_published_sizes(twin):
    model = PSFModel.nominal(Instrument.load("MASK335R").coronagraph("F444W", (81, 81)), [[40, 40]], 1.0)
    ours = np.asarray(render(model))
    for name, rates in {"both OPDs": {"opd_before": 0.1, "opd_after": 0.1}, "cached": {"opd_after": 0.1}}.items():
        descent = Descent(model, Stage(name, 400, rates), 1.1 * ours, np.ones(ours.shape, bool))
        cold, warm = timed(lambda d=descent: d.run_to(1)), timed(lambda d=descent: d.run_to(301)) / 300
        ratio = twin / warm
        print(f"{name}: cold {cold[0]:.1f} s, warm {1e3 * warm[0]:.1f} ms; {ratio[0]:.0f}x wall, {ratio[1]:.0f}x CPU")
        assert ratio.min() > 100
