"""Pixel weights for the matched filter, from the residuals themselves."""

import numpy as np
from scipy import ndimage

from diffhci.core.frames import Frames
from diffhci.core.radial import radial_scatter, robust_scatter

_MAX_SAMPLES = 100_000
_TAIL_DOF = 5


def pixel_weights(frames: Frames, starlight: np.ndarray, residual: np.ndarray, fwhm_mas: float) -> np.ndarray:
    """Inverse variances: a radial profile, times a factor per frame, times powers of starlight and error.

    The model has too few parameters to follow a planet or a single speckle. It need only be roughly
    right, since the map's noise is rescaled afterwards.
    """
    sep_mas, good = frames.separations_mas(), frames.good
    residual = np.where(good, residual, np.nan)
    scatter = radial_scatter(residual, sep_mas, fwhm_mas).astype(np.float32)
    by_frame = [robust_scatter(image[np.isfinite(image) & (image != 0)]) for image in residual / scatter]
    scatter = scatter * np.array(by_frame, np.float32)[:, None, None]

    brightness = np.abs(ndimage.gaussian_filter(starlight.mean(axis=0), 0.7)) + scatter.mean(axis=0)
    error = np.where(good, frames.sigma, 0).sum(axis=0) / np.maximum(good.sum(axis=0), 1)
    error = np.maximum(error, ndimage.median_filter(error, 3)) + 1e-30
    features = np.stack(
        [np.ones(sep_mas.shape)]
        + [np.log(image / radial_scatter(image, sep_mas, fwhm_mas)) for image in (brightness, error)],
        axis=-1,
    ).clip(-3, 3)
    usable = np.flatnonzero(good & (residual != 0))
    usable = usable[:: 1 + usable.size // _MAX_SAMPLES]
    powers = _fit_log_variance(
        features.reshape(-1, 3)[usable % sep_mas.size], (residual / scatter).flat[usable]
    )
    return np.nan_to_num(good / (scatter**2 * np.exp(features @ powers))).astype(np.float32)


def _fit_log_variance(features: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Fisher scoring for a Student likelihood whose log variance is linear in the features."""
    powers, solver = np.zeros(features.shape[1]), np.linalg.pinv(features, rcond=1e-4)
    for _ in range(12):
        squared = values**2 * np.exp(-features @ powers)
        powers += solver @ ((_TAIL_DOF + 1) * squared / (_TAIL_DOF + squared) - 1)
    powers[0] += 2 * np.log(robust_scatter(values * np.exp(-features @ powers / 2)))
    return powers
