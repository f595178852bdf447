"""Small data sets built by hand, with NumPy and SciPy alone."""

import numpy as np
from scipy import ndimage, optimize

from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.sky import SkyGrid

SCALE_MAS, FWHM_PX = 10.0, 4.0
SIGMA_PX = FWHM_PX / 2.3548


def gaussian(shape, x, y, sigma_px=SIGMA_PX):
    rows, columns = np.indices(shape)
    return np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * sigma_px**2))


def adi_cube(rng, angles_deg, planets=(), size=65, star_xy=(32, 32)):
    """Static and slowly changing speckles, noise of one, and planets of (sep_mas, pa_deg, peak)."""
    halo = 1 + 30 * gaussian((size, size), *star_xy, 10)
    speckles = halo * ndimage.gaussian_filter(rng.normal(size=(4, size, size)), (0, SIGMA_PX, SIGMA_PX)) * 6
    amounts = np.c_[np.full(len(angles_deg), 5), rng.normal(size=(len(angles_deg), 3))]
    cube = 10 * halo + np.tensordot(amounts, speckles, axes=1) + rng.normal(size=(len(angles_deg), size, size))
    for sep_mas, pa_deg, peak in planets:
        for frame, turn in zip(cube, np.radians(pa_deg - np.asarray(angles_deg)), strict=True):
            x, y = star_xy[0] - sep_mas / SCALE_MAS * np.sin(turn), star_xy[1] + sep_mas / SCALE_MAS * np.cos(turn)
            frame += peak * gaussian(frame.shape, x, y)
    return cube


def speckled_image(rng, size=81):
    """An empty residual image: white noise and speckles, both rising towards the star."""
    halo = 1 + 6 * gaussian((size, size), size // 2, size // 2, 10)
    return halo * (rng.normal(size=(size, size)) + 3 * ndimage.gaussian_filter(rng.normal(size=(size, size)), 1.2))


def kepler_offset(elements, mjd):
    """(east, north) in mas by root finding and rotation matrices; elements in the order of ``Orbit``."""
    sma, ecc, inc, aop, pan, tau, mass, parallax = elements
    mean = 2 * np.pi * (((mjd - 58849) / (365.2568983840419 * np.sqrt(sma**3 / mass)) - tau) % 1)
    anomaly = optimize.brentq(lambda e: e - ecc * np.sin(e) - mean, 0, 2 * np.pi)
    in_plane = (np.cos(anomaly) - ecc + 1j * np.sqrt(1 - ecc**2) * np.sin(anomaly)) * np.exp(1j * np.radians(aop))
    on_sky = (in_plane.real + 1j * in_plane.imag * np.cos(np.radians(inc))) * np.exp(1j * np.radians(pan))
    return sma * parallax * np.array([on_sky.imag, on_sky.real])


def noise_map(rng, mjd, planets=(), *, half=40, sigma=1.0, noise=1.0, unit="Jy", band="K", masked=True):
    """A calibrated map of filtered white noise, with planets of (elements, flux)."""
    shape = (2 * half + 1,) * 2
    snr = noise * ndimage.gaussian_filter(rng.normal(size=shape), SIGMA_PX, mode="wrap") * 2 * np.sqrt(np.pi) * SIGMA_PX
    for elements, flux in planets:
        east, north = kepler_offset(elements, mjd) / SCALE_MAS
        snr += flux / sigma * gaussian(shape, half - east, half + north, np.sqrt(2) * SIGMA_PX)
    radius = np.hypot(*(np.indices(shape) - half))
    sigmas = np.where((radius > 6) & (radius <= half) | (not masked), sigma, np.nan)
    grid = SkyGrid(shape, (half, half), SCALE_MAS)
    return LikelihoodMap(snr * sigmas, sigmas, grid, FWHM_PX * SCALE_MAS, mjd, band, unit, name=f"map {mjd:g}")
