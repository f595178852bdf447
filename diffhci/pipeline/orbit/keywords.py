"""The options of ``search`` and ``fit``, each with its help and its form on the command line."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from diffhci.core.keywords import (
    CHANCE,
    COUNT,
    FILE,
    FILES,
    FLAG,
    NAME,
    NUMBER,
    NUMBERS_OR_FILE,
    PAIR,
    RANGE,
    option,
    required,
)
from diffhci.io.store.folder import PathLike
from diffhci.pipeline.keywords import JobKeywords

if TYPE_CHECKING:
    from diffhci.stacking.tracks import Track

_WITH_ERROR = NUMBER | {"nargs": "+", "metavar": ("X", "ERR")}
_MAPS = {"nargs": "+", "metavar": "MAP"}
_FRINGES = "Interferometric files are reduced first, night by night."
_host = functools.partial(option, group="to try a background star too")
_score = functools.partial(option, group="the score")
_bank = functools.partial(option, group="the trial orbits")
_data = functools.partial(option, group="other data")
_model = functools.partial(option, group="the model")
_sampler = functools.partial(option, group="the sampler")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SystemKeywords(JobKeywords):
    """The options that ``search`` and ``fit`` share."""

    mass_msun: Any = required(
        _WITH_ERROR, "The star's mass, or that and its error. It is the total where the planets have none of their own."
    )
    parallax_mas: Any = required(_WITH_ERROR, "The star's parallax, or that and its error.")
    radec_deg: Any = _host(PAIR | {"metavar": ("RA", "DEC")}, "The host's coordinates.")
    proper_motion_mas_yr: Any = _host(PAIR | {"metavar": ("EAST", "NORTH")}, "The host's proper motion.")
    checkpoint: PathLike | None = option(
        FILE, "The file from which an interrupted job resumes. The default is ``checkpoint.npz`` in ``out``."
    )


@dataclasses.dataclass(frozen=True)
class SearchKeywords(SystemKeywords):
    """The arguments of ``search``."""

    maps: Any = required(
        _MAPS,
        f"The likelihood maps of two or more epochs. Maps of one date are its channels. {_FRINGES}",
        python="Each may be a path, a :class:`LikelihoodMap`, a :class:`Reduction` or :class:`Fringes`.",
    )
    _: dataclasses.KW_ONLY
    sma_au: Any = required(RANGE, "The lowest and the highest semi-major axis.")
    nulls: int = option(COUNT, "How many searches of turned maps give the false-alarm probability, or 0.", default=100)
    injections: int = option(COUNT, "How many planets to add and search for, to measure completeness.", default=0)
    north_deg: Any = option(NUMBER | {"nargs": "+"}, "One angle for each map, which is added to its position angles.")
    score: str | None = _score(
        NAME,
        "``common-flux``, ``free-flux``, ``hierarchical``, ``k-stacker``, ``reflected`` or ``spectral``. The default, "
        "``auto``, shares a flux where bands and units allow it.",
    )
    template: Any = _score(
        NUMBERS_OR_FILE,
        "The planet's relative flux in each band, in order of first appearance, or a file of them.",
        python="Or a mapping from bands to fluxes.",
    )
    flux_scatter: float | None = _score(
        NUMBER, "For ``hierarchical``, the spread of the epochs' fluxes over their mean. The default is 0.3."
    )
    phase_function: Callable[[Any], Any] | None = option(
        None, "For ``reflected``, a JAX function of the phase angle in radians. The default is Lambert's."
    )
    loss: float | None = _bank(
        NUMBER, "The share of a planet's S/N that the nearest may lose, before refinement. The default is 0.2."
    )
    n_orbits: float | None = _bank(NUMBER | {"metavar": "N"}, "A number of trial orbits, in place of ``loss``.")
    grid: Sequence[int] | None = _bank(
        COUNT | {"nargs": "+"},
        "In place of either, a regular grid: how many values of sma, ecc, inc, aop, pan, tau and perhaps mass.",
    )
    prior: Any = _bank(FILE, "Draws of any elements from outside data. Only the ranges that they span are searched.")


def jitter(text: str) -> dict[str, Any]:
    """Turn the width of ``--jitter-mas`` into the ``instruments`` of ``fit``. argparse's errors quote this name."""
    return {"all": {"jitter_mas": (0.0, float(text))}}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableKeywords:
    """The options that name the data of a fit which are not images."""

    astrometry: Any = _data(
        FILES, "Tables of positions, in orbitize!'s or orvara's form. Any velocities in them are used too.", default=()
    )
    rv: Any = _data(FILES, "Tables of radial velocities, in the same forms.", default=())
    relative_rv: Any = _data(FILES, "Tables of a companion's velocities less the star's.", default=())
    hgca: Any = _data(FILE, "The Hipparcos-Gaia Catalog of Accelerations.")
    hip_id: int | None = _data(COUNT, "The star's number in that catalogue.")
    hipparcos: Any = _data(FILE, "The star's Hipparcos-2 residuals.")
    gaia_scans: PathLike | None = _data(FILE, "The star's Gaia scans, from GOST.")


@dataclasses.dataclass(frozen=True)
class FitKeywords(SystemKeywords, TableKeywords):
    """The arguments of ``fit``."""

    maps: Any = option(
        _MAPS | {"nargs": "*"},
        f"The likelihood map of each epoch. {_FRINGES} They are fitted with their exact model.",
        default=(),
        python="Each may be what :func:`search` takes, or ``Reduction.pixels()``, to fit an epoch's pixels.",
    )
    _: dataclasses.KW_ONLY
    limits: Any = _data(
        FILES, "Contrast curves, or maps of limits or completeness, in which no planet was seen.", default=()
    )
    sma_au: Any = _model(RANGE, "The ends of a log-uniform prior. The defaults are 0.001 and 10,000.")
    planets: int | Sequence[str] | None = _model(
        COUNT,
        "The number of planets, of which the first is object 1 of the tables. The default is 1, or all in them.",
        python="Or their names.",
    )
    priors: Mapping[str, Any] | None = option(
        None,
        "Priors on any of the six elements, ``mass_mjup``, ``flux`` and ``flux_scatter``; or such priors under a "
        "planet's name. The defaults are orbitize!'s, and a flux that is positive and otherwise flat.",
    )
    instruments: Mapping[str, Mapping[str, Any]] | None = _model(
        NUMBER
        | {
            "flag": "--jitter-mas",
            "type": jitter,
            "help": "Fit each camera an extra error, under a half-normal prior of this width.",
        },
        "By instrument, priors on ``north_deg``, ``scale``, ``jitter_mas``, ``jitter_ms`` and ``offset_ms``.",
    )
    coplanar_deg: float | None = _model(NUMBER, "The scatter of the orbits' poles about the first one's.")
    non_crossing: bool = _model(FLAG, "Keep each orbit's apastron inside the next one's periastron.", default=False)
    outlier_prob: float | None = _model(
        CHANCE,
        "The prior probability that a row of positions or velocities is wrong, such as 0.05. Rows that no orbit "
        "explains are then set aside and named. By default every row is Gaussian.",
    )
    flux_model: str | None = _model(
        NAME,
        "``common-flux``, ``per-band``, ``free-flux``, ``hierarchical`` or ``reflected``. The default, ``auto``, "
        "shares a flux where bands and units allow it.",
    )
    evolution: Any = _model(
        FILE,
        "A grid of magnitudes. With ``age_myr``, fluxes then follow from masses.",
        python="Or a :class:`Photometric`.",
    )
    age_myr: Any = _model(_WITH_ERROR, "The star's age, or that and its error, for that grid.")
    start: "Track | None" = option(
        None, "For one planet, a track from ``search`` through the same maps. By default they are searched here."
    )
    bayes_factors: bool = _sampler(
        {"flag": "--no-bayes-factors", "action": "store_false", "help": "Skip the alternative models."},
        "Whether to sample again with each planet absent, and as a background star.",
        default=True,
    )
    chains: int = _sampler(COUNT, "How many chains share the 64 walkers, and are compared for convergence.", default=4)
    draws: int = _sampler(
        COUNT, "The draws of a chain in one round. Rounds go on until the chains agree, for up to eight.", default=4000
    )
