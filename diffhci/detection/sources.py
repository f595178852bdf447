"""The sources that are fitted in the frames, as rows of flux, east and north."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from diffhci.core.sky import SkyGrid
from diffhci.core.spline import fill_from_nearest, resample
from diffhci.detection.field import Field
from diffhci.optics.psf_shape import PsfShape

type Sources = Float[np.ndarray, "source 3"]
"""Flux, and the offsets east and north in mas."""


class KnownSources(NamedTuple):
    """The sources that have been found so far.

    Attributes:
        spectra: The offset of each that has had its own spectrum fitted, and that spectrum over its flux. Of two at one
            place, the later holds.
        psf_shape: The shape that they have shown, which a method that is set up afresh takes for its PSF.
        extended: The image of any extended light, which such a method takes out of its frames.
    """

    rows: Sources = np.zeros((0, 3))
    spectra: tuple[tuple[np.ndarray, np.ndarray], ...] = ()
    psf_shape: PsfShape | None = None
    extended: Float[np.ndarray, "y x"] | None = None

    def with_rows(self, rows: Sources) -> Self:
        """Return other sources, of which any at the place of one of these has its spectrum."""
        return self._replace(rows=rows)

    def spectrum_near(self, offset_mas: np.ndarray, fwhm_mas: float) -> np.ndarray | None:
        """Return the spectrum that was fitted within half a FWHM of an offset, if there is one."""
        return next((own for at, own in self.spectra[::-1] if np.linalg.norm(at - offset_mas) < fwhm_mas / 2), None)


def without_sources(field: Field, sources: Sources) -> np.ndarray:
    """Return the frames less these sources."""
    return field.frames.data - field.planets(sources[:, 1:], sources[:, 0])


def apart_from(sources: Sources, others: Sources, least_mas: float) -> Sources:
    """Return those of ``sources`` that are further than this from all the others."""
    return sources[np.all(np.linalg.norm(sources[:, None, 1:] - others[:, 1:], axis=-1) > least_mas, axis=1)]


def fractional(covariances: Float[np.ndarray, "source 3 3"], sources: Sources) -> np.ndarray:
    """Return covariances of flux, east and north, with each flux as a fraction of its source's."""
    per_flux = np.c_[1 / sources[:, 0], np.ones((len(sources), 2))]
    return covariances * per_flux[:, None] * per_flux[..., None]


def peak_offset(snr: np.ndarray, grid: SkyGrid, index: int) -> np.ndarray:
    """Return the sky offset of the maximum within a pixel of the flat ``index``, to a twentieth of a pixel."""
    steps = np.linspace(-1, 1, 41) * grid.pixel_scale_mas
    trials = grid.offsets_mas().reshape(-1, 2)[index] + np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
    xy = grid.pixel(trials)
    inside = resample(np.isfinite(snr) * 1.0, xy, order=0) > 0
    return trials[np.argmax(np.where(inside, resample(fill_from_nearest(snr), xy), -np.inf))]
