"""The choice of a flux model for ``fit``, and the zero points that tie a grid's magnitudes to the maps."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpyro.distributions as dist
from astropy import units

from diffhci.core.errors import InputError, unknown_name
from diffhci.core.flux_groups import FLUX_MODELS, flux_groups, groups_by_band_and_unit
from diffhci.inference.evolution import Evolution
from diffhci.inference.fluxes import AbstractFluxes, EvolvedFluxes, FreeFluxes, ScatteredFluxes, flux_scales
from diffhci.io.evolution import read_evolution
from diffhci.io.star import vega_jy
from diffhci.orbits.phase import lambert
from diffhci.pipeline.fit_priors import prior_draws
from diffhci.pipeline.inputs import numbers
from diffhci.pipeline.observed import Observed
from diffhci.stacking.tracks import Track

MODELS = (*FLUX_MODELS, "per-band", "hierarchical", "reflected", "evolution")
_MEASURED_SNR = 6.0
_FULL_PHASE = 4.0  # a planet in reflected light is seldom seen at more than a quarter of its best


@dataclasses.dataclass(frozen=True)
class Photometric:
    """An evolutionary grid, and how its magnitudes become the maps' fluxes. Each mapping is by the maps' band.

    Attributes:
        grid: A result of ``read_evolution``, or a path.
        columns: The grid's column, where its name is not the band's.
        zero_jy: The flux of magnitude zero. That of Vega is known for JWST's coronagraphic filters and for catalogues.
        star_mags: The star's magnitude, for fluxes that are contrasts or whose map states the star's.
        scatter_mag: The grid's error in each band.
    """

    grid: Any
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    zero_jy: Mapping[str, float] = dataclasses.field(default_factory=dict)
    star_mags: Mapping[str, float] = dataclasses.field(default_factory=dict)
    scatter_mag: float = 0.1

    def read(self) -> Evolution:
        grid = read_evolution(self.grid) if isinstance(self.grid, str | os.PathLike) else self.grid
        if not isinstance(grid, Evolution):
            raise InputError(f"evolution must be a path or a result of read_evolution, not {type(grid).__name__}.")
        return grid

    def fluxes(self, epochs: Sequence[Any], groups: tuple[int, ...], *, measured: bool) -> EvolvedFluxes:
        grid = self.read()
        if not 0 <= (scatter_mag := numbers(self.scatter_mag, "scatter_mag", [1], "a number")[0]) < 5:
            raise InputError(f"scatter_mag is {scatter_mag}, but must be from 0 to 5.")
        for epoch in epochs:
            if not epoch.throughput_corrected:
                raise InputError(f"The fluxes of {epoch.name} are not corrected for throughput, so they give no mass.")
        firsts = [epochs[groups.index(group)] for group in sorted(set(groups))]
        bands = tuple(grid.column(self.columns.get(epoch.band, epoch.band)) for epoch in firsts)
        return EvolvedFluxes(groups, grid, bands, np.array([self._zero(e) for e in firsts]), scatter_mag, measured)

    def _zero(self, epoch: Any) -> float:
        star_flux = 1.0 if epoch.unit.strip().lower() == "contrast" else epoch.star_flux
        if epoch.band in self.star_mags and star_flux is not None:
            return star_flux * 10 ** (0.4 * numbers(self.star_mags[epoch.band], "star_mags", [1], "a number")[0])
        unit = units.Unit(epoch.unit, parse_strict="silent")
        zero_jy = self.zero_jy[epoch.band] if epoch.band in self.zero_jy else vega_jy(epoch.band)
        if zero_jy is None or not unit.is_equivalent(units.Jy):
            raise InputError(
                f"{epoch.name} has band {epoch.band!r} and unit {epoch.unit!r}, which give no magnitude. For janskys, "
                "give that band's zero_jy; for contrasts, or a map with the star's flux, give its star_mags."
            )
        return numbers(zero_jy, "zero_jy", [1], "a number")[0] * units.Jy.to(unit)


@dataclasses.dataclass(frozen=True)
class FluxChoice:
    name: str
    observed: Observed
    evolution: Photometric | None

    def __post_init__(self) -> None:
        if self.name not in MODELS:
            raise unknown_name("flux model", self.name, MODELS)
        if (self.name == "evolution") != (self.evolution is not None):
            raise InputError("An evolutionary grid and the flux model evolution go together. Give both or neither.")

    @property
    def groups(self) -> tuple[int, ...]:
        epochs = self.observed.epochs
        return flux_groups(epochs, self.name) if self.name in FLUX_MODELS else groups_by_band_and_unit(epochs)

    def check(self, priors: Mapping[str, Mapping[str, Any]], star: Mapping[str, Any]) -> None:
        """Refuse the planets' priors that this model has no use for, and an age that its grid does not reach."""
        unused = {"flux_scatter": self.name != "hierarchical", "flux": self.evolution is not None}
        for name in (name for own in priors.values() for name in own if unused.get(name)):
            raise InputError(f"The flux model {self.name} takes no prior on {name}.")
        if self.evolution is not None:
            ends = np.exp(self.evolution.read().log_age_myr[[0, -1]])
            if not np.any((ends[0] <= (ages := prior_draws(star["age_myr"]))) & (ages <= ends[1])):
                raise InputError(
                    f"age_myr is near {np.median(ages):g}, but the grid runs from {ends[0]:.3g} to {ends[1]:.3g} Myr."
                )

    def model(self, priors: Mapping[str, Any], tracks: Sequence[Track]) -> AbstractFluxes:
        """``priors`` may hold ``flux`` and ``flux_scatter``. The tracks set the default prior's width."""
        observed, groups = self.observed, self.groups
        snr = np.nan_to_num([track.snr for track in tracks] or [np.zeros(len(observed.maps))])
        if self.evolution is not None:
            return self.evolution.fluxes(
                observed.epochs, groups, measured=bool(np.linalg.norm(snr, axis=1).min() > 2 * _MEASURED_SNR)
            )
        found = np.fmax.reduce([(np.abs(t.snr) + 1) * t.sigma for t in tracks] or [np.zeros(0)])
        scales = flux_scales(observed.maps, observed.limits, groups, found).squeeze()
        scales = np.asarray(scales * (_FULL_PHASE if self.name == "reflected" else 1))
        prior = priors.get("flux", dist.HalfNormal(scales, validate_args=False))
        if not isinstance(prior, dist.Distribution):
            prior = np.full(scales.shape, prior)
        elif prior.shape() in ((), scales.shape):
            prior = prior.expand(scales.shape).to_event()
        else:
            raise InputError(f"The prior on flux has shape {prior.shape()}, but there are {scales.size} fluxes.")
        if self.name == "hierarchical":
            scatter = priors.get("flux_scatter", dist.LogNormal(float(np.log(0.2)), 0.7))
            return ScatteredFluxes(groups, prior, scatter, bool(snr.size and np.median(snr) > _MEASURED_SNR))
        return FreeFluxes(groups, prior, lambert if self.name == "reflected" else None)
