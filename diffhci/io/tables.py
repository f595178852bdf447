"""ECSV tables of results."""

from collections.abc import Mapping
from typing import Any

from astropy.table import Table

from diffhci.io.folder import FORMAT_VERSION, PathLike


def result_table(columns: Mapping[str, Any], **meta: Any) -> Table:
    """A table that carries the format version. ``meta`` takes plain Python values."""
    return Table(dict(columns), meta={"format_version": FORMAT_VERSION, **meta})


def write_table(table: Table, path: PathLike) -> None:
    table.write(path, format="ascii.ecsv")
