"""Discs made of dust grains, with the profiles of GRaTeR, and none of diffhci's code."""

import functools

import jax
import numpy as np
from scipy import ndimage, signal, stats

from tests import speckle_noise
from tests.jwst_injection import HALF, SCALE_MAS


def grains(radius_mas, inc_deg, pa_deg, *, slopes=(10, 8), height=0.02, g=0.0, ecc=0.0, aop_deg=0.0, width_mas=None):
    """The east and north of each grain, and its share of the light. A ``width_mas`` gives a Gaussian ring."""
    size, anomaly, rise = stats.qmc.Sobol(3, seed=0).random(2**16).T.clip(1e-6, 1 - 1e-6)
    anomaly, inc, pa = 2 * np.pi * anomaly, np.radians(inc_deg), np.radians(pa_deg)
    if width_mas is None:
        size = 0.6 + 1.1 * size
        light = (size ** (-2 * slopes[0]) + size ** (2 * slopes[1])) ** -0.5 * size
    else:
        light = size = 1 + width_mas / radius_mas * stats.norm.ppf(size)
    distance = radius_mas * size * (1 - ecc**2) / (1 + ecc * np.cos(anomaly - np.radians(aop_deg)))
    x, y, z = distance * np.cos(anomaly), distance * np.sin(anomaly), distance * height * stats.norm.ppf(rise)
    towards_us = (y * np.sin(inc) - z * np.cos(inc)) / np.hypot(distance, z)
    light = light * (1 + g**2 - 2 * g * towards_us) ** -1.5 * size / distance
    across = y * np.cos(inc) + z * np.sin(inc)
    return x * np.sin(pa) + across * np.cos(pa), x * np.cos(pa) - across * np.sin(pa), light / light.sum()


def binned(dust, shape, star_xy, scale_mas, angle_deg=0.0):
    """The grains on the pixels of a frame whose +y axis has this position angle, each shared among four."""
    east, north, light = dust
    turn = np.radians(angle_deg)
    x = star_xy[0] - (east * np.cos(turn) - north * np.sin(turn)) / scale_mas
    y = star_xy[1] + (north * np.cos(turn) + east * np.sin(turn)) / scale_mas
    image = np.zeros(shape[0] * shape[1])
    for column, row in ((np.floor(x) + i, np.floor(y) + j) for i in (0, 1) for j in (0, 1)):
        inside = (column >= 0) & (column < shape[1]) & (row >= 0) & (row < shape[0])
        shares = light * (1 - abs(x - column)) * (1 - abs(y - row))
        image += np.bincount((row * shape[1] + column)[inside].astype(int), shares[inside], image.size)
    return image.reshape(shape)


def with_disc(cube, angles, psf, pixel_scale_mas, dust, flux):
    """A sequence whose star is on its middle pixel, with this dust added."""
    middle = np.array(cube.shape[:0:-1]) // 2
    images = np.array([binned(dust, cube.shape[1:], middle, pixel_scale_mas, angle) for angle in angles])
    return np.float32(cube + flux * signal.fftconvolve(images, psf[None], "same", axes=(1, 2)))


def random_disc(rng):
    """Dust and its flux for the fields of ``speckle_noise``: from too faint to see, to brighter than the halo."""
    shape = {"slopes": rng.uniform(4, 15, 2), "height": rng.uniform(0.01, 0.05), "g": rng.uniform(0, 0.6)}
    shape |= {"ecc": rng.uniform(0, 0.15), "aop_deg": rng.uniform(0, 360)}
    geometry = rng.uniform(110, 230), np.degrees(np.arccos(rng.uniform(0, 0.85))), rng.uniform(0, 360)
    return grains(*geometry, **shape), 10 ** rng.uniform(2.3, 4.3)


def sequence_with_disc(rng, coherent=None):
    cube, (dust, flux) = speckle_noise.empty_sequence(rng, coherent), random_disc(rng)
    return with_disc(cube, speckle_noise.ANGLES_DEG, speckle_noise.PSF, speckle_noise.SCALE_MAS, dust, flux), dust, flux


def through_beam(image, likelihood):
    """The surface brightness of an image of flux per pixel, through a Gaussian of the map's FWHM."""
    scale_mas = likelihood.grid.pixel_scale_mas
    return ndimage.gaussian_filter(image, likelihood.fwhm_mas / 2.3548 / scale_mas) / (scale_mas / 1e3) ** 2


def surface_brightness(dust, flux, likelihood):
    grid = likelihood.grid
    return through_beam(flux * binned(dust, grid.shape, grid.star_xy, grid.pixel_scale_mas), likelihood)


def through(optics):
    """A function that images dust in a NIRCam frame. Each patch of it has a PSF propagated from its own middle."""

    @jax.jit
    def psf(offset_px):
        field = optics.lyot_field(offset_px * SCALE_MAS)
        return optics.image(field, HALF - offset_px) / optics.throughput

    cached = functools.cache(lambda x, y: np.asarray(psf(np.float32([x, y]))))

    def render(frames, dust, star_error_mas):
        star_xy, light = frames.star_xy[0], np.zeros(frames.shape)
        x, y = (frames.pixel(np.c_[dust[0], dust[1]][:, None] + star_error_mas)[:, 0] - star_xy).T
        step_px = np.where(np.hypot(x, y) < 16, 1, 3)[:, None]  # the PSF changes fastest on the mask's edge
        nodes = np.round(np.c_[x, y] / step_px).astype(int) * step_px
        for node in np.unique(nodes, axis=0):
            own = (nodes == node).all(axis=1)
            image = binned((-x[own], y[own], dust[2][own]), frames.shape, star_xy, 1.0)
            light += signal.fftconvolve(image, cached(*node.tolist()), "same")
        return np.float32(light[None] / frames.jy_per_count)

    return render
