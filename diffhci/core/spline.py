"""Cubic B-spline interpolation: twice differentiable, so gradient samplers can move on it."""

from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import ndimage

from diffhci.core.sky import SkyGrid, pixel_from_offset

_BORDER = 4  # unseen pixels round a surface, so that a clamped lookup finds nothing


def cubic_kernel(distance: Any) -> Any:
    """The cubic B-spline, which is zero beyond a distance of two. Host arrays stay on the host."""
    size = abs(distance)
    return ((2 - size).clip(min=0) ** 3 - 4 * (1 - size).clip(min=0) ** 3) / 6


def spline_coefficients(image: np.ndarray) -> np.ndarray:
    """Coefficients whose B-spline passes through the pixels. NaNs take their nearest neighbour's value."""
    return ndimage.spline_filter(fill_from_nearest(image), order=3, mode="nearest")


def fill_from_nearest(image: np.ndarray) -> np.ndarray:
    missing = ~np.isfinite(image)
    if not missing.any():
        return image
    nearest = ndimage.distance_transform_edt(missing, return_distances=False, return_indices=True)
    return np.nan_to_num(image[tuple(nearest)], posinf=0.0, neginf=0.0)


def resample(image: np.ndarray, xy: np.ndarray, *, outside: float = 0.0, order: int = 3) -> np.ndarray:
    """A finite image at positions ``[..., 2]``, on the host."""
    rows_columns = np.moveaxis(np.atleast_2d(xy)[..., ::-1], -1, 0)
    values = ndimage.map_coordinates(image, rows_columns, float, order, "grid-constant", outside)
    return values.reshape(xy.shape[:-1])


def filled_at(image: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """:func:`resample` of an image with NaNs, which like its margin take their nearest neighbour's value."""
    return resample(np.pad(fill_from_nearest(image), 8, mode="edge"), xy + 8)


class SkySurface(eqx.Module):
    """Planes on a north-up grid as smooth functions of the sky offset, with where they are known."""

    coefficients: Float[Array | np.ndarray, "y x plane"]
    star_xy: Float[Array | np.ndarray, "2"]
    pixel_scale_mas: Float[Array | np.ndarray, ""]

    @classmethod
    def through(cls, planes: Sequence[np.ndarray], seen: np.ndarray, grid: SkyGrid) -> Self:
        padded = [np.pad(np.where(seen, plane, np.nan), _BORDER, constant_values=np.nan) for plane in planes]
        coefficients = [*map(spline_coefficients, padded), np.pad(seen, _BORDER).astype(float)]
        star_xy = np.array(grid.star_xy, float) + _BORDER
        return cls(np.stack(coefficients, axis=-1), star_xy, np.array(grid.pixel_scale_mas, float))

    @classmethod
    def stack(cls, surfaces: Sequence[Self]) -> Self:
        """Surfaces of any sizes along one leading axis, for ``jax.vmap``."""
        rows, columns = np.max([surface.coefficients.shape[:2] for surface in surfaces], axis=0)

        def padded(array: Any) -> np.ndarray:
            return np.pad(array, ((0, rows - array.shape[0]), (0, columns - array.shape[1]), (0, 0)))

        return cls(
            np.stack([padded(surface.coefficients) for surface in surfaces]),
            np.stack([surface.star_xy for surface in surfaces]),
            np.stack([surface.pixel_scale_mas for surface in surfaces]),
        )

    def __call__(self, offset_mas: Float[Array, "2"]) -> tuple[Float[Array, " plane"], Float[Array, ""]]:
        """The planes at one offset, and a coverage that falls smoothly from 1 to 0 where data end."""
        rows, columns, planes = self.coefficients.shape
        xy = pixel_from_offset(jnp.asarray(offset_mas), self.star_xy, self.pixel_scale_mas)
        xy = jnp.clip(xy, 1, jnp.array([columns - 3, rows - 3]))
        corner = jnp.floor(xy).astype(int) - 1
        along_x, along_y = cubic_kernel((xy - corner)[:, None] - jnp.arange(4))
        patch = jax.lax.dynamic_slice(jnp.asarray(self.coefficients), (corner[1], corner[0], 0), (4, 4, planes))
        values = jnp.sum(patch * (along_y[:, None] * along_x)[..., None], axis=(0, 1))
        # The smoothed mask is 5/9 or less on any unseen pixel, and 5/6 on the last pixel of a straight edge.
        ramp = jnp.clip((values[-1] - 0.56) / (5 / 6 - 0.56), 0, 1)
        return values[:-1], ramp**2 * (3 - 2 * ramp)
