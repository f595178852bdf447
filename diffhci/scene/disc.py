"""A ring of dust in scattered light."""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Array, Float

from diffhci.core.quantities import plain_units
from diffhci.core.sky import SkyGrid, turn

_LAYERS = np.linspace(-3, 3, 13, dtype="f4")  # heights in scale heights, close enough for their sum to be smooth
_AZIMUTHS = np.linspace(0, math.tau, 720, endpoint=False, dtype="f4")  # they resolve the ends of an edge-on ring


@plain_units
class Disc(eqx.Module):
    """Represent a ring of dust round the star, with Gaussian profiles in radius and in height.

    The dust is optically thin, and scatters by Henyey and Greenstein's law. The ring is no thinner on the sky than a
    pixel. It is a pytree, and JAX can differentiate its image by every field.

    Attributes:
        flux: The whole ring's, in the unit of a planet's flux, whether or not it all lies in the field.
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

    def along_a_ray(cosine: Array, sine: Array) -> tuple[Array, Array, Array]:
        """Return the ring's distance, width and brightness in a direction of its plane."""
        stretch = (1 - disc.ecc**2) / (1 + disc.ecc * (cosine * jnp.cos(aop) + sine * jnp.sin(aop)))
        variance = disc.width_mas**2 + sharp * (1 - sine**2) + thin * (sine / squash) ** 2
        phase = (1 + disc.asymmetry**2 - 2 * disc.asymmetry * jnp.sin(inc) * sine) ** -1.5
        return stretch * disc.radius_mas, jnp.sqrt(variance), phase / stretch**2

    towards = (across - layers[:, None, None] * scale_mas * jnp.sin(inc)) / squash
    distance_mas = jnp.sqrt(along**2 + towards**2 + 1e-6)
    ring_mas, width_mas, brightness = along_a_ray(along / distance_mas, towards / distance_mas)
    light = brightness * norm.pdf(distance_mas, ring_mas, width_mas)
    if len(layers) > 1:
        heights, step = (distance_mas / ring_mas).clip(0.3) ** disc.flaring, layers[1] - layers[0]
        light *= (
            step
            * norm.pdf(layers[:, None, None], scale=heights)
            / (2 * norm.cdf((layers[-1] + step / 2) / heights) - 1)
        )
    # The whole ring's light is integrated along rays, since some of it may lie outside the grid.
    ring_mas, width_mas, brightness = along_a_ray(jnp.cos(_AZIMUTHS), jnp.sin(_AZIMUTHS))
    mean_mas = ring_mas * norm.cdf(ring_mas / width_mas) + width_mas * norm.pdf(ring_mas / width_mas)
    return disc.flux * light.sum(axis=0) * (2 * blur_mas) ** 2 / (math.tau * squash * jnp.mean(brightness * mean_mas))
