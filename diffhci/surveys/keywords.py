"""The options of ``survey``, each with its help and its form on the command line."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from diffhci.core.keywords import CHANCE, COUNT, FILE, FLAG, FOLDER, NUMBER, PAIR, RANGE, option, required
from diffhci.io.store.folder import PathLike
from diffhci.pipeline.keywords import JobKeywords

_cluster = functools.partial(option, group="the cluster")
_epoch = functools.partial(option, group="for each epoch that does not state its own")
_rate = functools.partial(option, group="for masses and the occurrence rate")


@dataclasses.dataclass(frozen=True)
class SurveyKeywords(JobKeywords):
    """The arguments of ``survey``."""

    systems: PathLike | Sequence[PathLike] = required(
        {"nargs": "+", "metavar": "SYSTEM.toml"}, "The systems' files, or patterns."
    )
    _: dataclasses.KW_ONLY
    out: PathLike = required(FOLDER, "The folder of the result and of all finished work. Every worker must see it.")
    overwrite: bool = option(FLAG, "Replace files in ``out`` that are not a survey's.", default=False)
    scheduler: Any = _cluster(
        {"metavar": "ADDRESS"},
        "The address or the scheduler file of a running Dask cluster. By default a local one is started.",
        python="Or its ``Client`` or cluster object.",
    )
    workers: int | None = _cluster(
        COUNT,
        "The size of the local cluster; 0 does all in this process. By default there is a worker for each GPU, or else "
        "for each core, as far as the memory allows.",
    )
    nulls: int | None = _epoch(COUNT, "The most maps with no planet to make, as for ``reduce``.")
    injections: int | None = _epoch(COUNT, "How many planets measure the limits, as for ``reduce``.")
    completeness: float = _epoch(CHANCE, "The chance that a planet at the limit is found.", default=0.95)
    false_alarm_prob: float = _epoch(
        CHANCE, "The chance of a false alarm in a whole field. Candidates and limits refer to it.", default=0.01
    )
    sep_mas: Sequence[float] = option(
        NUMBER | {"nargs": "+"}, "The separations at which the table gives limits.", default=(200, 500, 1000, 2000)
    )
    evolution: Any = _rate(
        FILE, "A grid of magnitudes, in place of each system's own.", python="Or an :class:`Evolution`."
    )
    mass_mjup: Sequence[float] = _rate(RANGE, "The masses of the planets whose rate is sought.", default=(1, 13))
    sma_au: Sequence[float] = _rate(RANGE, "Their semi-major axes.", default=(10, 100))
    slopes: Sequence[float] = _rate(
        PAIR | {"metavar": ("MASS", "SMA")},
        "The powers of mass and of semi-major axis in the number of planets per unit of their logs.",
        default=(0, 0),
    )
