"""ANDROMEDA: differences of pairs of frames, filtered with the planet's positive and negative image.

See Cantalloube et al. (2015, A&A 582, A89).
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from diffhci.detection.sequence import Cube, Sequence
from diffhci.detection.statistic import AbstractSubtraction
from diffhci.speckles.references import Protection, nearest_in_time
from diffhci.speckles.zones import Zones


class Andromeda(AbstractSubtraction):
    """In each annulus a frame's partner is the nearest in time that protects a planet, scaled by least squares."""

    strength_name, forward_modelled = "partners", True

    def __init__(self, sequence: Sequence, protection: Protection, width_fwhm: float = 1.0) -> None:
        self._zones = Zones(sequence, width_fwhm, centred=False)
        self._partners = jax.device_put(nearest_in_time(self._zones, protection, 1))
        self.strengths, self.settings = [1], {"protection_fwhm": protection.fwhm}

    def __call__(self, cube: Cube) -> Callable[..., Cube]:
        mixing = _mixing(self._zones.grams(cube), *self._partners, self._zones.library)
        return lambda _, out=None: self._zones.subtract(cube, mixing, out)


@jax.jit
def _mixing(grams: Array, partners: Array, valid: Array, library: Array) -> Array:
    powers = grams[:, library, jnp.arange(len(library))][:, None]
    paired = valid & (partners == jnp.arange(len(library))) & (powers > 0)
    return jnp.where(paired, grams[:, : partners.shape[1]] / jnp.where(powers > 0, powers, 1), 0)
