"""A reduction's files."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from astropy.io import fits

from diffhci.core.limits import LimitMap
from diffhci.io.store.detector import DETECTOR
from diffhci.io.store.drift import write_drift
from diffhci.io.store.limits import write_limit_map
from diffhci.io.store.maps import sky_header, write_channels, write_map
from diffhci.io.store.objects import write_objects
from diffhci.io.tables.files import write_table

if TYPE_CHECKING:
    from diffhci.pipeline.epoch.reduction import Reduction

REDUCTION_STATE, SCORE, EXTENDED = "reduction.diffhci", "score.fits", "extended.fits"


def write_files(result: "Reduction", folder: Path) -> None:
    """Write the maps, tables and images of any reduction, and what only ``load`` needs."""
    limits, scatter, (frame, residual) = result.stated_limits(), result.scatter(), result.products.plotted()
    write_map(result.map, folder / ("likelihood.fits" if result.channels is None else "combined.fits"))
    if result.channels is not None:
        write_channels(result.channels, result.map.band, folder / "likelihood.fits")
    write_table(result.table(), folder / "candidates.ecsv")
    write_table(limits.table(), folder / "contrast.ecsv")
    assert isinstance(limits.map, LimitMap)
    write_limit_map(limits.map, folder / "limits.fits")
    write_table(scatter.table(), folder / "scatter.ecsv")
    state: dict[str, Any] = {"name": result.map.name, "candidates": result.candidates, "arguments": result.arguments}
    state |= {"limit_options": result.limit_options, "scatter": scatter.map, "plotted": (frame, residual)}
    state |= {"drift": result.drift, "nulls": result.nulls and result.nulls.headline()}
    write_objects(state | {"spectral": result.channels is not None}, folder / REDUCTION_STATE)
    if result.nulls is not None:
        write_table(result.nulls.table(), folder / "nulls.ecsv")
    if result.score is not None:
        header = sky_header(result.map)
        header["BUNIT"] = ""
        fits.writeto(folder / SCORE, result.score.astype(np.float32), header)
        write_objects(result.detector, folder / DETECTOR)
    if result.extended is not None:
        result.extended.save(folder / EXTENDED)
    if result.drift is not None:
        write_drift(result.drift, folder / "drift.fits")
    if frame is not None and residual is not None:
        header = sky_header(result.map)
        header["BUNIT"] = "MJy/sr" if frame.instrument else ""
        fits.writeto(folder / "residual.fits", residual.astype(np.float32), header)
