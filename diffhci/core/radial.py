"""Robust statistics against separation from the star."""

import numpy as np
from scipy import ndimage

MEDIAN_OF_HALF_NORMAL = 0.6745  # the median absolute value of a standard normal variable


def robust_scatter(values: np.ndarray) -> float:
    """Return the standard deviation about zero from the median absolute value, so that sources barely count."""
    half = np.size(values) // 2
    parted = np.partition(np.abs(values), half, axis=None)  # one index is several times quicker than np.median's three
    return float(parted[half] + parted[: len(parted) - half].max()) / 2 / MEDIAN_OF_HALF_NORMAL


def radial_scatter(values: np.ndarray, sep: np.ndarray, width: float) -> np.ndarray:
    """Return the :func:`robust_scatter` of ``[..., y, x]`` in overlapping rings ``width`` wide, as a smooth image.

    NaNs are left out, and so are exact zeros, which are masked or padded pixels.
    """
    ring = np.round(2 * sep / width).astype(int)
    order = np.argsort(ring, axis=None)
    edges = np.searchsorted(ring.ravel()[order], np.arange(-1, ring.max() + 3))
    by_ring = values.reshape(-1, sep.size)[:, order]
    rings, log_scatter = [], []
    for k in range(ring.max() + 1):
        inside = by_ring[:, edges[k] : edges[k + 3]]
        inside = inside[np.isfinite(inside) & (inside != 0)]
        if inside.size >= 8:
            rings.append(k)
            log_scatter.append(np.log(robust_scatter(inside)))
    if not rings:
        return np.full(sep.shape, np.nan)
    smooth = ndimage.gaussian_filter1d(np.array(log_scatter), 0.7, mode="nearest")
    return np.exp(np.interp(2 * sep / width, rings, smooth))
