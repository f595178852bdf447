"""Dates at the edge."""

from diffhci.core.errors import InputError


def checked_mjd(value: float, source: str) -> float:
    """Refuse a Julian date or a year given as an MJD. NaN, an unknown date, passes."""
    if 2.4e6 < value < 2.5e6:
        raise InputError(f"{source}: {value} looks like a Julian date, not an MJD. Subtract 2400000.5.")
    if 1900 < value < 2200:
        raise InputError(f"{source}: {value} looks like a year, not an MJD (the year 2020 began on 58849).")
    return float(value)
