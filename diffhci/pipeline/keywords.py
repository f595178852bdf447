"""The options of ``reduce`` and ``calibrate``, each with its help and its form on the command line."""

import argparse
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from diffhci.core.keywords import (
    CHANCE,
    COUNT,
    FILE,
    FLAG,
    FOLDER,
    NAME,
    NUMBER,
    NUMBERS_OR_FILE,
    PAIR,
    number_or_path,
    option,
    required,
)
from diffhci.io.frames.keywords import FileKeywords, ReadKeywords, header_option
from diffhci.io.store.folder import PathLike
from diffhci.speckles.keywords import (
    AnnulusKeywords,
    ArchiveKeywords,
    CalibrationKeywords,
    RankKeywords,
    RecipeKeywords,
    TrainingKeywords,
    sequence_option,
)

if TYPE_CHECKING:
    from diffhci.io.star import Star
    from diffhci.speckles.method import AbstractMethod

type MethodLike = str | AbstractMethod[Any]
"""A method's name, or an object with its options."""

_REPEATED = {"action": "append"}
_fringes = functools.partial(option, group="for interferometry")
_limits = functools.partial(option, group="false alarms and limits")


class _Magnitude(argparse.Action):
    """An argparse action that gathers each ``--mag BAND MAG`` into one mapping."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        band, magnitude = values
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | {band: number_or_path(magnitude)})


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobKeywords:
    """The options that every command has."""

    out: PathLike | None = option(FOLDER, "The folder in which to save the result.")
    overwrite: bool = option(FLAG, "Replace a result that is there.", default=False)
    seed: int = option(COUNT, "The seed of every random choice.", default=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StarKeywords:
    """The options that give the star's spectrum, from which the fit of its colour starts."""

    star: "Star | None" = option(None, "What is known of the star. The options for its figures override its own.")
    teff_k: float | None = option(NUMBER, "The star's temperature, from which the fit of its colour starts.")
    spectrum: Any = option(FILE, "The star's spectrum as a table, in place of the one that ``teff_k`` gives.")


@dataclasses.dataclass(frozen=True)
class CalibrateKeywords(JobKeywords, FileKeywords, StarKeywords):
    """The arguments of ``calibrate``."""

    reference: Any = required(
        {"nargs": "+", "metavar": "REFERENCE"}, "FITS files of stars with no planets.", python="Or :class:`Frames`."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class PreparationKeywords:
    """The options that describe and prepare a sequence with a measured PSF."""

    template: Any = sequence_option(
        NUMBERS_OR_FILE | _REPEATED, "The planet's relative flux in each channel, or a file. It is flat by default."
    )
    transmission: Any = sequence_option(FILE, "A table of ``sep_mas`` and the mask's transmission there.")
    inner_mas: float | None = sequence_option(
        NUMBER, "The least separation to search. By default it is just outside any occulting spot."
    )
    saturation: float | None = sequence_option(
        NUMBER, "The value at which the frames' pixels saturate. By default it is their highest, if several share that."
    )
    fixed_psf: bool = sequence_option(
        FLAG, "Keep the PSF's shape, even if the bright sources show another.", default=False
    )
    centre: bool = sequence_option(FLAG, "Follow the star from frame to frame, by its halo.", default=False)
    spots_mas: float | None = sequence_option(
        NUMBER, "Find the star in each frame, by four satellite spots this far out."
    )
    star_error_mas: float | None = sequence_option(
        NUMBER, "The error of the star's stated position, which is then kept. By default the frames test that position."
    )
    scale_error: float | None = sequence_option(NUMBER, "The error of the pixel scale, as a fraction.")
    anamorphism: Sequence[float] | None = sequence_option(PAIR, "The stretches of x and y that make the pixels square.")
    north_deg: Any = sequence_option(
        NUMBER | {"nargs": "+", "metavar": ("X", "ERR")}, "An angle to add to every frame's; or that and its error."
    )
    reject_sigma: float | None = sequence_option(
        NUMBER, "Leave out frames this many sigmas less like the median than most."
    )
    bin_frames: int | None = sequence_option(COUNT, "Average up to this many neighbouring frames.")
    high_pass_mas: float | None = sequence_option(
        NUMBER, "Subtract from the frames their blur by a Gaussian of this FWHM."
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodKeywords(
    ArchiveKeywords,
    TrainingKeywords,
    AnnulusKeywords,
    RecipeKeywords,
    RankKeywords[int | Sequence[int]],
    CalibrationKeywords,
):
    """The methods, and the options that set the field of the same name in each method that has it."""

    method: MethodLike | Sequence[MethodLike] | None = option(
        NAME | _REPEATED,
        "``flip`` (the default for JWST with a reference), ``flip-paper`` or ``residual``; for sequences, ``klip``, "
        "``fmmf``, ``median``, ``loci``, ``andromeda``, ``nmf``, ``trap``, ``4s``, ``paco`` or ``paco-full``; or the "
        "learned ``sodinn``, ``deep-paco``, ``model-and-co`` or ``cnn``, which train for some minutes. To try several, "
        "give more than one of it, of ``rank`` or of ``template``.",
        python="A method may also be an object with its own options, such as ``KLIP(rank=5)``.",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReduceKeywords(JobKeywords, PreparationKeywords, StarKeywords, ReadKeywords, MethodKeywords):
    """The arguments of ``reduce``."""

    star_flux: float | None = option(NUMBER, "The star's flux, in the unit of the planet's. It gives contrasts.")
    mags: Mapping[str, float] | None = option(
        {"flag": "--mag", "nargs": 2, "action": _Magnitude, "metavar": ("BAND", "MAG")},
        "The star's magnitude in a band. With ``teff_k`` and an instrument model, it gives contrasts.",
        python="It is a mapping from bands to magnitudes.",
    )
    fwhm_mas: float | None = header_option(NUMBER, "Where there is no PSF, the width of a Gaussian with a peak of one.")
    observables: str | Sequence[str] | None = _fringes(
        NAME | {"nargs": "+"}, "``v2``, ``closure``, or by default both."
    )
    diameter_mas: float | None = _fringes(NUMBER, "The star's diameter, as a uniform disc. By default it is fitted.")
    aperture: Any = _fringes(
        FILE,
        "A mask or a pupil, as TOML. The frames are then reduced through their closure or kernel phases, which "
        "``reference`` calibrates.",
        python="Or a :class:`HoleMask` or a :class:`KernelPupil`.",
    )
    nulls: int | None = _limits(
        COUNT,
        "The most maps with no planet to make, which test the noise's tails and help to set them. The default is 20 "
        "for a sequence with field rotation, and otherwise none. A learned method calibrates its score on 200.",
    )
    completeness: float = _limits(
        CHANCE,
        "The chance that a planet at the saved limit is found.",
        default=0.5,
        python="See :meth:`Reduction.limits`.",
    )
    false_alarm_prob: float | None = _limits(
        CHANCE, "The chance of a false alarm in the whole field, at the limits' threshold. By default that is 5 sigma."
    )
    injections: int | None = _limits(
        COUNT, "How many planets to inject, to measure the limits on. The default is 120 with ``false_alarm_prob``."
    )
