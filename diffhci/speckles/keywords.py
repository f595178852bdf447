"""The options of the methods. A method's class inherits those that it takes, and ``reduce`` inherits them all."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from typing import Any

from diffhci.core.keywords import COUNT, FILE, FOLDER, NAME, NUMBER, option

sequence_option = functools.partial(option, group="for sequences with a measured PSF")
_learned = functools.partial(option, group="for the learned methods")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RankKeywords[Rank: (int, int | Sequence[int])]:
    """The option of the methods with modes. A method has one rank, and ``reduce`` may try several."""

    rank: Rank | None = option(
        COUNT | {"action": "append"}, "The number of modes. By default injected planets choose it."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnnulusKeywords:
    """The options of a subtraction in annuli."""

    protection_fwhm: float | None = sequence_option(
        NUMBER, "How far a planet must move between a frame and its references. By default injected planets choose it."
    )
    annulus_fwhm: float | None = sequence_option(NUMBER, "The width of the annuli.")
    diversity: str | None = sequence_option(
        NAME, "Which of ``adi``, ``sdi`` and ``rdi`` give references, as in ``adi+sdi``. By default all that can."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class CalibrationKeywords:
    """The option of the methods that fit the optical model."""

    calibration: Any = option(
        FOLDER,
        "The folder of a result of ``calibrate``. For ``flip``, references given with it take the place of its own.",
        python="Or that result, or a fitted :class:`PSFModel`.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecipeKeywords:
    """The option of a fit in stages."""

    recipe: str | os.PathLike[str] | None = option(FILE, "A TOML file with the schedule of ``flip-paper``.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingKeywords:
    """The options of every learned method."""

    detector: Any = _learned(
        FOLDER, "An earlier result's folder, whose trained network is used again.", python="Or its :class:`Detector`."
    )
    steps: int | None = _learned(COUNT, "The length of the training, which gets an injected sequence for every five.")
    checkpoint: str | os.PathLike[str] | None = _learned(
        FILE, "The file from which an interrupted training resumes. The default is ``checkpoint.npz`` in ``out``."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ArchiveKeywords:
    """The option of a method that learns from other observations."""

    archive: Any = _learned(
        FOLDER | {"nargs": "+"},
        "The observations from which ``model-and-co`` learns, in place of simulations.",
        python="It is a folder of them, or a list of what :func:`read` takes, or of mappings of its keywords.",
    )
