"""Every sign, axis order and origin that relates the sky to pixels.

- Images are ``[y, x]``. Pixel positions are ``(x, y)``, count from 0, and an integer is a pixel's centre.
- A sky offset is ``(east, north)`` in mas from the star, along the last axis.
- Position angles run from north through east.
- A frame's ``angle_deg`` is the position angle of its +y axis. With y up, east is 90 degrees
  counter-clockwise from north. Turning a frame counter-clockwise by its angle puts north up.
"""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from diffhci.core.quantities import plain_units

MAS_PER_RADIAN = 180 / math.pi * 3.6e6


def _namespace(*arrays: Any) -> Any:
    """Return NumPy for host arrays, which then keep float64 and compile nothing, and otherwise JAX."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def offset_from_polar(sep_mas: Any, pa_deg: Any) -> Any:
    """Return the offset east and north, along a last axis, of a separation and a position angle."""
    xp = _namespace(sep_mas, pa_deg)
    pa = xp.radians(pa_deg)
    return xp.stack([sep_mas * xp.sin(pa), sep_mas * xp.cos(pa)], axis=-1)


def polar_from_offset(offset_mas: Any) -> tuple[Any, Any]:
    """Return an offset's separation in mas, and its position angle in [0, 360) degrees."""
    xp = _namespace(offset_mas)
    east, north = offset_mas[..., 0], offset_mas[..., 1]
    return xp.hypot(east, north), xp.degrees(xp.arctan2(east, north)) % 360


def turn(offset_mas: Any, angle_deg: Any) -> Any:
    """Return the offset with ``angle_deg`` added to its position angle."""
    xp = _namespace(offset_mas, angle_deg)
    cos, sin = xp.cos(xp.radians(angle_deg)), xp.sin(xp.radians(angle_deg))
    east, north = offset_mas[..., 0], offset_mas[..., 1]
    return xp.stack([east * cos + north * sin, north * cos - east * sin], axis=-1)


def pixel_from_offset(offset_mas: Any, star_xy: Any, pixel_scale_mas: Any, angle_deg: Any = None) -> Any:
    """Return where a sky offset falls in a frame, north up by default. The scale may be an (x, y) pair."""
    aligned = offset_mas if angle_deg is None else turn(offset_mas, -angle_deg)
    return star_xy + aligned * np.array([-1, 1], np.float32) / pixel_scale_mas


def offset_from_pixel(xy: Any, star_xy: Any, pixel_scale_mas: Any, angle_deg: Any = None) -> Any:
    """Return the sky offset of a pixel position, as the inverse of :func:`pixel_from_offset`."""
    aligned = (xy - star_xy) * pixel_scale_mas * np.array([-1, 1], np.float32)
    return aligned if angle_deg is None else turn(aligned, angle_deg)


def polar_axes(offsets_mas: np.ndarray) -> np.ndarray:
    """Return the unit vectors outwards and towards greater position angles, at offsets ``[source, 2]``."""
    return offset_from_polar(1.0, polar_from_offset(offsets_mas)[1][:, None] + np.array([0, 90]))


def room_px(xy: np.ndarray, shape: tuple[int, ...]) -> float:
    """Return the distance from the pixel ``(x, y)`` to the nearest edge of an image."""
    return float(np.minimum(xy, np.array([shape[-1], shape[-2]]) - 1 - xy).min())


def pixel_positions(shape: tuple[int, ...]) -> np.ndarray:
    """Return the ``(x, y)`` of every pixel of an image, shaped ``[y, x, 2]``."""
    return np.stack(np.meshgrid(np.arange(shape[-1]), np.arange(shape[-2])), axis=-1).astype(float)


@plain_units
@dataclasses.dataclass(frozen=True)
class SkyGrid:
    """A grid of square pixels on the sky, with north up and east to the left.

    Attributes:
        shape: Rows and columns.
        star_xy: The star's pixel, counting from 0.
        pixel_scale_mas: The side of a pixel.
    """

    shape: tuple[int, int]
    star_xy: tuple[float, float]
    pixel_scale_mas: float

    @classmethod
    @plain_units
    def centred(cls, radius_mas: float, pixel_scale_mas: float) -> Self:
        """Return the smallest square grid, with the star on its middle pixel, that reaches ``radius_mas``."""
        half = math.ceil(radius_mas / pixel_scale_mas)
        return cls((2 * half + 1, 2 * half + 1), (half, half), pixel_scale_mas)

    @classmethod
    @plain_units
    def round_centre(cls, shape: tuple[int, ...], pixel_scale_mas: float) -> Self:
        """Return a grid of this shape, in rows and columns, with the star on its middle pixel."""
        return cls((shape[0], shape[1]), (shape[1] // 2, shape[0] // 2), pixel_scale_mas)

    def offsets_mas(self) -> np.ndarray:
        """Return the sky offset of every pixel, shaped ``[y, x, 2]``."""
        return offset_from_pixel(pixel_positions(self.shape), np.array(self.star_xy), self.pixel_scale_mas)

    @plain_units
    def separations_mas(self, offset_mas: Any = (0.0, 0.0)) -> np.ndarray:
        """Return every pixel's distance in mas from a point, shaped ``[y, x]``.

        Args:
            offset_mas: The point, east and north of the star. By default it is the star itself.
        """
        origin_x, origin_y = self.pixel(np.asarray(offset_mas))
        x, y = np.arange(self.shape[1]) - origin_x, np.arange(self.shape[0]) - origin_y
        return np.sqrt((x * self.pixel_scale_mas) ** 2 + (y[:, None] * self.pixel_scale_mas) ** 2)

    @plain_units
    def pixel(self, offset_mas: Any) -> Any:
        """Convert sky offsets to pixel positions.

        Args:
            offset_mas: East and north of the star, shaped ``[..., 2]``.

        Returns:
            The positions ``(x, y)``, counting from 0, in the same shape.
        """
        return pixel_from_offset(offset_mas, np.array(self.star_xy), self.pixel_scale_mas)
