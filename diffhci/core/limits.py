"""Detection limits, and the censored likelihood of having seen nothing above them."""

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import log_ndtr
from jaxtyping import Array, Float
from scipy import special

from diffhci.core.errors import InputError
from diffhci.core.sky import SkyGrid
from diffhci.core.source import Source
from diffhci.core.spline import SkySurface


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class AbstractLimits(abc.ABC):
    """The flux at which a source passes a threshold with a stated probability.

    Attributes:
        flux_limit: In ``unit``; NaN where unseen.
        threshold_sigma: The threshold, as a Gaussian deviate for one position.
        completeness: The chance that a source at the limit passes it.
        false_alarm_prob: The chance that noise passes it anywhere in the field, if known.
    """

    flux_limit: np.ndarray
    threshold_sigma: float
    completeness: float
    false_alarm_prob: float | None = None
    epoch_mjd: float = math.nan
    band: str = ""
    unit: str = ""
    star_flux: float | None = None
    throughput_corrected: bool = True
    name: str = "limits"

    @abc.abstractmethod
    def inverse_limit(self, offset_mas: Float[Array, "2"]) -> Float[Array, ""]:
        """``1 / flux_limit`` at one offset; zero where unseen."""

    def log_prob_missed(self, offset_mas: Float[Array, "2"], flux: Any) -> Float[Array, ""]:
        """Log probability that the source stays under the threshold, relative to no source."""
        snr_at_limit = self.threshold_sigma + float(special.ndtri(self.completeness))
        snr = flux * snr_at_limit * self.inverse_limit(offset_mas)
        return log_ndtr(self.threshold_sigma - snr) - float(special.log_ndtr(self.threshold_sigma))

    def log_likelihood(self, planets: Sequence[Source]) -> Array:
        """The likelihood of a non-detection. Where the epoch's map exists, use that instead, never both."""
        terms = (self.log_prob_missed(p.offset_mas(self.date()), p.flux_in(self.band)) for p in planets)
        return sum(terms, jnp.zeros(()))

    def date(self) -> float:
        """``epoch_mjd``, for uses that cannot do without it."""
        if math.isnan(self.epoch_mjd):
            raise InputError(f"{self.name} has no date. Add epoch_mjd to its header (MJD-OBS in FITS).")
        return self.epoch_mjd


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class LimitCurve(AbstractLimits):
    """Limits against increasing separation. Inside and beyond the curve nothing was seen."""

    sep_mas: np.ndarray

    def inverse_limit(self, offset_mas: Float[Array, "2"]) -> Float[Array, ""]:
        sep_mas = jnp.sqrt(jnp.sum(offset_mas**2) + 1e-12)
        seen = np.isfinite(self.flux_limit)
        log_limit = jnp.interp(sep_mas, self.sep_mas[seen], np.log(self.flux_limit[seen]))
        # Sensitivity fades over 2% beyond each end, since a sampler cannot feel a step.
        edges = np.concatenate([[0.98 * self.sep_mas[0]], self.sep_mas, [1.02 * self.sep_mas[-1]]])
        return jnp.interp(sep_mas, edges, np.pad(seen, 1).astype(float)) * jnp.exp(-log_limit)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class LimitMap(AbstractLimits):
    """Limits at every pixel of a north-up grid."""

    grid: SkyGrid

    @functools.cached_property
    def _surface(self) -> SkySurface:
        return SkySurface.through([np.log(self.flux_limit)], np.isfinite(self.flux_limit), self.grid)

    def inverse_limit(self, offset_mas: Float[Array, "2"]) -> Float[Array, ""]:
        (log_limit,), coverage = self._surface(offset_mas)
        return coverage * jnp.exp(-log_limit)

    def curve(self) -> LimitCurve:
        """The median limit in rings one pixel wide, for the rings that were at least half seen."""
        ring = np.round(self.grid.separations_mas() / self.grid.pixel_scale_mas).astype(int)
        seen = np.isfinite(self.flux_limit)
        counts = np.bincount(ring[seen])
        rings = np.flatnonzero(counts > np.pi * np.arange(counts.size))
        shared = {field.name: getattr(self, field.name) for field in dataclasses.fields(AbstractLimits)}
        shared["flux_limit"] = np.array([np.median(self.flux_limit[seen & (ring == k)]) for k in rings])
        return LimitCurve(sep_mas=rings * self.grid.pixel_scale_mas, **shared)
