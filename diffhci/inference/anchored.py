"""Coordinates in which an imaged orbit is easy to sample.

Seven unbounded numbers stand for the six elements:

- the planet's east and north offsets on an anchor date, which the data fix;
- a vector whose length gives the eccentricity and whose direction is the eccentric anomaly on that date;
- a vector along the line of sight, in the frame that turns with the planet. Its length means nothing.

No angle has an edge, and neither a circular nor a face-on orbit is singular.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from diffhci.core.sky import polar_from_offset
from diffhci.orbits.kepler import eccentric_anomaly
from diffhci.orbits.orbit import REFERENCE_MJD, Orbit, period_days

SIZE = 7
_POSITION_UNIT_MAS = 10.0
_LENGTH_SIGMA = 0.12


def to_orbit(
    coordinates: Float[Array, "7"], anchor_mjd: float, mtot_msun: Any, parallax_mas: Any, ecc_range: tuple[Any, Any]
) -> tuple[Orbit, Array]:
    """The orbit, and the log density of the coordinates, up to a constant.

    That density holds for orbits that are uniform in ``log(sma_au)``, ``ecc`` and ``tau``, and isotropic.
    """
    sep_mas, pa_deg = polar_from_offset(_POSITION_UNIT_MAS * coordinates[:2])
    squared = jnp.sum(coordinates[2:4] ** 2)
    ecc = ecc_range[0] - (ecc_range[1] - ecc_range[0]) * jnp.expm1(-squared / 2)
    anomaly = jnp.arctan2(coordinates[3], coordinates[2])
    length = jnp.linalg.norm(coordinates[4:])
    outward, forward, normal = coordinates[4:] / length
    latitude = jnp.arctan2(outward, forward)  # the planet's angle from the node
    distance = 1 - ecc * jnp.cos(anomaly)
    sma_au = sep_mas / (parallax_mas * distance * jnp.hypot(forward, normal))
    mean_anomaly = anomaly - ecc * jnp.sin(anomaly)
    orbit = Orbit(
        sma_au=sma_au,
        ecc=ecc,
        inc_deg=jnp.degrees(jnp.arctan2(jnp.hypot(outward, forward), normal)),
        aop_deg=jnp.degrees(latitude - _true_anomaly(anomaly, ecc)) % 360,
        pan_deg=(pa_deg - jnp.degrees(jnp.arctan2(outward * normal, forward))) % 360,
        tau=((anchor_mjd - REFERENCE_MJD) / period_days(sma_au, mtot_msun) - mean_anomaly / (2 * jnp.pi)) % 1,
        mtot_msun=mtot_msun,
        parallax_mas=parallax_mas,
    )
    spare = -0.5 * (jnp.log(length) / _LENGTH_SIGMA) ** 2
    return orbit, -2 * jnp.log(sep_mas) - squared / 2 + jnp.log(distance) + spare


def from_orbit(orbit: Orbit, anchor_mjd: float, ecc_range: tuple[Any, Any]) -> Float[Array, "7"]:
    """The inverse of :func:`to_orbit`. An eccentricity outside the range moves just inside it."""
    phase = (anchor_mjd - REFERENCE_MJD) / period_days(orbit.sma_au, orbit.mtot_msun) - orbit.tau
    anomaly = eccentric_anomaly(2 * jnp.pi * phase, orbit.ecc)
    share = jnp.clip((orbit.ecc - ecc_range[0]) / (ecc_range[1] - ecc_range[0]), 1e-4, 1 - 1e-4)
    radius = jnp.sqrt(-2 * jnp.log1p(-share))
    latitude, inc = jnp.radians(orbit.aop_deg) + _true_anomaly(anomaly, orbit.ecc), jnp.radians(orbit.inc_deg)
    shape = radius * jnp.array([jnp.cos(anomaly), jnp.sin(anomaly)])
    sight = jnp.array([jnp.sin(inc) * jnp.sin(latitude), jnp.sin(inc) * jnp.cos(latitude), jnp.cos(inc)])
    return jnp.concatenate([orbit.offset_mas(anchor_mjd) / _POSITION_UNIT_MAS, shape, sight])


def mirror(coordinates: Float[Array, "7"]) -> Float[Array, "7"]:
    """The orbit reflected in the plane of the sky, which draws the same track."""
    return coordinates * jnp.array([1, 1, 1, 1, -1, -1, 1])


def _true_anomaly(anomaly: Array, ecc: Any) -> Array:
    return jnp.arctan2(jnp.sqrt(1 - ecc**2) * jnp.sin(anomaly), jnp.cos(anomaly) - ecc)
