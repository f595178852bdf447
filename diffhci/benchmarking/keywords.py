"""The options of ``benchmark``, each with its help and its form on the command line."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from diffhci.core.keywords import CHANCE, COUNT, FILES, FLAG, option
from diffhci.pipeline.keywords import JobKeywords, MethodLike


@dataclasses.dataclass(frozen=True)
class BenchmarkKeywords(JobKeywords):
    """The arguments of ``benchmark``."""

    data: Any = option(
        FILES | {"flag": "--data", "metavar": "SYSTEM.toml"},
        "TOML files with ``[[epoch]]`` tables, or the simulations' names. The default is the simulations.",
        python="Or mappings with the keys of such a table, whose values may be arrays.",
    )
    _: dataclasses.KW_ONLY
    method: MethodLike | Sequence[MethodLike] | None = option(
        FILES | {"metavar": "NAME"},
        "diffhci's methods, ``vip-pca``, ``vip-annular`` and ``pyklip``. The default is all that are installed.",
        python="A method of diffhci's may also be an object.",
    )
    entrant: Mapping[str, Any] | Sequence[str] | str | None = option(
        FILES | {"metavar": "MODULE:FUNCTION"},
        "Functions of your own, each as ``module:function``.",
        python="Or a mapping from names to functions. Each takes a ``protocol.Data``, and returns a north-up residual "
        "image, a ``protocol.Score``, a ``LikelihoodMap`` or a ``Reduction``. From a mapping of such functions under "
        "one name, separate injections choose one.",
    )
    quick: bool = option(FLAG, "Use small simulations, four methods and few trials.", default=False)
    false_alarm_prob: float = option(CHANCE, "The chance that noise passes the threshold anywhere.", default=0.05)
    trials: int | None = option(COUNT, "How many trials, each of several injected planets. The default is 40.")
    nulls: int | None = option(
        COUNT, "How many null maps set each threshold. The default is 20, or at most one for each reference frame."
    )
    resume: bool = option(
        FLAG, "Take what an earlier run into ``out`` finished, for the same names on the same trials.", default=False
    )
