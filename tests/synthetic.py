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


def spectral_cube(rng, psfs, wavelengths_um, angles_deg, planets=(), size=81):
    """``[channel, frame, y, x]``, with noise of one. Planets are (sep_px, pa_deg, fluxes).

    Speckles are copies of each channel's PSF, at places that scale with the wavelength. Their brightness has a
    still part and one that drifts in time, and both change a little with wavelength.
    """
    count, half, wide = 500, psfs.shape[1] // 2, size + psfs.shape[1]
    radii, turns = rng.uniform(0, 0.75 * size, count), rng.uniform(0, 2 * np.pi, count)
    drift = np.cumsum(rng.normal(size=(2, len(angles_deg), count)), axis=1) / np.sqrt(len(angles_deg))
    still, halo = rng.exponential(size=(2, 1, count)), 300 / (1 + (radii / 12) ** 2) / psfs.max()
    waves = -2j * np.pi * np.fft.fftfreq(wide)
    cube = np.zeros((len(psfs), len(angles_deg), size, size))
    for k, (psf, stretch) in enumerate(zip(psfs, wavelengths_um / wavelengths_um.max(), strict=True)):
        amounts = halo * np.tensordot([1, 0.5 * (1 - stretch)], still + 0.4 * drift, 1)
        for t, angle in enumerate(angles_deg):
            on_sky = np.reshape([(s, np.radians(pa - angle) + np.pi / 2, f[k]) for s, pa, f in planets], (-1, 3)).T
            r, turn, flux = np.hstack([[stretch * radii, turns, amounts[t]], on_sky])
            x, y = size // 2 - half + r * np.cos(turn), size // 2 - half + r * np.sin(turn)
            near = (np.minimum(x, y) > -2 * half) & (np.maximum(x, y) < size)
            shifts = np.exp(np.outer(waves, y[near])) * flux[near] @ np.exp(np.outer(x[near], waves))
            cube[k, t] = np.fft.ifft2(shifts * np.fft.fft2(psf, (wide, wide))).real[:size, :size]
    return np.float32(cube + rng.normal(size=cube.shape))


def methane(wavelengths_um):
    """Like a T dwarf in Y and J: two peaks, with next to nothing between them."""
    return (
        0.05
        + 0.6 * np.exp(-(((wavelengths_um - 1.07) / 0.035) ** 2))
        + np.exp(-(((wavelengths_um - 1.27) / 0.04) ** 2))
    )
