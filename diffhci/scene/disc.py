"""A ring of dust in scattered light."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from diffhci.core.quantities import plain_units
from diffhci.core.sky import SkyGrid, turn

_LAYERS = np.linspace(-3, 3, 13, dtype="f4")  # heights in scale heights, close enough for their sum to be smooth


@plain_units
class Disc(eqx.Module):
    """Represent a ring of dust round the star, with Gaussian profiles in radius and in height.

    The dust is optically thin, and scatters by Henyey and Greenstein's law. The ring is no thinner on the sky than a
    pixel. It is a pytree, and JAX can differentiate its image by every field.

    Attributes:
        flux: The whole ring's, in the unit of a planet's flux.
        radius_mas: The semi-major axis of its brightest line.
        width_mas: The standard deviation of its light in radius.
        inc_deg: The inclination, which is 0 for a ring that is seen face on.
        pa_deg: The position angle of the long axis. The near side lies 90 degrees on.
        asymmetry: Henyey and Greenstein's g. If it is positive, the near side is the brighter.
        ecc: The eccentricity. The star is at a focus, and lights the pericentre most.
        aop_deg: The angle in the ring's plane from the end at ``pa_deg`` to the pericentre, towards the near side.
        height: The standard deviation in height at ``radius_mas``, as a fraction of that radius.
        flaring: The power of the radius by which that height grows.

    Examples:
        >>> ring = dh.Disc(flux=500, radius_mas=400, width_mas=30, inc_deg=60, pa_deg=40, ecc=0.1, height=0.03)
    """

    flux: Any
    radius_mas: Any
    width_mas: Any
    inc_deg: Any
    pa_deg: Any
    asymmetry: Any = 0.0
    ecc: Any = 0.0
    aop_deg: Any = 0.0
    height: Any = 0.0
    flaring: Any = 1.0

    def image(self, grid: SkyGrid) -> Float[Array, "y x"]:
        """Return the ring's flux in each pixel of a north-up grid, as ``[y, x]``."""
        fields = [jnp.asarray(getattr(self, own.name), "f4") for own in dataclasses.fields(self)]
        layers = np.zeros(1, "f4") if isinstance(self.height, int | float) and not self.height else _LAYERS
        return _image(Disc(*fields), np.float32(grid.offsets_mas()), np.float32(grid.pixel_scale_mas / 2), layers)


@jax.jit
def _image(disc: Disc, offsets_mas: Array, blur_mas: Array, layers: Array) -> Array:
    """Add up thin layers. Where they would be under a pixel wide they are blurred, as they are by their thickness."""
    across, along = jnp.moveaxis(turn(offsets_mas, -disc.pa_deg), -1, 0)
    inc, aop, scale_mas = jnp.radians(disc.inc_deg), jnp.radians(disc.aop_deg), disc.height * disc.radius_mas
    sharp, narrow = (blur_mas**4 / (blur_mas**2 + 2 * (disc.width_mas * share) ** 2) for share in (1, jnp.cos(inc)))
    thin = narrow + (scale_mas * jnp.sin(inc) / 4) ** 2
    squash = jnp.sqrt(jnp.cos(inc) ** 2 + thin / disc.radius_mas**2)
    towards = (across - layers[:, None, None] * scale_mas * jnp.sin(inc)) / squash
    distance_mas = jnp.sqrt(along**2 + towards**2 + 1e-6)
    cosine, sine = along / distance_mas, towards / distance_mas
    stretch = (1 - disc.ecc**2) / (1 + disc.ecc * (cosine * jnp.cos(aop) + sine * jnp.sin(aop)))
    variance = disc.width_mas**2 + sharp * cosine**2 + thin * (sine / squash) ** 2
    radial = jnp.exp(-((distance_mas - stretch * disc.radius_mas) ** 2) / (2 * variance)) / jnp.sqrt(variance)
    vertical = jnp.exp(
        -((layers[:, None, None] / (distance_mas / (stretch * disc.radius_mas)).clip(0.3) ** disc.flaring) ** 2) / 2
    )
    phase = (1 + disc.asymmetry**2 - 2 * disc.asymmetry * jnp.sin(inc) * sine) ** -1.5
    light = jnp.sum(radial * vertical / vertical.sum(axis=0) * phase / stretch**2, axis=0)
    return disc.flux * light / light.sum()
