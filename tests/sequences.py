"""Sequences of epochs with awkward noise, built with NumPy and SciPy alone."""

import dataclasses

import numpy as np
from scipy import ndimage, special, stats

from tests.synthetic import SCALE_MAS, SIGMA_PX, gaussian, kepler_offset, noise_map

DATES = (58000, 58500, 59100, 59600, 60200)
SYSTEM = {"mass_msun": 1.0, "parallax_mas": 30.0, "sma_au": (5, 14)}
B, C = (9.0, 0.3, 50.0, 30.0, 100.0, 0.3, 1.0, 30.0), (11.0, 0.1, 150.0, 200.0, 20.0, 0.7, 1.0, 30.0)


def sequence(seed, planets=(), dates=DATES, *, fixed=0.0, dof=None, **options):
    """``fixed`` of the variance is the same in every epoch. With ``dof``, the rest has Student's distribution."""
    rng = np.random.default_rng(seed)
    common, maps = noise_map(rng, 0, **options), []
    for mjd in dates:
        own = noise_map(rng, mjd, **options)
        snr = own.snr if dof is None else stats.t.ppf(special.ndtr(own.snr), dof) * np.sqrt(1 - 2 / dof)
        flux = (np.sqrt(1 - fixed) * snr + np.sqrt(fixed) * common.snr) * own.sigma
        maps.append(with_sources(dataclasses.replace(own, flux=flux), [(kepler_offset(e, mjd), f) for e, f in planets]))
    return maps


def with_sources(likelihood, sources):
    """Sources of ((east, north), flux), each as wide as a Gaussian PSF filtered with itself."""
    grid, snr = likelihood.grid, likelihood.snr
    for (east, north), flux in sources:
        x, y = grid.star_xy[0] - east / grid.pixel_scale_mas, grid.star_xy[1] + north / grid.pixel_scale_mas
        sigma = ndimage.map_coordinates(likelihood.sigma, [[y], [x]], order=0, cval=np.nan)[0]
        width = np.sqrt(2) * likelihood.fwhm_mas / 2.3548 / grid.pixel_scale_mas
        snr = snr + np.nan_to_num(flux / sigma) * gaussian(grid.shape, x, y, width)
    return dataclasses.replace(likelihood, flux=snr * likelihood.sigma)


def with_disc(likelihood, snr, *, radius_mas=280, flattening=0.35, pa_deg=40):
    """The bright edge of an inclined ring, whose near side scatters more light."""
    east, north = np.moveaxis(likelihood.grid.offsets_mas(), -1, 0)
    sky = (north + 1j * east) * np.exp(-1j * np.radians(pa_deg))
    plane = sky.real + 1j * sky.imag / flattening
    ring = np.exp(-0.5 * ((abs(plane) - radius_mas) / SCALE_MAS) ** 2) * (1 + np.sin(np.angle(plane) + 0.7)) ** 2
    ring = ndimage.gaussian_filter(ring, np.sqrt(2) * SIGMA_PX)
    return dataclasses.replace(
        likelihood, flux=likelihood.flux + snr * likelihood.sigma * ring / ring[likelihood.seen].max()
    )


def miss_mas(track, elements, dates=DATES):
    return np.linalg.norm(track.offsets_mas - [kepler_offset(elements, mjd) for mjd in dates], axis=-1).max()


def random_elements(rng, sma_au, mass=1.0, parallax=30.0, max_ecc=0.95):
    """Log-uniform in size, uniform in eccentricity, isotropic."""
    size, inc = np.exp(rng.uniform(*np.log(sma_au))), np.degrees(np.arccos(rng.uniform(-1, 1)))
    return size, rng.uniform(0, max_ecc), inc, *rng.uniform(0, 360, 2), rng.uniform(), mass, parallax
