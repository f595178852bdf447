"""The centre of the star's halo, and what it says of the star's stated position.

A halo that is off centre by ``c`` has, on each circle, a first harmonic of ``c`` times its radial slope. Speckles add
as much to the next odd harmonics as to the first, so those measure the noise. Coma, dispersion and an offset mask move
whole rings, and so show as disagreement between rings. The star may be as far from their mean as they are.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy import ndimage, special

from diffhci.core.radial import robust_scatter
from diffhci.core.sky import room_px
from diffhci.stats.mixture import MixturePosterior, ScaleMixture

STATED_PX = ScaleMixture(widths=(0.15, 1.5, 8.0), chances=(0.85, 0.147, 0.003))
"""The error of a stated centre, per axis. Most are measured, some count pixels another way, and a few are guesses."""

# Nearer to the star, a circle holds too few speckles to measure its noise. Further out the halo is flat, or windblown.
_FIRST_FWHM, _REACH_FWHM = 1.5, 12
_RING_FWHM = 2.0  # wider than a speckle of the smoothed frame, so that rings are independent
_CIRCLES, _AZIMUTHS = 12, 256  # in each ring; they sample speckles at that reach
_NOISE_HARMONICS = [3, 5]
_LEAST_SLOPE_POWER = 10.0  # a squared slope, over that of the noise, which speckles alone give in 0.5% of the rings
_DISAGREEMENT_FWHM = np.geomspace(0.01, 0.5, 12)  # the range of the log-uniform prior on the rings' disagreement
_OUTLIER_SIGMA = 3.0  # a companion or a hot pixel counts as no more than this
_KEPT_CHANCE = 0.2  # a stated centre is kept while it has this chance of having been well measured
_MOST_STEPS, _SETTLED_PX = 12, 0.005


class Centre(NamedTuple):
    """A measurement of the star's pixel, as a sum of Gaussians that each have one error on both axes."""

    xy: Float[np.ndarray, "component 2"]
    errors_px: Float[np.ndarray, " component"]
    chances: Float[np.ndarray, " component"]

    @classmethod
    def of_halo(cls, image: np.ndarray, usable: np.ndarray, guess_xy: np.ndarray, fwhm_px: float) -> Self | None:
        """Measure the centre of the halo in a typical frame, or return None if no halo stands out from its speckles."""
        stretched = usable * np.arcsinh(image / (np.abs(image).mean() or 1))
        cover = ndimage.gaussian_filter(usable * 1.0, fwhm_px / 2)
        smooth = np.where(cover > 0.5, ndimage.gaussian_filter(stretched, fwhm_px / 2) / cover.clip(min=0.5), np.nan)
        xy, found = np.asarray(guess_xy, float), None
        for _ in range(_MOST_STEPS):
            offsets_px, variances = _ring_offsets(smooth, xy, fwhm_px)
            if not len(offsets_px):
                return None
            found = cls._pooled(xy + offsets_px, variances, fwhm_px * _DISAGREEMENT_FWHM)
            step_px = found.mean_xy - xy
            if (length_px := np.linalg.norm(step_px)) < _SETTLED_PX:
                break
            xy = xy + step_px * min(fwhm_px / length_px, 1)
        return found

    @classmethod
    def _pooled(cls, xy: np.ndarray, variances: np.ndarray, disagreements_px: np.ndarray) -> Self:
        """Combine the rings' centres, for each amount by which rings may truly differ."""
        weights = 1 / (variances + disagreements_px[:, None] ** 2)
        totals = weights.sum(axis=1)
        means = weights @ xy / totals[:, None]
        misfits = np.sum(weights * np.sum((xy - means[:, None]) ** 2, axis=-1), axis=1)
        chances = special.softmax(np.log(weights).sum(axis=1) - np.log(totals) - misfits / 2)
        return cls(means, np.sqrt(1 / totals + disagreements_px**2), chances)

    @property
    def mean_xy(self) -> np.ndarray:
        """The mean of the measurement."""
        return self.chances @ self.xy

    @property
    def error_px(self) -> float:
        """Its standard deviation on each axis."""
        return float(np.sqrt(self.chances @ (self.errors_px**2 + np.mean((self.xy - self.mean_xy) ** 2, axis=1))))


def checked_centre(
    stated_xy: np.ndarray, found: Centre | None, prior: ScaleMixture = STATED_PX
) -> tuple[np.ndarray, float]:
    """Return the correction to a stated centre, and the error that is left on each axis, in pixels.

    The stated centre stands unless it is clearly wrong. Either way, the error counts the chance of the other case.
    """
    if found is None:
        return np.zeros(2), float(np.sqrt(np.dot(prior.chances, np.square(prior.widths))))
    each = [
        MixturePosterior.of(prior, np.eye(2) / error_px, (xy - stated_xy) / error_px)
        for xy, error_px in zip(found.xy, found.errors_px, strict=True)
    ]
    log_evidence, means, covariances = map(np.concatenate, zip(*each, strict=True))
    measured = np.log(found.chances + 1e-300) - 2 * np.log(found.errors_px)
    posterior = MixturePosterior(log_evidence + np.repeat(measured, len(prior.widths)), means, covariances)
    shift_px = np.zeros(2) if posterior.weights[:: len(prior.widths)].sum() > _KEPT_CHANCE else posterior.mean
    return shift_px, float(np.sqrt(np.trace(posterior.scatter_about(shift_px)) / 2))


def _ring_offsets(image: np.ndarray, xy: np.ndarray, fwhm_px: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset of the halo from ``xy`` in each ring that has a slope; and its variance."""
    if (count := int((min(_REACH_FWHM, room_px(xy, image.shape) / fwhm_px) - _FIRST_FWHM) / _RING_FWHM)) < 1:
        return np.zeros((0, 2)), np.zeros(0)
    radii_px = (_FIRST_FWHM + _RING_FWHM * (np.arange(count * _CIRCLES) + 0.5) / _CIRCLES) * fwhm_px
    places = complex(*xy) + radii_px[:, None] * np.exp(2j * np.pi * np.arange(_AZIMUTHS) / _AZIMUTHS)
    circles = ndimage.map_coordinates(image, [places.imag, places.real], order=1)
    whole = np.isfinite(circles).mean(axis=1) > 0.75
    harmonics = np.zeros((len(circles), max(_NOISE_HARMONICS) + 1), complex)
    for k in np.flatnonzero(whole):
        change = np.nan_to_num(circles[k] - (level := np.nanmedian(circles[k])))
        most = _OUTLIER_SIGMA * robust_scatter(change)
        harmonics[k] = np.fft.ifft(level + change.clip(-most, most))[: harmonics.shape[1]]
    slopes = np.gradient(harmonics, radii_px, axis=0) * ndimage.binary_erosion(whole, border_value=1)[:, None]

    def by_ring(values: np.ndarray) -> np.ndarray:
        return (radii_px * values.T).T.reshape(count, _CIRCLES, -1).sum(axis=1)

    def noise(values: np.ndarray) -> np.ndarray:
        return ndimage.uniform_filter1d(by_ring(np.abs(values[:, _NOISE_HARMONICS]) ** 2).mean(axis=1), 3)

    # Speckles give the mean of a circle a slope too, which says nothing of the centre.
    power = by_ring(slopes[:, 0].real ** 2)[:, 0]
    sloped = power > _LEAST_SLOPE_POWER * noise(slopes)
    offsets = -2 * by_ring(slopes[:, 0].real * harmonics[:, 1])[sloped, 0] / power[sloped]
    # The samples of one ring are taken to move together, as a speckle is about as wide.
    return np.c_[offsets.real, offsets.imag], 2 * noise(harmonics)[sloped] / power[sloped]
