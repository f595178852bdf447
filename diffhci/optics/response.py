"""A point source's image: from the optical model, or from a measured PSF, behind one interface."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import interpolate, ndimage, optimize

from diffhci.core.errors import InputError
from diffhci.core.sky import pixel_positions
from diffhci.core.spline import cubic_kernel, resample, spline_coefficients
from diffhci.optics.coronagraph import Coronagraph

_MIN_TRANSMISSION = 0.02
_BANK_STEP_PX = 3
_BANK_KERNELS = 14


@dataclasses.dataclass(frozen=True)
class TemplateBank:
    """The image of a source centred on any pixel, as a weighted sum of a few centred kernels.

    ``weights(x, y)`` takes the source's offsets from the star along each axis, in pixels, and returns
    ``[kernel, y, x]``. Scanning a frame then takes one correlation per kernel.
    """

    kernels: Float[np.ndarray, "kernel y x"]
    weights: Callable[[np.ndarray, np.ndarray], np.ndarray]


class AbstractResponse(eqx.Module):
    """Images per unit flux. The flux is the source's own, before any mask."""

    unit: eqx.AbstractVar[str]
    fwhm_mas: eqx.AbstractVar[float]
    inner_mas: eqx.AbstractVar[float]
    """The separation inside which no source is looked for."""

    @abc.abstractmethod
    def image(self, xy: Float[Array, "2"], star_xy: Float[Array, "2"]) -> Float[Array, "y x"]:
        """One frame with a source at pixel ``xy``; differentiable in both positions."""

    @abc.abstractmethod
    def bank(self) -> TemplateBank: ...


class OpticalResponse(AbstractResponse):
    """Propagation through the nominal optics, for a source flat in F_nu, with the star on the mask."""

    optics: Coronagraph
    jy_per_count: float = eqx.field(static=True)
    unit: str = eqx.field(static=True)
    fwhm_mas: float = eqx.field(static=True)
    inner_mas: float = eqx.field(static=True)

    def __init__(self, optics: Coronagraph, jy_per_count: float) -> None:
        self.optics, self.jy_per_count, self.unit = optics, jy_per_count, "Jy"
        far_px = optics.mask.radius_mas / optics.detector.pixel_scale_mas[0]
        clear = np.asarray(_centred_images(optics, np.array([[far_px, 0.0]])))[0]
        self.fwhm_mas = _half_maximum_width(clear) * float(np.mean(optics.detector.pixel_scale_mas))
        radii_mas = np.linspace(0, optics.mask.radius_mas, 500)
        self.inner_mas = float(radii_mas[np.argmax(optics.mask.amplitude(radii_mas) ** 2 > _MIN_TRANSMISSION)])

    def image(self, xy: Float[Array, "2"], star_xy: Float[Array, "2"]) -> Float[Array, "y x"]:
        return _propagate(self.optics, xy - star_xy, star_xy) / self.jy_per_count

    def bank(self) -> TemplateBank:
        bank = _optical_bank(_Identity(self.optics))
        return TemplateBank(bank.kernels / self.jy_per_count, bank.weights)


def _propagate(optics: Coronagraph, offset_px: Array, mask_xy: Array) -> Array:
    """Photometric calibration already allows for the Lyot stop, so a source clear of the mask sums to one."""
    field = optics.lyot_field(offset_px * jnp.array(optics.detector.pixel_scale_mas))
    return optics.image(field, mask_xy) / optics.throughput


@eqx.filter_jit
def _centred_images(optics: Coronagraph, offsets_px: np.ndarray) -> Array:
    middle = jnp.array(optics.detector.shape[::-1]) // 2
    return jax.lax.map(lambda offset: _propagate(optics, offset, middle - offset), offsets_px)


@dataclasses.dataclass(frozen=True, eq=False)
class _Identity:
    """A cache key that stands for one particular set of optics."""

    optics: Coronagraph

    def __hash__(self) -> int:
        return id(self.optics)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.optics is self.optics


@functools.lru_cache(maxsize=2)
def _optical_bank(key: _Identity) -> TemplateBank:
    """Principal components of sources on a lattice. Beyond the mask's edge the image no longer changes."""
    optics = key.optics
    scale_mas = np.array(optics.detector.pixel_scale_mas)
    reach = math.ceil(min(optics.mask.radius_mas / scale_mas.min(), max(optics.detector.shape) / 2) / _BANK_STEP_PX)
    nodes = _BANK_STEP_PX * np.arange(-reach, reach + 1.0)
    lattice = np.stack(np.meshgrid(nodes, nodes), axis=-1).reshape(-1, 2)

    def brightness(offsets_px: np.ndarray) -> np.ndarray:
        return optics.mask.amplitude(np.linalg.norm(offsets_px * scale_mas, axis=-1)) ** 2 + _MIN_TRANSMISSION

    rows, columns = (count - 1 + count % 2 for count in optics.detector.shape)
    images = np.asarray(_centred_images(optics, lattice), np.float64)[:, -rows:, -columns:]
    shapes = images.reshape(len(lattice), -1) / brightness(lattice)[:, None]
    amounts = np.linalg.eigh(shapes @ shapes.T)[1][:, -_BANK_KERNELS:]
    spline = interpolate.make_interp_spline(nodes, np.eye(nodes.size), k=5)

    def weights(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        along_x, along_y = (spline(np.clip(axis, nodes[0], nodes[-1])) for axis in (x, y))
        smooth = along_y @ amounts.T.reshape(-1, nodes.size, nodes.size) @ along_x.T
        return smooth * brightness(np.stack(np.meshgrid(x, y), axis=-1))

    return TemplateBank((amounts.T @ shapes).reshape(-1, rows, columns), weights)


class MeasuredResponse(AbstractResponse):
    """A PSF that is the same everywhere. Flux is in multiples of it."""

    coefficients: Float[np.ndarray, "psf_y psf_x"]
    centre_xy: Float[np.ndarray, "2"]
    shape: tuple[int, int] = eqx.field(static=True)
    unit: str = eqx.field(static=True)
    fwhm_mas: float = eqx.field(static=True)
    inner_mas: float = eqx.field(static=True)

    def __init__(self, psf: np.ndarray, centre_xy: np.ndarray, shape: tuple[int, int], fwhm_mas: float) -> None:
        self.coefficients, self.centre_xy, self.shape = spline_coefficients(psf), centre_xy, shape
        self.unit, self.fwhm_mas, self.inner_mas = "PSF", fwhm_mas, fwhm_mas

    @classmethod
    def from_psf(cls, psf: np.ndarray, shape: tuple[int, int], pixel_scale_mas: float) -> Self:
        """The source lies at the centre of the PSF's core, wherever that is in the array."""
        psf = np.pad(np.nan_to_num(np.asarray(psf, float)), 2)
        if not psf.max() > 0:
            raise InputError("The PSF has no positive pixel.")
        fwhm_px = _half_maximum_width(psf)
        return cls(psf, _core_centre(psf, fwhm_px), shape, fwhm_px * pixel_scale_mas)

    @classmethod
    def gaussian(cls, fwhm_mas: float, shape: tuple[int, int], pixel_scale_mas: float) -> Self:
        """A Gaussian with a peak of one, so that flux is a peak value in the frames' unit."""
        half = math.ceil(2 * fwhm_mas / pixel_scale_mas)
        distance_mas = np.linalg.norm(pixel_positions((2 * half + 1,) * 2) - half, axis=-1) * pixel_scale_mas
        psf = np.exp(-4 * math.log(2) * (distance_mas / fwhm_mas) ** 2)
        return cls(psf, np.full(2, float(half)), shape, fwhm_mas)

    def image(self, xy: Float[Array, "2"], star_xy: Float[Array, "2"]) -> Float[Array, "y x"]:
        along_x, along_y = (
            cubic_kernel(jnp.arange(count)[:, None] - jnp.arange(size) - (xy[k] - self.centre_xy[k]))
            for k, (count, size) in enumerate(zip(self.shape[::-1], self.coefficients.shape[::-1], strict=True))
        )
        return jnp.linalg.multi_dot([along_y, self.coefficients, along_x.T], precision="highest")

    def bank(self) -> TemplateBank:
        half = min(max(self.coefficients.shape) // 2, max(self.shape))
        xy = pixel_positions((2 * half + 1,) * 2) - half + self.centre_xy
        kernel = ndimage.map_coordinates(self.coefficients, [xy[..., 1], xy[..., 0]], prefilter=False)
        return TemplateBank(kernel[None], lambda x, y: np.ones((1, len(y), len(x))))


def _half_maximum_width(psf: np.ndarray) -> float:
    """The diameter, in pixels, of a disc with the area of the core above half its peak."""
    reach = min(max(psf.shape), 40)
    peak_xy = np.array(np.unravel_index(np.argmax(psf), psf.shape)[::-1])
    fine = resample(psf, peak_xy + pixel_positions((8 * reach + 1,) * 2) / 8 - reach / 2)
    regions = ndimage.label(fine > fine.max() / 2)[0]
    return 2 * math.sqrt(np.sum(regions == regions.flat[np.argmax(fine)]) / math.pi) / 8


def _core_centre(psf: np.ndarray, fwhm_px: float) -> np.ndarray:
    xy = pixel_positions(psf.shape)
    peak_xy = xy.reshape(-1, 2)[np.argmax(psf)]
    core = np.linalg.norm(xy - peak_xy, axis=-1) <= max(fwhm_px, 2)

    def misfit(p: np.ndarray) -> np.ndarray:
        return p[2] * np.exp(-np.sum((xy[core] - p[:2]) ** 2, -1) / p[3] ** 2) + p[4] - psf[core] / psf.max()

    return optimize.least_squares(misfit, [*peak_xy, 1, 0.6 * fwhm_px, 0]).x[:2]
