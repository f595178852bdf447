"""Dates at the edge."""

from diffhci.core.errors import InputError

JD_AT_MJD_ZERO = 2400000.5


def checked_mjd(value: float, source: str) -> float:
    """Refuse a Julian date or a year given as an MJD. NaN, an unknown date, passes."""
    if 2.4e6 < value < 2.5e6:
        raise InputError(f"{source}: {value} looks like a Julian date, not an MJD. Subtract 2400000.5.")
    if 1900 < value < 2200:
        raise InputError(f"{source}: {value} looks like a year, not an MJD (the year 2020 began on 58849).")
    return float(value)


def plausible_mjd(value: float, source: str) -> float:
    """An MJD from 1750 to 2200."""
    if not -40_000 < checked_mjd(value, source) < 125_000:
        raise InputError(f"{source}: {value} is not a date. It should be an MJD, such as 58849 for 1 January 2020.")
    return float(value)
