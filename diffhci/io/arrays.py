"""The small inputs that come beside frames and maps: a list of angles, a PSF and a spectral template."""

import os
from typing import Any

import numpy as np
from astropy import units
from astropy.table import Table

from diffhci.core.errors import InputError
from diffhci.io.exposure import image_hdu
from diffhci.io.fits_file import existing_file, is_fits, open_fits, read_values
from diffhci.io.folder import PathLike
from diffhci.io.tables import numeric_column, read_table


def read_angles(angles: Any) -> np.ndarray:
    """Degrees, from numbers or from a FITS, npy or text file. One bare number gives a 0-d array."""
    from_file = isinstance(angles, str | os.PathLike)
    name = angles if from_file else "The list of angles"
    values = _read_array(angles, units.deg) if from_file else units.Quantity(angles, units.deg).value
    if sum(size > 1 for size in np.shape(values)) > 1:
        raise InputError(f"{name} has shape {values.shape}, but one angle per frame is expected, with decimal points.")
    if not np.isfinite(values).all():
        raise InputError(f"{name} has a missing or infinite value at place {np.argmin(np.isfinite(values)) + 1}.")
    return np.ravel(values) if from_file or np.ndim(values) else np.asarray(values)


def read_psf(psf: Any) -> np.ndarray:
    from_file = isinstance(psf, str | os.PathLike)
    image = np.squeeze(_read_array(psf) if from_file else np.asarray(psf, float))
    if image.ndim != 2 or min(image.shape) < 5:
        name = psf if from_file else "The PSF"
        raise InputError(f"{name} has shape {image.shape}, but one PSF image (y, x) of 5 pixels or more is expected.")
    return image


def read_template(template: Any) -> np.ndarray:
    """Relative fluxes, from numbers or from a FITS, npy or text file of one column."""
    if isinstance(template, list | tuple) and len(template) == 1 and isinstance(template[0], str):
        template = template[0]
    from_file = isinstance(template, str | os.PathLike)
    name = template if from_file else "The template"
    try:
        values = _read_array(template) if from_file else np.asarray(template, float)
    except (TypeError, ValueError) as error:
        raise error if from_file else InputError(f"The template is {template!r}, but must be numbers.") from None
    if sum(size > 1 for size in values.shape) > 1:
        raise InputError(f"{name} has shape {values.shape}, but one flux per band is expected, with decimal points.")
    if not (np.isfinite(values).all() and (values >= 0).all() and values.any()):
        raise InputError(f"{name} has fluxes that are missing, negative or all zero.")
    return values.ravel()


def _read_array(path: PathLike, unit: units.Unit | None = None) -> np.ndarray:
    if is_fits(path):
        with open_fits(path) as hdus:
            return read_values(image_hdu(hdus, path), path)
    if existing_file(path).suffix == ".npy":
        try:
            return np.load(path).astype(float)
        except (ValueError, EOFError) as error:
            raise InputError(f"{path} is not an npy file of numbers.") from error
    table: Table = read_table(path)
    return np.stack([numeric_column(table, name, path, unit) for name in table.colnames], axis=-1)
