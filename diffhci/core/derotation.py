"""Derotation of frames by cubic B-splines, which keep flux and position, and which JAX can differentiate."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import fft

from diffhci.core.device import each, sum_of_each
from diffhci.core.frames import Frames
from diffhci.core.spline import spline_coefficients

type Placement = Float[Any, "frame 3 2"]
"""For each frame: the pixels moved by one mas east and by one north, and the star's pixel."""

_REACH = 5  # the prefilter's taps fall 3.7 times a pixel, so the first one left out is 4e-4 of the middle one
_POWERS = [(3**0.5 - 2) ** abs(k) for k in range(-_REACH, _REACH + 1)]
_PREFILTER = [power / sum(_POWERS) for power in _POWERS]
_MARGIN = 4  # pixels of coefficients beyond each edge, over which the spline falls to zero


def placement(frames: Frames) -> Placement:
    """Return the affine map from sky offsets to each frame's pixels."""
    steps = frames.pixel(np.eye(2)[:, None]) - frames.star_xy
    return np.stack([*steps, frames.star_xy], axis=1).astype(np.float32)


def placed(placement: Float[Any, "3 2"], offsets_mas: Float[Any, "point 2"]) -> tuple[Any, Any]:
    """Return the x and y of some sky offsets in one frame."""
    x, y = (offsets_mas[:, 0] * placement[0, k] + offsets_mas[:, 1] * placement[1, k] + placement[2, k] for k in (0, 1))
    return x, y


def coefficients(image: Float[Array, "y x"]) -> Array:
    """Return the coefficients of the spline through an image that is zero beyond its edges, with a margin."""
    rows, columns = (size + 2 * _MARGIN for size in image.shape)
    wide = jnp.pad(image, _MARGIN + _REACH)
    along_y = jax.lax.optimization_barrier(sum(tap * wide[k : k + rows] for k, tap in enumerate(_PREFILTER)))
    return jax.lax.optimization_barrier(sum(tap * along_y[:, k : k + columns] for k, tap in enumerate(_PREFILTER)))


def exact_coefficients(image: Float[Array, "y x"]) -> Array:
    """Return :func:`coefficients` with no truncation of the prefilter, which takes two matrix products."""
    return spline_coefficients(jnp.pad(image, 3 * _MARGIN))[2 * _MARGIN : -2 * _MARGIN, 2 * _MARGIN : -2 * _MARGIN]


def spline_at(coefficients: Float[Array, "y x"], x: Array, y: Array) -> Array:
    """Evaluate the spline of :func:`coefficients`. It is zero well outside the image."""
    rows, columns = coefficients.shape
    inside = (x > 1 - _MARGIN) & (x < columns - 2 - _MARGIN) & (y > 1 - _MARGIN) & (y < rows - 2 - _MARGIN)
    left, bottom = jnp.floor(x), jnp.floor(y)
    corner = jnp.where(inside, (bottom.astype(int) + _MARGIN - 1) * columns + left.astype(int) + _MARGIN - 1, 0)
    flat, along_x, along_y = coefficients.ravel(), _taps(x - left), _taps(y - bottom)

    def row(j: int) -> Any:
        values = (
            flat.at[corner + j * columns + i].get(mode="promise_in_bounds", wrap_negative_indices=False)
            for i in range(4)
        )
        return sum(tap * value for tap, value in zip(along_x, values, strict=True))

    return inside * sum(tap * row(j) for j, tap in enumerate(along_y))


def _taps(fraction: Array) -> list[Array]:
    """Return ``spline.cubic_kernel`` at the four nearest pixels. Knowing each one's piece nearly halves the time."""
    rest = 1 - fraction
    return [rest**3 / 6, 2 / 3 - fraction**2 * (1 - fraction / 2), 2 / 3 - rest**2 * (1 - rest / 2), fraction**3 / 6]


@jax.jit
def derotated(cube: Float[Any, "frame y x"], placements: Placement, offsets_mas: Any) -> Float[Array, "frame point"]:
    """Interpolate every frame at the same sky offsets, ``offsets_mas[point, 2]``."""
    return each(_reader(offsets_mas), (cube, placements))


@jax.jit
def summed(cube: Float[Any, "frame y x"], placements: Placement, offsets_mas: Any) -> Float[Array, " point"]:
    """Return the sum of :func:`derotated` over the frames, which a CPU never holds whole."""
    return sum_of_each(_reader(offsets_mas), (cube, placements), jnp.zeros(len(offsets_mas), cube.dtype))


def _reader(offsets_mas: Array) -> Callable[[tuple[Array, Array]], Array]:
    """Return a function from a frame and its placement to its values at these offsets."""
    return lambda pair: spline_at(coefficients(pair[0]), *placed(pair[1], offsets_mas))


@jax.jit(static_argnames="shape")
def on_frames(sky: Float[Any, "y x"], scale_mas: float, placements: Placement, shape: tuple[int, int]) -> Array:
    """Return a north-up image with the star in its middle, as each frame sees it."""
    spline, (middle_y, middle_x) = coefficients(sky), (np.array(sky.shape) // 2).tolist()
    rows, columns = jnp.indices(shape, sky.dtype).reshape(2, -1)

    def one(placement: Array) -> Array:
        (a, b), (c, d), (star_x, star_y) = placement
        x, y, size = columns - star_x, rows - star_y, (a * d - b * c) * scale_mas
        return spline_at(spline, middle_x - (d * x - c * y) / size, middle_y + (a * y - b * x) / size).reshape(shape)

    return each(one, placements)


@jax.jit(static_argnames="shape")
def spread(fluxes: Any, offsets_mas: Any, placements: Placement, shape: tuple[int, int]) -> Float[Array, "frame y x"]:
    """Share the fluxes at some sky offsets among each frame's pixels. It is the adjoint of :func:`summed`."""
    total = functools.partial(summed, placements=placements, offsets_mas=offsets_mas.reshape(-1, 2))
    return jax.vjp(total, jnp.zeros((len(placements), *shape), "f4"))[1](fluxes.ravel())[0]


@jax.jit(static_argnames="summed")
def blurred(
    images: Float[Any, "*image y x"], kernels: Float[Any, "#image height width"], summed: bool = False
) -> Array:
    """Convolve images with centred kernels of odd sides. If ``summed``, add up the results along the kernels' axis."""
    halves, shape = [side // 2 for side in kernels.shape[1:]], images.shape[-2:]
    size = [fft.next_fast_len(max(n + half, 2 * half + 1), real=True) for n, half in zip(shape, halves, strict=True)]
    spectra = jnp.fft.rfft2(images, size) * jnp.fft.rfft2(kernels, size)
    whole = jnp.fft.irfft2(spectra.sum(axis=-3) if summed else spectra, size)
    return whole[..., halves[0] : halves[0] + shape[0], halves[1] : halves[1] + shape[1]]
