"""Sorting a set of JWST files into science and reference frames."""

import dataclasses
from typing import Any

from diffhci.core.errors import InputError, unknown_name
from diffhci.core.frames import Frames
from diffhci.io.exposure import expand
from diffhci.io.fits_file import primary_header
from diffhci.io.folder import PathLike
from diffhci.io.frames import FrameOptions, read_frames


@dataclasses.dataclass(frozen=True)
class Visit:
    """One frame per file, cut round the star. ``reference`` is None if no file shows a reference star."""

    science: Frames
    reference: Frames | None


def read(
    files: Any,
    *,
    filter: str | None = None,
    target: str | None = None,
    radius_mas: float | None = None,
    opd: PathLike | None = None,
    background: Any = None,
    instrument: str | None = None,
) -> Visit:
    """Read JWST ``calints`` files, given as paths or patterns.

    Files marked ``IS_PSF`` are references. In a survey whose stars are each other's references, name the
    science star's ``TARGPROP`` as ``target``. Other filters are left out. Exposures marked ``BKGDTARG``,
    and any in ``background``, are subtracted from the frames that still hold their background.
    ``opd`` is a FITS file with the telescope's measured wavefront, and ``instrument`` a TOML file of one's own.
    """
    headers = {path: primary_header(path) for path in expand(files)}
    sky = {path: primary_header(path) for path in expand([] if background is None else background)}
    sky |= {path: header for path, header in headers.items() if header.get("BKGDTARG")}
    headers = {path: header for path, header in headers.items() if not any(map(path.samefile, sky))}
    if filter is not None:
        bands = {str(header.get("FILTER")) for header in headers.values()}
        if filter.upper() not in bands:
            raise unknown_name("filter among these files:", filter, bands)
        headers = {path: header for path, header in headers.items() if header.get("FILTER") == filter.upper()}
    science = [p for p, h in headers.items() if (h.get("TARGPROP") == target if target else not h.get("IS_PSF"))]
    if not science:
        stars = ", ".join(sorted({str(header.get("TARGPROP")) for header in headers.values()}))
        raise InputError(f"No file shows the science star. Pass target= with one of: {stars}.")
    reference = [path for path in headers if path not in science]
    band = headers[science[0]].get("FILTER")
    background = [path for path, header in sky.items() if header.get("FILTER", band) == band]
    options = FrameOptions(instrument=instrument, radius_mas=radius_mas, opd=opd, background=background)
    return Visit(*read_frames(science, reference, options))
