"""PACO: Gaussian noise in each small patch, with a mean and a shrunk covariance learnt from the sequence.

See Flasseur et al. (2018, A&A 618, A138). The fast form filters each pixel's patch with a centred PSF and interpolates
the result. The full form takes the nearest pixel's covariance, and the PSF at its true place in that patch, here as
a quadratic in the offset. As in PACO ASDI (Flasseur et al. 2020, A&A 637, A9), each frame has its own noise level,
each channel its own mean, and the channels share the covariance.

The covariance of two pixels depends on no patch, so each is summed over the frames once.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import linalg
from jaxtyping import Array, Float
from scipy import ndimage

from diffhci.core import derotation
from diffhci.core.device import each, matmul, sum_of_each
from diffhci.core.errors import InputError
from diffhci.core.progress import track
from diffhci.core.radial import radial_scatter
from diffhci.detection.sequence import AdiSequence, Cube, traced
from diffhci.detection.sources import KnownSources
from diffhci.detection.statistic import frame_levels
from diffhci.speckles.method import Prepared, Recorder
from diffhci.speckles.sequence_method import AbstractSequenceMethod
from diffhci.speckles.trap import find_bright_sources

_RADIUS_FWHM, _MOST_RADIUS = 0.85, 5.2  # a patch holds a PSF's core; a wider one, in pixels, is sampled sparsely
_TILE = 64  # bounds the working memory
_SPLINE_REACH = 6  # in pixels; a cubic spline gives one further off a weight of under 1e-3
_MOST_POOL = 8  # short sequences pool neighbouring patches, over no more than this many pixels a side
_LEAST_SHRINKAGE = 1e-3  # keeps every covariance invertible in float32


@dataclasses.dataclass(frozen=True, kw_only=True)
class PACO(AbstractSequenceMethod):
    """Model the speckles as Gaussian noise in a patch round each pixel (``paco``; Flasseur et al. 2018).

    The mean and a shrunk covariance of each patch are learnt from the sequence. It needs five frames or more with field
    rotation, and takes no reference stars. It makes no residual image.

    Attributes:
        full: Whether to put the PSF at its true place in each patch (``paco-full``), and not interpolate the result.

    Examples:
        >>> result = dh.reduce(visit, method=dh.PACO(full=True))
    """

    full: bool = False
    binned = False

    def __post_init__(self) -> None:
        if not isinstance(self.full, bool | np.bool):
            raise InputError(f"full is {self.full!r}, but must be True or False.")

    @property
    def name(self) -> str:
        """The method's name, which also says whether it is the full form."""
        return "paco-full" if self.full else "paco"

    @property
    def label(self) -> str:
        """The name, which already holds the only option."""
        return self.name

    def bright_sources(self, sequence: AdiSequence, rng: np.random.Generator) -> KnownSources:
        """Find the bright sources by TRAP, since PACO would learn them as noise."""
        return find_bright_sources(sequence, rng)

    def prepare(self, sequence: AdiSequence, record: Recorder, /) -> Prepared:
        """Set up the filter, which has no setting for injected planets to choose."""
        self.need_turning(sequence)
        return self._prepared(lambda *_: functools.partial(PacoFilter, full=self.full), sequence, record)


class Patch(NamedTuple):
    """The shape of the patches.

    Attributes:
        steps: The (y, x) of each pixel from the middle.
        stride: The step between those pixels. Wide PSFs are read at every few pixels of smoothed frames.
        pool: The side of the squares whose patches share a covariance, where there are far fewer frames than pixels.
    """

    steps: tuple[tuple[int, int], ...]
    stride: int
    pool: int

    @classmethod
    def of(cls, radius_px: float, frames: int) -> Patch:
        """Return the round patch of this radius, for a sequence of this many frames."""
        stride = math.ceil(radius_px / _MOST_RADIUS)
        side = range(-stride * int(radius_px / stride), int(radius_px) + 1, stride)
        steps = tuple((y, x) for y in side for x in side if math.hypot(y, x) <= radius_px)
        return cls(steps, stride, min(max(len(steps) // frames, 1), _MOST_POOL))

    @property
    def reach(self) -> int:
        """The farthest pixel from the middle that the patch depends on, along one axis."""
        return max(self.steps)[0] + self.stride // 2

    def smoothed(self, cube: Any) -> Any:
        """Sum the frames over a box ``stride`` pixels wide, so that no light falls between the patch's pixels."""
        taps = range(-(self.stride // 2), self.stride // 2 + 1)
        for axis in (-1, -2):
            cube = sum(jnp.roll(cube, k, axis) * (1 - (2 * abs(k) == self.stride) / 2) for k in taps)
        return cube


class PacoFilter:
    """PACO's matched filter, as a :class:`Statistic`. ``cube`` sets the frames' noise levels, which then stay fixed."""

    smooth = True
    sure_snr = 12.0  # it has learnt part of any peak, so a fit makes much more of one

    def __init__(
        self, sequence: AdiSequence, cube: np.ndarray, *, full: bool = False, radius_px: float | None = None
    ) -> None:
        self._sequence, self._full = sequence, full
        self._patch = Patch.of(radius_px or max(_RADIUS_FWHM * sequence.fwhm_px, 1.5), len(cube))
        self.settings: dict[str, Any] = {"patch_pixels": len(self._patch.steps), "pooled_patches": self._patch.pool**2}
        psf = (psfs := sequence.response.psfs / sequence.psf_unit).mean(axis=0, dtype=float)
        self._amounts = np.broadcast_to(np.float32(np.sum(psfs * psf, axis=(1, 2)) / np.sum(psf**2)), len(cube))
        self._templates = _templates(
            np.asarray(self._patch.smoothed(np.pad(psf, self._patch.reach))), self._patch, full
        )
        self._levels = _levels(sequence, cube)
        self._first = self._learnt(cube, None)
        self.a = self._information(sequence, self._first[1])
        self._key = _fingerprint(cube)

    def b(self, cube: Cube, points_mas: np.ndarray) -> Any:
        """Return the filter's output ``[channel, point]``, with the means and covariances learnt from this cube."""
        known = not traced(cube) and self._key == _fingerprint(cube)
        return self._scan(self._sequence, cube, *(self._first if known else self._learnt(cube, points_mas)), points_mas)

    def turned(self, cube: Cube, sequences: Iterable[AdiSequence]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield ``a`` and ``b`` on the sky grid, with the same filtered frames placed at each sequence's angles."""
        means, filters = self._learnt(cube, None)
        for other in sequences:
            yield self._information(other, self._first[1]), self._scan(other, cube, means, filters, other.points_mas)

    def whitened(self, cube: np.ndarray) -> tuple[Array, Array]:
        """Return each frame's own ``b`` and its variance at every pixel, for a sequence of one channel."""
        (mean,), filters = self._first
        scores = _each_filtered(cube, mean, self._amounts / self._levels**2, filters, self._patch)
        return scores, self._pixel_information(filters) * (self._amounts / self._levels)[:, None, None] ** 2

    def _pixel_information(self, filters: Array) -> Array:
        return jnp.einsum("kyx,k->yx", filters[0], self._templates[0], precision="highest") * self._sequence.usable

    def _information(self, sequence: AdiSequence, filters: Array) -> np.ndarray:
        information = np.asarray(self._pixel_information(filters))
        return sequence.psf_unit * sequence.static_on_sky(information, (self._amounts / self._levels) ** 2 + 1e-30)

    def _scan(self, sequence: AdiSequence, cube: Cube, means: Any, filters: Array, points_mas: np.ndarray) -> Any:
        side, reach, wanted = self._side, self._patch.reach, np.argwhere(self._near(points_mas))
        top, left = (wanted.min(axis=0) - reach).clip(min=0) // side * side  # whole tiles, so that few shapes compile
        bottom, right = ((wanted.max(axis=0) + reach) // side + 1) * side
        window, corner = np.s_[..., top:bottom, left:right], np.float32([[0, 0], [0, 0], [left, top]])
        filters, amounts = filters[window], self._amounts / self._levels**2
        sums: list[Any] = [0] * len(means)
        for channel, rows in sequence.chunks("Filtering"):
            frames = cube[rows][window], means[channel][window], amounts[rows], sequence.placements[rows] - corner
            sums[channel] += jax.block_until_ready(_summed(*frames, filters, np.float32(points_mas), self._patch))
        return jnp.stack(sums) if traced(cube) else np.stack(sums)

    def image(self, cube: Cube) -> None:
        """Return None, since PACO makes no residual image."""
        return None

    def _learnt(self, cube: Cube, points_mas: np.ndarray | None) -> tuple[Any, Float[Array, "term pixel y x"]]:
        """Return each channel's mean; and where the points pass, the inverse covariance times the templates."""
        sequence, xp, reach = self._sequence, jnp if traced(cube) else np, self._patch.reach
        precision = (self._levels**-2).reshape(len(sequence.channels), -1)
        shares = (precision / precision.sum(axis=1, keepdims=True))[:, None]
        means = matmul(shares, cube.reshape(*precision.shape, -1)).reshape(sequence.usable.shape)
        near, pool, side = self._near(points_mas), self._patch.pool, self._side
        counts = [-(-n // side) for n in near.shape]
        blocks = np.pad(near, [(0, -n % side) for n in near.shape]).reshape(
            counts[0], -1, pool, counts[1], side // pool, pool
        )
        blocks, tiles = blocks.any(axis=(2, 5)).swapaxes(1, 2), {}
        wanted = np.argwhere(blocks.any(axis=(2, 3))).tolist()
        for row, column in track(wanted, "Learning covariances") if len(wanted) > 16 else wanted:
            starts, shape = side * np.array([row, column]) - reach, np.array(near.shape)
            ends = starts + side + 2 * reach
            window = np.s_[:, max(starts[0], 0) : ends[0], max(starts[1], 0) : ends[1]]
            pads = [(0, 0), *np.c_[-starts, ends - shape].clip(min=0).tolist()]
            parts = (xp.pad(array[window], pads) for array in (cube, means))
            filters = _filters(*parts, blocks[row, column], self._levels, self._templates, self._patch)
            tiles[row, column] = jax.block_until_ready(filters)
        empty = np.zeros((*self._templates.shape, side // pool, side // pool), np.float32)
        filters = xp.block(
            [[tiles.pop((row, column), empty) for column in range(counts[1])] for row in range(counts[0])]
        )
        return means, _between_blocks(filters, pool, cube.shape[1:])

    @property
    def _side(self) -> int:
        """The side of the tiles into which the frames are cut."""
        longest = max(self._sequence.frames.shape)
        return self._patch.pool * -(-longest // -(-longest // _TILE) // self._patch.pool)

    def _near(self, points_mas: np.ndarray | None) -> np.ndarray:
        """Return a mask of the pixels whose filters are read along the points' paths, or anywhere in the field."""
        sequence = self._sequence
        near = (
            sequence.radii_px
            < sequence.outer_mas * sequence.channels.zoom.max() / sequence.frames.pixel_scale_mas[0] + 1
        )
        if points_mas is not None and len(points_mas) * len(sequence.frames) < near.size:
            x, y = np.moveaxis(sequence.frames.pixel(points_mas[:, None]), -1, 0).round().astype(int)
            near = np.zeros(near.shape, bool)
            near[y.clip(0, near.shape[0] - 1), x.clip(0, near.shape[1] - 1)] = True
        return ndimage.maximum_filter(near, 2 * (_SPLINE_REACH + self._patch.pool) + 1)


def _fingerprint(cube: np.ndarray) -> bytes:
    return np.asarray(cube).sum(axis=2).tobytes()


def _levels(sequence: AdiSequence, cube: np.ndarray) -> np.ndarray:
    """Return each frame's scatter about its channel's mean, relative to one radial profile."""
    means = cube.reshape(len(sequence.channels), -1, *cube.shape[1:]).mean(axis=1)

    def change(channel: int, rows: Any) -> np.ndarray:
        return cube[rows] - means[channel]

    scatter = radial_scatter(change(0, sequence.some_rows(0)[::3]), sequence.radii_px, 2 * sequence.fwhm_px).astype(
        "f4"
    )
    levels = np.concatenate([own for *_, own in frame_levels(sequence, change, [scatter] * len(means))])
    return np.where(np.isfinite(levels), np.maximum(levels / np.median(levels), 0.3), np.float32(1e6))


def _offset_terms(x: Any, y: Any) -> list[Any]:
    return [1 + 0 * x, x, y, x * x, x * y, y * y]


def _templates(psf: np.ndarray, patch: Patch, full: bool) -> Float[np.ndarray, "term pixel"]:
    """Return the centred PSF in the patch; or its best quadratic in a source's offset from the middle pixel."""
    y, x = np.mgrid[-0.4:0.5:0.2, -0.4:0.5:0.2].reshape(2, -1) if full else np.zeros((2, 1))
    places = len(psf) // 2 + np.transpose(patch.steps)[:, None] - np.array([y, x])[..., None]
    terms = np.transpose(_offset_terms(x, y)[: 6 if full else 1])
    return np.linalg.lstsq(terms, ndimage.map_coordinates(psf, places, float))[0].astype(np.float32)


@functools.cache
def _pairs(patch: Patch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct steps between two pixels of the patch, and each pair's step and first pixel."""
    steps = np.array(patch.steps)
    first, second = np.sort(np.indices((len(steps),) * 2), axis=0)
    lags, index = np.unique((steps[second] - steps[first]).reshape(-1, 2), axis=0, return_inverse=True)
    return lags, index.reshape(first.shape), steps[first]


@jax.jit(static_argnames="patch")
def _filters(
    tile: Cube, means: Array, wanted: Array, levels: Array, templates: Array, patch: Patch
) -> Float[Array, "term pixel y x"]:
    """Return the inverse shrunk covariance times the templates, in a tile that has a margin of the patch's reach.

    They may be zero outside the ``wanted`` blocks of pooled patches.
    """
    (lags, index, firsts), reach, (count, wide, _), pool = _pairs(patch), patch.reach, tile.shape, patch.pool
    side = (wide - 2 * reach) // pool
    centred = (tile.reshape(len(means), -1, wide, wide) - means[:, None]).reshape(tile.shape) / levels[:, None, None]
    flat = patch.smoothed(centred).reshape(count, -1).T
    unit = jax.lax.stop_gradient(jnp.mean(flat**2)) + 1e-30
    flat = jnp.pad(flat * jax.lax.rsqrt(unit * count), ((0, (2 * reach + 1) * wide), (0, 0)))

    def product(lag: Array) -> Array:
        image: Any = jnp.sum(flat[: wide**2] * jax.lax.dynamic_slice_in_dim(flat, lag, wide**2), axis=1)
        for step in (1, wide):
            image = jnp.asarray(sum(jnp.roll(image, -k * step) for k in range(pool))) / pool
        return image

    products = each(product, jnp.asarray(lags @ [wide, 1]), at_once=32).T.ravel()
    entries, eye = (firsts @ [wide, 1]) * len(lags) + index, np.eye(len(index), dtype=np.float32)
    samples = count * pool

    def solved(blocks: Array) -> Array:
        middles = ((pool * (blocks // side) + reach) * wide + reach + pool * (blocks % side)) * len(lags)
        sample = products.at[middles[:, None, None] + entries].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )
        diagonal = products[middles[:, None] + np.diag(entries)]
        squares, own = jnp.sum(sample**2, axis=(1, 2)), jnp.sum(diagonal**2, axis=1)
        share = (squares + diagonal.sum(axis=1) ** 2 - 2 * own) / ((samples + 1) * (squares - own) + 1e-12)
        covariance = sample * (1 - share.clip(_LEAST_SHRINKAGE, 1)[:, None, None] * (1 - eye))
        covariance += eye * jnp.where(diagonal > 0, 0, 1e12)[:, None]  # a pixel with no data says nothing
        factor = jax.lax.linalg.cholesky(covariance, symmetrize_input=False)
        return linalg.cho_solve((factor, True), jnp.broadcast_to(templates.T, (side, *templates.T.shape)))

    def if_wanted(blocks: Array) -> Array:
        return jax.lax.cond(
            wanted.ravel()[blocks[0]], solved, lambda _: jnp.zeros((side, *templates.T.shape), "f4"), blocks
        )

    order = jnp.argsort(~wanted.ravel())
    filters = each(if_wanted, order.reshape(side, side)).reshape(side**2, -1)[jnp.argsort(order)]
    return filters.reshape(side, side, *templates.T.shape).transpose(3, 2, 0, 1) / unit


@jax.jit(static_argnames=("pool", "shape"))
def _between_blocks(filters: Array, pool: int, shape: tuple[int, int]) -> Array:
    """Interpolate the filters from the blocks that share a covariance to every pixel."""
    size = (*filters.shape[:2], filters.shape[2] * pool, filters.shape[3] * pool)
    return jax.image.resize(filters, size, "linear")[..., : shape[0], : shape[1]]


def _filtered(change: Array, filters: Array, patch: Patch) -> Float[Array, "term y x"]:
    """Apply each pixel's filter to the patch round it, in one frame less its mean."""
    reach, (rows, columns) = patch.reach, change.shape
    wide = jax.lax.optimization_barrier(patch.smoothed(jnp.pad(change, reach)))
    shifted = [wide[reach + y : reach + y + rows, reach + x : reach + x + columns] for y, x in patch.steps]
    return jax.lax.optimization_barrier(sum(filters[:, k] * image for k, image in enumerate(shifted)))


@jax.jit(static_argnames="patch")
def _each_filtered(cube: Cube, mean: Array, amounts: Array, filters: Array, patch: Patch) -> Array:
    return each(lambda frame: _filtered((frame[0] - mean) * frame[1], filters, patch)[0], (cube, amounts))


@jax.jit(static_argnames="patch")
def _summed(
    cube: Cube, mean: Array, amounts: Array, placements: Array, filters: Array, points_mas: Array, patch: Patch
) -> Array:
    """Sum the filtered frames along the path of each point on the sky."""

    def filtered(frame: tuple[Array, Array, Array]) -> Array:
        scores = _filtered((frame[0] - mean) * frame[1], filters, patch)
        x, y = derotation.placed(frame[2], points_mas)
        if len(filters) == 1:
            return derotation.spline_at(derotation.coefficients(scores[0]), x, y)
        nearest = scores.at[:, jnp.round(y).astype(int), jnp.round(x).astype(int)].get(
            mode="fill", fill_value=0, wrap_negative_indices=False
        )
        return jnp.sum(nearest * jnp.stack(_offset_terms(x - jnp.round(x), y - jnp.round(y))), axis=0)

    return sum_of_each(filtered, (cube, amounts, placements), jnp.zeros(len(points_mas), cube.dtype))
