"""Tables of measurements with named columns: orbitize!'s two layouts, and the same with units in the names."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any

from astropy import units
from astropy.table import Table

from diffhci.core.errors import InputError
from diffhci.inference.hipparcos_gaia import mjd_of_year
from diffhci.io.dates import JD_AT_MJD_ZERO, plausible_mjd
from diffhci.io.measurement_rows import Row, check_length, whole_number
from diffhci.io.tables import cell_number

HEADER = r"(?=.*\b(epoch|m?jd|bjd|year))(?=.*(\b|_)(sep|raoff|rv|quant1))(?=.*err)(?=.*[^\W\d_]\W*$|.*corr)"
"""Matches the line of names."""

_QUANTITIES = {"seppa": ("sep", "pa"), "radec": ("raoff", "decoff"), "rv": ("rv",)}
_KEPT_IN = {"sep": "mas", "pa": "deg", "raoff": "mas", "decoff": "mas", "rv": "m/s"}
_UNITS = {"mas": "mas", "arcsec": "arcsec", "deg": "deg", "degrees": "deg", "rad": "rad", "ms": "m/s", "kms": "km/s"}
_DATES = ("mjd", "jd", "bjd", "year")
_ALIASES = {"sep_pa_corr": "seppa_corr", "": "epoch"}


@dataclasses.dataclass(frozen=True)
class _Column:
    name: str
    unit: Any


def named_rows(table: Table, source: str, kind: str, label: str) -> list[Row]:
    """``kind`` is ``relative_rv`` if companions' velocities are less the star's. ``label`` names the instrument."""
    check_length(len(table), source)
    columns = _columns(table, source)
    if "epoch" not in columns or not columns.keys() & {"sep", "raoff", "rv", "quant_type"}:
        raise InputError(
            f"{source} needs the column epoch, and sep and pa, or raoff and decoff, or rv, each with its _err. "
            f"It has {', '.join(table.colnames)}."
        )
    if "false_alarm_prob" in columns and len(table) > 1:
        raise InputError(f"{source} lists several candidates. Keep the planet's rows, and drop false_alarm_prob.")
    cells = (_Cells(row, columns, source, number) for number, row in enumerate(table, 1))
    return [found for row in cells for found in row.measurements(kind, label)]


def _columns(table: Table, source: str) -> dict[str, _Column]:
    """By their names less any unit, so that ``Sep (mas)`` and ``sep_mas`` are both ``sep``."""
    columns: dict[str, _Column] = {}
    for name in table.colnames:
        words = re.findall(r"[a-z0-9]+", name.lower().replace("m/s", "ms").replace("error", "err"))
        stated = [word for word in words if word in (*_UNITS, *_DATES)]
        plain = "_".join(word for word in words if word not in stated)
        plain = _ALIASES.get(plain, plain) if words else name
        if plain in columns or (plain.removesuffix("_1") in columns and plain.removesuffix("_1") in _KEPT_IN):
            raise InputError(f"{source} has two columns for {plain.removesuffix('_1')}. Keep one.")
        unit = _UNITS.get(stated[0], stated[0]) if stated else None
        columns[plain] = _Column(name, unit if plain == "epoch" else table[name].unit or unit)
    return columns


@dataclasses.dataclass(frozen=True)
class _Cells:
    row: Any
    columns: dict[str, _Column]
    source: str
    index: int

    @property
    def where(self) -> str:
        return f"Row {self.index} of {self.source}"

    def number(self, name: str, default: float = math.nan) -> float:
        if name not in self.columns:
            return default
        value = cell_number(self.row[self.columns[name].name], f"{self.where}: {name}")
        return default if math.isnan(value) else value

    def text(self, name: str) -> str:
        return str(self.row[self.columns[name].name]).strip().removeprefix("--") if name in self.columns else ""

    def measurements(self, given_as: str, label: str) -> Iterator[Row]:
        layout = self._layout()
        if not layout:
            raise InputError(f"{self.where} holds no position and no velocity.")
        for kind, (names, correlation) in layout.items():
            usual = 0 if kind == "rv" and given_as != "relative_rv" else 1
            body = whole_number(
                self.number("object", math.nan if "object" in self.columns else usual), f"{self.where}: object"
            )
            instrument = self.text("instrument")
            if instrument in ("", "defrv"):  # a companion's velocities then share no offset with the star's
                instrument = label + "_companion" * (kind == "rv" and body > 0)
            pairs = list(zip(names, _QUANTITIES[kind], strict=True))
            values, errors = (tuple(self._converted(n + end, n, q) for n, q in pairs) for end in ("", "_err"))
            units_taken = (
                "" if self.columns.get(names[0], _Column("", None)).unit else "km/s" if kind == "rv" else "mas"
            )
            yield Row(
                self.source, self.index, given_as if given_as == "relative_rv" and kind == "rv" else kind, self._mjd(),
                body, instrument, values, errors, self.number(correlation, 0.0), units_taken,
            )  # fmt: skip

    def _layout(self) -> dict[str, tuple[tuple[str, ...], str]]:
        """For each kind of measurement in the row, the columns of its values and of their correlation."""
        if "quant_type" in self.columns:
            if (kind := self.text("quant_type")) not in _QUANTITIES:
                raise InputError(f"{self.where} has a quant_type of {kind!r}, not one of {', '.join(_QUANTITIES)}.")
            return {kind: (("quant1", "quant2")[: len(_QUANTITIES[kind])], "quant12_corr")}
        present = [kind for kind, names in _QUANTITIES.items() if not all(math.isnan(self.number(n)) for n in names)]
        if "radec" in present and "seppa" in present:  # one measurement in two forms
            present.remove("seppa")
        return {kind: (_QUANTITIES[kind], f"{kind}_corr") for kind in present}

    def _converted(self, name: str, value_name: str, quantity: str) -> float:
        """An error with no unit of its own has that of its value."""
        if name not in self.columns:
            raise InputError(f"{self.source} has no {name} column.")
        unit = (
            self.columns[name].unit or self.columns[value_name].unit or {"rv": "km/s"}.get(quantity, _KEPT_IN[quantity])
        )
        try:
            return self.number(name) * units.Unit(unit).to(_KEPT_IN[quantity])
        except ValueError as error:
            raise InputError(f"{self.source}: {name} is in {unit}, which is not {_KEPT_IN[quantity]}.") from error

    def _mjd(self) -> float:
        value, form = self.number("epoch"), self.columns["epoch"].unit
        if math.isnan(value):
            raise InputError(f"{self.where} has no date.")
        if form in ("jd", "bjd", "year"):
            if not (1750 < value < 2200 if form == "year" else 2.36e6 < value < 2.53e6):
                raise InputError(f"{self.where} has a date of {value}, which is no {form}.")
            return mjd_of_year(value) if form == "year" else value - JD_AT_MJD_ZERO
        return plausible_mjd(value, self.where)
