"""Noise that stays from one epoch to the next, measured and taken out.

Speckles fixed on the sky add up along a slow track as a planet does, but not in null searches, which turn
each epoch. So the epochs are decorrelated, position by position, before either is searched. A planet that
moves gains from this, and one that does not gets the S/N that it really has.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.radial import robust_scatter
from diffhci.core.sky import SkyGrid
from diffhci.core.spline import resample
from diffhci.stacking.epochs import CommonSky, epoch_dates

_MAX_HALF_WIDTH = 120
_AREA_PER_SAMPLE = 1.13  # square FWHMs for each independent product of two matched-filter maps
_ZONE_ERROR = 0.03
_LEAST_EIGENVALUE = 0.15


class Samples:
    """Each map's S/N at the same coarse positions, as ``values[map, position]``; NaN where unseen."""

    def __init__(self, maps: Sequence[LikelihoodMap], snr: Sequence[np.ndarray]) -> None:
        fwhm_mas = float(np.median([m.fwhm_mas for m in maps]))
        radius_mas = float(np.median([m.seen_range_mas()[1] for m in maps]))
        grid = SkyGrid.centred(radius_mas, max(fwhm_mas / 2, radius_mas / _MAX_HALF_WIDTH))
        places = [m.grid.pixel(grid.offsets_mas()) for m in maps]
        self._images = np.array([resample(z, xy, outside=np.nan, order=0) for z, xy in zip(snr, places, strict=True)])
        self._spacing = grid.pixel_scale_mas / fwhm_mas
        self.values, self.sep_mas = self._images.reshape(len(maps), -1), grid.separations_mas().ravel()
        self.independent = min(1.0, self._spacing**2 / _AREA_PER_SAMPLE)

    def but_for_brightest(self) -> np.ndarray:
        """``values``, less each map's highest peak, which may be a planet."""
        rows, columns = np.indices(self._images.shape[1:]).reshape(2, -1) * self._spacing
        peak = np.nan_to_num(self.values).argmax(axis=1)[:, None]
        return np.where(np.hypot(rows - rows[peak], columns - columns[peak]) > 2, self.values, np.nan)

    def of_noise(self, members: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """These maps' values, scaled to unit variance and zero near any source; and where they count."""
        images = self._images[list(members)]
        seen, filled = np.isfinite(images), np.nan_to_num(images)
        if not seen.any():
            return filled.reshape(len(images), -1), seen.reshape(len(images), -1) * 1.0
        stacked = filled.sum(axis=0) / np.sqrt(seen.sum(axis=0).clip(min=1))
        bright = abs(stacked) > 4 * robust_scatter(stacked[seen.any(axis=0)])
        bright |= abs(filled).max(axis=0) > 5 * max(1.0, robust_scatter(images[seen]))
        seen &= ~ndimage.binary_dilation(bright, iterations=math.ceil(1 / self._spacing))
        values, counts = (filled * seen).reshape(len(images), -1), seen.reshape(len(images), -1) * 1.0
        variance = (values**2).sum(axis=1) / counts.sum(axis=1).clip(min=1)
        return values / np.sqrt(variance.clip(min=0.25))[:, None], counts

    def correlation(self, members: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Between these maps at one position, and the number of independent samples behind each entry."""
        values, counts = self.of_noise(members)
        pairs = counts @ counts.T
        correlation = values @ values.T / pairs.clip(min=1)
        np.fill_diagonal(correlation, 1)
        return correlation, pairs * self.independent


def decorrelated(maps: Sequence[LikelihoodMap]) -> tuple[list[np.ndarray], float]:
    """Each map's Gaussian S/N, independent between epochs; and the highest correlation that was taken out."""
    snr, epochs = [m.significance.astype(np.float32) for m in maps], epoch_dates(maps)[1]
    samples, highest = Samples(maps, snr), 0.0
    series = np.array([m.band if epochs.max() + 1 < len(maps) else "" for m in maps])  # each channel by itself
    for members in (np.flatnonzero(series == band).tolist() for band in np.unique(series)):
        edges_mas, correlations = _correlations_by_zone(samples, members) if len(members) > 1 else ([], [])
        if len(correlations):
            highest = max(highest, float(np.triu(correlations, 1).max()))
            sky = CommonSky([maps[k] for k in members])
            zone = np.searchsorted(edges_mas, sky.grid.separations_mas())
            changes = _whitening_change(sky.gather([snr[k] for k in members]), zone, correlations)
            for k, change in zip(members, changes, strict=True):
                snr[k] = snr[k] + sky.back(change, maps[k])
    return snr, highest


def _correlations_by_zone(samples: Samples, members: Sequence[int]) -> tuple[list[float], list[np.ndarray]]:
    """The edges between rings of doubling area, and a correlation matrix for each; none if chance explains them.

    All pairs in a ring share one value. Pairs that differ from the rest, as two nights of one run may, add their own.
    """
    values, counts = samples.of_noise(members)
    order = np.argsort(samples.sep_mas)
    products, pairs = (((v.sum(axis=0) ** 2 - (v**2).sum(axis=0)) / 2)[order] for v in (values, counts))
    independent = np.cumsum(pairs) * samples.independent
    if independent[-1] < 10:
        return [], []
    ends = _ZONE_ERROR**-2 * 2.0 ** np.arange(20)
    cuts = np.searchsorted(independent, ends[ends < independent[-1] / 1.5])
    totals, numbers = (np.add.reduceat(v, [0, *cuts]) for v in (products, pairs))
    by_zone, overall = totals / numbers, totals.sum() / numbers.sum()

    correlation, behind = samples.correlation(members)
    apart = np.triu(correlation - overall, 1)
    apart *= abs(apart) * np.sqrt(behind) > 4
    in_sigmas = by_zone * np.sqrt(numbers * samples.independent)
    if not (overall * math.sqrt(independent[-1]) > 2.5 or in_sigmas.max() > 3.2 or apart.any()):
        return [], []
    identity = np.eye(len(members))
    matrices = [identity + max(value, 0) * (1 - identity) + apart + apart.T for value in by_zone]
    return samples.sep_mas[order][cuts].tolist(), matrices


def _whitening_change(snr: np.ndarray, zone: np.ndarray, correlations: Sequence[np.ndarray]) -> np.ndarray:
    """What to add to ``snr[map, y, x]`` to multiply it by the inverse root of the seen maps' correlation."""
    flat, zone = snr.reshape(len(snr), -1), zone.ravel()
    seen, kind = np.isfinite(flat), zone.astype(np.int64)
    for row in seen:
        kind = kind * 1_000_003 + row  # a hash of the zone and of which maps are seen
    order, change = np.argsort(kind), np.zeros_like(flat)
    for pixels in np.split(order, np.flatnonzero(np.diff(kind[order])) + 1):
        present = np.flatnonzero(seen[:, pixels[0]])
        correlation = correlations[zone[pixels[0]]]
        block = np.ix_(present, pixels)
        change[block] = (_inverse_root(correlation[present][:, present]) - np.eye(len(present))) @ flat[block]
    return change.reshape(snr.shape)


def _inverse_root(correlation: np.ndarray) -> np.ndarray:
    """The symmetric one, which keeps each map most like itself. No direction is amplified more than 2.6 times."""
    values, vectors = np.linalg.eigh(correlation)
    return vectors / np.sqrt(values.clip(min=_LEAST_EIGENVALUE)) @ vectors.T
