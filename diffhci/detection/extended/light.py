"""Extended light that has been fitted, and the errors that it gives to a point source."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy import ndimage

from diffhci.core.sky import SkyGrid
from diffhci.detection.extended.shapes import Shape
from diffhci.detection.field import Field

_CLUMP_SIGMA = 3.0  # on extended light, a higher residual is more likely a clump than noise
_EDGE_FWHM = 0.5  # the PSF places the edge of a disc no better than this
_MARGIN_FWHM = 3.0  # light this far outside the searched field still reaches into it

CLUMPINESS = 0.25
"""The rms of the unresolved clumps that extended light may have, over its own flux within one PSF.

No image can tell a clump from a planet, so this is a prior. The arms and clumps of imaged discs stand out by tens of
percent.
"""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FittedLight:
    """A sum of shapes, which the frames of a fitted model lack.

    Attributes:
        fluxes: The flux of each shape.
        image: Their sum, as the flux in each pixel of a grid that is a little wider than the map's.
        in_beam: On the map's grid, the flux within one PSF of each position.
        clumps: The rms of the clumps that may lie there, as a flux.
        beam_error: The standard deviation of ``in_beam``, from the errors of the fluxes.
        snr_error: The standard deviation that those errors leave in the raw S/N map.
        margin: By how much chi-squared, with the costs of the parts, is lower than for point sources alone.
    """

    shapes: Sequence[Shape]
    fluxes: Float[np.ndarray, " shape"]
    image: Float[np.ndarray, "wide wide"]
    in_beam: Float[np.ndarray, "y x"]
    clumps: Float[np.ndarray, "y x"]
    beam_error: Float[np.ndarray, "y x"]
    snr_error: Float[np.ndarray, "y x"]
    margin: float = dataclasses.field(kw_only=True)

    def confusion(self, per_flux: np.ndarray) -> np.ndarray:
        """Return the raw S/N that clumps and the fit's errors add, given that of a source of unit flux."""
        return np.hypot(self.clumps * np.nan_to_num(per_flux), self.snr_error)

    def as_noise(self, snr: np.ndarray, scatter: np.ndarray, confused: np.ndarray) -> np.ndarray:
        """Return a raw map from which to measure the noise: without clumps, and with the power that the fit took."""
        snr = np.where(confused, snr.clip(-_CLUMP_SIGMA * scatter, _CLUMP_SIGMA * scatter), snr)
        return snr * np.hypot(1, (self.snr_error / scatter).clip(max=1))

    def error(self, sigma: np.ndarray) -> np.ndarray:
        """Return the error of the flux within one PSF, given a point source's, which counts the clumps too."""
        return np.sqrt((sigma**2 - self.clumps**2).clip(min=0) + self.beam_error**2)


def wide_grid(field: Field) -> SkyGrid:
    """Return the pixels on which extended light is drawn."""
    return SkyGrid.centred(field.outer_mas + _MARGIN_FWHM * field.response.fwhm_mas, field.grid.pixel_scale_mas)


def on_grid(images: Float[np.ndarray, "*image wide wide"], grid: SkyGrid) -> Float[np.ndarray, "*image y x"]:
    """Return the middle of some wider images."""
    first = (images.shape[-1] - grid.shape[0]) // 2
    return images[..., first : first + grid.shape[0], first : first + grid.shape[1]]


def clump_flux(in_beam: Float[np.ndarray, "y x"], fwhm_px: float) -> Float[np.ndarray, "y x"]:
    """Return the rms of the clumps at each position. They reach a little past the fitted light's edges."""
    reach = SkyGrid.centred(_EDGE_FWHM * fwhm_px, 1.0).separations_mas() <= _EDGE_FWHM * fwhm_px
    return CLUMPINESS * ndimage.gaussian_filter(ndimage.maximum_filter(in_beam, footprint=reach), 1.0)


def beam_area_px(fwhm_px: float) -> float:
    """Return the integral of a Gaussian of this FWHM and a peak of one."""
    return math.pi * fwhm_px**2 / (4 * math.log(2))


def within_beam(images: Float[np.ndarray, "*image y x"], fwhm_px: float) -> Float[np.ndarray, "*image y x"]:
    """Return the flux within a Gaussian beam of each pixel. At a point source, that is the source's own."""
    area_px = beam_area_px(fwhm_px)
    return area_px * ndimage.gaussian_filter(images, math.sqrt(area_px / math.tau), mode="constant", axes=(-2, -1))
