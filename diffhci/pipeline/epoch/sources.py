"""Checks on the sources that users add to frames."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from diffhci.core.checks import numbers
from diffhci.core.device import traced
from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.core.source import Source, flux_for
from diffhci.detection.sources import Sources
from diffhci.scene.disc import Disc

# A radius under one mas was given in arcsec, and a height over a half in mas.
_DISC_RANGES = {
    "radius_mas": (1, np.inf), "width_mas": (0, np.inf), "inc_deg": (0, 180), "asymmetry": (-0.99, 0.99),
    "ecc": (0, 0.99), "height": (0, 0.5),
}  # fmt: skip


def as_sources(sources: Any) -> tuple[Source, ...]:
    sources = tuple(sources) if isinstance(sources, list | tuple) else (sources,)
    for source in sources:
        if not (hasattr(source, "offset_mas") and hasattr(source, "flux_in")):
            raise InputError(f"{source!r} is not a source. Give FixedSource((east_mas, north_mas), flux) or a Planet.")
    return sources


def points_and_discs(sources: Any) -> tuple[tuple[Source, ...], list[Disc]]:
    """Return the point sources and the discs among one source or a list of them."""
    listed = sources if isinstance(sources, list | tuple) else [sources]
    discs = [checked_disc(own) for own in listed if isinstance(own, Disc)]
    return as_sources([own for own in listed if not isinstance(own, Disc)]), discs


def checked_disc(disc: Any) -> Disc:
    """Return a disc whose fields are in range, or are traced."""
    if not isinstance(disc, Disc):
        raise InputError(f"{disc!r} is no diffhci.Disc.")
    for name, value in () if traced(disc) else vars(disc).items():
        (number,), (low, high) = (
            numbers(value, f"The disc's {name}", [1], "a number"),
            _DISC_RANGES.get(name, (-np.inf, np.inf)),
        )
        if not low <= number <= high:
            raise InputError(f"The disc's {name} is {number:g}, but must be from {low:g} to {high:g}.")
    return disc


def source_rows(frames: Frames, sources: Any) -> Sources:
    """Return each source's flux, and its mean offset over the frames."""
    placed = placed_sources(frames, as_sources(sources))
    return np.reshape([[flux, *offsets_mas.reshape(-1, 2).mean(axis=0)] for offsets_mas, flux in placed], (-1, 3))


def placed_sources(frames: Frames, sources: Sequence[Source]) -> list[tuple[np.ndarray, float]]:
    """Return each source's offset in every frame, and its flux.

    One outside the frames is refused, as it would alias into them.
    """
    placed = []
    for number, source in enumerate(sources, 1):
        stated = flux_for(source, frames.band, frames.epoch_mjd.mean(), "Jy" if frames.instrument else "PSF")
        (flux,) = numbers(stated, f"The flux of source {number}", [1], "a number")
        try:
            offsets_mas = np.asarray(source.offset_mas(frames.epoch_mjd), float)
        except (TypeError, ValueError) as error:
            raise InputError(f"The position of source {number} should be (east, north) in mas: {error}") from error
        if not np.isfinite(offsets_mas).all():
            raise InputError(f"Source {number} has no finite position. A planet on an orbit needs frames with dates.")
        xy = frames.pixel(offsets_mas)
        if not np.all((xy > -1) & (xy < frames.shape[::-1]), axis=-1).any():
            raise InputError(
                f"Source {number}, {np.linalg.norm(offsets_mas[0]):.0f} mas from the star, is outside the frames. "
                "Move it, or widen them with radius_mas."
            )
        placed.append((offsets_mas, flux))
    return placed
