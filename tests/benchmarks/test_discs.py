"""Discs of dust grains in simulated and real frames: false planets, surface brightness, and a ring's error bars."""

import numpy as np
import pytest

import diffhci as dh
from tests import discs, speckle_noise
from tests.adi import load, with_planets
from tests.benchmarks.targets import known_miss, target
from tests.faults import BETA_PIC_B, as_assumed
from tests.jwst_injection import calints, independent_optics

SIMULATED = {"angles": speckle_noise.ANGLES_DEG, "psf": speckle_noise.PSF, "pixel_scale_mas": speckle_noise.SCALE_MAS}
GEOMETRY = ("radius_mas", "inc_deg", "pa_deg")


def test_discs_with_no_planet_seldom_give_one():
    """Half of the speckles are Gaussian and half Rician. The discs are eccentric, thick and forward-scattering."""
    chances, found = [], 0
    for k in range(200):
        cube = discs.sequence_with_disc(np.random.default_rng([23, k]), [None, 0][k % 2])[0]
        result = dh.reduce(cube, **SIMULATED)
        chances.append(result.candidates[0].false_alarm_prob)
        if chances[-1] < 0.01:
            print(k, result.headline(), result.extended)
        found += result.extended is not None
    print(f"\n{np.sum(np.less(chances, 0.01))} of 200 have a false planet; {found} discs were found")
    assert np.mean(np.less(chances, 0.01)) <= 0.03


def test_fields_with_no_disc_seldom_give_one():
    """Half have a planet, from near the threshold to ten times brighter. Where no light is found, no depth is lost."""
    found = 0
    for k in range(200):
        rng = np.random.default_rng([24, k])
        cube, sep_mas = speckle_noise.empty_sequence(rng, [None, 0][k % 2]), rng.uniform(100, 260)
        planet = sep_mas, rng.uniform(0, 360), (k % 4 > 1) * 25 * (200 / sep_mas) ** 2 * 10 ** rng.uniform()
        found += dh.reduce(with_planets(cube, **SIMULATED, planets=[planet]), nulls=0, **SIMULATED).extended is not None
    print(f"\nExtended light in {found} of 200 fields that have none")
    assert found <= 6


def random_ring(rng, radii_mas, fluxes):
    radius_mas = rng.uniform(*radii_mas)
    shape = {"width_mas": radius_mas * rng.uniform(0.04, 0.1), "g": rng.uniform(0, 0.5), "height": 0.01}
    geometry = radius_mas, rng.uniform(50, 80), rng.uniform(0, 180)
    return geometry, discs.grains(*geometry, **shape), np.exp(rng.uniform(*np.log(fluxes)))


def measured(result, geometry, dust, flux):
    """The mean surface brightness of the free image and of the ring over the true one, and the geometry in sigmas."""
    start = result.extended and result.extended.ring
    found = result.fit_disc(start or dh.Disc(flux / 2, 1.05 * geometry[0], 40, 60, geometry[2] + 5))
    misses = np.subtract([getattr(found.disc, name) for name in GEOMETRY], geometry)
    misses[2] = (misses[2] + 90) % 180 - 90
    true, grid = discs.surface_brightness(dust, flux, result.map), result.map.grid
    on = result.map.seen & (true > true[result.map.seen].max() / 4)
    free = result.extended.brightness[on].mean() / true[on].mean() if result.extended else np.nan
    ring = discs.through_beam(np.asarray(found.disc.image(grid)), result.map)[on].mean() / true[on].mean()
    return free, ring, *(misses / [getattr(found.errors, name) for name in GEOMETRY])


def check(label, rows):
    (free, ring), sigmas = np.transpose(rows)[:2], np.array(rows)[:, 2:]
    covered = np.mean(np.abs(sigmas) < 1, axis=0)
    print(
        f"\n{label}, {len(rows)} rings, {np.isfinite(free).sum()} found: free image {np.nanmean(free):.2f} +/- "
        f"{np.nanstd(free):.2f}, ring {ring.mean():.2f} +/- {ring.std():.2f}; covered {covered.round(2)}; "
        f"mean {sigmas.mean(axis=0).round(2)} and rms {np.sqrt(np.mean(sigmas**2, axis=0)).round(2)} in sigmas"
    )
    assert abs(np.nanmean(free) - 1) < 0.1 > abs(ring.mean() - 1)
    assert 0.55 <= covered.mean() <= 0.76
    target(np.all((covered >= 0.6) & (covered <= 0.76)))


@known_miss("The radius is covered 50% of the time, where 60 to 76% is wanted")
def test_rings_in_beta_pic(data, count=40, seed=22, method="trap"):
    """In every other frame, with errors of the PSF and of the centre of the sizes that ``reduce`` assumes."""
    cube, options = load(data)
    cube, rows = with_planets(cube, **options, planets=[(*BETA_PIC_B[:2], -BETA_PIC_B[2])]), []
    for rng in np.random.default_rng(seed).spawn(count):
        half = slice(rng.integers(2), None, 2)
        true, stated = as_assumed(options | {"angles": options["angles"][half]}, rng)
        geometry, dust, flux = random_ring(rng, (500, 1000), (4e3, 3e4))
        result = dh.reduce(discs.with_disc(cube[half], **true, dust=dust, flux=flux), method=method, nulls=0, **stated)
        rows.append(measured(result, geometry, dust, flux))
    check("beta Pic", rows)


@known_miss("The inclination is covered 30 to 43% of the time, and the angle 80 to 90%")
@pytest.mark.parametrize(("method", "count"), [("klip", 30), ("flip", 10)])
def test_rings_in_g_7_34(data, method, count, seed=22):
    """Through other optics than the fit's, in either roll, with the star off by its stated error."""
    optics, rows = independent_optics(data), []
    options = {"reference": dh.read(calints(data, 3)).science}
    options = {"calibration": dh.calibrate(options["reference"])} if method == "flip" else options
    rolls = [dh.read(calints(data, number)).science for number in (5, 6)]
    render = discs.through(optics)
    for k, rng in enumerate(np.random.default_rng(seed).spawn(count)):
        frames, (geometry, dust, flux) = rolls[k % 2], random_ring(rng, (900, 1900), (1e-3, 5e-3))
        light = render(frames, dust, rng.normal(size=2) * 7) * flux
        result = dh.reduce(frames.replace(data=frames.data + light), method=method, **options)
        rows.append(measured(result, geometry, dust, flux))
    check(f"G 7-34, {method}", rows)
