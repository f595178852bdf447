"""What the reference stars say of the static image: the part of the starlight that the optical model misses.

Residuals here are ``Frames`` whose data are the frames less their models, scaled to the science star's brightness.
"""

import numpy as np
from scipy import ndimage
from scipy.cluster import hierarchy

from diffhci.core.frames import Frames
from diffhci.core.gaussian import StackNoise
from diffhci.detection.spikes import find_spikes

_MAX_GROUPS = 3
_SAME_PIXELS_PX = 0.25
_PATTERN = 0.04  # of the starlight: the pixel-scale pattern that real frames have, and the optics lack
_SCREENING_SCALE = 5.0
_UNEXPLAINED, _WORSE = 1.7, 2.0


def without_spikes(residuals: Frames, starlight: np.ndarray, fwhm_mas: float) -> Frames:
    """With gross hot pixels and cosmic rays masked, before they can spread."""
    whitened = residuals.data / np.hypot(residuals.sigma, 2 * _PATTERN * starlight)
    return residuals.masked(find_spikes(residuals, whitened, fwhm_mas))


def aligned(reference: Frames, science: Frames, starlight: np.ndarray) -> tuple[Frames, np.ndarray]:
    """One reference's residual on the science frames' pixels, and the shift that took it there.

    Errors in the optics move with the star, and the detector's pattern does not. So a star that lies elsewhere
    may have been dithered, cut out differently or resampled, and whichever shift matches best is taken.
    """
    apart = science.star_xy.mean(axis=0) - reference.star_xy[0]
    if np.abs(apart).max() < _SAME_PIXELS_PX:
        return reference, np.zeros(2)
    target = merged(science)
    level = np.hypot(target.sigma[0], _PATTERN * starlight)

    def likeness(moved: Frames) -> float:
        both = target.good[0] & moved.good[0]
        return np.corrcoef([np.clip(frame.data[0] / level, -5, 5)[both] for frame in (target, moved)])[0, 1]

    options = [(reference.shifted(shift), shift) for shift in np.unique([0 * apart, apart.round(), apart], axis=0)]
    return max(options, key=lambda option: likeness(option[0]))


def merged(frames: Frames) -> Frames:
    """The weighted mean, with weights so smooth that each pixel's own noise does not enter them."""
    levels = [
        ndimage.median_filter(np.where(good, s, s[good].max()), 3)
        for s, good in zip(frames.sigma, frames.good, strict=True)
    ]
    weights = frames.good / np.square(levels, dtype=float)
    weights /= np.maximum(weights.sum(axis=0), 1e-300)
    variance = np.sum((weights * np.where(frames.good, frames.sigma, 0)) ** 2, axis=0, keepdims=True)
    mean = frames[0].replace(data=np.sum(weights * frames.data, axis=0, keepdims=True), sigma=np.sqrt(variance))
    return mean.masked(variance == 0)


def screened(references: Frames, science: Frames, modes: np.ndarray, starlight: np.ndarray) -> list[np.ndarray]:
    """The usable references, as the indices of at most three groups of similar ones.

    A reference is set aside if, beside the science frames, it has far more light than its noise and the modes
    explain, and another does much better. A disc or a companion of its own does that.
    """
    target = merged(science)
    level = np.hypot(target.sigma[0], 0.1 * _PATTERN * starlight).astype(float)
    noise = StackNoise(modes, level.reshape(1, 1, -1) ** -2, np.full((1, len(modes)), _SCREENING_SCALE))
    left, expected, fitted = [], [], []
    for k in range(len(references)):
        both = references.good[k] & target.good[0]
        difference = (both * (references.data[k] - target.data[0])).reshape(1, -1)
        model = noise.amounts(difference) @ modes
        smooth = ndimage.gaussian_filter(both * (difference - model).reshape(level.shape) / level, 1.0)
        left.append(4 * np.pi * np.mean(smooth[both] ** 2))  # one, for white noise of ``level``
        expected.append(1 + np.mean((references.sigma[k][both] / level[both]) ** 2))
        fitted.append(model[0] / level.ravel())
    kept = np.flatnonzero((np.divide(left, expected) < _UNEXPLAINED) | (np.array(left) < _WORSE * min(left)))
    if len(kept) <= _MAX_GROUPS:
        return list(kept[:, None])
    labels = hierarchy.fcluster(hierarchy.ward(np.array(fitted)[kept]), _MAX_GROUPS, "maxclust")
    return [kept[labels == label] for label in np.unique(labels)]
