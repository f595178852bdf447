"""The shared step that takes a map's noise level from the map itself."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage, stats

from diffhci.core.sky import SkyGrid, polar_from_offset
from diffhci.core.tails import significance
from diffhci.stats.correlation import correlation_area
from diffhci.stats.tail_correction import TailCorrection, fit_tail_correction

EXCLUSION_FWHM = 1.5
"""Pixels this near to a position, or to a source, say nothing about the noise there."""

# A ring's Gaussian width in FWHM, and as a share of the separation where that is less. Wider rings hold more samples,
# but follow the noise less closely.
_RING_FWHM, _RING_SHARE = 0.75, 0.2
_MOST_EXCLUDED = 0.5  # the most of the map that the gaps round sources may add up to
_SECTORS = 8  # the parts that are held out in turn to check the rescaling
_MODEL_MARGIN = 1.2  # near the star, real frames scatter this much more about a noise model than the whole map does
_MODEL_DOUBTED = 0.1  # a ring whose noise the model makes less likely than this starts to lose its support


@dataclasses.dataclass(frozen=True)
class Rescaling:
    """The scatter of a raw S/N map at each position, and how well that is known.

    Attributes:
        factor: The scatter at each position, by which the raw S/N is divided.
        ring_dof: The degrees of freedom behind that scatter.
        deviates: Each position's significance within its ring, before any tail correction; NaN near sources.
        tails: The tail correction, where the noise itself does not pass for Gaussian.
        scatter_before: The raw map's own scatter.
        scatter_held_out: The scatter of each eighth of the field, rescaled by the other seven, pooled.
        samples: The number of independent positions behind those two.
    """

    factor: np.ndarray
    ring_dof: np.ndarray
    deviates: np.ndarray
    tails: TailCorrection
    scatter_before: float
    scatter_held_out: float
    samples: float

    @property
    def dof(self) -> np.ndarray:
        """The Student degrees of freedom at each position, for the ring's samples and the tails together."""
        return 1 / (1 / self.ring_dof + self.tails.inverse_dof)

    @property
    def tail_dof(self) -> float:
        """The fewest Student degrees of freedom that the noise itself has anywhere."""
        heaviest = float(self.tails.inverse_dof[np.isfinite(self.deviates)].max())
        return 1 / heaviest if heaviest else math.inf


def rescale(
    snr: np.ndarray,
    grid: SkyGrid,
    fwhm_mas: float,
    sources_mas: np.ndarray,
    sources_snr: np.ndarray,
    model_dof: float = 0.0,
    nulls: Sequence[np.ndarray] = (),
    confused: Any = False,
) -> Rescaling:
    """Measure the rms of ``snr`` at each position's separation, leaving out that position and the sources.

    With the position left out, ``snr / factor`` follows Student's law (Mawet et al. 2014, ApJ 792, 97).
    The degrees of freedom count independent samples in the ring, from the map's own correlations.
    They are lowered further where the map's tails are heavier than that law. If ``snr`` comes from a model
    of how the noise changes with separation, that model is worth ``model_dof`` more samples in each ring.
    Positions that are ``confused`` by extended light say nothing of the tails.
    """
    offsets_mas = grid.offsets_mas()
    sep, fwhm_px = _in_ring_widths(grid.separations_mas() / fwhm_mas), fwhm_mas / grid.pixel_scale_mas
    empty = np.isfinite(snr)
    # The brighter a source, the further out the errors in its template stand above the noise. Near the star, though, a
    # wide gap would leave too little of the ring, and so would many gaps in a crowded field.
    wanted = np.minimum(1 + sources_snr / 8, np.linalg.norm(sources_mas, axis=-1) / fwhm_mas / 3)
    radii_fwhm = np.clip(wanted, EXCLUSION_FWHM, 2 * EXCLUSION_FWHM)
    share = np.pi * np.sum((radii_fwhm * fwhm_px) ** 2) / empty.sum()
    for source_mas, radius_fwhm in zip(sources_mas, radii_fwhm / np.sqrt(max(share / _MOST_EXCLUDED, 1)), strict=True):
        empty &= np.linalg.norm(offsets_mas - source_mas, axis=-1) > radius_fwhm * fwhm_mas
    power = np.where(empty, snr, 0) ** 2

    factor, pixels = _ring_noise(snr, empty, sep, fwhm_px)
    area_px = correlation_area(np.where(empty, snr / factor, np.nan), fwhm_px)
    dof = np.maximum(pixels / area_px, 1)
    expected = _MODEL_MARGIN**2 * np.median(power[empty]) / stats.chi2.median(1)
    added = model_dof * np.minimum(stats.f.sf(factor**2 / expected, dof, max(model_dof, 1)) / _MODEL_DOUBTED, 1)
    share, dof = added / (dof + added), dof + added
    factor = np.sqrt((1 - share) * factor**2 + share * expected)
    deviates = np.where(empty & np.logical_not(confused), significance(snr / factor, dof), np.nan)
    tails = fit_tail_correction(deviates, nulls, grid.separations_mas() / fwhm_mas, fwhm_px, area_px)

    sector = (polar_from_offset(offsets_mas)[1] * _SECTORS // 360).astype(int)
    held_out = []
    for k in range(_SECTORS):
        others = empty & (sector != k)
        variance = _ring_sum(power * others, sep) / np.maximum(_ring_sum(others, sep), 1e-9)
        variance += np.nan_to_num(share) * (expected - variance)
        held_out.append((power / np.maximum(variance, 1e-30))[empty & (sector == k)])
    scatters = (math.sqrt(np.mean(values)) for values in (power[empty], np.concatenate(held_out)))
    return Rescaling(factor, dof, deviates, tails, next(scatters), next(scatters), float(empty.sum() / area_px))


def null_deviates(snr: np.ndarray, grid: SkyGrid, fwhm_mas: float, ring_dof: np.ndarray) -> np.ndarray:
    """Return :attr:`Rescaling.deviates` for a raw null map, whose peaks are all noise.

    ``ring_dof`` is the real map's.
    """
    sep = _in_ring_widths(grid.separations_mas() / fwhm_mas)
    return significance(snr / _ring_noise(snr, np.isfinite(snr), sep, fwhm_mas / grid.pixel_scale_mas)[0], ring_dof)


def _ring_noise(snr: np.ndarray, empty: np.ndarray, sep: np.ndarray, fwhm_px: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the rms round each position's ring, and the number of pixels behind it."""
    power = np.where(empty, snr, 0) ** 2
    ring = np.stack([_ring_sum(power, sep), _ring_sum(empty, sep)])
    squared_weights = _ring_sum(empty, sep, math.sqrt(0.5))
    near = _nearby_sums(power, empty, sep, EXCLUSION_FWHM * fwhm_px)
    apart = ring - near[:2]
    total, weight = np.where(apart[1] > 1, apart, np.nan)
    factor = np.sqrt(np.maximum(total, 1e-30) / weight)

    return factor, weight**2 / np.maximum(squared_weights - near[2], 1)


def _in_ring_widths(sep_fwhm: np.ndarray) -> np.ndarray:
    """Return separations in ring widths, which shrink near the star, where the noise changes fastest."""
    knee = _RING_FWHM / _RING_SHARE
    return np.log(np.clip(sep_fwhm, 0.1, knee) / 0.1) / _RING_SHARE + np.maximum(sep_fwhm - knee, 0) / _RING_FWHM


def _ring_sum(values: np.ndarray, sep: np.ndarray, width: float = 1.0) -> np.ndarray:
    """Return, at each pixel, the sum of all values weighted by a Gaussian in their difference of separation."""
    steps = 100
    index = np.round(sep * steps / width).astype(int)
    window = np.exp(-0.5 * (np.arange(-5 * steps, 5 * steps + 1) / steps) ** 2)
    return ndimage.convolve1d(np.bincount(index.ravel(), values.ravel()), window, mode="constant")[index]


def _nearby_sums(power: np.ndarray, empty: np.ndarray, sep: np.ndarray, radius_px: float) -> np.ndarray:
    """Return the parts of the ring sums of power, weight and squared weight that lie within ``radius_px``."""
    reach, (rows, columns) = int(radius_px), sep.shape
    stride = 1 + reach // 10  # a finely sampled map needs only some of its pixels
    padded = np.pad(np.stack([power, empty, sep]).astype(np.float32), ((0, 0), (reach, reach), (reach, reach)))
    here, sums = sep.astype(np.float32), np.zeros((3, rows, columns), np.float32)
    steps = stride * np.arange(-(reach // stride), reach // stride + 1)
    for dy, dx in ((dy, dx) for dy in steps for dx in steps if math.hypot(dy, dx) <= radius_px):
        their_power, their_empty, their_sep = padded[:, reach + dy :, reach + dx :][:, :rows, :columns]
        weight = their_empty * np.exp(-0.5 * (their_sep - here) ** 2)
        for total, term in zip(sums, (weight * their_power, weight, weight**2), strict=True):
            total += term
    return sums * stride**2
