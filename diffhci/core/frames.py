"""A stack of detector images, with what is needed to place them on the sky."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import numpy as np
from jaxtyping import Float

from diffhci.core.checks import unmasked
from diffhci.core.errors import InputError
from diffhci.core.quantities import plain, plain_units
from diffhci.core.sky import offset_from_pixel, pixel_from_offset, pixel_positions, room_px
from diffhci.core.spline import fill_from_nearest, resample

_PER_FRAME = ("data", "sigma", "angle_deg", "star_xy", "epoch_mjd", "distortion")


@dataclasses.dataclass(frozen=True)
class Wavefront:
    """A telescope's measured OPD: a square map in the entrance frame. Equal maps compare and hash equal.

    ``width_m`` is the map's side, if it is known; otherwise it spans the instrument's pupil array.
    """

    opd_m: np.ndarray = dataclasses.field(compare=False, repr=False)
    width_m: float | None = None
    digest: str = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "digest", hashlib.sha256(self.opd_m.tobytes()).hexdigest())


@plain_units
class Frames(eqx.Module):
    """Images of one band, in detector orientation. A bad pixel has ``data = 0`` and ``sigma = inf``.

    Attributes:
        data: The images, shaped ``[frame, y, x]``.
        sigma: Formal error of each pixel; 1 where the source gave none.
        angle_deg: Position angle of each frame's +y axis.
        star_xy: The star's pixel in each frame, counting from 0, shaped ``[frame, 2]``.
        epoch_mjd: The date of each frame, or NaN if it is not known.
        distortion: A matrix near the identity, from offsets on a square grid to offsets on the detector.
        pixel_scale_mas: The scale along x and along y. With an optical model it is the model's, which ``distortion``
            corrects.
        band: The filter's name.
        instrument: The optical model's name or path; empty where there is none.
        jy_per_count: For calibrated frames, the flux of a source near the star whose pixels sum to one.
        capacitance: Whether inter-pixel capacitance is still in the data.
        wavefront: A measured OPD, which takes the place of the optical model's own.
        wavelengths_um: The wavelengths of a spectral cube, whose channels of one time follow each other.
    """

    data: Float[np.ndarray, "frame y x"]
    sigma: Float[np.ndarray, "frame y x"]
    angle_deg: Float[np.ndarray, " frame"]
    star_xy: Float[np.ndarray, "frame 2"]
    epoch_mjd: Float[np.ndarray, " frame"]
    distortion: Float[np.ndarray, "frame 2 2"]
    pixel_scale_mas: tuple[float, float] = eqx.field(static=True)
    band: str = eqx.field(static=True, default="")
    instrument: str = eqx.field(static=True, default="")
    jy_per_count: float | None = eqx.field(static=True, default=None)
    capacitance: bool = eqx.field(static=True, default=False)
    wavefront: Wavefront | None = eqx.field(static=True, default=None)
    wavelengths_um: tuple[float, ...] = eqx.field(static=True, default=())

    @classmethod
    @plain_units
    def from_arrays(
        cls, data: Any, *, angle_deg: Any, star_xy: Any, sigma: Any = 1.0, epoch_mjd: Any = np.nan, **labels: Any
    ) -> Self:
        """Build frames from arrays.

        Pixels are marked bad where ``data`` or ``sigma`` is unusable, and single values are spread over the frames.

        Args:
            data: The images, shaped ``[frame, y, x]``. NaN marks a bad pixel.
            angle_deg: The position angle of each frame's +y axis.
            star_xy: The star's pixel, counting from 0.
            sigma: The error of each pixel, in the unit of ``data``.
            epoch_mjd: The date of each frame.
            **labels: The other fields. ``pixel_scale_mas`` is required: one number, or one each for x and y.

        Returns:
            The frames, in single precision and with no distortion.
        """
        if unit := str(getattr(data, "unit", None) or ""):
            sigma = plain(sigma, "sigma", unit)
        if np.ndim(scale_mas := labels.get("pixel_scale_mas", ())) == 0:
            labels["pixel_scale_mas"] = (scale_mas, scale_mas)
        data, sigma = unmasked(data, np.float32), unmasked(sigma, np.float32)
        good = np.isfinite(data) & (np.isfinite(sigma) & (sigma > 0))
        if not sigma.ndim and all(np.array_equal(own, good[0]) for own in good):
            good = good[0].copy()  # a long sequence then needs no second cube
        return cls(
            data=data if good.all() else np.where(good, data, np.float32(0)),
            sigma=np.broadcast_to(np.where(good, sigma, np.float32(np.inf)), data.shape),
            angle_deg=np.zeros(len(data)) + angle_deg,
            star_xy=np.zeros((len(data), 2)) + star_xy,
            epoch_mjd=np.zeros(len(data)) + epoch_mjd,
            distortion=np.tile(np.eye(2), (len(data), 1, 1)),
            **labels,
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join stacks that match. All take the first one's labels, and keep their own places on the sky."""
        if len(parts) == 1:
            return parts[0]
        for part in parts[1:]:
            parts[0].check_matches(part)
        scale_mas = np.array(parts[0].pixel_scale_mas)
        parts = [part.replace(distortion=part.distortion * (scale_mas / part.pixel_scale_mas)) for part in parts]
        joined = {name: np.concatenate([getattr(part, name) for part in parts]) for name in _PER_FRAME}
        wavefront = next((part.wavefront for part in parts if part.wavefront), None)
        return parts[0].replace(**joined, wavefront=wavefront)

    def __repr__(self) -> str:
        if not isinstance(self.angle_deg, np.ndarray) or not self.angle_deg.size:  # empty, or inside a JAX transform
            return f"<Frames: {np.shape(self.data)}>"
        labels = "".join(f", {label}" for label in (self.instrument, self.band) if label)
        date = f", MJD {np.mean(self.epoch_mjd):.2f}" if np.isfinite(self.epoch_mjd).all() else ""
        return (
            f"<Frames: {len(self)} of {self.shape[0]} x {self.shape[1]} pixels of {np.mean(self.pixel_scale_mas):.4g} "
            f"mas{labels}, angles {self.angle_deg.min():.1f} to {self.angle_deg.max():.1f} deg{date}>"
        )

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: Any) -> Self:
        """Return some of the frames, still as a stack."""
        chosen = index if isinstance(index, slice) else np.atleast_1d(np.arange(len(self))[index])
        return self.replace(**{name: getattr(self, name)[chosen] for name in _PER_FRAME})

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these fields changed."""
        return dataclasses.replace(self, **changes)

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of one frame."""
        return self.data.shape[1], self.data.shape[2]

    @property
    def good(self) -> np.ndarray:
        """A mask of the usable pixels, shaped as ``data``."""
        return self.sigma < np.inf

    @property
    def room_px(self) -> float:
        """The distance from the star's mean position to the nearest edge, in pixels."""
        return room_px(self.star_xy.mean(axis=0), self.shape)

    def whiten(self, residual: Any) -> Any:
        """Return a residual in units of ``sigma``; zero at bad pixels."""
        return residual / self.sigma

    @plain_units
    def pixel(self, offset_mas: Any) -> Float[Any, "*shape frame 2"]:
        """Return where sky offsets fall in each frame.

        Args:
            offset_mas: East and north of the star: one offset, or an array that broadcasts to ``[..., frame, 2]``.

        Returns:
            The pixel positions ``(x, y)``, counting from 0, shaped ``[..., frame, 2]``.
        """
        square = pixel_from_offset(offset_mas, 0, np.array(self.pixel_scale_mas), self.angle_deg)
        return self.star_xy + square[..., :1] * self.distortion[:, :, 0] + square[..., 1:] * self.distortion[:, :, 1]

    def separations_mas(self) -> Float[np.ndarray, "y x"]:
        """Return each pixel's distance from the star's mean position, shaped ``[y, x]``."""
        offsets = offset_from_pixel(pixel_positions(self.shape), self.star_xy.mean(0), np.array(self.pixel_scale_mas))
        return np.linalg.norm(offsets, axis=-1)

    def check_matches(self, other: Self) -> None:
        """Refuse frames that cannot be reduced with these.

        Frames of one optical model share its pixels, though saved ones may state an earlier figure for their scale.
        """
        kinds = {"instrument": "masks", "band": "filters", "shape": "shapes"}
        kinds |= {} if self.instrument else {"pixel_scale_mas": "pixel scales"}
        for name, words in kinds.items():
            if getattr(self, name) != getattr(other, name):
                raise InputError(
                    f"The frames have different {words}: {getattr(self, name)!r} and {getattr(other, name)!r}. "
                    "Give frames of one kind."
                )

    def copies_in(self, other: Self) -> dict[int, int]:
        """Return a mapping from the index of each of ``other``'s frames that copies one of these, to that one's."""
        ours, theirs = ([hashlib.sha256(image.tobytes()).digest() for image in f.data] for f in (self, other))
        index = {digest: k for k, digest in enumerate(ours)}
        return {k: index[digest] for k, digest in enumerate(theirs) if digest in index}

    @plain_units
    def cropped(self, centre_xy: Any, half_width: int) -> Self:
        """Cut a square out of every frame. Pixels beyond the frames' edges are bad.

        Args:
            centre_xy: A position in pixels. The nearest pixel becomes the square's middle.
            half_width: The number of pixels on each side of that one.

        Returns:
            Frames of ``2 * half_width + 1`` pixels a side, with ``star_xy`` moved to match.
        """
        corner = np.floor(np.asarray(centre_xy) + 0.5).astype(int) - half_width
        columns, rows = corner[:, None] + np.arange(2 * half_width + 1)
        inside = ((rows >= 0) & (rows < self.shape[0]))[:, None] & (columns >= 0) & (columns < self.shape[1])

        def cut(cube: np.ndarray, outside: float) -> np.ndarray:
            return np.where(inside, cube.take(rows, 1, mode="clip").take(columns, 2, mode="clip"), outside)

        return self.replace(data=cut(self.data, 0), sigma=cut(self.sigma, np.inf), star_xy=self.star_xy - corner)

    def masked(self, bad: np.ndarray) -> Self:
        """Return the frames with more pixels marked bad.

        Args:
            bad: A mask, true at those pixels, shaped ``[y, x]`` or as ``data``.
        """
        return self.replace(data=np.where(bad, 0, self.data), sigma=np.where(bad, np.inf, self.sigma))

    @plain_units
    def shifted(self, shift_xy: np.ndarray) -> Self:
        """Resample the frames by quintic splines, so that everything in them moves.

        Args:
            shift_xy: The shift along x and y, in pixels.

        Returns:
            Frames of the same shape, with ``star_xy`` moved too. Pixels that come from beyond an edge are bad.
        """
        source_xy = pixel_positions(self.shape) - shift_xy
        data, sigma = np.zeros_like(self.data), np.zeros_like(self.sigma)
        for k, good in enumerate(self.good):
            sigma[k] = resample(self.sigma[k], source_xy, outside=np.inf, order=0)
            filled = np.pad(fill_from_nearest(np.where(good, self.data[k], np.nan)), 8, mode="edge")
            data[k] = np.where(sigma[k] < np.inf, resample(filled, source_xy + 8, order=5), 0)
        return self.replace(data=data, sigma=sigma, star_xy=self.star_xy + shift_xy)
