"""``likelihood.fits``: writing a likelihood map, and reading ours or another tool's."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits
from astropy.table import Table

from diffhci.core.errors import InputError
from diffhci.core.fitted_sources import FittedSources
from diffhci.core.likelihood_map import Alignment, LikelihoodMap, PointResponse
from diffhci.core.quantities import checked_mjd
from diffhci.core.sky import SkyGrid
from diffhci.detection.channel_maps import ChannelMaps
from diffhci.io.fits_file import (
    check_north_up,
    check_whole,
    header_number,
    header_text,
    is_fits,
    open_fits,
    read_values,
    text_of_header,
)
from diffhci.io.store.folder import FORMAT_VERSION, PathLike, check_format_version, staged_file
from diffhci.io.store.objects import CONTENT, read_objects, write_objects


def grid_header(grid: SkyGrid) -> fits.Header:
    """Return the format's version and a WCS, which gives offsets from the star."""
    header = fits.Header()
    header["FORMATV"] = (FORMAT_VERSION, "diffhci file format version")
    for axis, kind, sign in ((1, "RA---TAN", -1), (2, "DEC--TAN", 1)):
        header[f"CTYPE{axis}"] = kind
        header[f"CUNIT{axis}"] = "deg"
        header[f"CRPIX{axis}"] = (grid.star_xy[axis - 1] + 1.0, "the star, counting from 1")
        header[f"CRVAL{axis}"] = (0.0, "coordinates are offsets from the star")
        header[f"CDELT{axis}"] = sign * grid.pixel_scale_mas / 3.6e6
    header["PIXSCALE"] = (grid.pixel_scale_mas, "[mas]")
    return header


def sky_header(item: Any) -> fits.Header:
    """Return the keywords that maps and limits share."""
    header = grid_header(item.grid)
    if not math.isnan(item.epoch_mjd):
        header["MJD-OBS"] = item.epoch_mjd
    header["BUNIT"] = header_text(item.unit)
    header["FILTER"] = header_text(item.band)
    header["THRUCORR"] = (item.throughput_corrected, "losses to PSF subtraction are corrected")
    if item.star_flux is not None:
        header["STARFLUX"] = (item.star_flux, "in the unit of flux")
    return header


def read_sky_header(header: fits.Header, shape: tuple[int, ...], path: PathLike) -> dict[str, Any]:
    """Return what :func:`sky_header` wrote, as keyword arguments."""
    check_format_version(int(header_number(header, "FORMATV", path, FORMAT_VERSION)), path)
    check_north_up(header, path)
    star_x, star_y = (header_number(header, key, path) - 1 for key in ("CRPIX1", "CRPIX2"))
    scale = header_number(header, "PIXSCALE", path)
    if not scale >= (1e-3 if "FORMATV" in header else 0.1):  # long baselines need finer steps than any camera
        raise InputError(f"{path} has PIXSCALE = {scale}. It must be in mas per pixel, not arcsec or degrees.")
    return {
        "grid": SkyGrid((shape[0], shape[1]), (star_x, star_y), scale),
        "epoch_mjd": checked_mjd(header_number(header, "MJD-OBS", path, math.nan), f"MJD-OBS of {path}"),
        "band": text_of_header(header.get("FILTER", "")),
        "unit": text_of_header(header.get("BUNIT", "")),
        "star_flux": header_number(header, "STARFLUX", path) if "STARFLUX" in header else None,
        "throughput_corrected": bool(header.get("THRUCORR", True)),
        "name": str(path),
    }


def read_planes(hdus: fits.HDUList, name: str, path: PathLike, *, several: bool) -> np.ndarray:
    if name not in hdus:
        found = ", ".join(hdu.name for hdu in hdus)
        raise InputError(f"{path} has no {name} extension (it has {found}). `diffhci reduce` makes one.")
    planes = read_values(hdus[name], path)
    if planes.ndim < 2 or sum(size > 1 for size in planes.shape[:-2]) > several:
        ending = " for each channel" if several else ". Of a spectral reduction, give combined.fits"
        raise InputError(f"{path}: {name} has shape {planes.shape}, but one 2-D image is expected{ending}.")
    return planes.reshape(-1, *planes.shape[-2:])


def write_map(likelihood: LikelihoodMap, path: PathLike) -> None:
    if likelihood.exact is None:
        _map_hdus(likelihood).writeto(path)
    else:
        write_objects(likelihood.exact, path, _map_hdus(likelihood))


def save_map(likelihood: LikelihoodMap, path: PathLike, *, overwrite: bool) -> None:
    if not is_fits(path):
        raise InputError(f"{path} must end in .fits, as a map is a set of images.")
    with staged_file(path, overwrite=overwrite) as file:
        write_map(likelihood, file)


def write_channels(channels: ChannelMaps, band: str, path: PathLike) -> None:
    """Write the maps along a leading axis. ``FWHM`` is the widest channel's."""
    each = [_map_hdus(likelihood) for likelihood in channels.maps]
    hdus = each[int(channels.wavelengths_um.argmax())]
    for name in ("FLUX", "SIGMA", "SNR", "DOF", "RESCALING"):
        hdus[name].data = np.array([own[name].data for own in each], np.float32)
        hdus[name].header["FILTER"] = header_text(band)
    hdus.append(fits.ImageHDU(channels.wavelengths_um, fits.Header({"BUNIT": "um"}), "WAVELENGTH"))
    hdus.append(fits.ImageHDU(channels.correlation, name="CORRELATION"))
    hdus.writeto(path)


def _map_hdus(likelihood: LikelihoodMap) -> fits.HDUList:
    header = sky_header(likelihood)
    header["FWHM"] = (likelihood.fwhm_mas, "[mas] of the PSF")
    header["STARERR"] = (likelihood.alignment.star_mas, "[mas] error of the star's position")
    header["NORTHERR"] = (likelihood.alignment.north_deg, "[deg] error of north")
    header["SCALEERR"] = (likelihood.alignment.scale, "fractional error of PIXSCALE")
    planes = {
        "FLUX": likelihood.flux,
        "SIGMA": likelihood.sigma,
        "SNR": likelihood.snr,
        "DOF": likelihood.dof,
        "RESCALING": likelihood.rescaling,
    }
    hdus = fits.HDUList([fits.PrimaryHDU()])
    for name, plane in planes.items():
        if plane is not None:
            hdus.append(fits.ImageHDU(np.where(likelihood.seen, plane, np.nan), header, name))
            if name not in ("FLUX", "SIGMA"):
                hdus[name].header["BUNIT"] = ""
    if likelihood.response is not None:
        hdus.append(fits.ImageHDU(likelihood.response.stamps.astype(np.float32), name="RESPONSE"))
        hdus.append(fits.ImageHDU(likelihood.response.anchors_mas, name="ANCHORS"))
    if likelihood.fitted is not None:
        hdus.append(fits.BinTableHDU(Table(vars(likelihood.fitted)), name="FITTED"))
    return hdus


def read_map(path: PathLike) -> LikelihoodMap:
    """Read a likelihood map.

    Another tool's file needs extensions ``FLUX`` and ``SIGMA``, north up and east left, and the keywords
    ``CRPIX1``, ``CRPIX2``, ``PIXSCALE``, ``FWHM`` (both in mas) and ``MJD-OBS``.

    Args:
        path: A FITS file with one channel. Of a spectral reduction, that is ``combined.fits``.
    """
    return _read_maps(path, several=False)[0]


def read_channels(path: PathLike) -> list[LikelihoodMap]:
    """Read a map for each channel of a file with a leading axis. Their bands end in ``[1]`` on."""
    return _read_maps(path, several=True)


def _read_maps(path: PathLike, *, several: bool) -> list[LikelihoodMap]:
    with open_fits(path) as hdus:
        check_whole(hdus, path)
        names = ["FLUX", "SIGMA", *(name for name in ("DOF", "RESCALING") if name in hdus)]
        planes = {name.lower(): read_planes(hdus, name, path, several=several) for name in names}
        header = hdus["FLUX"].header + hdus[0].header
        response, exact = None, read_objects(path) if CONTENT in hdus else None
        if "RESPONSE" in hdus and "ANCHORS" in hdus:
            response = PointResponse(read_values(hdus["ANCHORS"], path), read_values(hdus["RESPONSE"], path))
        fitted = _read_fitted(hdus["FITTED"].data) if "FITTED" in hdus and "FORMATV" in header else None
    if len({plane.shape for plane in planes.values()}) > 1:
        shapes = ", ".join(f"{name.upper()} {plane.squeeze().shape}" for name, plane in planes.items())
        raise InputError(f"{path} has extensions of different shapes: {shapes}.")
    if np.any(planes["sigma"] < 0):
        raise InputError(f"{path} has negative values in SIGMA. Mark unseen pixels with NaN.")
    errors = (header_number(header, key, path, 0.0) for key in ("STARERR", "NORTHERR", "SCALEERR"))
    shared = read_sky_header(header, planes["flux"].shape[1:], path)
    shared |= {"fwhm_mas": header_number(header, "FWHM", path), "response": response, "alignment": Alignment(*errors)}
    shared |= {"exact": exact, "fitted": fitted}
    count, label = len(planes["flux"]), shared.pop("band")
    bands = [label] if count == 1 else [f"{label}[{k + 1}]" for k in range(count)]
    own: list[dict[str, Any]] = [{name: plane[k] for name, plane in planes.items()} for k in range(count)]
    maps = [LikelihoodMap(band=band, **shared, **fields) for band, fields in zip(bands, own, strict=True)]
    if not any(m.seen.any() for m in maps):
        raise InputError(f"{path} has no pixel with a finite FLUX and a positive SIGMA.")
    if not shared["fwhm_mas"] >= shared["grid"].pixel_scale_mas:
        raise InputError(f"{path} has FWHM = {shared['fwhm_mas']}, under one pixel. It must be in mas.")
    return maps


def _read_fitted(rows: fits.FITS_rec) -> FittedSources:
    return FittedSources(**{name: np.array(rows[name], float) for name in rows.names})


def write_stacked(images: np.ndarray, grid: SkyGrid, path: PathLike) -> None:
    """Write a cube of S/N images, each centred on its track."""
    header = fits.Header([("FORMATV", FORMAT_VERSION), ("PIXSCALE", grid.pixel_scale_mas, "[mas]")])
    for axis in (1, 2):
        header[f"CRPIX{axis}"] = (grid.star_xy[axis - 1] + 1.0, "the track, counting from 1")
    fits.HDUList([fits.PrimaryHDU(), fits.ImageHDU(images.astype(np.float32), header, "SNR")]).writeto(path)


def as_maps(items: Iterable[Any]) -> list[LikelihoodMap]:
    """Return the maps that some paths, reductions or maps stand for."""
    maps = [read_map(item) if isinstance(item, Path) else getattr(item, "map", item) for item in items]
    for item in maps:
        if not isinstance(item, LikelihoodMap):
            raise InputError(f"A map must be a path, a LikelihoodMap or a result of reduce, not {type(item).__name__}.")
    return maps
