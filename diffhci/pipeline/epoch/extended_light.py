"""The image of a disc or a galaxy that a reduction has found."""

import dataclasses
from pathlib import Path
from typing import Any, Self

import numpy as np
from astropy.io import fits
from astropy.table import Table
from matplotlib.figure import Figure

from diffhci.core.likelihood_map import LikelihoodMap
from diffhci.core.sky import SkyGrid
from diffhci.detection.extended.light import FittedLight, beam_area_px, on_grid
from diffhci.io.fits_file import header_text
from diffhci.io.store.maps import grid_header
from diffhci.io.store.objects import write_objects
from diffhci.io.tables.files import result_table
from diffhci.pipeline.file_result import AbstractFileResult
from diffhci.report.epoch_figures import extended_figure
from diffhci.scene.disc import Disc

_RING = [own.name for own in dataclasses.fields(Disc)][:8]  # the rings that are found have no height
_COLUMNS = (*_RING, "east_mas", "north_mas", "length_mas")


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class ExtendedLight(AbstractFileResult):
    """A free image of the light that is no point source, corrected for self-subtraction and for the mask.

    The images are surface brightnesses, in the map's unit per square arcsecond. They lack the fitted point sources.

    Attributes:
        brightness: The fitted light through a Gaussian beam of the PSF's width, plus what the fit left in the map.
        error: Its standard deviation. Both are NaN where nothing was observed.
        deconvolved: The fitted light itself. Detail that is finer than the PSF is that of the shapes, not of the data.
        grid: The pixels of all three, which are the map's.
        unit: The unit of flux.
        shapes: A row for each ring and Gaussian blob of which the light was built, brightest first.
    """

    brightness: np.ndarray
    error: np.ndarray
    deconvolved: np.ndarray
    grid: SkyGrid
    unit: str
    shapes: Table

    @classmethod
    def of(cls, light: FittedLight, empty: LikelihoodMap) -> Self:
        """Restore a fit's image, given the map of the frames less that light and the point sources."""
        grid, pixel_arcsec2 = empty.grid, (empty.grid.pixel_scale_mas / 1e3) ** 2
        beam_arcsec2 = pixel_arcsec2 * beam_area_px(empty.fwhm_mas / grid.pixel_scale_mas)
        rows = [
            (vars(shape) if isinstance(shape, Disc) else shape._asdict()) | {"flux": flux}
            for shape, flux in sorted(zip(light.shapes, light.fluxes, strict=True), key=lambda pair: -pair[1])
        ]
        columns: dict[str, Any] = {"shape": ["ring" if "radius_mas" in row else "blob" for row in rows]}
        columns |= {name: [float(row.get(name, np.nan)) for row in rows] for name in _COLUMNS}
        planes = (light.in_beam + empty.flux) / beam_arcsec2, light.error(empty.sigma) / beam_arcsec2
        deconvolved = on_grid(light.image, grid) / pixel_arcsec2
        return cls(*planes, deconvolved, grid, empty.unit, result_table(columns, flux_unit=empty.unit))

    @property
    def ring(self) -> Disc | None:
        """The brightest ring among the shapes, if there is one."""
        return next((Disc(*map(float, row[_RING])) for row in self.shapes if row["shape"] == "ring"), None)

    def table(self) -> Table:
        """Return the shapes. A blob's sizes and a ring's width are standard deviations."""
        return self.shapes.copy()

    def headline(self) -> str:
        ring, peak = self.ring, np.nanmax(self.brightness / self.error)
        return f"Extended light of S/N up to {peak:.0f}" + (
            "."
            if ring is None
            else f", with a ring of radius {ring.radius_mas:.0f} mas, inclined by {ring.inc_deg:.0f} degrees, at PA "
            f"{ring.pa_deg % 180:.0f}."
        )

    def plot(self) -> Figure:
        """Draw the surface brightness, its S/N and the deconvolved image."""
        return extended_figure(self.brightness, self.error, self.deconvolved, self.grid, self.unit)

    def _write_fits(self, file: Path) -> None:
        header = grid_header(self.grid)
        header["BUNIT"] = header_text(f"{self.unit}/arcsec2")
        planes = {"BRIGHTNESS": self.brightness, "ERROR": self.error, "DECONVOLVED": self.deconvolved}
        images = (fits.ImageHDU(plane.astype(np.float32), header, name) for name, plane in planes.items())
        write_objects(self, file, fits.HDUList([fits.PrimaryHDU(), *images]))
