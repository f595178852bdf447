"""What detection asks of a method for sequences, and the matched filter that gives it for any subtraction."""

import abc
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import fft, ndimage

from diffhci.core.errors import InputError
from diffhci.core.radial import radial_scatter, robust_scatter
from diffhci.detection.sequence import AdiSequence, Cube

_SAMPLED_PIXELS = 4096  # enough to give a frame's scatter to 2%
_OUTLIER_SIGMA = 5.0  # values are clipped here, so that a cosmic ray cannot set a pixel's variance


class Statistic(Protocol):
    """A method with all its settings chosen. It may overwrite the cubes that it is given.

    Attributes:
        a: What a source of unit flux would add to ``b`` at its place, were nothing subtracted.
        smooth: Whether the derivative of ``b`` is a faint planet's response.
        sure_snr: What a peak of noise near the star hardly ever reaches, once it is fitted as a source.
    """

    a: Float[np.ndarray, "channel y x"]
    smooth: bool
    sure_snr: float
    settings: dict[str, Any]

    def b(self, cube: Cube, points_mas: Float[np.ndarray, "point 2"]) -> Float[Any, "channel point"]:
        """Return the filtered sum at some points, with the speckles learnt from this very cube."""

    def turned(self, cube: Cube, sequences: Iterable[AdiSequence]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield ``a`` and ``b`` on the sky grid, with the same filtered frames placed at each sequence's angles."""

    def image(self, cube: Cube) -> np.ndarray | None:
        """Return the residual image, if the method makes one."""


class AbstractSubtraction(abc.ABC):
    """A family of subtractions, from gentle to aggressive, of which injected planets choose one.

    Attributes:
        forward_modelled: Whether the filter's template is the subtraction's response to a planet, or the plain PSF.
        median: Whether the residual image is the frames' median, or their mean.
    """

    strength_name = "rank"
    strengths: list[int]
    settings: dict[str, Any]
    smooth, forward_modelled, median = True, False, False

    @abc.abstractmethod
    def __call__(self, cube: Cube) -> Callable[..., Cube]:
        """Return the residual frames, as a function of the strength and of an array ``out`` that may hold them."""


class MeanSubtraction(AbstractSubtraction):
    """The subtraction of each channel's mean frame, which is linear in any source however bright."""

    smooth = False  # it works in place, on the host

    def __init__(self, sequence: AdiSequence) -> None:
        self.strengths, self.settings, self._channels = [0], {}, len(sequence.channels)

    def __call__(self, cube: Cube) -> Callable[..., Cube]:
        each = cube.reshape(self._channels, -1, *cube.shape[1:])
        means = each.mean(axis=1, keepdims=True)
        return lambda _, out: np.subtract(each, means, out=out.reshape(each.shape)).reshape(cube.shape)


def frame_levels(sequence: AdiSequence, chunk: Callable[[int, slice], Any], scatter: Any) -> Any:
    """Yield each chunk of a residual that is not zero, with each frame's scatter as a multiple of its channel's."""
    for channel, rows in sequence.chunks("Measuring the noise"):
        values = np.asarray(chunk(channel, rows)) / scatter[channel]
        sampled = values.reshape(len(values), -1)[:, :: (1 + values[0].size // _SAMPLED_PIXELS) | 1]
        yield channel, rows, values, np.array([robust_scatter(v[v != 0]) if v.any() else np.inf for v in sampled], "f4")


class SequenceFilter:
    """Weights are an image for each channel times a factor for each frame. All passes through a high-pass filter."""

    def __init__(self, sequence: AdiSequence, residual: np.ndarray) -> None:
        self._sequence, count = sequence, len(sequence.channels)
        pad = max(sequence.response.psfs.shape[1] // 2, math.ceil(3 * sequence.fwhm_px))
        self._size = tuple(fft.next_fast_len(max(n + pad, 2 * pad + 1), real=True) for n in sequence.frames.shape)
        squared = fft.fftfreq(self._size[0])[:, None] ** 2 + fft.rfftfreq(self._size[1]) ** 2
        self._passed = jnp.asarray(-np.expm1(-2 * (np.pi * sequence.fwhm_px) ** 2 * squared), "f4")

        def filtered(channel: int, rows: Any) -> Array:
            return _high_passed(residual[rows], sequence.usable[channel], self._passed, self._size)

        scatter = np.array(
            [
                radial_scatter(np.asarray(filtered(c, sequence.some_rows(c)[::3])), sequence.radii_px, sequence.fwhm_px)
                for c in range(count)
            ],
            "f4",
        )
        scatter = np.where(np.isfinite(scatter), scatter, np.inf)
        power, counts, levels = np.zeros(scatter.shape), np.zeros(scatter.shape), np.ones(len(residual), "f4")
        for channel, rows, values, levels[rows] in frame_levels(sequence, filtered, scatter):
            power[channel] += np.minimum((values / levels[rows, None, None]) ** 2, _OUTLIER_SIGMA**2).sum(axis=0)
            counts[channel] += np.count_nonzero(values, axis=0)
        # With few frames a planet would lower its own weight, unless the variance were pooled more widely.
        width = sequence.fwhm_px * np.clip(4 / math.sqrt(sequence.times), 0.4, 2)
        power, pooled = (ndimage.gaussian_filter(plane, width, axes=(1, 2)) for plane in (power, counts))
        self._weights = np.float32((counts > 0) * pooled / np.maximum(power, 1e-30) / scatter.astype(float) ** 2)
        self._by_frame, self._shares = levels**-2, counts / sequence.times

    @functools.cached_property
    def a(self) -> np.ndarray:
        return self.information(self._sequence)

    def information(self, sequence: AdiSequence) -> np.ndarray:
        """Return ``a``, at the angles of this sequence."""
        sigma, sparse = sequence.fwhm_px, (self._shares < 1)[sequence.usable].mean() > 0.001
        a = sequence.psf_unit * sequence.static_on_sky(self._weights * self._shares, self._amounts + 1e-30)
        if not sparse:
            return a
        # Where no frame has a reference, or close beside that, the filter would see an edge.
        referenced = ndimage.gaussian_filter(
            (self._shares > 0) | ~sequence.usable, sigma / 2, output=float, axes=(1, 2)
        )
        return a * (sequence.static_on_sky(referenced, np.ones(len(self._by_frame))) > 0.85 * sequence.times)

    @functools.cached_property
    def _amounts(self) -> np.ndarray:
        """The weight of each frame, times the power of its filtered PSF."""
        psfs, sigma = self._sequence.response.psfs / self._sequence.psf_unit, self._sequence.fwhm_px
        wide = np.pad(psfs.astype(float), ((0, 0), *[(math.ceil(2 * sigma),) * 2] * 2))
        power = np.sum((wide - ndimage.gaussian_filter(wide, sigma, mode="constant", axes=(1, 2))) ** 2, axis=(1, 2))
        return self._by_frame * power

    def frame_scores(self, residual: Cube) -> Array:
        """Return each frame's own ``b`` at every pixel, where there is one channel."""
        return self.scores(functools.partial(self.weighed, residual), 0, slice(None))

    def frame_information(self) -> Array:
        """Return the variance of :meth:`frame_scores` at every pixel."""
        return jnp.asarray(self._weights * self._amounts[:, None, None], "f4")

    def weighed(self, residual: Cube, channel: int, rows: slice) -> Array:
        filtered = _high_passed(residual[rows], self._sequence.usable[channel], self._passed, self._size)
        return _weighed(filtered, self._weights[channel], self._by_frame[rows])

    def scores(self, weighed: Callable[[int, slice], Any], channel: int, rows: slice) -> Array:
        psfs = self._sequence.response.of_frames(rows).psfs / self._sequence.psf_unit
        return _correlated(weighed(channel, rows), psfs, self._passed, self._size)

    def b(self, residual: Cube, points_mas: np.ndarray) -> Any:
        scores = functools.partial(self.scores, functools.partial(self.weighed, residual))
        return self._sequence.on_sky(scores, points_mas, "Filtering")


class Filtered:
    """A subtraction at one strength, and the filter of its residuals."""

    sure_snr = 5.5

    def __init__(self, sequence: AdiSequence, method: AbstractSubtraction, strength: int, cube: np.ndarray) -> None:
        self._sequence, self._method, self._strength = sequence, method, strength
        self.settings = method.settings | {method.strength_name: strength}
        # The derivative of a forward-modelled filter would be a second derivative of the subtraction.
        self.smooth = method.smooth and not method.forward_modelled
        level, residual = np.abs(cube[0]).max(), self._subtract(cube)
        if not np.abs(residual[sequence.some_rows()]).max() > 1e-6 * level:
            raise InputError(sequence.too_still())
        self._filter = SequenceFilter(sequence, residual)
        self.a = self._filter.a

    def _subtract(self, cube: Cube) -> Cube:
        return self._method(cube)(self._strength, cube)

    def _scores(self, cube: Cube) -> Callable[[int, slice], Array]:
        """Return a function that gives chunks of the filtered frames, whose sum on the sky is ``b``."""
        if not self._method.forward_modelled:
            return functools.partial(self._filter.scores, functools.partial(self._filter.weighed, self._subtract(cube)))
        # The product of every position's response with the residual is one pull-back of that residual.
        residual, pull_back = jax.vjp(self._subtract, jnp.asarray(cube))
        (pulled,) = pull_back(self._sequence.assembled(functools.partial(self._filter.weighed, residual), "Weighing"))
        return functools.partial(self._filter.scores, lambda _, rows: pulled[rows])

    def b(self, cube: Cube, points_mas: np.ndarray) -> Any:
        return self._sequence.on_sky(self._scores(cube), points_mas, "Filtering")

    def turned(self, cube: Cube, sequences: Iterable[AdiSequence]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        scores = self._sequence.assembled(self._scores(cube), "Filtering")
        for other in sequences:
            yield self._filter.information(other), other.on_sky(lambda _, r: scores[r], other.points_mas, "Derotating")

    def image(self, cube: Cube) -> np.ndarray:
        return self._sequence.image_of(self._subtract(cube), median=self._method.median)


@jax.jit(static_argnames="size")
def _high_passed(cube: Cube, usable: Array, passed: Array, size: tuple[int, int]) -> Array:
    """High-pass filter some frames. Exact zeros, where a frame had no reference, stay so."""
    filtered = jnp.fft.irfft2(jnp.fft.rfft2(cube * usable, size) * passed, size)
    return jnp.where(usable & (cube != 0), filtered[:, : cube.shape[1], : cube.shape[2]], 0)


@jax.jit
def _weighed(cube: Cube, weights: Array, by_frame: Array) -> Array:
    return cube * weights * by_frame[:, None, None]


@jax.jit(static_argnames="size")
def _correlated(cube: Cube, psfs: Array, passed: Array, size: tuple[int, int]) -> Array:
    half, kernels = psfs.shape[1] // 2, jnp.fft.rfft2(psfs[:, ::-1, ::-1], size) * passed
    scores = jnp.fft.irfft2(jnp.fft.rfft2(cube, size) * kernels, size)
    return scores[:, half : half + cube.shape[1], half : half + cube.shape[2]]
