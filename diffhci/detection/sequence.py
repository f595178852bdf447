"""A prepared sequence with a measured PSF: its frames, a source's light in them, and their sums on the sky.

Cubes are NumPy arrays, which are worked through in chunks, or JAX's tracers, which differentiate the same steps.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float
from scipy import ndimage, signal

from diffhci.core import derotation
from diffhci.core.device import namespace, traced
from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.core.progress import track
from diffhci.core.radial import radial_scatter
from diffhci.core.sky import SkyGrid, turn
from diffhci.core.spline import resample
from diffhci.detection.field import Field
from diffhci.detection.saturation import CLIPPED_SIGMA, Censoring
from diffhci.detection.sources import KnownSources
from diffhci.optics.bank import MIN_TRANSMISSION
from diffhci.optics.psf_shape import MODES, USUAL_ERROR, PsfShape, reshaped
from diffhci.optics.sequence_response import SequenceResponse

CHUNK_VALUES = 2**23  # bounds the working memory, and changes no result
_SPECTRAL_NODES = 7  # each costs a pass through the method at every step of a source's fit
_SAMPLED_VALUES, _SAMPLED_FRAMES = 2**22, (8, 24)  # a noise level needs only a sample of the frames

type Cube = Float[Any, "frame y x"]


@dataclasses.dataclass(frozen=True)
class Channels:
    """The spectral channels, each magnified by its ``zoom`` so that the speckles of all of them coincide.

    Attributes:
        template: The planet's relative flux in each, with a peak of one; None if it is not known.
    """

    wavelengths_um: Float[np.ndarray, " channel"] = dataclasses.field(default_factory=lambda: np.ones(1))
    template: Float[np.ndarray, " channel"] | None = None

    def __len__(self) -> int:
        return len(self.wavelengths_um)

    @property
    def zoom(self) -> np.ndarray:
        return self.wavelengths_um.max() / self.wavelengths_um

    @property
    def spectrum(self) -> np.ndarray:
        return np.ones(len(self)) if self.template is None else self.template


@dataclasses.dataclass(eq=False, repr=False)
class AdiSequence(Field):
    """A prepared ADI cube, ordered by channel and then by time.

    Its frames share the star's pixel, and have no bad pixel. A saturated one has an error of ``CLIPPED_SIGMA``.

    Attributes:
        usable: Where each channel has data. Elsewhere its frames are zero.
        references: Frames of other stars, in the same order and at the same level.
        margin_px: By which the frames were padded, to hold the magnified channels.
        unit: By which the frames and the PSFs were divided.
        star_shift_px: The correction that was made to the star's stated position.
        psf_shape: The change that has been made to the measured PSFs.
    """

    frames: Frames
    response: SequenceResponse
    usable: Bool[np.ndarray, "channel y x"]
    channels: Channels = dataclasses.field(default_factory=Channels)
    references: Float[np.ndarray, "frame y x"] | None = None
    margin_px: int = 0
    unit: float = 1.0
    star_shift_px: Any = 0.0
    psf_shape: PsfShape = dataclasses.field(default_factory=PsfShape)

    def __post_init__(self) -> None:
        super().__init__(self.frames, self.response, margin_px=self.margin_px)
        self.placements = derotation.placement(self.frames)
        self.times = len(self.frames) // len(self.channels)
        self.channel_of_frame = np.arange(len(self.frames)) // self.times
        self.radii_px = self.frames.separations_mas() / self.frames.pixel_scale_mas[0]
        self.points_mas = self._offsets_mas.reshape(-1, 2).astype(np.float32)

    def channel(self, index: int) -> Self:
        rows, count = slice(index * self.times, (index + 1) * self.times), len(self.channels)
        return dataclasses.replace(
            self,
            frames=self.frames[rows],
            response=self.response.of_frames(rows),
            usable=self.usable[[index]],
            channels=Channels(),
            references=None if self.references is None else np.split(self.references, count)[index],
        )

    def at_angles(self, angles_deg: np.ndarray) -> Self:
        """Return the same frames, with another angle for each exposure."""
        frames = self.frames.replace(angle_deg=np.tile(angles_deg, len(self.channels)))
        return dataclasses.replace(self, frames=frames)

    def with_psfs(self, psfs: Float[np.ndarray, "psf side side"]) -> Self:
        """Return the same frames, in which a source has other images."""
        other = copy.copy(self)
        other.response = self.response.with_psfs(psfs)
        vars(other).pop("_autocorrelation", None)
        return other

    def with_psf_shape(self, shape: PsfShape | None) -> Self:
        """Return the same frames, with this change to the measured PSFs."""
        if shape is None:
            return self
        other = self.with_psfs(reshaped(self.response.psfs, shape.amounts, self.fwhm_px))
        other.psf_shape = shape
        return other

    def with_wrong_psfs(self) -> Iterator[Self]:
        for amounts in USUAL_ERROR * np.eye(MODES):
            yield self.with_psfs(reshaped(self.response.psfs, amounts, self.fwhm_px))

    @functools.cached_property
    def psf_unit(self) -> float:
        """The power of two by which filters divide the PSFs, whose squares single precision might not hold."""
        return float(2.0 ** np.round(np.log2(np.abs(self.response.psfs).max(), dtype=float)))

    @functools.cached_property
    def censoring(self) -> Censoring | None:
        """How saturated pixels are filled in, if there are any."""
        if not any(np.any(sigma == CLIPPED_SIGMA) for sigma in self.frames.sigma):
            return None
        return Censoring.of(
            (self.frames.sigma == CLIPPED_SIGMA).reshape(-1, self.times, *self.frames.shape), self.usable
        )

    def censored(self, cube: Cube) -> Cube:
        return cube if self.censoring is None else self.censoring(cube, self.frames.data)

    def overshoots(self, offset_mas: np.ndarray, spectrum: np.ndarray) -> Float[np.ndarray, " channel"]:
        """Return the largest fraction by which a source's light passes a saturated pixel's value, in each channel."""
        most = np.zeros(len(self.channels))
        if self.censoring is not None:
            clipped = self.censoring.pixels[:, 0]
            light, levels = (
                cube.reshape(-1)[clipped] for cube in (self.light(offset_mas[None], spectrum[None]), self.frames.data)
            )
            np.maximum.at(
                most, self.channel_of_frame[clipped // self.radii_px.size], light / np.abs(levels).clip(min=1e-30) - 1
            )
        return most

    def inner_part(self, most_values: int) -> Self:
        """Return the middle of the frames, if the whole has more values than this."""
        half = max(math.isqrt(most_values // len(self.frames)) // 2, math.ceil(8 * self.fwhm_px))
        x, y = np.round(self.frames.star_xy[0]).astype(int).tolist()
        if half >= min(x, y, self.frames.shape[1] - x - 1, self.frames.shape[0] - y - 1):
            return self
        window = np.s_[:, y - half : y + half + 1, x - half : x + half + 1]
        frames = self.frames.replace(
            data=self.frames.data[window], sigma=self.frames.sigma[window], star_xy=self.frames.star_xy - [x, y] + half
        )
        references = None if self.references is None else self.references[window]
        margin_px = math.ceil(half * (1 - 1 / self.channels.zoom.max()))
        return dataclasses.replace(
            self, frames=frames, usable=self.usable[window], references=references, margin_px=margin_px
        )

    def chunks(self, description: str) -> Iterator[tuple[int, slice]]:
        """Yield each channel's index with some of its frames, under a progress bar if they are many."""
        step = -(-self.times // -(-self.times * self.radii_px.size // CHUNK_VALUES))
        parts = [
            (channel, slice(channel * self.times + first, channel * self.times + min(first + step, self.times)))
            for channel in range(len(self.channels))
            for first in range(0, self.times, step)
        ]
        yield from track(parts, description) if step < self.times else parts

    def some_rows(self, channel: int | None = None) -> np.ndarray:
        """Pick a few frames from all through the sequence, which are enough to estimate a noise level."""
        count, first = (len(self.frames), 0) if channel is None else (self.times, channel * self.times)
        wanted = min(int(np.clip(_SAMPLED_VALUES // self.radii_px.size, *_SAMPLED_FRAMES)), count)
        return first + np.linspace(0, count - 1, wanted).round().astype(int)

    @functools.cached_property
    def mean_frame(self) -> np.ndarray:
        rows = self.some_rows()
        counts = self.usable[self.channel_of_frame[rows]].sum(axis=0, dtype=np.float32)
        return self.frames.data[rows].sum(axis=0) / np.maximum(counts, 1)

    @functools.cached_property
    def speckle_noise(self) -> np.ndarray:
        """The scatter about the mean frame, or about the references', at each pixel's separation."""
        rows, about = (
            self.some_rows()[::3],
            self.mean_frame if self.references is None else self.references.mean(axis=0),
        )
        change = self.usable[self.channel_of_frame[rows]] * (self.frames.data[rows] - about)
        if not np.isfinite(noise := radial_scatter(change, self.radii_px, 2 * self.fwhm_px)).all():
            raise InputError("All the frames are the same, so none can be a reference for another.")
        return noise.astype(np.float32)

    def planets(self, offsets_mas: Float[Any, "source 2"], fluxes: Float[Any, " source"]) -> Cube:
        return self.light(offsets_mas, fluxes[:, None] * self.channels.spectrum)

    def light(self, offsets_mas: Float[Any, "source 2"], fluxes: Float[Any, "source channel"]) -> Cube:
        """Return frames that hold only these sources, each with its own spectrum."""
        return self._added(np.broadcast_to(np.float32(0), self.frames.data.shape), offsets_mas, fluxes)

    def with_sources(self, offsets_mas: Float[Any, "source 2"], fluxes: Float[Any, "source channel"]) -> Cube:
        """Return a copy of the frames with these sources added. They add nothing to a saturated pixel."""
        return self.censored(self._added(self.frames.data, offsets_mas, fluxes))

    def less(self, known: KnownSources, offsets_mas: Any = (), fluxes: Any = ()) -> Cube:
        """Return a copy of the frames less the known sources, and with any others added."""
        places_mas, amounts = known.rows[:, 1:], -self.spectra(known)
        if len(offsets_mas):
            xp = namespace(offsets_mas, fluxes)
            places_mas, amounts = xp.concatenate([places_mas, offsets_mas]), xp.concatenate([amounts, fluxes])
        return self.with_sources(places_mas, amounts)

    def spectra(self, known: KnownSources) -> Float[np.ndarray, "source channel"]:
        """Return the flux of each source in each channel. One that has no spectrum of its own has the template's."""
        found = (known.spectrum_near(offset_mas, self.response.fwhm_mas) for offset_mas in known.rows[:, 1:])
        shapes = np.array([self.channels.spectrum if shape is None else shape for shape in found])
        return known.rows[:, :1] * shapes.reshape(len(known.rows), len(self.channels))

    @functools.cached_property
    def spectral_basis(self) -> Float[np.ndarray, "channel node"]:
        """The template, cut into a few overlapping parts that add up to it."""
        wavelengths_um = self.channels.wavelengths_um
        nodes_um = np.quantile(wavelengths_um, np.linspace(0, 1, min(len(wavelengths_um), _SPECTRAL_NODES)))
        parts = np.stack([np.interp(wavelengths_um, nodes_um, node) for node in np.eye(len(nodes_um))], axis=1)
        return parts * self.channels.spectrum.clip(min=1e-3)[:, None]

    def filtered_psf(self, steps_mas: np.ndarray) -> np.ndarray:
        """Return the shape of a source in the S/N map, less the wings of self-subtraction, at steps from its peak."""
        stamp, grid = self._autocorrelation
        return resample(stamp, grid.pixel(turn(steps_mas, -np.median(np.unwrap(self.frames.angle_deg, period=360)))))

    @functools.cached_property
    def _autocorrelation(self) -> tuple[np.ndarray, SkyGrid]:
        psf = np.pad(self.response.psfs.mean(axis=0, dtype=float), round(2 * self.fwhm_px))
        psf -= ndimage.gaussian_filter(psf, self.fwhm_px, mode="constant")
        stamp, scale_mas = (
            signal.correlate(psf, psf, "same"),
            self.frames.pixel_scale_mas[0] / self.channels.zoom.mean(),
        )
        return stamp / stamp.max(), SkyGrid.round_centre(stamp.shape, scale_mas)

    def _added(self, cube: np.ndarray, offsets_mas: Any, fluxes: Any) -> Cube:
        if not len(offsets_mas):
            return cube.copy()
        xp = namespace(offsets_mas, fluxes)
        offsets_mas, fluxes = xp.asarray(offsets_mas)[None], xp.asarray(fluxes)[None]

        def injected(channel: int, rows: slice) -> Array:
            response, usable = self.response.of_frames(rows), self.usable[channel]
            return response.added_to(cube[rows], self.placements[rows], offsets_mas, fluxes[..., channel], usable)

        return self.assembled(injected, "Adding sources")

    @property
    def native_response(self) -> SequenceResponse:
        spectrum = self.channels.spectrum
        return self.response.scaled(self.unit * (spectrum[self.channel_of_frame] if len(spectrum) > 1 else spectrum))

    def light_of(self, image: Float[Any, "y x"]) -> Array:
        amounts = np.float32(self.channels.spectrum[self.channel_of_frame])[:, None, None]
        return self.usable[self.channel_of_frame] * amounts * super().light_of(image)

    def assembled(self, chunk: Callable[[int, slice], Any], description: str) -> Cube:
        """Assemble the cube whose chunks this function gives."""
        cube, parts = np.empty(self.frames.data.shape, np.float32), []
        for channel, rows in self.chunks(description):
            if traced(values := chunk(channel, rows)):
                parts.append(values)
            else:
                cube[rows] = values
        return jnp.concatenate(parts) if parts else cube

    def on_sky(
        self, chunk: Callable[[int, slice], Any], points_mas: Any, description: str
    ) -> Float[Any, "channel point"]:
        """Derotate and sum each channel of the frames that this function gives, a chunk at a time."""
        sums: list[Any] = [0] * len(self.channels)
        for channel, rows in self.chunks(description):
            total = derotation.summed(chunk(channel, rows), self.placements[rows], np.float32(points_mas))
            sums[channel] += total if traced(total) else np.asarray(total)
        return jnp.stack(sums) if traced(*sums) else np.stack(sums)

    def static_on_sky(self, images: Float[np.ndarray, "channel y x"], amounts: np.ndarray) -> np.ndarray:
        """Derotate and sum, on ``grid``, each channel's one positive image times an amount for each frame."""
        means = []
        for channel, image in enumerate(np.broadcast_to(images, self.usable.shape).astype(np.float32)):
            rows = self.some_rows(channel)
            cube = image * np.float32(amounts[rows] / amounts[rows].sum())[:, None, None]
            means.append(derotation.summed(cube, self.placements[rows], self.points_mas))
        totals = np.array(means, float).clip(min=0) * amounts.reshape(len(means), -1).sum(axis=1, keepdims=True)
        return totals.reshape(-1, *self.grid.shape)

    def image_of(self, cube: Cube, *, median: bool = False) -> Any:
        """Return the mean or the median of the frames, north up on ``grid``."""
        if not median:
            total = self.on_sky(lambda _, rows: cube[rows], self.points_mas, "Derotating").sum(axis=0)
            return total.reshape(self.grid.shape) / len(cube)
        parts = np.array_split(self.points_mas, 1 + len(self.points_mas) * len(cube) // (8 * CHUNK_VALUES))
        medians = [np.median(derotation.derotated(cube, self.placements, part), axis=0) for part in parts]
        return np.concatenate(medians).reshape(self.grid.shape)

    @functools.cached_property
    def coverage(self) -> np.ndarray:
        covered = self.static_on_sky(self.usable * 1.0, np.ones(len(self.frames))).max(axis=0) / self.times
        return covered * (self.searched & (self.response.passed(self._offsets_mas) > MIN_TRANSMISSION))
