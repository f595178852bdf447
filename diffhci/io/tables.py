"""Text tables: reading users', and writing results as ECSV."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from astropy import units
from astropy.table import Table

from diffhci.core.errors import InputError
from diffhci.io.fits_file import existing_file
from diffhci.io.folder import FORMAT_VERSION, PathLike

_BLANKS = ("", "-", "--", "---", "na", "n/a", "none", "null")
_COMMENT = r"#(?!N/A|NAME\?|(?:DIV/0|NULL|NUM|REF|VALUE)!)"  # a spreadsheet's error is a cell


def result_table(columns: Mapping[str, Any], **meta: Any) -> Table:
    """A table that carries the format version. ``meta`` takes plain Python values."""
    return Table(dict(columns), meta={"format_version": FORMAT_VERSION, **meta})


def text_lines(path: PathLike) -> list[str]:
    """The lines that hold something. A spreadsheet saves an empty row as its separators."""
    try:
        lines = existing_file(path).read_text(encoding="utf-8-sig").splitlines()
    except UnicodeError as error:
        raise InputError(f"{path} is not a readable table: it is not UTF-8 text.") from error
    if not (lines := [line for line in lines if re.search(r'[^\s,;"]', line)]):
        raise InputError(f"{path} is empty.")
    return lines


def read_table(path: PathLike, header: str | None = None) -> Table:
    """``header`` is a pattern that only the line of names matches. Any title above that is passed over."""
    lines = text_lines(path)
    options: dict[str, Any] = {"format": "ascii"}
    if header is not None and not lines[0].startswith("# %ECSV"):
        named = [k for k, line in enumerate(lines) if re.search(header, line, re.IGNORECASE)]
        first = next((k for k in named if not _is_comment(lines[k])), named[-1] if named else 0)
        lines = [lines[first].lstrip("# "), *(line for line in lines[first + 1 :] if not _is_comment(line))]
        separator = next((mark for mark in "\t;,|" if mark in lines[0]), " ")
        if separator == ";" and (pointed := list(map(_with_decimal_points, lines))) != lines:
            if found := re.search(r"\d+\.\d+", "\n".join(lines[1:])):
                raise InputError(f"{path} has decimal commas, and a point in {found[0]}. Leave out thousands' marks.")
            lines = pointed
        options = {"format": "ascii.tab" if separator == "\t" else "ascii.csv", "delimiter": separator, "guess": False}
    try:
        table = Table.read(lines, **options)
        if re.match(r"[-+]?\.?\d", table.colnames[0]):  # astropy takes a lone column's first number for its name
            return Table.read(lines, format="ascii.no_header")
        return table
    except (ValueError, IndexError) as error:
        raise InputError(f"{path} is not a readable table: {str(error).strip().splitlines()[0]}") from error


def _with_decimal_points(line: str) -> str:
    """A comma in a number that has a point already is left, to be refused."""
    return re.sub(r"(?<![\d.,])(\d+),(?=\d+(?![\d.,]))", r"\1.", line)


def _is_comment(line: str) -> bool:
    return bool(re.match(rf'[\s"]*{_COMMENT}', line))


def bare_rows(path: PathLike) -> list[list[str]]:
    """The cells of a file that has no line of names, less its comments."""
    lines = (re.sub(f'{_COMMENT}.*|"', "", line).replace("\N{MINUS SIGN}", "-") for line in text_lines(path))
    lines = (_with_decimal_points(line) if re.search(r"[;\t]", line) else line for line in lines)
    return [cells for line in lines if (cells := re.split(r"\s*;\s*|\s*,\s*|\s+", line.strip(" \t,;"))) != [""]]


def cell_number(cell: Any, where: str) -> float:
    """NaN for a blank."""
    text = "" if np.ma.is_masked(cell) else str(cell).strip().replace("\N{MINUS SIGN}", "-")
    try:
        return math.nan if text.lower() in _BLANKS else float(text)
    except ValueError as error:
        raise InputError(f"{where} is {text!r}, which is not a number.") from error


def numeric_column(table: Table, name: str, path: PathLike, unit: units.Unit | None = None) -> np.ndarray:
    """A column as floats, NaN where blank, converted to ``unit`` if the file states another."""
    if name not in table.colnames:
        name = next((own for own in table.colnames if own.strip().lower() == name.lower()), name)
    if name not in table.colnames:
        raise InputError(f"{path} has no {name} column (it has {', '.join(table.colnames)}).")
    column = table[name]
    if column.dtype.kind not in "fiu":
        values = np.array([cell_number(cell, f"Row {k} of {path}: {name}") for k, cell in enumerate(column, 1)])
    else:
        values = np.where(np.ma.getmaskarray(column), np.nan, np.array(column, float))
    if unit is None or column.unit is None:
        return values
    if not column.unit.is_equivalent(unit):
        raise InputError(f"{path}: column {name} is in {column.unit}, which cannot be turned into {unit}.")
    return values * column.unit.to(unit)


def write_table(table: Table, path: PathLike) -> None:
    table.write(path, format="ascii.ecsv")
