"""The score of a track, and the maps in the two forms that it is read from."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float
from scipy import stats

from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.sky import SkyGrid
from diffhci.core.spline import SkySurface
from diffhci.orbits.orbit import REFERENCE_MJD

_SAMPLES_PER_FWHM = 4.0


def squared_score(b: Sequence[Array] | Array, a: Sequence[Array] | Array, groups: tuple[int, ...]) -> Array:
    """Twice the log likelihood ratio at the best non-negative fluxes, from each epoch's ``b`` and ``a``.

    Epochs of one group share a flux. One group gives the matched filter ``sum(b) / sqrt(sum(a))``, and a
    group per epoch gives PACOME's criterion (Dallant et al. 2023, A&A 679, A38).
    """
    total: Any = 0.0
    for group in set(groups):
        members = [k for k, label in enumerate(groups) if label == group]
        signal, information = sum(b[k] for k in members), sum(a[k] for k in members)
        total += jnp.maximum(signal, 0) ** 2 / (information + 1e-20)
    return total


def single_track_tail(score: float, n_groups: int) -> float:
    """The chance that Gaussian noise gives one fixed track this score."""
    positive = np.arange(1, n_groups + 1)
    return float(stats.binom.pmf(positive, n_groups, 0.5) @ stats.chi2.sf(score**2, positive))


class PixelTable(eqx.Module):
    """One epoch's ``b + 1j * a``, so that one lookup fetches both. The border is zero."""

    values: Complex[Array, "y x"]
    star_xy: Float[Array, "2"]
    pixel_scale_mas: Float[Array, ""]


class Stack(eqx.Module):
    """Maps made ready for scoring.

    Each S/N is replaced by the Gaussian deviate of the same probability, so that a peak where the noise
    is poorly known counts for less. Each group's fluxes are in units of its own typical error.
    """

    tables: tuple[PixelTable, ...]
    surfaces: SkySurface
    days: Float[np.ndarray, " epoch"]
    fwhm_mas: Float[np.ndarray, " epoch"]
    groups: tuple[int, ...] = eqx.field(static=True)

    @classmethod
    def of(cls, maps: Sequence[LikelihoodMap], groups: tuple[int, ...]) -> Self:
        units = {group: np.median(m.sigma[m.seen]) for m, group in zip(maps, groups, strict=True)}
        gaussian = [
            dataclasses.replace(m, flux=m.significance * m.sigma / units[group], sigma=m.sigma / units[group], dof=None)
            for m, group in zip(maps, groups, strict=True)
        ]
        surfaces = [SkySurface.through([m.snr, np.log(np.where(m.seen, m.sigma, 1))], m.seen, m.grid) for m in gaussian]
        return cls(
            tables=tuple(map(_table, gaussian)),
            surfaces=jax.device_put(SkySurface.stack(surfaces)),
            days=np.array([m.date() - REFERENCE_MJD for m in maps]),
            fwhm_mas=np.array([m.fwhm_mas for m in maps]),
            groups=groups,
        )

    def squared_score(self, offsets_mas: Float[Array, "epoch 2"]) -> Float[Array, ""]:
        """On the smooth maps."""
        planes, coverage = jax.vmap(SkySurface.__call__)(self.surfaces, offsets_mas)
        weight = jnp.exp(-planes[:, 1])
        return squared_score(coverage * planes[:, 0] * weight, coverage * weight**2, self.groups)


def _table(likelihood: LikelihoodMap) -> PixelTable:
    grid = likelihood.grid
    factor = math.ceil(_SAMPLES_PER_FWHM * grid.pixel_scale_mas / likelihood.fwhm_mas - 0.2)
    values = likelihood.b + 1j * likelihood.a
    if factor > 1:
        shape = ((grid.shape[0] - 1) * factor + 1, (grid.shape[1] - 1) * factor + 1)
        grid = SkyGrid(shape, (grid.star_xy[0] * factor, grid.star_xy[1] * factor), grid.pixel_scale_mas / factor)
        sigma = likelihood.sigma_at(grid.offsets_mas())
        values = np.nan_to_num(likelihood.at(likelihood.snr, grid.offsets_mas()) / sigma + 1j * sigma**-2)
    parts = (np.pad(values, 1).astype(np.complex64), np.float32(grid.star_xy) + 1, np.float32(grid.pixel_scale_mas))
    return PixelTable(*jax.device_put(parts))
