"""Instruments as data: the arrays of a coronagraph, drawn from a TOML file in ``models/``."""

import dataclasses
import functools
import math
import re
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from diffhci.core.errors import InputError, unknown_name
from diffhci.core.likelihood_map import Alignment
from diffhci.core.models import MODELS, read_model
from diffhci.core.sky import MAS_PER_RADIAN
from diffhci.optics import outlines
from diffhci.optics.band import band_quadrature
from diffhci.optics.coronagraph import Coronagraph, RoundMask
from diffhci.optics.detector import Detector
from diffhci.optics.zernike import zernike, zernike_sum

_DRAWN_PX = 512
_MAX_PUPIL_PX = 512


def instrument_name(name: str) -> str:
    """The packaged instrument that ``name`` stands for, such as ``MASK335R``; a TOML path stays as it is."""
    if name.lower().endswith(".toml"):
        return name
    known = [path.stem for path in (MODELS / "instruments").glob("*.toml")]
    matches = [stem for stem in known if _letters(name) in _letters(stem)]
    if len(matches) != 1:
        raise unknown_name("instrument or mask", name, known)
    return matches[0]


def _letters(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


@dataclasses.dataclass(frozen=True)
class Instrument:
    """A telescope, mask, Lyot stop and detector. Drawn arrays are in the exit frame."""

    spec: dict[str, Any] = dataclasses.field(compare=False, repr=False)
    fingerprint: str = dataclasses.field(repr=False)

    @classmethod
    def load(cls, name: str) -> Self:
        """By a packaged name, or from the path of a TOML file."""
        name = instrument_name(name)
        spec = read_model(Path(name) if name.lower().endswith(".toml") else MODELS / f"instruments/{name}.toml")
        for table in ("pupil", "mask", "lyot_stop", "aberrations", "detector", "filters", "grid", "astrometry"):
            if table not in spec:
                raise InputError(f"The instrument file {name} has no [{table}] table.")
        return cls(spec, repr(spec))

    @property
    def diameter_m(self) -> float:
        return self.spec["pupil"]["array_width_m"]

    @property
    def pixel_scale_mas(self) -> tuple[float, float]:
        return tuple(self.spec["detector"]["pixel_scale_mas"])

    @property
    def alignment(self) -> Alignment:
        return Alignment(**self.spec["astrometry"])

    @property
    def keywords(self) -> dict[str, str]:
        """What the primary header of a file from this instrument says."""
        return {"CORONMSK": self.spec["mask"]["name"]} | self.spec.get("keywords", {})

    def filter_curve(self, band: str) -> tuple[np.ndarray, np.ndarray]:
        """Wavelengths in metres, and the relative throughput at each."""
        if band not in self.spec["filters"]:
            raise unknown_name(f"filter for {self.spec['mask']['name']}", band, self.spec["filters"])
        table = self.spec["filters"][band]
        first_um, last_um = table["span_um"]
        return 1e-6 * np.linspace(first_um, last_um, len(table["throughput"])), np.array(table["throughput"])

    def segments(self, size: int) -> np.ndarray:
        """One image for each mirror segment, without the struts."""
        hexagons = (outlines.hexagon(np.array(s["centre_m"]), s["flat_to_flat_m"]) for s in self._segments)
        return np.stack([outlines.fill([hexagon], self.diameter_m, size)[::-1] for hexagon in hexagons])

    def pupil(self, size: int) -> np.ndarray:
        struts = outlines.fill(outlines.mirrored(self.spec["pupil"]["struts_m"]), self.diameter_m, size)
        return np.minimum(self.segments(size).sum(axis=0), 1) * (1 - struts[::-1])

    def telescope_opd_m(self, size: int) -> np.ndarray:
        x_m = outlines.pupil_axis_m(self.diameter_m, size)
        segments, opd_nm = self.segments(size), np.zeros((size, size))
        for segment, image in zip(self._segments, segments, strict=True):
            rows, columns = np.nonzero(image)
            local = (np.stack([x_m[columns], -x_m[rows]], -1) - segment["centre_m"]).T
            shape_nm = zernike_sum(segment["zernikes_nm"], *local * math.sqrt(3) / segment["flat_to_flat_m"])
            opd_nm[rows, columns] += image[rows, columns] * shape_nm
        return 1e-9 * opd_nm / np.maximum(segments.sum(axis=0), 1e-12)

    def lyot_stop(self, size: int) -> np.ndarray:
        stop = self.spec["lyot_stop"]
        cos, sin = math.cos(math.radians(stop["rotation_deg"])), math.sin(math.radians(stop["rotation_deg"]))
        exit_frame = np.array([[cos, sin], [sin, -cos]])  # flips y, then turns counter-clockwise
        shift_m = np.array(stop["shift"]) * self.diameter_m
        holes = (hole @ exit_frame + shift_m for hole in outlines.mirrored(stop["holes_m"]))
        return outlines.fill(holes, self.diameter_m, size)

    def static_opd_m(self, size: int) -> np.ndarray:
        """The instrument's aberration after the mask, less its chromatic terms."""
        x = np.linspace(-1, 1, size)
        return 1e-9 * zernike_sum(self.spec["aberrations"]["zernikes_nm"], x, -x[:, None])

    def chromatic_opd_m(self, size: int, wavelengths_m: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Focus and dispersion. The mean dispersion is removed, so positions are those of images."""
        terms, x, microns = self.spec["aberrations"], np.linspace(-1, 1, size), 1e6 * wavelengths_m
        focus_nm = np.polyval(terms["focus_nm"], microns) - np.polyval(terms["focus_nm"], terms["focused_um"])
        tilt_nm = np.polyval(terms["dispersion_nm"], microns)
        coefficients = np.stack([focus_nm, tilt_nm - weights @ tilt_nm], axis=-1)
        return 1e-9 * np.tensordot(coefficients, [zernike(k, x, x[:, None]) for k in (4, 3)], axes=1)

    def coronagraph(
        self,
        band: str,
        shape: tuple[int, int],
        *,
        capacitance: bool = False,
        pupil_px: int | None = None,
        n_wavelengths: int | None = None,
    ) -> Coronagraph:
        """The optics for frames of ``shape``. The file's grid is refined in proportion for wider frames."""
        grid = self.spec["grid"]
        widening = max(1.0, max(shape) / (2 * grid["half_width_px"] + 1))
        pupil_px = pupil_px or 2 * math.ceil(grid["pupil_px"] * widening / 2)
        if pupil_px > _MAX_PUPIL_PX:
            raise InputError(f"Frames of shape {shape} are too wide for the optical model. Lower --radius-mas.")
        n_wavelengths = n_wavelengths or math.ceil(grid["wavelengths"] * widening)
        return self._build(band, tuple(shape), capacitance, pupil_px, n_wavelengths, jax.config.jax_enable_x64)

    @functools.lru_cache(maxsize=4)  # noqa: B019 (an instrument is a small value)
    def _build(
        self, band: str, shape: tuple[int, int], capacitance: bool, size: int, count: int, x64: bool
    ) -> Coronagraph:
        wavelengths_m, weights = band_quadrature(*self.filter_curve(band), count)
        pupil, stop = self.pupil(_DRAWN_PX), self.lyot_stop(_DRAWN_PX)
        after_m = self.static_opd_m(_DRAWN_PX) + self.chromatic_opd_m(_DRAWN_PX, wavelengths_m, weights)
        open_m = max(np.ptp(index) + 1 for index in np.nonzero(stop)) * self.diameter_m / _DRAWN_PX
        pixels = self.spec["detector"]
        detector = Detector.band_limited(
            shape,
            self.pixel_scale_mas,
            cutoff_per_mas=open_m / (wavelengths_m[0] * MAS_PER_RADIAN),
            blur_mas=math.hypot(pixels["jitter_mas"], pixels["diffusion_mas"]),
            coupling=np.multiply(pixels["coupling"], capacitance).tolist(),
        )
        return Coronagraph.from_arrays(
            diameter_m=self.diameter_m,
            pupil=pupil,
            opd_before_m=self.telescope_opd_m(_DRAWN_PX),
            mask=RoundMask(self.spec["mask"]["sigma_per_arcsec"]),
            lyot_stop=stop,
            opd_after_m=after_m,
            wavelengths_m=wavelengths_m,
            weights=weights,
            detector=detector,
            pupil_px=size,
        )

    @property
    def _segments(self) -> list[dict[str, Any]]:
        return self.spec["pupil"]["segments"]
