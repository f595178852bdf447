"""``SYSTEM.toml``: a star, its epochs and the priors on its planet."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpyro.distributions as dist

from diffhci.core.errors import InputError, unknown_name
from diffhci.core.models import read_toml
from diffhci.inference.priors import ELEMENTS
from diffhci.io.calibration import calibration_file
from diffhci.io.exposure import expand
from diffhci.io.fits_file import existing_file
from diffhci.io.folder import PathLike
from diffhci.io.star import Star

_STAR_KEYS = ("name", "parallax_mas", "mass_msun", "age_myr", "teff_k", "mags", "spectrum")
_MOTION_KEYS = ("radec_deg", "proper_motion_mas_yr")
_LIMIT_KEYS = ("threshold_sigma", "completeness", "epoch_mjd", "band", "flux_unit")
_TEXT_KEYS = (
    "map",
    "limits",
    "psf",
    "recipe",
    "opd",
    "calibration",
    "method",
    "instrument",
    "filter",
    "band",
    "flux_unit",
)
_FILE_LISTS = ("science", "reference", "background")
_FORMS = {"angles": "one file, or numbers", "star_xy": "two numbers", "north_deg": "two numbers"}
_DISTRIBUTIONS = ("Beta", "HalfNormal", "LogNormal", "LogUniform", "Normal", "Uniform")


@dataclasses.dataclass(frozen=True)
class System:
    """Each epoch is a table with one of ``science``, ``map`` and ``limits``, and its paths resolved."""

    name: str
    star: Star
    mass_msun: Any
    parallax_mas: Any
    motion: dict[str, Any]
    epochs: list[dict[str, Any]]
    priors: dict[str, Any]


def read_system(path: PathLike, reduce_options: Collection[str]) -> System:
    """Read the file, and check that every key is known and that every file it names exists."""
    tables = read_toml(existing_file(path))
    _check_keys(tables, ("star", "epoch", "planet"), f"{path}")
    star, planets = tables.get("star", {}), tables.get("planet", {})
    _check_keys(star, (*_STAR_KEYS, *_MOTION_KEYS), f"[star] of {path}")
    motion = {key: star[key] for key in _MOTION_KEYS if key in star}
    if len(motion) == 1 or not all(isinstance(v, list) and len(v) == 2 and _are_numbers(v) for v in motion.values()):
        raise InputError(
            f"[star] of {path} needs both of {' and '.join(_MOTION_KEYS)} or neither, as two numbers each."
        )
    for key in ("parallax_mas", "mass_msun"):
        if key not in star:
            raise InputError(f"{path} needs {key} in its [star] table, as a number or as [mean, sigma].")
    if not isinstance(tables.get("epoch"), list):
        raise InputError(f"{path} needs one or more [[epoch]] tables, with double brackets.")
    if not isinstance(planets, dict) or len(planets) > 1:
        raise InputError(f"{path} may have one [planet.NAME] table: a single planet is fitted.")
    priors: dict[str, Any] = next(iter(planets.values()), {})
    _check_keys(priors, (*ELEMENTS[:6], "flux"), f"[planet.NAME] of {path}")
    photosphere = {key: star[key] for key in ("teff_k", "mags") if key in star}
    if "spectrum" in star:
        photosphere["spectrum"] = existing_file(Path(path).parent / str(star["spectrum"]))
    return System(
        star=Star(**photosphere),
        name=str(star.get("name", Path(path).stem)),
        mass_msun=star["mass_msun"],
        parallax_mas=star["parallax_mas"],
        motion=motion,
        epochs=[_epoch(table, Path(path), k, reduce_options) for k, table in enumerate(tables["epoch"], 1)],
        priors={element: _prior(element, value, f"{element} in {path}") for element, value in priors.items()},
    )


def _check_keys(table: Any, known: Collection[str], where: str) -> None:
    if not isinstance(table, Mapping):
        raise InputError(f"{where} must be a table, but is {table!r}.")
    for key in table:
        if key not in known:
            raise unknown_name(f"key in {where}:", key, known)


def _epoch(table: dict[str, Any], path: Path, number: int, reduce_options: Collection[str]) -> dict[str, Any]:
    where = f"epoch {number} of {path}"
    allowed = {"science": reduce_options, "map": (), "limits": _LIMIT_KEYS}
    _check_keys(table, [*allowed, *reduce_options, *_LIMIT_KEYS, "north_deg"], where)
    kinds = [kind for kind in allowed if kind in table]
    if len(kinds) != 1:
        raise InputError(f"Exactly one of science, map and limits is needed in {where}.")
    _check_keys(table, [*kinds, *allowed[kinds[0]], *(["north_deg"] if kinds != ["limits"] else [])], where)
    for key, value in table.items():
        if key in _TEXT_KEYS and not isinstance(value, str):
            raise InputError(f"{key} in {where} must be one name in quotes, but is {value}.")
        named = key in (*_TEXT_KEYS, *_FILE_LISTS) or (key == "angles" and isinstance(value, str))
        if not named and not (_are_numbers(value) and (key in _FORMS or not isinstance(value, list))):
            raise InputError(f"{key} in {where} must be {_FORMS.get(key, 'a number')}, but is {value}.")
    epoch = dict(table)
    for key in set(_FILE_LISTS) & set(table):
        patterns = table[key] if isinstance(table[key], list) else [table[key]]
        epoch[key] = expand([str(pattern) for pattern in patterns], path.parent)
    for key in {"map", "limits", "angles", "psf", "recipe", "opd"} & set(table):
        if isinstance(table[key], str):
            epoch[key] = existing_file(path.parent / table[key])
    if "calibration" in table:
        epoch["calibration"] = calibration_file(path.parent / table["calibration"])
    if str(table.get("instrument")).endswith(".toml"):
        epoch["instrument"] = str(existing_file(path.parent / table["instrument"]))
    return epoch


def _are_numbers(value: Any) -> bool:
    return all(isinstance(item, int | float) for item in (value if isinstance(value, list) else [value]))


def _prior(element: str, value: Any, where: str) -> Any:
    """A number fixes a value, a pair is a Gaussian, and ``{ Name = [...] }`` is that NumPyro distribution."""
    if isinstance(value, int | float) and element != "flux":
        return float(value)
    if isinstance(value, list):
        if element in ("sma_au", "ecc") and len(value) == 2 and _are_numbers(value) and value[1] >= value[0]:
            raise InputError(
                f"The pair on {where} would be a mean of {value[0]} and a standard deviation of {value[1]}. "
                f"For a range, write {{ Uniform = {value} }} or {{ LogUniform = {value} }}."
            )
        value = {"Normal": value}
    if not isinstance(value, dict) or len(value) != 1:
        raise InputError(f"The prior on {where} should look like {{ Uniform = [0, 1] }}, but is {value!r}.")
    ((name, arguments),) = value.items()
    if name not in _DISTRIBUTIONS:
        raise unknown_name(f"distribution for {where}:", name, _DISTRIBUTIONS)
    try:
        numbers = [float(argument) for argument in (arguments if isinstance(arguments, list) else [arguments])]
        if len(numbers) != (1 if name == "HalfNormal" else 2) or ("Uniform" in name and numbers[0] >= numbers[1]):
            raise ValueError("wrong number or order of values")
        return getattr(dist, name)(*numbers, validate_args=True)
    except (TypeError, ValueError) as error:
        raise InputError(f"The prior on {where}, {name} = {arguments}, is not valid: {error}") from error
