"""The searched field: frames, a planet's image in them, and the sky grid that they are scanned on."""

import copy
import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage

from diffhci.core import derotation
from diffhci.core.device import matmul, namespace, traced
from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.core.sky import SkyGrid
from diffhci.core.spline import cubic_kernel, filled_at, resample
from diffhci.optics.response import AbstractResponse, TemplateBank, response_image
from diffhci.scene.template_errors import POINTING_ERROR_MAS

_SAMPLES_PER_FWHM = 4  # twice the Nyquist rate, so that cubic splines follow a peak
_WINGS_SHARE = 0.1  # of a template's power lies outside a core that is saturated to a fifth of its peak
_HIGH_PASS_FWHM = 1.0  # the sigma of the blur that is subtracted, which is wide enough to keep most of a PSF's core


class Field:
    """Frames, the response to a planet in them, and the sky grid on which planets are looked for.

    With ``high_pass``, residuals and templates pass through the same filter. It removes the smooth light that
    no speckle model describes, and so brings the noise closer to the white noise that a filter assumes.
    Templates take the star to be on the mask's centre, and ``pointing_mas`` is the error of that, per axis.
    """

    unit = 1.0
    """The factor by which the frames were divided, to keep them in the range of float32."""

    def __init__(
        self, frames: Frames, response: AbstractResponse, *, high_pass: bool = True, margin_px: int = 0
    ) -> None:
        self.frames, self.response, self.pointing_mas = frames, response, POINTING_ERROR_MAS
        scale_mas = min(frames.pixel_scale_mas)
        star_xy = frames.star_xy.mean(axis=0)
        room_px = frames.room_px - margin_px
        self.outer_mas = room_px * scale_mas - response.fwhm_mas
        if self.outer_mas < response.inner_mas + 2 * response.fwhm_mas:
            raise InputError(
                f"The star at {star_xy.tolist()} is {room_px:.0f} pixels from the edge of frames of shape "
                f"{frames.shape}, and the FWHM is {response.fwhm_mas / scale_mas:.1f} pixels: no room is left "
                "to search. Check the star's position, the FWHM and the pixel scale."
            )
        fineness = math.ceil(_SAMPLES_PER_FWHM * scale_mas / response.fwhm_mas - 0.1)
        self.grid = SkyGrid.centred(self.outer_mas, scale_mas / fineness)
        sep_mas = self.grid.separations_mas()
        self.searched = (sep_mas >= response.inner_mas) & (sep_mas <= self.outer_mas)
        if frames.instrument:
            clear = (
                response.visible(frames[k].pixel(self._offsets_mas) - frames.star_xy[k]) for k in range(len(frames))
            )
            self.searched &= functools.reduce(np.logical_or, clear)
        self.fwhm_px = response.fwhm_mas / scale_mas
        self._blur_px = _HIGH_PASS_FWHM * self.fwhm_px * high_pass

    @functools.cached_property
    def high_pass(self) -> HighPass:
        return HighPass.gaussian(self.frames.shape, self._blur_px)

    @functools.cached_property
    def bank(self) -> TemplateBank:
        bank, pad = self.response.bank(), math.ceil(3 * self._blur_px)
        if not pad:
            return bank
        kernels = np.pad(bank.kernels, ((0, 0), (pad, pad), (pad, pad)))
        smooth = ndimage.gaussian_filter(kernels, self._blur_px, mode="constant", axes=(1, 2))
        return TemplateBank(kernels - smooth, bank.weights)

    @property
    def turn_deg(self) -> float:
        """The least angle that holds those of all the frames."""
        angles = np.sort(self.frames.angle_deg % 360)
        return float(360 - np.diff(angles, append=angles[0] + 360).max())

    def too_still(self) -> str:
        return (
            f"Planets are subtracted with the star almost everywhere: the frames turn by only {self.turn_deg:.2g} "
            "degrees. Are the angles in degrees? If so, give --reference, or a smaller --protection-fwhm."
        )

    def censored(self, cube: Any) -> Any:
        """Return the frames with some light added or removed, as the method is to see them. It may be overwritten."""
        return cube

    def planets(self, offsets_mas: Float[Any, "source 2"], fluxes: Float[Any, " source"]) -> Any:
        """Return frames that hold only these sources. JAX can differentiate them."""
        return self.response.render(self.frames, offsets_mas, namespace(fluxes).asarray(fluxes, "f4")).astype("f4")

    @property
    def native_response(self) -> AbstractResponse:
        """The response in the frames' own unit, to a source with the spectrum that is searched for."""
        return self.response

    def light_of(self, image: Float[Any, "y x"]) -> Any:
        """Return frames that hold only an image: the flux in pixels of ``grid``'s size, with the star in the middle."""
        grid = SkyGrid.round_centre(np.shape(image), self.grid.pixel_scale_mas)
        return self.response.render_image(self.frames, image, grid)

    def with_wrong_psfs(self) -> Iterator[Self]:
        """Yield the field with its PSF changed by one standard deviation, in each way that matters to a disc."""
        yield from ()

    def less_image(self, image: Float[np.ndarray, "y x"] | None) -> Self:
        """Return the field whose frames lack the light of this image, if there is one."""
        if image is None:
            return self
        other = copy.copy(self)
        other.frames = self.frames.replace(data=self.frames.data - self.frames.good * np.asarray(self.light_of(image)))
        return other

    def image(self, xy: np.ndarray, mask_xy: np.ndarray) -> np.ndarray:
        """Return one frame with a source of unit flux at a pixel."""
        return np.asarray(response_image(self.response, xy, mask_xy))

    def to_sky(self, image: Any, frame: int, order: int = 3) -> Any:
        """Turn one frame's image north up on ``grid``."""
        xy = self.frames[frame].pixel(self._offsets_mas)
        if not traced(image):
            return resample(image, xy, order=order)
        return derotation.spline_at(derotation.exact_coefficients(image), *jnp.moveaxis(np.float32(xy), -1, 0))

    @functools.cached_property
    def _offsets_mas(self) -> np.ndarray:
        return self.grid.offsets_mas()

    def scan(self, cube: Any, bank: TemplateBank) -> Any:
        """Return the sum over frames of each frame times the bank's template, for every sky position."""
        correlate = self.correlator(bank)
        images = (self.to_sky(correlate(cube[k], star_xy), k) for k, star_xy in enumerate(self.frames.star_xy))
        return functools.reduce(operator.add, images)

    def correlator(self, bank: TemplateBank) -> Callable[[Any, np.ndarray], Any]:
        """Return a function of an image and its star's position: the image times the template at each pixel."""
        rows, columns = self.frames.shape
        half_y, half_x = (size // 2 for size in bank.kernels.shape[1:])
        size = [fft.next_fast_len(max(n + h, 2 * h + 1), real=True) for n, h in ((rows, half_y), (columns, half_x))]
        spectra = fft.rfft2(bank.kernels[:, ::-1, ::-1], size)

        def correlate(image: Any, star_xy: np.ndarray) -> Any:
            ffts, image = (jnp.fft, image) if traced(image) else (fft, np.asarray(image, float))
            products = ffts.irfft2(spectra * ffts.rfft2(image, size), size)
            return (bank.on_frame(star_xy, (rows, columns)) * products[:, half_y:, half_x:][:, :rows, :columns]).sum(
                axis=0
            )

        return correlate

    def bank_templates(self, offsets_mas: np.ndarray) -> Float[np.ndarray, "source frame y x"]:
        """Return the templates that :meth:`scan` stands for, at many offsets."""
        (rows, columns), count = self.frames.shape, len(offsets_mas)
        kernels = ndimage.spline_filter1d(ndimage.spline_filter1d(self.bank.kernels, axis=1), axis=2).astype(np.float32)
        sides = np.array(kernels.shape[:0:-1])
        templates = np.zeros((count, len(self.frames), rows, columns), np.float32)
        for k, star_xy in enumerate(self.frames.star_xy):
            xy = self.frames[k].pixel(offsets_mas)
            amounts = np.array(
                [filled_at(plane, xy) for plane in self.bank.on_frame(star_xy, (rows, columns))], np.float32
            )
            windows = np.zeros((count, rows + 3, columns + 3), np.float32)
            corners = np.floor(xy).astype(int) - sides // 2 + 2
            for window, stamp, corner in zip(windows, np.tensordot(amounts.T, kernels, 1), corners, strict=True):
                (left, bottom), (right, top) = np.clip([corner, corner + sides], 0, window.shape[::-1])
                window[bottom:top, left:right] = stamp[bottom - corner[1] :, left - corner[0] :][
                    : top - bottom, : right - left
                ]
            taps = cubic_kernel(2 - np.arange(4) - xy[..., None] % 1).astype(np.float32)
            along_y = np.einsum("syxt,st->syx", sliding_window_view(windows, 4, axis=1), taps[:, 1])
            for tap in range(4):
                templates[:, k] += taps[:, 0, tap, None, None] * along_y[..., tap : tap + columns]
        return templates

    @functools.cached_property
    def squared_bank(self) -> TemplateBank:
        """The bank whose templates are the squares of ``bank``'s."""
        bank = self.bank
        first, second = np.triu_indices(len(bank.kernels))
        kernels = bank.kernels[first] * bank.kernels[second] * np.where(first == second, 1, 2)[:, None, None]

        def weights(x: np.ndarray, y: np.ndarray) -> np.ndarray:
            linear = bank.weights(x, y)
            return linear[first] * linear[second]

        return TemplateBank(kernels, weights)

    @functools.cached_property
    def coverage(self) -> np.ndarray:
        """The share of the template's power that falls on good pixels; zero outside the searched field."""
        good = self.frames.good
        if good.all():
            return self.searched * 1.0
        covered, whole = (self.scan(cube, self.squared_bank) for cube in (good, np.ones_like(good)))
        return np.where(self.searched, covered / np.maximum(whole, 1e-30), 0)

    @property
    def seen(self) -> np.ndarray:
        return self.coverage > 0.5

    def seen_or_saturated(self, sources_mas: Float[np.ndarray, "source 2"]) -> np.ndarray:
        """Return the positions that are seen, and those of any fitted source that only lacks its core.

        That is how a saturated one appears.
        """
        apart_mas = np.linalg.norm(self._offsets_mas[..., None, :] - sources_mas, axis=-1).min(axis=-1, initial=np.inf)
        return self.seen | ((self.coverage > _WINGS_SHARE) & (apart_mas < self.response.fwhm_mas))


class HighPass(eqx.Module):
    """An image less its Gaussian blur."""

    along_x: Float[Any, "x x"]
    along_y: Float[Any, "y y"]

    @classmethod
    def gaussian(cls, shape: tuple[int, int], sigma_px: float) -> HighPass:
        blurs = (ndimage.gaussian_filter1d(np.eye(n, dtype=np.float32), sigma_px, axis=0) for n in shape[::-1])
        return cls(*blurs)

    def __call__(self, cube: Any) -> Any:
        return cube - matmul(matmul(self.along_y, cube), self.along_x.T)
