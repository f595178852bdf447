"""An evolutionary grid: absolute magnitudes against mass and age."""

import re
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates
from jaxtyping import Array, Float

from diffhci.core.errors import unknown_name


class Evolution(eqx.Module):
    """Linear in the logs of mass and age between the nodes, and never carried beyond them.

    Attributes:
        magnitudes: NaN where the grid has no model.
        columns: The name of each band.
    """

    log_mass_mjup: Float[Any, " mass"]
    log_age_myr: Float[Any, " age"]
    magnitudes: Float[Any, "band mass age"]
    columns: tuple[str, ...] = eqx.field(static=True)
    name: str = eqx.field(static=True)

    def column(self, band: str) -> str:
        """The column of this name, or else the only one that adds a prefix (``D_K1``) or NIRCam's module A to it."""
        if band in self.columns:
            return band
        for pattern in (re.escape(band), rf"(.+_|SPHERE|NACO)?{re.escape(band)}a?"):
            if len(found := [name for name in self.columns if re.fullmatch(pattern, name, re.IGNORECASE)]) == 1:
                return found[0]
        raise unknown_name(f"band of {self.name}:", band, self.columns)

    def magnitude(self, band: str, mass_mjup: Any, age_myr: Any) -> Array:
        """NaN off the grid."""
        value, covered = self._look_up(band, mass_mjup, age_myr)
        return jnp.where(covered, value, jnp.nan)

    def flux(self, band: str, mass_mjup: Any, age_myr: Any, parallax_mas: Any, zero_flux: Any) -> tuple[Array, Array]:
        """The flux, given that of magnitude zero; and whether the grid covers it. Pass that to ``require``."""
        value, covered = self._look_up(band, mass_mjup, age_myr)
        return zero_flux * 10 ** (-0.4 * value) * (parallax_mas / 100) ** 2, covered

    def _look_up(self, band: str, mass_mjup: Any, age_myr: Any) -> tuple[Array, Array]:
        plane = jnp.asarray(self.magnitudes)[self.columns.index(self.column(band))]
        logs, axes = jnp.broadcast_arrays(jnp.log(mass_mjup), jnp.log(age_myr)), (self.log_mass_mjup, self.log_age_myr)
        places = [jnp.interp(x, axis, jnp.arange(len(axis), dtype=float)) for x, axis in zip(logs, axes, strict=True)]
        within = [(axis[0] - 1e-6 <= x) & (x <= axis[-1] + 1e-6) for x, axis in zip(logs, axes, strict=True)]
        known = map_coordinates(jnp.isfinite(plane) * 1.0, places, 1, "nearest")
        value = map_coordinates(jnp.nan_to_num(plane), places, 1, "nearest")
        covered = (known > 1 - 1e-4) & within[0] & within[1]
        return jnp.where(known > 0.01, value / jnp.maximum(known, 0.01), 99.0), covered
