"""4S: each pixel predicted from all those that are far from it, so as to leave one still image on the sky.

See Bonse et al. (2025, AJ 169, 194). The loss is the scatter in time of the derotated residuals, plus a ridge on
weights that are smoothed by the PSF. It is quadratic, so the weights, of which there are pixels squared, are never
formed. Given the image on the sky, each pixel's best prediction follows from the products of the frames. Conjugate
gradients then find that image.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.sparse import linalg
from jaxtyping import Array

from diffhci.core import derotation
from diffhci.core.derotation import blurred
from diffhci.core.errors import InputError
from diffhci.core.sky import SkyGrid
from diffhci.detection.sequence import AdiSequence, Cube, traced
from diffhci.detection.statistic import AbstractSubtraction
from diffhci.speckles.each_channel import each_channel
from diffhci.speckles.sequence_method import AbstractSubtractionMethod, Variant

_MASK_FWHM, _CELL_FWHM = 1.5, 0.6  # no pixel is predicted from the cells that its own planet would light
_STEPS, _DAMPING = 8, 0.05  # of the conjugate gradients, and their ridge as a share of the mean eigenvalue
_MOST_VALUES = 2**27  # half a gigabyte for the matrices of all the cells, in single precision


@dataclasses.dataclass(frozen=True)
class FourS(AbstractSubtractionMethod):
    """Predict each pixel from all far ones, so as to leave one still image on the sky (``4s``; Bonse et al. 2025).

    This is signal-safe speckle subtraction, with a ridge that injected planets choose. It needs five frames or more
    with field rotation, and takes no reference stars.

    Examples:
        >>> result = dh.reduce(visit, method=dh.FourS())
    """

    name = "4s"

    def variants(self, sequence: AdiSequence) -> list[Variant]:
        """Return the one variant, which reduces each channel by itself."""
        self.need_turning(sequence)
        return [each_channel(FourSSubtraction)]


class FourSSubtraction(AbstractSubtraction):
    """The subtraction of 4S. Its ridge is the frames' mean power over ten to the power of half the strength."""

    strength_name, smooth = "ridge_step", False

    def __init__(self, sequence: AdiSequence) -> None:
        self._cell = max(round(_CELL_FWHM * sequence.fwhm_px), 1)
        if sequence.frames.data.size * sequence.times / self._cell**2 > _MOST_VALUES:
            raise InputError(
                f"4s keeps a matrix of frames by frames at every place, which for {sequence.times} frames of "
                f"{sequence.frames.shape} is too much. Use --bin-frames or --radius-mas, or another method."
            )
        self._reach = math.ceil(_MASK_FWHM * sequence.fwhm_px / self._cell - 0.5)
        scale_mas, psf = sequence.frames.pixel_scale_mas[0], sequence.response.psfs.mean(0)[None] / sequence.psf_unit
        scale_mas /= math.sqrt(abs(np.linalg.det(sequence.frames.distortion[0])))
        sky_mas = (
            SkyGrid.centred(min(sequence.frames.shape) / 2 * scale_mas, scale_mas).offsets_mas().astype(np.float32)
        )
        weights = sequence.usable[0] / sequence.speckle_noise
        self._fixed = jax.device_put((weights, psf / np.linalg.norm(psf), sequence.placements, sky_mas, scale_mas))
        self.strengths, self.settings = [1, 3, 5, 7], {}

    def __call__(self, cube: Cube) -> Callable[..., Cube]:
        def residual(step: int, out: Cube | None = None) -> Cube:
            left = _residual(cube, *self._fixed, 10 ** (-step / 2), self._cell, self._reach)
            return left if traced(left) else np.asarray(left)

        return residual


@jax.jit(static_argnames=("cell", "reach"))
def _residual(
    cube: Cube,
    weights: Array,
    psf: Array,
    placements: Array,
    sky_mas: Array,
    scale_mas: Array,
    ridge: float,
    cell: int,
    reach: int,
) -> Array:
    """Return the residual frames. Pixels within ``reach`` cells, each ``cell`` pixels wide, are left out of a fit."""
    count, rows, columns = cube.shape
    scaled = (cube - cube.mean(axis=0)) * weights

    def in_cells(frames: Array) -> Array:
        padded = jnp.pad(frames, ((0, 0), (0, -rows % cell), (0, -columns % cell)))
        cells = padded.reshape(count, -1, cell, padded.shape[2] // cell, cell).transpose(1, 3, 0, 2, 4)
        return cells.reshape(*cells.shape[:3], -1)

    cells = in_cells(blurred(scaled, psf))
    near = jnp.matmul(cells, cells.mT, precision="highest")
    whole = near.sum(axis=(0, 1))
    for axis in (0, 1):
        band = abs(np.arange(near.shape[axis]) - np.arange(near.shape[axis])[:, None]) <= reach
        near = jnp.moveaxis(jnp.tensordot(band.astype(np.float32), near, (1, axis), precision="highest"), 0, axis)
    # What the ridge regression of each cell's light curves on all the far pixels leaves.
    leaves = jnp.linalg.inv((whole - near) / (ridge * jnp.trace(whole) / count) + jnp.eye(count)) - 1 / count

    def unexplained(frames: Array) -> Array:
        left = jnp.matmul(leaves, in_cells(frames), precision="highest").reshape(*leaves.shape[:3], cell, cell)
        return left.transpose(2, 0, 3, 1, 4).reshape(count, -1, left.shape[1] * cell)[:, :rows, :columns]

    def to_sky(frames: Array) -> Array:
        return derotation.summed(frames, placements, sky_mas.reshape(-1, 2)).reshape(sky_mas.shape[:2]) / count

    to_frames = functools.partial(
        derotation.on_frames, scale_mas=scale_mas, placements=placements, shape=(rows, columns)
    )
    left, damping = unexplained(scaled), _DAMPING * jnp.trace(leaves.mean(axis=(0, 1))) / count
    sky = linalg.cg(lambda sky: to_sky(unexplained(to_frames(sky))) + damping * sky, to_sky(left), maxiter=_STEPS)[0]
    still = to_frames(sky)
    return (left + still - unexplained(still)) / jnp.where(weights > 0, weights, jnp.inf)
