"""From files, arrays and options to science and reference frames."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from diffhci.core.errors import InputError
from diffhci.core.frames import Frames, Wavefront
from diffhci.io import jwst
from diffhci.io.arrays import read_angles, read_wavelengths
from diffhci.io.background import Backgrounds
from diffhci.io.dates import checked_mjd
from diffhci.io.exposure import Exposure, expand, read_exposure
from diffhci.io.fits_file import check_north_up, primary_header
from diffhci.io.folder import PathLike
from diffhci.io.opd import read_opd


@dataclasses.dataclass(frozen=True)
class FrameOptions:
    """What headers may lack. Angles, star, scale and date also override the science frames' headers.

    Attributes:
        opd: A FITS file with the telescope's measured wavefront.
        background: Exposures of blank sky, as paths or patterns. Those marked ``BKGDTARG`` need not be named here.
    """

    angles: Any = None
    pixel_scale_mas: float | None = None
    star_xy: Sequence[float] | None = None
    mjd: float | None = None
    instrument: str | None = None
    filter: str | None = None
    radius_mas: float | None = None
    opd: PathLike | None = None
    background: Any = None
    wavelengths: Any = None

    @functools.cached_property
    def channels(self) -> int:
        return 1 if self.wavelengths is None else len(read_wavelengths(self.wavelengths))


@dataclasses.dataclass(frozen=True)
class _Setup:
    """The options, and what has been read from the files that they name."""

    options: FrameOptions
    backgrounds: Backgrounds
    wavefront: Wavefront | None


def read_frames(
    science: Sequence[Any],
    reference: Sequence[Any],
    options: FrameOptions,
    *,
    subtracted: bool = False,
    any_stars: bool = False,
) -> tuple[Frames, Frames | None]:
    """Each input is a path, an array or :class:`Frames`. ``subtracted`` images are already north up.

    With ``any_stars``, ``science`` is references that are read for their own sake, and so need no angles.
    """
    named = expand([] if options.background is None else options.background)
    if not all(isinstance(item, Path) for item in named):
        raise InputError("Backgrounds must be FITS files. Subtract an array from the frames yourself.")
    headers = {str(item): primary_header(item) for item in (*science, *reference, *named) if isinstance(item, Path)}

    def is_sky(item: Any) -> bool:
        return isinstance(item, Path) and (bool(headers[str(item)].get("BKGDTARG")) or any(map(item.samefile, named)))

    sky = {item.resolve(): item for item in (*science, *reference, *named) if is_sky(item)}
    science, reference = ([item for item in items if not is_sky(item)] for items in (science, reference))
    if not science:
        raise InputError(f"No science frames were given{', only backgrounds' if sky else ''}.")
    if subtracted and options.instrument:
        raise InputError("The residual method uses no instrument model. Give --psf or --fwhm-mas, and the pixel scale.")
    if any(isinstance(item, Frames) for item in science):
        if any(
            getattr(options, f.name) is not None
            for f in dataclasses.fields(options)
            if f.name not in ("opd", "background")
        ):
            raise InputError("Frames already carry their geometry, date and instrument. Change them with replace().")
        if sky and not any(isinstance(item, Path) for item in reference):
            raise InputError("Backgrounds are subtracted as files are read. Give them to diffhci.read.")
    ready = [item for item in (*science, *reference) if isinstance(item, Frames)]
    if any_stars:
        options = dataclasses.replace(options, angles=0.0)
    else:
        jwst.check_one_target({str(item): headers[str(item)] for item in science if isinstance(item, Path)})
        jwst.warn_of_own_reference(
            *([headers[str(i)] for i in part if isinstance(i, Path)] for part in (science, reference))
        )
    bands = {str(header["FILTER"]): name for name, header in headers.items() if "FILTER" in header}
    band = options.filter or next(iter([*bands, *(frames.band for frames in ready)]), "")
    instrument = "" if subtracted else jwst.choose_instrument(options.instrument, headers, ready, band)
    if options.filter is None or instrument:  # other instruments' headers may name any wheel
        for found, name in bands.items():
            if found.upper() != band.upper():
                raise InputError(f"{name} was taken in the filter {found}, but this reduction is for {band}.")
    if not instrument and (sky or options.opd is not None):
        raise InputError("A measured wavefront and backgrounds need an optical model. Name one with --instrument.")
    wavefront = next((frames.wavefront for frames in ready), None) if options.opd is None else read_opd(options.opd)
    options = dataclasses.replace(options, instrument=instrument, filter=band)
    setup = _Setup(options, Backgrounds(list(sky.values())), wavefront)

    frames = Frames.concatenate(_read_science(science, setup, subtracted)).replace(wavefront=wavefront)
    references = [
        item
        if isinstance(item, Frames)
        else _place(read_exposure(item, "The reference array", options.channels), 0.0, setup, frames)
        for item in reference
    ]
    for stack in references:
        frames.check_matches(stack)
    return frames, Frames.concatenate(references).replace(wavefront=wavefront) if references else None


def _read_science(items: Sequence[Any], setup: _Setup, subtracted: bool) -> list[Frames]:
    options = setup.options
    if all(isinstance(item, Frames) for item in items):
        return list(items)
    exposures = (read_exposure(item, "The science array", options.channels) for item in items)
    if options.angles is None:
        return [_place(e, _header_angle(e, subtracted), setup) for e in exposures]
    loaded, angles = list(exposures), read_angles(options.angles)
    counts = [len(exposure.data) // options.channels for exposure in loaded]
    if angles.ndim == 0 or (options.instrument and angles.size == len(loaded)):
        angles = np.repeat(np.broadcast_to(angles, len(loaded)), counts)
    if angles.size != sum(counts):
        source = options.angles if not np.ndim(options.angles) else "The list"
        raise InputError(
            f"{source} has {angles.size} angles but there are {sum(counts)} science frames. "
            "If frames were rejected, drop the same rows from the angles."
        )
    parts = np.split(angles, np.cumsum(counts)[:-1])
    return [_place(e, np.repeat(part, options.channels), setup) for e, part in zip(loaded, parts, strict=True)]


def _header_angle(exposure: Exposure, subtracted: bool) -> float:
    if subtracted:
        check_north_up(exposure.header, exposure.name)
        return 0.0
    if exposure.angle_deg is None:
        raise InputError(
            f"{exposure.name} does not say where north is. Give --angles FILE with one angle per frame, "
            "or --angles 0 to measure position angles from the frames' +y axis."
        )
    return exposure.angle_deg


def _place(exposure: Exposure, angle_deg: Any, setup: _Setup, science: Frames | None = None) -> Frames:
    """An exposure with its geometry and labels. ``science`` is given when the exposure is a reference."""
    options = setup.options
    measured, nominal = exposure.position(("STARCENX", "STARCENY")), exposure.position(*jwst.MASK_KEYWORDS)
    if options.star_xy is not None and (science is None or (measured is None and nominal is None)):
        measured = np.array(options.star_xy, float)
    star_xy = next((xy for xy in (measured, nominal) if xy is not None), None)
    star_xy = _middle(exposure, bool(options.instrument)) if star_xy is None else star_xy
    rows, columns = exposure.data.shape[1:]
    if not (np.shape(star_xy) == (2,) and 0 <= star_xy[0] <= columns - 1 and 0 <= star_xy[1] <= rows - 1):
        raise InputError(
            f"The star at {star_xy.tolist()} is outside {exposure.name}, which is {columns} pixels wide and "
            f"{rows} high. Give --star-xy X Y, counting from 0."
        )
    mjd = next((date for date in (options.mjd, exposure.mjd) if date is not None), math.nan)
    frames = Frames.from_arrays(
        exposure.data,
        sigma=1.0 if exposure.error is None else exposure.error,
        angle_deg=angle_deg,
        star_xy=star_xy,
        epoch_mjd=checked_mjd(mjd, f"The date of {exposure.name}"),
        pixel_scale_mas=(0.0, 0.0),
        band=options.filter,
        wavefront=setup.wavefront,
    )
    if options.instrument:
        return jwst.prepare(
            frames, exposure, options.instrument, options.radius_mas, setup.backgrounds, locate=measured is None
        )
    empty = np.flatnonzero([not image.any() for image in frames.data])
    if empty.size and options.channels > 1:
        time, channel = divmod(empty[0], options.channels)
        raise InputError(
            f"Channel {channel} of frame {time} (from 0) of {exposure.name} is empty. Remove one or the other."
        )
    if empty.size:
        raise InputError(f"Frame {empty[0]} (from 0) of {exposure.name} is empty. Remove it, and its angle.")
    scale_mas = _pixel_scale(exposure, options) if science is None else science.pixel_scale_mas[0]
    frames = frames.replace(pixel_scale_mas=(scale_mas, scale_mas))
    if options.radius_mas is None or options.radius_mas / scale_mas > max(frames.shape) / 2:
        return frames
    return frames.cropped(star_xy, math.ceil(options.radius_mas / scale_mas))


def _middle(exposure: Exposure, approximate: bool) -> np.ndarray:
    rows, columns = exposure.data.shape[1:]
    if not approximate and not (rows % 2 and columns % 2):
        raise InputError(
            f"{exposure.name} has an even size and no star position in its header, so the star could be at "
            f"({columns // 2}, {rows // 2}) or at ({(columns - 1) / 2}, {(rows - 1) / 2}). Give --star-xy X Y."
        )
    return np.array([columns - 1, rows - 1]) / 2


def _pixel_scale(exposure: Exposure, options: FrameOptions) -> float:
    scale_mas = options.pixel_scale_mas or exposure.number("PIXSCALE")
    if scale_mas is None:
        raise InputError(f"{exposure.name} has no pixel scale in its header. Give --pixel-scale-mas.")
    if not scale_mas >= 0.5:
        raise InputError(f"A pixel scale of {scale_mas} looks like arcsec. Give --pixel-scale-mas, in mas.")
    return scale_mas
