"""What the best draw leaves of each set of measurements."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from diffhci.core.source import offsets_from_star
from diffhci.inference.hipparcos_gaia import ProperMotions
from diffhci.orbits.planet import Planet
from diffhci.pipeline.observed import Observed


@dataclasses.dataclass(frozen=True)
class Misfit:
    """Measured less predicted, a column for each quantity.

    Attributes:
        labels: Of the quantities, with their units.
        deviates: The residuals as independent standard normal variables, ``[row, number]``.
        rows: Where each row came from, if from a user's table.
    """

    name: str
    labels: Sequence[str]
    dates_mjd: np.ndarray
    residuals: np.ndarray
    errors: np.ndarray
    deviates: np.ndarray
    rows: Sequence[str] = ()


def misfits(
    observed: Observed, planets: Sequence[Planet], astrometric: Mapping[str, Any], spectral: Mapping[str, Any]
) -> list[Misfit]:
    """The mappings calibrate the instruments. Terms that need masses are left out if the planets have none."""
    found, massive = [], all(planet.mass_mjup is not None for planet in planets)
    with jax.enable_x64(True):
        for positions in (term for term in observed.astrometry if max(term.objects) <= len(planets)):
            residuals, deviates = jax.device_get(_of_astrometry(positions, planets, astrometric))
            axes = ("Separation", "Across") if all(positions.polar) else ("East", "North")
            axes = ("East or separation", "North or across") if len(set(positions.polar)) > 1 else axes
            in_mas = residuals * positions.errors_mas / positions.errors, positions.errors_mas
            labels = [f"{axis} (mas)" for axis in axes]
            found.append(Misfit(positions.name, labels, positions.epoch_mjd, *in_mas, deviates, positions.rows))
        for term in (term for term in observed.velocities if massive or not term.stellar_instruments):
            residuals, variances = (np.asarray(part)[:, None] for part in _of_velocities(term, planets, spectral))
            parts = residuals, variances**0.5, residuals / variances**0.5
            found.append(Misfit(term.name, ["Velocity (m/s)"], term.epoch_mjd, *parts, term.rows))
        for motion in observed.star_motions if massive else ():
            deviates, residuals = jax.device_get(_of_star(motion, planets))
            if isinstance(motion, ProperMotions):
                errors, (early, late) = motion.errors_mas_yr.reshape(3, 2), np.quantile(motion.epoch_mjd, [0.02, 0.98])
                residuals = residuals - np.average(residuals, axis=0, weights=errors**-2)
                labels, dates = (
                    ["Motion east (mas/yr)", "Motion north (mas/yr)"],
                    np.linspace(early + 550, late - 500, 3),
                )
            else:
                errors = 1 / np.linalg.norm(motion.directions, axis=1, keepdims=True)
                residuals, labels, dates = deviates[:, None] * errors, ["Along the scan (mas)"], motion.epoch_mjd
            found.append(Misfit(motion.name, labels, dates, residuals, errors, deviates[:, None]))
    return found


def map_misfit(observed: Observed, planets: Sequence[Planet], fluxes: np.ndarray) -> Misfit:
    """Each map's flux at the planets' places, less ``fluxes[planet, map]``, over its error."""
    dates = np.array([m.date() for m in observed.maps])
    with jax.enable_x64(True):
        tracks = np.stack(eqx.filter_jit(offsets_from_star)(planets, dates), axis=1)
    deviates = np.array(
        [(m.flux_at(at) - f) / m.sigma_at(at) for m, at, f in zip(observed.maps, tracks, fluxes.T, strict=True)]
    )
    labels = [f"Flux of planet {number} (sigma)" for number in range(1, len(planets) + 1)]
    return Misfit("the maps", labels, dates, deviates, np.ones_like(deviates), np.nan_to_num(deviates))


@eqx.filter_jit
def _of_astrometry(term: Any, planets: Sequence[Planet], calibration: Mapping[str, Any]) -> Any:
    shifts = {name: value for name, value in calibration.items() if name != "jitter_mas"}
    return term.residuals(planets, **shifts), term.whitened(planets, **calibration)[0]


@eqx.filter_jit
def _of_velocities(term: Any, planets: Sequence[Planet], calibration: Mapping[str, Any]) -> Any:
    return term.residuals(planets, **calibration)[:2]


@eqx.filter_jit
def _of_star(term: Any, planets: Sequence[Planet]) -> Any:
    steady = isinstance(term, ProperMotions)
    return term.whitened(planets), (term.anomalies_mas_yr - term.predicted_mas_yr(planets)).reshape(
        3, 2
    ) if steady else None
