"""Text tables: reading users', and writing results as ECSV."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from astropy import units
from astropy.table import Table

from diffhci.core.errors import InputError
from diffhci.io.fits_file import existing_file
from diffhci.io.folder import FORMAT_VERSION, PathLike


def result_table(columns: Mapping[str, Any], **meta: Any) -> Table:
    """A table that carries the format version. ``meta`` takes plain Python values."""
    return Table(dict(columns), meta={"format_version": FORMAT_VERSION, **meta})


def read_table(path: PathLike) -> Table:
    file = existing_file(path)
    if not file.stat().st_size:
        raise InputError(f"{path} is empty.")
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
        table = Table.read(lines, format="ascii")
        if re.match(r"[-+]?\.?\d", table.colnames[0]):  # astropy takes a lone column's first number for its name
            return Table.read(lines, format="ascii.no_header")
        return table
    except (ValueError, IndexError) as error:
        raise InputError(f"{path} is not a readable table: {str(error).strip().splitlines()[0]}") from error


def numeric_column(table: Table, name: str, path: PathLike, unit: units.Unit | None = None) -> np.ndarray:
    """A column as floats, NaN where blank, converted to ``unit`` if the file states another."""
    if name not in table.colnames:
        raise InputError(f"{path} has no {name} column (it has {', '.join(table.colnames)}).")
    column = table[name]
    if column.dtype.kind not in "fiu":
        raise InputError(f"{path}: column {name} holds text, not only numbers with decimal points.")
    values = np.where(np.ma.getmaskarray(column), np.nan, np.array(column, float))
    if unit is None or column.unit is None:
        return values
    if not column.unit.is_equivalent(unit):
        raise InputError(f"{path}: column {name} is in {column.unit}, which cannot be turned into {unit}.")
    return values * column.unit.to(unit)


def write_table(table: Table, path: PathLike) -> None:
    table.write(path, format="ascii.ecsv")
