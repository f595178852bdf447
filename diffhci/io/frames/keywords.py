"""The options that say how frames are read, each with its help and its form on the command line."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from diffhci.core.keywords import (
    FILE,
    FILES,
    FLAG,
    NAME,
    NUMBER,
    NUMBERS_OR_FILE,
    PAIR,
    number_or_path,
    option,
    required,
)
from diffhci.io.store.folder import PathLike

header_option = functools.partial(option, group="for what a header lacks")


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileKeywords:
    """The options that reference frames need, even without science frames."""

    filter: str | None = option(NAME, "The filter, which chooses among the files or stands in for ``FILTER``.")
    instrument: str | None = header_option(
        NAME, "A mask such as ``MASK335R``, or an instrument's TOML file. For OIFITS, the start of an ``INSNAME``."
    )
    hdu: str | int | None = option(NAME, "The image's name or index, in files with several and none called ``SCI``.")
    radius_mas: float | None = option(
        NUMBER,
        "Half the width to which frames are cut. By default it is 40 pixels for NIRCam, 75 for MIRI and 2000 mas for "
        "IRDIS, and others stay whole.",
    )
    background: Any = option(FILES, "Exposures of blank sky, if they are not marked ``BKGDTARG``.")
    opd: PathLike | None = option(FILE, "A FITS file with the telescope's measured wavefront.")
    star_xy: Sequence[float] | None = header_option(PAIR, "The star's pixel in the files, counting from 0.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class FrameKeywords(FileKeywords):
    """The options by which a user describes science frames, beyond what their files say."""

    target: str | None = option(NAME, "The science star's ``TARGPROP``, ``TARGNAME`` or ``OBJECT``, among several.")
    angles: Any = header_option(
        FILE | {"type": number_or_path},
        "The position angle of each frame's +y axis, in degrees: a file, or one number for all.",
        python="Or a list.",
    )
    angle_keyword: str | None = header_option({"metavar": "KEY"}, "The keyword that holds that angle, in each file.")
    parallactic: bool = header_option(
        FLAG, "Compute that angle from each file's time, for a camera that keeps the zenith along +y.", default=False
    )
    site_deg: Sequence[float] | None = header_option(
        PAIR | {"metavar": ("LAT", "LON")}, "For ``parallactic``, the telescope's latitude and east longitude."
    )
    radec_deg: Sequence[float] | None = header_option(
        PAIR | {"metavar": ("RA", "DEC")}, "For ``parallactic``, the star's right ascension and declination."
    )
    wavelengths: Any = header_option(
        NUMBERS_OR_FILE, "The wavelengths in microns, or a file of them, for cubes ``[channel, frame, y, x]``."
    )
    psf: Any = header_option(
        FILE, "An image of a point source; or one for each frame, each channel, or both. Fluxes are multiples of it."
    )
    pixel_scale_mas: float | None = header_option(NUMBER, "The pixel scale, in place of the header's.")
    mjd: Any = header_option(
        {"metavar": "D"}, "The date, as an MJD or as 2020-01-31.", python="Or an astropy ``Time``."
    )


@dataclasses.dataclass(frozen=True)
class ReadKeywords(FrameKeywords):
    """The arguments of ``read``."""

    science: Any = required(
        {"nargs": "+", "metavar": "SCIENCE"},
        "Files, patterns or folders. JWST's are sorted by their headers into science, references and backgrounds. "
        "Among others, the angles, wavelengths and PSF are known by their names.",
        python="Or arrays ``[frame, y, x]``, :class:`Frames` or a :class:`Visit`.",
    )
    _: dataclasses.KW_ONLY
    reference: Any = option(FILES, "Frames of other stars, in the same forms as the science frames.")
