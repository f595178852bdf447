"""Simulated NIRCam visits, with a wavefront that drifts and optics that differ from the nominal ones."""

from collections.abc import Sequence

import equinox as eqx
import numpy as np
from scipy import fft

from diffhci.core.frames import Frames
from diffhci.core.sky import MAS_PER_RADIAN
from diffhci.core.source import Source
from diffhci.optics.instrument import Instrument
from diffhci.optics.response import OpticalResponse
from diffhci.scene.nominal import optics_for
from diffhci.scene.psf_model import OPD_UNIT_M, POINTING_UNIT_MAS, RESPONSE_UNIT, PSFModel
from diffhci.scene.scene import Scene

# In MJy/sr, as in half-hour F444W exposures: the noise of blank sky, and the variance per unit signal.
_SKY_NOISE, _PHOTON_VARIANCE = 0.06, 0.003
_FINE_GRID = {"pupil_px": 192, "n_wavelengths": 9}


class SimulatedTelescope:
    """An instrument with its own unknown aberrations and pixel response, on a finer grid than fits use."""

    def __init__(
        self, rng: np.random.Generator, instrument: str = "nircam_mask335r", band: str = "F444W", size: int = 91
    ) -> None:
        self._rng, self._instrument = rng, Instrument.load(instrument)
        scale_mas = self._instrument.pixel_scale_mas
        self._blank = Frames.from_arrays(
            np.zeros((1, size, size)),
            angle_deg=0.0,
            star_xy=size // 2,
            pixel_scale_mas=scale_mas,
            band=band,
            instrument=instrument,
            jy_per_count=1e6 * scale_mas[0] * scale_mas[1] / MAS_PER_RADIAN**2,
        )
        self._optics = optics_for(self._blank, **_FINE_GRID)
        self._segments = self._instrument.segments(_FINE_GRID["pupil_px"])
        self._response = OpticalResponse(self._optics, self._blank.jy_per_count or 1.0)
        self._opd_before_nm = 25 * self._smooth_screen()
        self._opd_after_nm = 40 * self._optics.cut(self._smooth_screen())
        self._gain_error = 0.01 * rng.normal(size=(size, size))

    def drift(self, rms_nm: float) -> None:
        """Move the segments, and the smooth wavefront, by this much in all."""
        pistons = np.tensordot(self._rng.normal(size=len(self._segments)), self._segments, axes=1)
        self._opd_before_nm = self._opd_before_nm + rms_nm * (pistons + self._smooth_screen()) / np.sqrt(2)

    def observe(
        self,
        star_jy: float,
        *,
        epoch_mjd: float,
        angle_deg: float,
        planets: Sequence[Source] = (),
        pointing_mas: float = 5.0,
    ) -> Frames:
        """One noisy frame. The star misses the mask's centre, at the middle pixel, by ``pointing_mas`` rms per axis."""
        miss_mas = pointing_mas * self._rng.normal(size=(1, 2))
        frames = self._blank.replace(
            angle_deg=np.array([angle_deg]),
            epoch_mjd=np.array([epoch_mjd]),
            star_xy=self._blank.star_xy + miss_mas / self._blank.pixel_scale_mas,
        )
        star = PSFModel.nominal(self._optics, frames.star_xy, star_jy / self._response.jy_per_count).replace(
            opd_before=self._opd_before_nm * 1e-9 / OPD_UNIT_M,
            opd_after=self._opd_after_nm * 1e-9 / OPD_UNIT_M,
            pixel_response=self._gain_error / RESPONSE_UNIT,
            pointing=miss_mas / POINTING_UNIT_MAS,
            colour=0.2 * self._rng.normal(size=1),
            background=self._rng.uniform(0, 0.15, size=1),
        )
        light = np.asarray(_render(Scene(self._response, tuple(planets), star), frames))
        sigma = np.sqrt(_SKY_NOISE**2 + _PHOTON_VARIANCE * np.maximum(light, 0))
        return frames.replace(
            data=np.float32(light + sigma * self._rng.normal(size=light.shape)), sigma=np.float32(sigma)
        )

    def _smooth_screen(self) -> np.ndarray:
        """A wavefront of unit rms whose power falls as frequency to the -2.5, from two cycles per pupil."""
        size = _FINE_GRID["pupil_px"]
        cycles = np.hypot(*np.meshgrid(np.arange(size), np.arange(size))) / 2
        screen = fft.idctn(
            self._rng.normal(size=cycles.shape) * np.where(cycles >= 1, np.maximum(cycles, 2) ** -1.25, 0)
        )
        return screen / screen.std()


_render = eqx.filter_jit(Scene.__call__)
