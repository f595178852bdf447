"""The noise of a raw S/N map, in the form that a least-squares fit to the whole map needs."""

import dataclasses
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy import fft

from diffhci.core.device import traced
from diffhci.detection.fitted_model import AbstractFittedModel

# At spatial frequencies where the filter passes less than this share of its most, the map is not to be trusted: its
# edges and the errors of interpolation outweigh the noise.
_FLOOR = 0.03


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MapNoise:
    """Noise whose level changes over the map, and whose correlation is the shape of a point source in it.

    That is the correlation which any matched filter leaves.

    Attributes:
        weights: One over the noise of each position, and zero where nothing is seen.
        spectrum: The power of the weighted map at each spatial frequency, as ``rfft2`` lays them out.
    """

    weights: Float[np.ndarray, "y x"]
    spectrum: Float[np.ndarray, "ky kx"]

    @classmethod
    def of(cls, model: AbstractFittedModel, scatter: np.ndarray) -> Self:
        """Return the noise of a model's maps, given their scatter."""
        field = model.field
        seen = field.seen & np.isfinite(model.a)
        off_middle = np.abs(field.grid.separations_mas() - field.outer_mas / 2)
        anchor_mas = field.grid.offsets_mas()[seen][off_middle[seen].argmin()]
        return cls(seen * 1.0, np.abs(fft.rfft2(model.pattern(anchor_mas)))).with_scatter(scatter)

    def with_scatter(self, scatter: np.ndarray) -> Self:
        """Return the same correlations at another level."""
        return dataclasses.replace(self, weights=np.nan_to_num((self.weights > 0) / scatter))

    def whitened(self, snr: Float[Any, "*map y x"]) -> Float[Any, "*map sample"]:
        """Turn finite raw maps into samples whose squares add up to chi-squared. JAX can trace it."""
        floor, (ffts, xp) = _FLOOR * self.spectrum.max(), (jnp.fft, jnp) if traced(snr) else (fft, np)
        rows, columns = np.nonzero(self.spectrum > floor / 2)
        power = self.spectrum[rows, columns]
        gains = np.sqrt((1 + (columns > 0)) * power / self.weights.size) / (power + floor)
        samples = ffts.rfft2(snr * np.float32(self.weights))[..., rows, columns] * np.float32(gains)
        return xp.concatenate([samples.real, samples.imag], axis=-1)
