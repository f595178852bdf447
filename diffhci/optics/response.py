"""A point source's image: from the optical model, or from a measured PSF, behind one interface."""

import abc
import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import ndimage, optimize

from diffhci.core import derotation
from diffhci.core.device import namespace, on_host
from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.core.sky import SkyGrid, pixel_positions
from diffhci.core.spline import cubic_kernel, resample, spline_coefficients
from diffhci.optics.bank import MIN_TRANSMISSION, TemplateBank, centred_images, optical_bank, source_image
from diffhci.optics.coronagraph import Coronagraph
from diffhci.optics.masks import FocalPoints

_NARROWEST_PX = 1.3  # a narrower peak is more likely a hot pixel than a star
_MOST_MISSING_POWER = 0.2  # the share of a PSF's squared sum that may be interpolated
_SMOOTHINGS = 500  # relaxation steps of the biharmonic fill


class AbstractResponse(eqx.Module):
    """Define a point source's image, per unit flux. The flux is the source's own, before any mask."""

    unit: eqx.AbstractVar[str]
    fwhm_mas: eqx.AbstractVar[float]
    inner_mas: eqx.AbstractVar[float]
    """The separation inside which no source is looked for."""

    @abc.abstractmethod
    def image(self, xy: Float[Array, "2"], star_xy: Float[Array, "2"]) -> Float[Array, "y x"]:
        """Return one frame with a source at pixel ``xy``, differentiably in both positions."""

    @abc.abstractmethod
    def bank(self) -> TemplateBank:
        """Return the templates with which a matched filter scans a frame."""

    def render(self, frames: Frames, offsets_mas: Any, fluxes: Any) -> Float[Any, "frame y x"]:
        """Return frames that hold only some point sources. JAX can differentiate them.

        Args:
            frames: They give the shape, the rolls and the star's positions.
            offsets_mas: For each source, its offset east and north, or one such offset for each frame.
            fluxes: For each source, its flux, or one flux for each frame.
        """
        light = np.zeros(frames.data.shape, np.float32)
        for offset_mas, flux in zip(offsets_mas, fluxes, strict=True):
            image = source_frames(self, frames, offset_mas)
            xp = namespace(image, flux)
            light = light + xp.reshape(xp.asarray(flux), (-1, 1, 1)) * xp.asarray(image)
        return light

    def render_image(self, frames: Frames, image: Float[Any, "y x"], grid: SkyGrid) -> Float[Array, "frame y x"]:
        """Return frames that hold only extended light, each part of it with the PSF of its own position.

        Args:
            frames: They give the shape, the rolls and the star's positions.
            image: The flux in each pixel of ``grid``. JAX can differentiate by it.
            grid: North-up pixels with the star in their middle, fine enough to sample the PSF.
        """
        with on_host():
            bank, placements = self.bank(), derotation.placement(frames)
        amounts = [bank.on_frame(star_xy, frames.shape) for star_xy in frames.star_xy]
        points = derotation.spread(jnp.asarray(image, "f4"), np.float32(grid.offsets_mas()), placements, frames.shape)
        return derotation.blurred(points[:, None] * np.float32(amounts), np.float32(bank.kernels), summed=True)

    def visible(self, offset_px: np.ndarray) -> np.ndarray:
        """Return whether a source is looked for at each ``(x, y)`` offset from the star, along the detector's axes."""
        return np.ones(np.shape(offset_px)[:-1], bool)


class OpticalResponse(AbstractResponse):
    """Image a source that is flat in F_nu through the nominal optics, with the star on the mask."""

    optics: Coronagraph
    jy_per_count: float = eqx.field(static=True)
    unit: str = eqx.field(static=True)
    fwhm_mas: float = eqx.field(static=True)
    inner_mas: float = eqx.field(static=True)

    def __init__(self, optics: Coronagraph, jy_per_count: float) -> None:
        self.optics, self.jy_per_count, self.unit = optics, jy_per_count, "Jy"
        scale_mas = np.array(optics.detector.pixel_scale_mas)
        # The clearest place on the diagonals, which miss every bar and quadrant boundary.
        reach_mas = min(optics.mask.radius_mas, 12 * optics.resolution_mas)
        line_mas = np.linspace(0, reach_mas, 500)[:, None] * np.sqrt([0.5, 0.5])
        positions_mas = np.concatenate([line_mas[::-1], -line_mas])
        clear_mas = positions_mas[np.argmax(self._transmission(positions_mas) > 0.99)]
        clear = np.asarray(centred_images(optics, clear_mas[None] / scale_mas))[0]
        self.fwhm_mas = _half_maximum_width(clear) * float(scale_mas.mean())
        radii_mas = np.linspace(0, reach_mas, 500)
        passed = [self._transmission(radii_mas[:, None] * axis) > MIN_TRANSMISSION for axis in np.eye(2)]
        self.inner_mas = float(radii_mas[np.argmax(np.any(passed, axis=0))])
        if self.inner_mas < self.fwhm_mas / 2:  # a phase mask dims no place, but sends light out of the Lyot stop
            radii_mas = self.fwhm_mas * np.arange(0.5, 3, 0.1)
            light = [centred_images(optics, np.array([[r / scale_mas[0], 0]])).sum() for r in radii_mas]
            self.inner_mas = float(radii_mas[np.argmax(np.array(light) > MIN_TRANSMISSION)])

    def image(self, xy: Float[Array, "2"], star_xy: Float[Array, "2"]) -> Float[Array, "y x"]:
        return source_image(self.optics, xy - star_xy, star_xy) / self.jy_per_count

    def bank(self) -> TemplateBank:
        bank = optical_bank(self.optics)
        return TemplateBank(bank.kernels / self.jy_per_count, bank.weights)

    def visible(self, offset_px: np.ndarray) -> np.ndarray:
        """Return False where the mask passes under 2%."""
        offset_mas = np.asarray(offset_px) * self.optics.detector.pixel_scale_mas
        outside = np.linalg.norm(offset_mas, axis=-1) >= 0.99 * self.inner_mas
        return outside & (self._transmission(offset_mas) > MIN_TRANSMISSION)

    def _transmission(self, offset_mas: np.ndarray) -> np.ndarray:
        at = FocalPoints(offset_mas[..., 0] + 1e-6, offset_mas[..., 1] + 1e-6)  # never exactly on a boundary
        return np.abs(self.optics.mask.amplitude(at, float(np.mean(self.optics.wavelengths_m)))) ** 2


class MeasuredResponse(AbstractResponse):
    """Image a source with a measured PSF, which is the same everywhere. Flux is in multiples of it.

    Attributes:
        flux_error: The fractional error that the restoration of a saturated core gives to every flux.
    """

    coefficients: Float[np.ndarray, "psf_y psf_x"]
    centre_xy: Float[np.ndarray, "2"]
    shape: tuple[int, int] = eqx.field(static=True)
    flux_error: float = eqx.field(static=True)
    unit: str = eqx.field(static=True)
    fwhm_mas: float = eqx.field(static=True)
    inner_mas: float = eqx.field(static=True)

    def __init__(
        self, psf: np.ndarray, centre_xy: np.ndarray, shape: tuple[int, int], fwhm_mas: float, flux_error: float = 0.0
    ) -> None:
        self.coefficients, self.centre_xy, self.shape = spline_coefficients(psf), centre_xy, shape
        self.unit, self.fwhm_mas, self.inner_mas, self.flux_error = "PSF", fwhm_mas, fwhm_mas, flux_error

    @classmethod
    def from_psf(cls, psf: np.ndarray, shape: tuple[int, int], pixel_scale_mas: float, flux_error: float = 0.0) -> Self:
        """Build the response from a PSF, with the source at the centre of its core, wherever that is in the array."""
        psf = np.pad(_without_holes(np.asarray(psf, float)), 2)
        if not psf.max() > 0:
            raise InputError("The PSF has no positive pixel.")
        if (fwhm_px := _half_maximum_width(psf)) < _NARROWEST_PX:
            y, x = np.array(np.unravel_index(psf.argmax(), psf.shape)) - 2
            raise InputError(
                f"The PSF's peak, at x = {x}, y = {y} (from 0), is {fwhm_px:.1f} pixels wide, but a star's should be "
                f"{_NARROWEST_PX} or more. If that is a hot pixel, set it to NaN."
            )
        return cls(psf, _core_centre(psf, fwhm_px), shape, fwhm_px * pixel_scale_mas, flux_error)

    @classmethod
    def gaussian(cls, fwhm_mas: float, shape: tuple[int, int], pixel_scale_mas: float) -> Self:
        """Return a Gaussian response with a peak of one, so that flux is a peak value in the frames' unit."""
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
        kernel = self.centred(min(max(self.coefficients.shape) // 2, max(self.shape)))
        return TemplateBank(kernel[None], lambda x, y: np.ones((1, len(y), len(x))))

    def centred(self, half: int) -> np.ndarray:
        """Return the PSF with the source on the middle pixel, and ``half`` pixels on each side."""
        xy = pixel_positions((2 * half + 1,) * 2) - half + self.centre_xy
        return ndimage.map_coordinates(self.coefficients, [xy[..., 1], xy[..., 0]], prefilter=False)


@eqx.filter_jit
def source_frames(response: AbstractResponse, frames: Frames, offset_mas: Any) -> Float[Array, "frame y x"]:
    """Return the frames of a source of unit flux at one sky offset, or at one offset per frame."""
    return jax.lax.map(lambda xy: response.image(*xy), (frames.pixel(offset_mas), frames.star_xy), batch_size=16)


@eqx.filter_jit
def response_image(response: AbstractResponse, xy: Any, star_xy: Any) -> Array:
    return response.image(xy, star_xy)


def _without_holes(psf: np.ndarray) -> np.ndarray:
    """Fill a PSF's missing pixels with the values that bend the image least, or zero where they reach the edge."""
    known = np.isfinite(psf)
    holes, psf = ndimage.binary_fill_holes(known) & ~known, np.where(known, psf, 0)
    for _ in range(_SMOOTHINGS * holes.any()):
        psf -= holes * ndimage.laplace(ndimage.laplace(psf)) / 40
    if np.sum(psf[holes] ** 2) > _MOST_MISSING_POWER * np.sum(psf**2):
        raise InputError("Too much of the PSF's core is missing to interpolate it. Give an unsaturated image.")
    return psf


def _half_maximum_width(psf: np.ndarray) -> float:
    """Return the diameter, in pixels, of a disc with the area of the core above half its peak."""
    reach = min(max(psf.shape), 40)
    peak_xy = np.array(np.unravel_index(np.argmax(psf), psf.shape)[::-1])
    fine = resample(psf, peak_xy + pixel_positions((8 * reach + 1,) * 2) / 8 - reach / 2)
    regions = ndimage.label(fine > fine.max() / 2)[0]
    return 2 * math.sqrt(np.sum(regions == regions.flat[np.argmax(fine)]) / math.pi) / 8


def _core_centre(psf: np.ndarray, fwhm_px: float) -> np.ndarray:
    """Return the (x, y) centre of a Gaussian that is fitted to the PSF's core."""
    xy = pixel_positions(psf.shape)
    peak_xy = xy.reshape(-1, 2)[np.argmax(psf)]
    core = np.linalg.norm(xy - peak_xy, axis=-1) <= max(fwhm_px, 2)

    def misfit(p: np.ndarray) -> np.ndarray:
        return p[2] * np.exp(-np.sum((xy[core] - p[:2]) ** 2, -1) / p[3] ** 2) + p[4] - psf[core] / psf.max()

    return optimize.least_squares(misfit, [*peak_xy, 1, 0.6 * fwhm_px, 0]).x[:2]
