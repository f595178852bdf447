"""Broadband propagation through a Lyot coronagraph with a compact mask, by matrix Fourier transforms.

Pupil-plane arrays are in the exit frame, whose axes are the detector's. The mask acts through
Babinet's principle, so only the small patch that it darkens is ever computed (Soummer et al. 2007).
"""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float
from scipy import special

from diffhci.core.sky import MAS_PER_RADIAN
from diffhci.optics.detector import Detector
from diffhci.optics.outlines import block_mean, block_opd, pupil_axis_m

type LyotField = Complex[Array, "wavelength lyot_y lyot_x"]

_SECOND_ZERO_OF_J1 = 7.01558667
_MASK_OVERSAMPLING = 1.3  # samples per wavelength / diameter: enough to keep aliases off the Lyot stop


@dataclasses.dataclass(frozen=True)
class RoundMask:
    """A band-limited mask with amplitude ``1 - (2 J1(s) / s)**2``, clear beyond the second zero."""

    sigma_per_arcsec: float

    @property
    def radius_mas(self) -> float:
        return 1e3 * _SECOND_ZERO_OF_J1 / self.sigma_per_arcsec

    def amplitude(self, radius_mas: np.ndarray) -> np.ndarray:
        s = np.clip(self.sigma_per_arcsec * radius_mas / 1e3, 1e-9, _SECOND_ZERO_OF_J1)
        return 1 - (2 * special.j1(s) / s) ** 2


class Transform(eqx.Module):
    """A separable Fourier transform between two grids, for each wavelength."""

    along_x: Complex[Array | np.ndarray, "wavelength out_x in_x"]
    along_y: Complex[Array | np.ndarray, "wavelength out_y in_y"]

    def __call__(self, field: Array) -> Array:
        half = jnp.matmul(self.along_y, field, precision="highest")
        return jnp.matmul(half, self.along_x.mT, precision="highest")


class Coronagraph(eqx.Module):
    """The fixed optics. Images are fractions of the light that enters the telescope.

    ``opd_before_m`` and ``opd_after_m`` are the nominal aberrations; the methods take changes to them.
    Arrays after the mask are cut to ``lyot_box``, the rows and columns that the Lyot stop leaves open.
    ``throughput`` is the fraction of the light that passes the stop when there is no mask.
    """

    wavelengths_m: Float[Array, " wavelength"]
    weights: Float[Array, " wavelength"]
    axis_m: Float[Array, " pupil"]
    pupil: Float[Array, "pupil pupil"]
    opd_before_m: Float[Array, "pupil pupil"]
    mask_opacity: Float[Array, "mask mask"]
    lyot_stop: Float[Array, "lyot_y lyot_x"]
    opd_after_m: Float[Array, "wavelength lyot_y lyot_x"]
    throughput: Float[Array, ""]
    to_mask: Transform
    from_mask: Transform
    to_detector: Transform
    detector: Detector
    mask: RoundMask = eqx.field(static=True)
    lyot_box: tuple[tuple[int, int], tuple[int, int]] = eqx.field(static=True)

    @classmethod
    def from_arrays(
        cls,
        *,
        diameter_m: float,
        pupil: np.ndarray,
        opd_before_m: np.ndarray,
        mask: RoundMask,
        lyot_stop: np.ndarray,
        opd_after_m: np.ndarray,
        wavelengths_m: np.ndarray,
        weights: np.ndarray,
        detector: Detector,
        pupil_px: int,
    ) -> Self:
        """Build from square arrays that span ``diameter_m``, in JAX's current default precision.

        They are averaged down to ``pupil_px`` pixels across. ``opd_after_m`` has a leading wavelength axis.
        """
        throughput = np.sum(pupil * lyot_stop) / np.sum(pupil**2)
        opd_before_m = block_opd(opd_before_m, pupil, pupil_px)
        opd_after_m = block_opd(opd_after_m, lyot_stop, pupil_px)
        pupil = block_mean(pupil, pupil_px) * len(pupil) / pupil_px / np.linalg.norm(pupil)
        lyot_stop = block_mean(lyot_stop, pupil_px)
        axis_m, step_m = pupil_axis_m(diameter_m, len(pupil)), diameter_m / len(pupil)
        box = tuple((int(k[0]), int(k[-1]) + 1) for k in (np.flatnonzero(lyot_stop.any(axis)) for axis in (1, 0)))
        rows, columns = (slice(*span) for span in box)
        per_mas = 1 / (wavelengths_m[:, None, None] * MAS_PER_RADIAN)
        mask_step_mas = 1 / (per_mas.max() * diameter_m * _MASK_OVERSAMPLING)
        count = int(np.ceil(2 * mask.radius_mas / mask_step_mas))
        mask_mas = (np.arange(count) - (count - 1) / 2) * mask_step_mas

        def waves(angles_mas: np.ndarray | Array, positions_m: np.ndarray) -> np.ndarray:
            phase = 2 * np.pi * per_mas * np.outer(np.asarray(angles_mas, float), positions_m)
            return np.exp(1j * phase) * np.sqrt(step_m * per_mas)

        forward = waves(mask_mas, axis_m) * np.sqrt(mask_step_mas)
        backward = forward.conj().mT
        samples_x, samples_y = detector.samples_mas
        arrays = {
            "wavelengths_m": wavelengths_m,
            "weights": weights,
            "axis_m": axis_m,
            "pupil": pupil,
            "throughput": throughput,
            "opd_before_m": opd_before_m,
            "mask_opacity": 1 - mask.amplitude(np.hypot(mask_mas, mask_mas[:, None])),
            "lyot_stop": lyot_stop[rows, columns],
            "opd_after_m": opd_after_m[:, rows, columns],
            "to_mask": Transform(forward, forward),
            "from_mask": Transform(backward[:, columns], backward[:, rows]),
            "to_detector": Transform(waves(samples_x, axis_m[columns]), waves(samples_y, axis_m[rows])),
        }
        return cls(**jax.device_put(arrays), detector=detector, mask=mask, lyot_box=(box[0], box[1]))

    def cut(self, array: Any) -> Any:
        """A pupil-sized array within ``lyot_box``."""
        (bottom, top), (left, right) = self.lyot_box
        return array[..., bottom:top, left:right]

    def lyot_field(self, offset_mas: Float[Array, "2"], opd_m: Array | float = 0.0) -> LyotField:
        """The field that reaches the Lyot stop from a source at ``(x, y)`` from the mask's centre."""
        field = self.pupil * self._phasor(self.opd_before_m + opd_m - self._tilt_m(offset_mas))
        return self.cut(field) - self.from_mask(self.mask_opacity * self.to_mask(field))

    def image(
        self, field: LyotField, mask_xy: Float[Array, "2"], opd_m: Array | float = 0.0, slope: Array | float = 0.0
    ) -> Float[Array, "y x"]:
        """The pixels lit by a field, with the mask's centre imaged at pixel ``mask_xy``.

        The source's F_nu goes as wavelength to the power ``slope``.
        """
        middle = (jnp.array(self.detector.shape[::-1]) - 1) / 2
        tilt_m = self.cut(self._tilt_m((mask_xy - middle) * jnp.array(self.detector.pixel_scale_mas)))
        focused = self.to_detector(field * self.lyot_stop * self._phasor(self.opd_after_m + opd_m - tilt_m))
        weights = self.weights * (self.wavelengths_m / self.wavelengths_m[0]) ** slope
        light = (weights / weights.sum())[:, None, None] * (focused.real**2 + focused.imag**2)
        return self.detector(light.sum(axis=0))

    def _tilt_m(self, angle_mas: Float[Array, "2"]) -> Float[Array, "pupil pupil"]:
        return (angle_mas[0] * self.axis_m + angle_mas[1] * self.axis_m[:, None]) / MAS_PER_RADIAN

    def _phasor(self, opd_m: Array) -> Array:
        phase = 2 * jnp.pi * opd_m / self.wavelengths_m[:, None, None]
        return jax.lax.complex(jnp.cos(phase), jnp.sin(phase))
