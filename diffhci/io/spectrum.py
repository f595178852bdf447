"""Stellar spectra from files, tables and arrays, in whatever units they state."""

import os
import warnings
from typing import Any

import numpy as np
from astropy import units
from astropy.io import fits
from astropy.table import Table

from diffhci.core.errors import InputError
from diffhci.io.fits_file import is_fits, open_fits
from diffhci.io.tables import numeric_column, read_table
from diffhci.scene.star import TabulatedSpectrum

_F_LAMBDA = units.erg / units.s / units.cm**2 / units.AA
# The names that columns may have, each with the unit that it implies. A flux's scale does not matter.
_WAVELENGTHS = {"wavelength_um": units.um, "wavelength_nm": units.nm, "wavelength": None, "wave": None, "lambda": None}
_FLUXES = {
    "f_nu": units.Jy,
    "fnu": units.Jy,
    "flux_jy": units.Jy,
    "f_lambda": _F_LAMBDA,
    "flam": _F_LAMBDA,
    "flux": None,
}
_SPELLINGS = {"angstroms": units.AA, "angstrom": units.AA, "microns": units.um, "flam": _F_LAMBDA, "fnu": units.Jy}


def read_spectrum(source: Any) -> TabulatedSpectrum:
    """From a FITS or text table's path, an astropy table, or ``(wavelength_um, f_nu)``, which may carry units."""
    name = str(source) if isinstance(source, str | os.PathLike) else "The spectrum"
    table = _as_table(source, name)
    wavelength, flux = (_quantity(table, names, name) for names in (_WAVELENGTHS, _FLUXES))
    try:
        microns = wavelength.to_value(units.um, units.spectral())
        f_nu = flux.to_value(units.Jy, units.spectral_density(wavelength))
    except units.UnitsError:
        raise InputError(
            f"{name} is in {wavelength.unit} and {flux.unit}: not a wavelength and a flux density."
        ) from None
    known = np.isfinite(microns) & np.isfinite(f_nu)
    microns, first = np.unique(microns[known], return_index=True)
    if microns.size < 2 or microns[0] <= 0 or not np.median(f_nu[known]) > 0:
        raise InputError(f"{name} needs two or more rows, with positive wavelengths and fluxes.")
    return TabulatedSpectrum(microns, f_nu[known][first], name)


def _as_table(source: Any, name: str) -> Table:
    if isinstance(source, Table):
        return Table(source)
    if not isinstance(source, str | os.PathLike):
        try:
            wavelength_um, f_nu = source
            return Table({"wavelength_um": wavelength_um, "f_nu": f_nu})
        except (TypeError, ValueError):
            raise InputError(
                "A spectrum is a path, a table, or two arrays of one length: (wavelength_um, f_nu)."
            ) from None
    if not is_fits(source):
        return read_table(source)
    with open_fits(source) as hdus, warnings.catch_warnings(action="ignore"):  # of units that astropy does not know
        for hdu in hdus:
            if isinstance(hdu, fits.BinTableHDU | fits.TableHDU):
                return Table.read(hdu)
    raise InputError(f"{name} holds no table.")


def _quantity(table: Table, names: dict[str, Any], source: str) -> units.Quantity:
    found = {column.lower(): column for column in table.colnames}
    key = next((name for name in names if name in found), None)
    if key is None:
        raise InputError(
            f"{source} needs a column named one of {', '.join(names)}. It has {', '.join(table.colnames)}."
        )
    stated = table[found[key]].unit
    unit = names[key] if stated is None else _SPELLINGS.get(str(stated).lower(), stated)
    if unit is None or isinstance(unit, units.UnrecognizedUnit):
        implied = " or ".join(name for name in names if names[name] is not None)
        raise InputError(
            f"{source}: the unit of column {found[key]} is unknown. State it, or name the column {implied}."
        )
    return np.ravel(numeric_column(table, found[key], source)) * unit
