"""Phase curves of reflected light."""

import jax.numpy as jnp
from jaxtyping import Array


def lambert(phase_angle: Array) -> Array:
    """The brightness of a matte sphere, relative to full phase. The angle is in radians, and zero at full phase."""
    return (jnp.sin(phase_angle) + (jnp.pi - phase_angle) * jnp.cos(phase_angle)) / jnp.pi
