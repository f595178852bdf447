"""How a planet's image may differ from the PSF that was measured for it, at another time or through other optics."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import ndimage, optimize, special

from diffhci.core.errors import InputError
from diffhci.core.sky import pixel_positions

USUAL_ERROR = 0.04
"""The amount of each mode that the error of a measured PSF stays within two times out of three."""

MODES = 8
"""The core's width and its two elongations; the strength of the PSF's own wings; two rings; and a lopsided ring."""

# They give the modes amounts that one prior suits: 0.1 is 10% of the width, 5% of elongation, 40% of the wings, or a
# ring with 3% of the peak.
_ELONGATION, _WINGS, _RINGS = 0.5, 4.0, 0.3
_CORE_FWHM = 1.1  # the first dark ring of an Airy pattern is at 1.19
_RING_FWHM, _RING_WIDTH_FWHM = (1.1, 1.65), 0.28  # the second is the first bright ring, and as wide as that
_MOST_STRETCH = 0.5  # keeps a step of the fit from turning the image over
# Far below the peak, the flanks of real PSFs are rings and halo, which do not fix the core. The restored peak over the
# plateau shows that; or else the model's misfit of the flanks, over the plateau.
_MOST_CLIPPED, _MOST_MISFIT = 2.6, 0.08
_CORE_ERROR = 0.2  # of the light that is restored: what the model misses of a Moffat profile's core
_AIRY_HALF_MAXIMUM = 1.616  # the argument at which an Airy pattern falls to half


class PsfShape(NamedTuple):
    """The amounts of the modes that were fitted to a field's bright sources, and their covariance."""

    amounts: Float[np.ndarray, " mode"] = np.zeros(MODES)
    covariance: Float[np.ndarray, "mode mode"] = np.zeros((MODES, MODES))


def reshaped(psfs: Float[np.ndarray, "psf side side"], amounts: np.ndarray, fwhm_px: float) -> np.ndarray:
    """Return centred PSFs with these amounts of the modes. The core keeps its flux and its position."""
    width, along, across, wings, *rings = amounts
    half = psfs.shape[1] // 2
    x, y = np.moveaxis(pixel_positions(psfs.shape[1:]) - half, -1, 0) / fwhm_px
    radii, turns = np.hypot(x, y), np.arctan2(y, x)
    inner, outer = (np.exp(-(((radii - at) / _RING_WIDTH_FWHM) ** 2) / 2) for at in _RING_FWHM)
    added = rings[0] * inner + outer * (rings[1] + rings[2] * np.cos(turns) + rings[3] * np.sin(turns))
    psfs = (
        psfs * (1 - _WINGS * wings * np.expm1(-((radii / _CORE_FWHM) ** 6)))
        + _RINGS * added * psfs[:, [half]][..., [half]]
    )
    stretch = width * np.eye(2) + _ELONGATION * np.array([[along, across], [across, -along]])
    if stretch.any():
        inverse = np.linalg.inv(np.eye(2) + stretch.clip(-_MOST_STRETCH, _MOST_STRETCH))
        offset = half - inverse.sum(axis=1) * half
        stretched = [ndimage.affine_transform(psf, inverse, offset, mode="grid-constant") for psf in psfs]
        psfs = np.linalg.det(inverse) * np.array(stretched)
    return psfs.astype(np.float32)


def restored_core(psf: np.ndarray, clipped: np.ndarray) -> tuple[np.ndarray, float]:
    """Return a saturated PSF with its plateau replaced by a model of the core, and the fractional error of its flux.

    The model is an elliptical Airy pattern under a Gaussian taper, on a level halo. It is fitted to the flanks, and
    may not fall below the plateau.
    """
    xy, level = pixel_positions(psf.shape), psf[clipped].mean()
    middle_xy, radius_px = xy[clipped].mean(axis=0), math.sqrt(clipped.sum() / math.pi)
    flanks = ndimage.distance_transform_edt(~clipped) <= max(1.2 * radius_px, 2.5)
    flanks &= np.isfinite(psf)

    def core(p: np.ndarray, at_xy: np.ndarray) -> np.ndarray:
        peak, x, y, width, along, across, airy, halo = p
        radii = np.linalg.norm((at_xy - [x, y]) @ [[1 + along, across], [across, 1 - along]], axis=-1) / width
        phase = _AIRY_HALF_MAXIMUM * np.sqrt(airy) * radii + 1e-9
        return peak * (2 * special.j1(phase) / phase) ** 2 * 2 ** (-(1 - airy) * radii**2) + halo

    def misfit(p: np.ndarray) -> np.ndarray:
        gaps = core(p, xy[flanks]) - psf[flanks] / level
        return np.where(clipped[flanks], gaps.clip(max=0), gaps)

    bounds = [0.5, -np.inf, -np.inf, 0.3, -0.5, -0.5, 0, -0.2], [50, np.inf, np.inf, np.inf, 0.5, 0.5, 1, 0.4]
    fit = optimize.least_squares(misfit, [2, *middle_xy, radius_px, 0, 0, 0.5, 0], bounds=bounds)
    restored = np.where(clipped, np.maximum(level * core(fit.x, xy), psf), psf)
    if np.nanmax(restored) > _MOST_CLIPPED * level or np.sqrt(np.mean(fit.fun[~clipped[flanks]] ** 2)) > _MOST_MISFIT:
        raise InputError("Too much of the PSF's core is saturated to restore it. Give an unsaturated image.")
    # What the model misses in the flanks is smooth, so it averages down over a few sectors and not over the pixels.
    variance = np.sum(fit.fun**2) / len(fit.x) + 1e-12
    slopes = optimize.approx_fprime(
        fit.x, lambda p: level * core(p, xy[clipped]) @ restored[clipped] / np.nansum(restored**2)
    )
    precision = fit.jac.T @ fit.jac / variance + np.diag(12 / np.subtract(*bounds) ** 2)  # the bounds are a prior
    fitted = np.sqrt(slopes @ np.linalg.pinv(precision) @ slopes)
    return restored, math.hypot(fitted, _CORE_ERROR * (1 - np.nansum(psf * restored) / np.nansum(restored**2)))
