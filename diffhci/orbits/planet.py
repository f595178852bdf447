"""Point sources: on an orbit, or at a fixed place."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from diffhci.core.errors import unknown_name
from diffhci.orbits.orbit import Orbit


class Planet(eqx.Module):
    """An orbit and a flux. ``flux`` is one number for every band, or a mapping from band to number."""

    orbit: Orbit
    flux: Any

    def offset_mas(self, epoch_mjd: Any) -> Array:
        return self.orbit.offset_mas(epoch_mjd)

    def flux_in(self, band: str) -> Any:
        if not isinstance(self.flux, Mapping):
            return self.flux
        if band not in self.flux:
            raise unknown_name("band", band, self.flux)
        return self.flux[band]


class FixedSource(eqx.Module):
    """A source that stays at one sky offset."""

    position_mas: Any
    flux: Any

    def offset_mas(self, epoch_mjd: Any) -> Array:
        return jnp.broadcast_to(jnp.asarray(self.position_mas), (*jnp.shape(epoch_mjd), 2))

    def flux_in(self, band: str) -> Any:
        return self.flux
