"""The shapes from which extended light is built, and the matched filter that tries them all on an S/N map."""

import functools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import fft, ndimage

from diffhci.core.radial import robust_scatter
from diffhci.core.sky import SkyGrid, offset_from_polar, polar_from_offset, turn
from diffhci.detection.extended.whitening import MapNoise
from diffhci.scene.disc import Disc

# A blob's standard deviations along and across it, in FWHM, and the number of angles at which it is tried. Neighbours
# in this table, and in angle, share about nine tenths of their S/N.
_BLOBS = (
    (0.45, 0.45, 1), (0.9, 0.9, 1), (1.8, 1.8, 1),
    (0.7, 0.15, 8), (1.4, 0.15, 12), (2.8, 0.2, 24), (1.4, 0.5, 8), (2.8, 0.9, 8),
)  # fmt: skip
_SPECKLE_LENGTH = 0.2  # of its separation: the sigma of a speckle in the widest bands, or of a few in a row
_RING_STEP_FWHM, _RING_STEP_SHARE = 0.6, 0.08  # between the axes of rings, or that share of the radius if it is more
_PHASES = np.linspace(0, math.tau, 72, endpoint=False, dtype="f4")  # of points on a ring, about one such step apart
_ASYMMETRIES = (0.0, 0.4, -0.4)  # of the rings that are tried; dust mostly scatters forwards by about this
_QUIETEST = 0.8  # a method suppresses some shapes with their noise, but a smaller scatter would only be chance
_NOISIEST_RINGS = 1.25  # a larger scatter among rings is the work of a bright one, which they all cross


class Blob(NamedTuple):
    """An elliptical Gaussian on the sky. Its sizes are standard deviations, and the angle is that of its length."""

    east_mas: float
    north_mas: float
    length_mas: float
    width_mas: float
    pa_deg: float

    def image(self, grid: SkyGrid) -> Float[np.ndarray, "y x"]:
        """Return the share of its flux in each pixel."""
        across, along = np.moveaxis(turn(grid.offsets_mas() - self[:2], -self.pa_deg), -1, 0)
        light = np.exp(-((along / self.length_mas) ** 2 + (across / self.width_mas) ** 2) / 2)
        return light / light.sum()


type Shape = Blob | Disc


class ShapeFilter:
    """This gives the S/N of blobs at every position, and of rings round the star, without passing any through a method.

    It ignores self-subtraction, so it only proposes shapes. Each family of shapes has its noise measured on the map
    itself, since spiders and wind leave more of it along some directions than a point source's correlations say.
    """

    def __init__(self, noise: MapNoise, grid: SkyGrid, fwhm_mas: float, shortest_fwhm: float = 0.0) -> None:
        """Set up for maps on this grid. No blob is tried whose length is under ``shortest_fwhm``."""
        self._grid, self._fwhm_mas = grid, fwhm_mas
        self._stride = stride = max(int(fwhm_mas / grid.pixel_scale_mas / 1.9), 1)
        self._offsets_mas, self._step_mas = grid.offsets_mas()[::stride, ::stride], stride * grid.pixel_scale_mas
        self._size = (fft.next_fast_len(len(self._offsets_mas) + 16, real=True),) * 2
        rows = [(*sizes, 180 * k / n, family) for family, (*sizes, n) in enumerate(_BLOBS) for k in range(n)]
        rows = [row for row in rows if row[0] >= shortest_fwhm]
        self._blobs = np.array(rows) * [fwhm_mas, fwhm_mas, 1, 1]
        correlation = np.fft.fftshift(fft.irfft2(noise.spectrum, grid.shape))
        middle, half = grid.shape[0] // 2, grid.shape[0] // 2 // stride * stride
        window = np.s_[middle - half : middle + half + 1 : stride]
        self._spectrum = np.abs(fft.rfft2(correlation[window, window], self._size)).astype("f4")

    def best(self, snr: np.ndarray, precision: np.ndarray, *, streaks: bool = True) -> list[tuple[float, Shape]]:
        """Return the most significant blob and the most significant ring, each with its S/N.

        Args:
            snr: A map with a scatter of one, and zeros where nothing is seen.
            precision: One over the error of a point source's flux, in any unit.
            streaks: Whether to try blobs that are like a broadband speckle: thin, short and pointing at the star.
        """
        coarse = np.s_[:: self._stride, :: self._stride]
        weights = np.float32(precision[coarse] / precision.max())
        planes = weights * np.float32(snr[coarse]), weights**2
        found = self._best_blobs(*planes, streaks), self._best_rings(*planes)
        return [max(own, key=lambda pair: pair[0]) for own in found]

    def _smoothed(self, plane: np.ndarray, transforms: np.ndarray) -> np.ndarray:
        return fft.irfft2(fft.rfft2(plane, self._size) * transforms, self._size)[..., : len(plane), : len(plane)]

    @functools.cached_property
    def _blob_tables(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The blobs' transforms; those of their squares, times their noise; and how far each points from the star."""
        steps_mas = np.float32(fft.fftfreq(self._size[0]) * self._size[0] * self._step_mas)
        lengths, widths, angles = np.float32(self._blobs[:, :3].T[..., None, None])
        sine, cosine = np.sin(np.radians(angles)), np.cos(np.radians(angles))
        along, across = steps_mas[:, None] * cosine - steps_mas * sine, steps_mas[:, None] * sine + steps_mas * cosine
        images = np.exp(-((along / lengths) ** 2 + (across / widths.clip(min=self._step_mas / 2)) ** 2) / 2)
        transforms, squares = fft.rfft2(images).real, fft.rfft2(images**2).real
        variances = fft.irfft2(self._spectrum * transforms**2, self._size)[:, :1, :1]
        tilts = np.sin(np.radians(polar_from_offset(self._offsets_mas)[1] - self._blobs[:, 2, None, None])) ** 2
        return transforms, variances * squares / squares[:, :1, :1], np.digitize(tilts, [0.25, 0.75])

    def _best_blobs(self, weighted: np.ndarray, squared: np.ndarray, streaks: bool) -> list[tuple[float, Shape]]:
        transforms, squares, tilts = self._blob_tables
        variances, seen, found = self._smoothed(squared, squares), squared > 0, []
        snr = seen * self._smoothed(weighted, transforms) / np.sqrt(variances.clip(min=1e-6 * variances.max()))
        for family in np.unique(self._blobs[:, 3]):
            count = len(rows := np.flatnonzero(self._blobs[:, 3] == family))
            own, kinds = snr[rows], tilts[rows] * (count > 1)
            for kind in range(3 if count > 1 else 1):
                alike = (kinds == kind) & seen
                own[alike] /= max(robust_scatter(own[alike]), _QUIETEST) if alike.any() else 1
            length_mas, width_mas = self._blobs[rows[0], :2]
            if not streaks and width_mas < self._fwhm_mas / 4:
                own *= (kinds > 0) | (length_mas > _SPECKLE_LENGTH * np.linalg.norm(self._offsets_mas, axis=-1))
            k, y, x = np.unravel_index(own.argmax(), own.shape)
            found.append(
                (float(own.max()), Blob(*self._offsets_mas[y, x].tolist(), *self._blobs[rows[k], :3].tolist()))
            )
        return found

    @functools.cached_property
    def _rings(self) -> tuple[np.ndarray, np.ndarray]:
        """Rows of radius, step, axis ratio and angle; and the flat index of each ring's points on the coarse map."""
        radius_mas, parts = 1.5 * self._fwhm_mas, []
        while radius_mas < 1.1 * np.abs(self._offsets_mas).max():
            step_mas = max(_RING_STEP_FWHM * self._fwhm_mas, _RING_STEP_SHARE * radius_mas)
            ratios = np.arange(step_mas / radius_mas / 4, 1, step_mas / radius_mas)
            angles_deg = np.linspace(0, 180, math.ceil(math.pi * radius_mas / step_mas), endpoint=False)
            parts.append(np.reshape(np.meshgrid(radius_mas, step_mas, ratios, angles_deg), (4, -1)).T)
            radius_mas += step_mas
        rows = np.float32(np.vstack(parts))
        major, minor = (offset_from_polar(rows[:, 0], rows[:, 3] + more).astype("f4") for more in (0, 90))
        points_mas = (
            major[:, None] * np.cos(_PHASES)[:, None] + (rows[:, 2:3] * minor)[:, None] * np.sin(_PHASES)[:, None]
        )
        x, y = np.moveaxis(np.round(self._grid.pixel(points_mas) / self._stride).astype(int), -1, 0)
        side = len(self._offsets_mas)
        return rows, np.where((np.minimum(x, y) >= 0) & (np.maximum(x, y) < side), y * side + x, side**2)

    def _best_rings(self, weighted: np.ndarray, squared: np.ndarray) -> list[tuple[float, Shape]]:
        rows, indices = self._rings
        radii_mas, steps_mas, ratios = rows.T[:3, :, None]
        values, variances = np.zeros((2, *indices.shape), "f4")
        frequencies = np.hypot(fft.fftfreq(self._size[0])[:, None], fft.rfftfreq(self._size[1]))
        for step_mas in np.unique(steps_mas):
            own, sigma_px = rows[:, 1] == step_mas, step_mas / self._step_mas / 3
            kept = fft.irfft2(self._spectrum * np.exp(-((math.tau * sigma_px * frequencies) ** 2)), self._size)[0, 0]
            for table, plane in ((values, weighted), (variances, kept * squared)):
                table[own] = np.pad(ndimage.gaussian_filter(plane, sigma_px).ravel(), (0, 1))[indices[own]]
        # Each point shares its noise with those within about a FWHM along the ring.
        apart_mas = radii_mas * np.hypot(np.sin(_PHASES), ratios * np.cos(_PHASES)) * (math.tau / len(_PHASES))
        variances *= np.hypot(1, np.hypot(self._fwhm_mas, steps_mas) / np.hypot(apart_mas, steps_mas / 4))
        # Rings of about one radius and inclination have their noise measured together.
        families, found = (np.log(rows[:, 0] / rows[0, 0]) * 1.5).astype(int) * 5 + (rows[:, 2] // 0.2).astype(int), []
        for asymmetry in _ASYMMETRIES:
            light = (1 + asymmetry**2 - 2 * asymmetry * np.sqrt(1 - ratios**2) * np.sin(_PHASES)) ** -1.5
            snr = np.sum(light * values, axis=1) / np.sqrt(np.sum(light**2 * variances, axis=1) + 1e-12)
            for alike in (families == k for k in np.unique(families)):
                snr[alike] /= np.clip(robust_scatter(snr[alike]), _QUIETEST, _NOISIEST_RINGS)
            radius_mas, step_mas, ratio, pa_deg = rows[snr.argmax()].tolist()
            ring = Disc(1.0, radius_mas, step_mas / 3, math.degrees(math.acos(ratio)), pa_deg, asymmetry)
            found.append((float(snr.max()), ring))
        return found
