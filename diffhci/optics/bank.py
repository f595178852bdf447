"""A source's image at every place in the field, from a few exact propagations."""

import dataclasses
import functools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import interpolate, linalg

from diffhci.optics.coronagraph import Coronagraph
from diffhci.optics.masks import FocalPoints, RoundMask
from diffhci.optics.outlines import turning

MIN_TRANSMISSION = 0.02  # no source is looked for where the mask passes less
# A round mask's lattice: its nodes per axis, their crowding at the centre, and the components kept.
_ROUND_NODES, _ROUND_GRADING, _ROUND_KERNELS = 21, 1.8, 14
_FINEST_STEP, _STEP_GROWTH, _WIDEST_STEP = 0.35, 0.3, 8.0  # in wavelengths / diameter, and per distance from an edge
# For other masks: the most components, and the share of the variance that they may leave.
_MAX_KERNELS, _UNEXPLAINED = 28, 3e-5


@dataclasses.dataclass(frozen=True)
class TemplateBank:
    """Represent the image of a source on any pixel, as a weighted sum of a few centred kernels.

    ``weights(x, y)`` takes the source's offsets from the star along each axis, in pixels, and returns
    ``[kernel, y, x]``. Scanning a frame then takes one correlation per kernel.
    """

    kernels: Float[np.ndarray, "kernel y x"]
    weights: Callable[[np.ndarray, np.ndarray], np.ndarray]

    def on_frame(self, star_xy: np.ndarray, shape: tuple[int, int]) -> Float[np.ndarray, "kernel y x"]:
        """Return the weights at every pixel of a frame. They must not be changed, as they are kept."""
        return _on_frame(self.weights, *map(float, star_xy), shape)


@functools.lru_cache(maxsize=4)  # a scan asks for those of two banks, and rolls mostly share the star's pixel
def _on_frame(weights: Callable[..., np.ndarray], x: float, y: float, shape: tuple[int, int]) -> np.ndarray:
    return weights(np.arange(shape[1]) - x, np.arange(shape[0]) - y)


def source_image(optics: Coronagraph, offset_px: Array, mask_xy: Array) -> Array:
    """Return the image of a source of unit flux, at an offset in pixels from the mask's centre.

    Photometric calibration already allows for the Lyot stop, so a source clear of the mask sums to one.
    """
    field = optics.lyot_field(offset_px * jnp.array(optics.detector.pixel_scale_mas))
    return optics.image(field, mask_xy) / optics.throughput


@eqx.filter_jit
def centred_images(optics: Coronagraph, offsets_px: np.ndarray) -> Array:
    """Return the image of a source at each offset from the mask, placed on the middle pixel."""
    middle = jnp.array(optics.detector.shape[::-1]) // 2
    return jax.lax.map(lambda offset: source_image(optics, offset, middle - offset), offsets_px)


def optical_bank(optics: Coronagraph) -> TemplateBank:
    """Return the principal components of source images on a lattice, with splines through their coefficients."""
    return _cached_bank(_Identity(optics))


@dataclasses.dataclass(frozen=True, eq=False)
class _Identity:
    """Key a cache by the identity of one set of optics."""

    optics: Coronagraph

    def __hash__(self) -> int:
        return id(self.optics)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.optics is self.optics


@functools.lru_cache(maxsize=2)
def _cached_bank(key: _Identity) -> TemplateBank:
    return (_round_bank if isinstance(key.optics.mask, RoundMask) else _graded_bank)(key.optics)


def _round_bank(optics: Coronagraph) -> TemplateBank:
    """Build a round mask's bank, on a lattice that is densest at the centre.

    Beyond the mask's edge the image no longer changes.
    """
    scale_mas = np.array(optics.detector.pixel_scale_mas)
    reach = min(optics.mask.radius_mas / scale_mas.min(), max(optics.detector.shape) / 2) + 1
    nodes = reach * np.sinh(_ROUND_GRADING * np.linspace(-1, 1, _ROUND_NODES)) / np.sinh(_ROUND_GRADING)
    spline = interpolate.make_interp_spline(nodes, np.eye(nodes.size), k=5)

    kernels, coefficients = _components(_lattice_images(optics, _lattice(nodes, nodes)), _ROUND_KERNELS, 0.0)

    def weights(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        along_x, along_y = (spline(np.clip(axis, nodes[0], nodes[-1])) for axis in (x, y))
        return along_y @ coefficients @ along_x.T * _dimming(optics, _lattice(x, y))

    return TemplateBank(kernels, weights)


def _graded_bank(optics: Coronagraph) -> TemplateBank:
    """Build any other mask's bank, on a lattice that has the mask's own axes and is dense only near its edges."""
    unit_mas, mask = optics.resolution_mas, optics.mask
    to_pixels = unit_mas * turning(mask.angle_deg) / optics.detector.pixel_scale_mas
    reach = max(optics.detector.shape) / 2 * max(optics.detector.pixel_scale_mas) / unit_mas
    nodes_x, nodes_y = (_graded_nodes(np.array(edges_mas) / unit_mas, reach) for edges_mas in mask.edges_mas)
    images = _lattice_images(optics, _lattice(nodes_x, nodes_y) @ to_pixels)
    brightness = images.sum(axis=(2, 3)) + 0.2  # so that the shapes of dim images count too
    kernels, coefficients = _components(images / brightness[..., None, None], _MAX_KERNELS, _UNEXPLAINED)
    splines = [interpolate.RectBivariateSpline(nodes_y, nodes_x, own * brightness) for own in coefficients]

    def weights(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        positions = _lattice(x, y) @ np.linalg.inv(to_pixels)  # past the last node, a spline keeps its value there
        undimmed = np.array([spline.ev(positions[..., 1], positions[..., 0]) for spline in splines])
        return undimmed * _dimming(optics, _lattice(x, y))

    return TemplateBank(kernels, weights)


def _graded_nodes(edges: np.ndarray, reach: float) -> np.ndarray:
    """Return nodes whose steps grow with the distance from the nearest edge, from ``-reach`` to ``reach``."""
    fine = np.linspace(-reach, reach, 4001)
    distance = np.abs(fine[:, None] - edges).min(axis=1)
    steps = np.clip(_STEP_GROWTH * distance, _FINEST_STEP, min(_WIDEST_STEP, reach / 2))
    count = np.cumsum((fine[1] - fine[0]) / steps)
    return np.interp(np.linspace(count[0], count[-1], math.ceil(count[-1]) + 1), count, fine)


def _lattice(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.stack(np.meshgrid(x, y), axis=-1)


def _dimming(optics: Coronagraph, offsets_px: np.ndarray) -> np.ndarray:
    """Return the part of a source's brightness that is known without propagation, and so is not interpolated."""
    x_mas, y_mas = np.moveaxis(offsets_px * optics.detector.pixel_scale_mas, -1, 0)
    return optics.mask.profile(FocalPoints(x_mas, y_mas)) ** 2 + MIN_TRANSMISSION


def _lattice_images(optics: Coronagraph, offsets_px: np.ndarray) -> np.ndarray:
    """Return centred images ``[node y, node x, y, x]`` of an odd size, divided by their dimming."""
    rows, columns = (count - 1 + count % 2 for count in optics.detector.shape)
    images = np.asarray(centred_images(optics, offsets_px.reshape(-1, 2)), np.float64)[:, -rows:, -columns:]
    return images.reshape(*offsets_px.shape[:2], rows, columns) / _dimming(optics, offsets_px)[..., None, None]


def _components(images: np.ndarray, limit: int, unexplained: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the principal components of the images, and their coefficients at each node.

    They are the fewest that leave this share of the variance, up to ``limit``.
    """
    flat = images.reshape(-1, math.prod(images.shape[2:]))
    gram = flat @ flat.T
    values, vectors = linalg.eigh(gram, subset_by_index=(max(len(flat) - limit, 0), len(flat) - 1))
    left = 1 - (values.sum() - np.cumsum(values)) / np.trace(gram)  # without each component and all weaker ones
    coefficients = vectors[:, left > unexplained].T
    return (coefficients @ flat).reshape(-1, *images.shape[2:]), coefficients.reshape(-1, *images.shape[:2])
