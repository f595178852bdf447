"""Orbital elements, in orbitize!'s convention, and the track that they draw on the sky."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from diffhci.orbits.kepler import eccentric_anomaly

REFERENCE_MJD = 58849.0
"""``tau`` is the time of periastron after this date, as a fraction of the period."""

YEAR_DAYS = 365.2568983840419
"""The period at 1 au round one solar mass."""


def period_days(sma_au: Any, mtot_msun: Any) -> Any:
    return YEAR_DAYS * (sma_au**3 / mtot_msun) ** 0.5


def plane_position(mean_anomaly: Any, ecc: Any) -> tuple[Array, Array]:
    """Position in the orbit's own plane, in semi-major axes: towards periastron, and 90 degrees on."""
    anomaly = eccentric_anomaly(mean_anomaly, ecc)
    return jnp.cos(anomaly) - ecc, jnp.sqrt(1 - ecc**2) * jnp.sin(anomaly)


def sky_axes(inc_deg: Any, aop_deg: Any, pan_deg: Any) -> tuple[Float[Array, "*s 2"], Float[Array, "*s 2"]]:
    """The two axes of :func:`plane_position` as (east, north): the Thiele-Innes constants."""
    cos_inc, aop, pan = jnp.cos(jnp.radians(inc_deg)), jnp.radians(aop_deg), jnp.radians(pan_deg)

    def on_sky(along_node: Array, across: Array) -> Array:
        east = along_node * jnp.sin(pan) + across * cos_inc * jnp.cos(pan)
        north = along_node * jnp.cos(pan) - across * cos_inc * jnp.sin(pan)
        return jnp.stack([east, north], axis=-1)

    return on_sky(jnp.cos(aop), jnp.sin(aop)), on_sky(-jnp.sin(aop), jnp.cos(aop))


class Orbit(eqx.Module):
    """A companion's orbit relative to its star. Elements are scalars, or arrays that broadcast.

    ``aop_deg`` is the companion's argument of periastron and ``pan_deg`` the position angle of the
    ascending node. Images cannot tell them from both turned by 180 degrees.
    """

    sma_au: Any
    ecc: Any
    inc_deg: Any
    aop_deg: Any
    pan_deg: Any
    tau: Any
    mtot_msun: Any
    parallax_mas: Any

    def wrapped(self) -> "Orbit":
        """The same track, with each angle in its usual range."""
        inc_deg = abs((self.inc_deg + 180) % 360 - 180)
        angles = inc_deg, self.aop_deg % 360, self.pan_deg % 360, self.tau % 1
        return Orbit(self.sma_au, self.ecc, *angles, self.mtot_msun, self.parallax_mas)

    def offset_mas(self, epoch_mjd: Any) -> Float[Array, "*shape 2"]:
        """East and north of the star. Give dates as Python or NumPy numbers, which are centred in float64."""
        phase = (epoch_mjd - REFERENCE_MJD) / period_days(self.sma_au, self.mtot_msun) - self.tau
        x, y = plane_position(2 * jnp.pi * (phase - jnp.round(phase)), self.ecc)
        x_axis, y_axis = sky_axes(self.inc_deg, self.aop_deg, self.pan_deg)
        size_mas = self.sma_au * self.parallax_mas
        return (size_mas * x)[..., None] * x_axis + (size_mas * y)[..., None] * y_axis
