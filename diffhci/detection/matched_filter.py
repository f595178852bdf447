"""The matched filter: from residual frames to ``b`` and ``a`` at every sky position."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from diffhci.core.frames import Frames
from diffhci.detection.field import Field
from diffhci.optics.response import AbstractResponse
from diffhci.scene.scene import source_frames


class MatchedFilter:
    """The filter for one set of pixel weights. ``b / a`` is a flux, before any loss to the subtraction."""

    def __init__(self, field: Field, weights: np.ndarray) -> None:
        self.field, self.weights = field, weights

    def weigh(self, residual: Any) -> np.ndarray:
        return self.weights * self.field.high_pass(np.where(self.weights > 0, residual, 0))

    def b(self, residual: Any) -> np.ndarray:
        return self.field.scan(self.weigh(residual), self.field.bank)

    @functools.cached_property
    def a(self) -> np.ndarray:
        """NaN where unseen."""
        a = self.field.scan(self.weights, self.field.squared_bank)
        return np.where(self.field.seen & (a > 0), a, np.nan)

    def snr(self, residual: Any) -> np.ndarray:
        """S/N before rescaling; NaN where unseen."""
        return self.b(residual) / np.sqrt(self.a)

    def templates(self, offset_mas: np.ndarray) -> Float[np.ndarray, "3 frame y x"]:
        """The filtered image of a unit source, and its derivatives east and north, per mas."""
        field = self.field
        return field.high_pass(np.asarray(_with_derivatives(field.response, field.frames, offset_mas)))


@eqx.filter_jit
def _with_derivatives(response: AbstractResponse, frames: Frames, offset_mas: np.ndarray) -> Array:
    image, slope = jax.linearize(lambda offset: source_frames(response, frames, offset), offset_mas)
    return jnp.concatenate([image[None], jax.lax.map(slope, jnp.eye(2, dtype=offset_mas.dtype))])
