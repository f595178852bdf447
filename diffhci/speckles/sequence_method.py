"""The base classes of the methods for sequences with a measured PSF, and the checks that they share."""

import abc
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np

from diffhci.core.checks import check_positive
from diffhci.core.errors import InputError, check_known
from diffhci.core.frames import Frames
from diffhci.detection.choice import Choose, Subtractions
from diffhci.detection.fitted_sequence import FittedSequence
from diffhci.detection.sequence import AdiSequence
from diffhci.detection.sources import KnownSources
from diffhci.detection.statistic import AbstractSubtraction
from diffhci.speckles.keywords import AnnulusKeywords
from diffhci.speckles.method import AbstractMethod, Prepared, Recorder
from diffhci.speckles.references import DIVERSITIES, Protection

FEWEST_FRAMES = 5  # with fewer, too few references are left once a planet is protected
_MOST_WHOLE_VALUES = 2**27  # half a gigabyte for each copy of the cube, in single precision

type Variant = Callable[[AdiSequence], AbstractSubtraction]
"""A function that builds one variant of a PSF subtraction, for a sequence or for its inner part."""


class AbstractSequenceMethod(AbstractMethod[AdiSequence]):
    """A method for a prepared sequence with a measured PSF.

    Attributes:
        binned: Whether a long sequence is binned, so that the frames which may be references hold all the light.
    """

    takes_sequence = True
    binned: ClassVar[bool] = True

    def for_frames(self, frames: Frames) -> AbstractMethod[Any]:
        """Return this method, unless the frames have an instrument model."""
        if frames.instrument:
            raise InputError(
                f"{self.name} is for a sequence with a measured PSF. With an instrument model, use flip or klip."
            )
        return self

    def bright_sources(self, sequence: AdiSequence, rng: np.random.Generator) -> KnownSources:
        """Find by other means the sources that this method would take for noise. Most methods have none."""
        return KnownSources()

    def need_turning(self, sequence: AdiSequence, fewest: int = FEWEST_FRAMES) -> None:
        """Refuse reference stars, and a sequence with too few frames or no field rotation to learn from."""
        if sequence.references is not None:
            raise InputError(
                f"{self.name} learns from the sequence itself, and takes no --reference. Use klip or loci."
            )
        if sequence.times < fewest or not sequence.turn_deg:
            raise InputError(
                f"{self.name} learns from how pixels change as the sky turns, and needs {fewest} frames or "
                f"more at several angles. After any binning there are {sequence.times}, "
                f"over {sequence.turn_deg:.2g} degrees. Use klip."
            )

    def need_small(self, sequence: AdiSequence) -> None:
        """Refuse a cube that is too large to hold in memory several times."""
        if sequence.frames.data.size > _MOST_WHOLE_VALUES:
            raise InputError(
                f"{self.name} holds several copies of the cube, and takes up to {_MOST_WHOLE_VALUES:,} values. "
                "Use --bin-frames or --radius-mas, or the method klip or paco."
            )

    def _prepared(
        self, choose: Choose, sequence: AdiSequence, record: Recorder, diagnostics: Callable[[], dict[str, Any]] = dict
    ) -> Prepared:
        """Set up the statistic that ``choose`` gives. ``diagnostics`` is called once the last choice is made."""
        rng = np.random.default_rng(record.seed)
        bright = self.bright_sources(sequence, rng)

        def finish(model: FittedSequence) -> None:
            record.settings |= model.statistic.settings
            record.diagnostics |= diagnostics()

        return Prepared(sequence, functools.partial(FittedSequence.of, choose, sequence, rng), finish, bright)


class AbstractSubtractionMethod(AbstractSequenceMethod):
    """A method that turns a sequence into residual frames. Injected planets choose its variant and its strength."""

    @abc.abstractmethod
    def variants(self, sequence: AdiSequence) -> Iterable[Variant]:
        """Check that the sequence suits the method, and return the variants that its options leave open."""

    def prepare(self, sequence: AdiSequence, record: Recorder, /) -> Prepared:
        """Set up the choice among the variants, and record the S/N that each gives injected planets."""
        choose = Subtractions(sequence, self.variants(sequence))
        return self._prepared(choose, sequence, record, lambda: {"injected_snr_by_setting": choose.probe_snr})


@dataclasses.dataclass(frozen=True, kw_only=True)
class AbstractAnnularMethod(AnnulusKeywords, AbstractSubtractionMethod):
    """A subtraction in annuli, from those reference frames in which a planet has moved far enough."""

    def __post_init__(self) -> None:
        check_positive(annulus_fwhm=self.annulus_fwhm, protection_fwhm=self.protection_fwhm or None)
        check_known("diversity", self._named_kinds(), DIVERSITIES)

    def _named_kinds(self) -> list[str]:
        words = str(self.diversity).lower().replace("asdi", "adi+sdi")
        return [] if self.diversity is None else re.split(r"\W+", words)

    def _kinds(self, sequence: AdiSequence) -> frozenset[str]:
        """Return which of ADI, SDI and RDI give references: those that were named, or all that the data allow."""
        lacking = {
            "adi": sequence.turn_deg < 1e-6 and "frames at several angles",
            "sdi": len(sequence.channels) == 1 and "--wavelengths",
            "rdi": sequence.references is None and "--reference",
        }
        for kind in filter(lacking.get, self._named_kinds()):
            raise InputError(f"The diversity {kind} needs {lacking[kind]}.")
        if all(lacking.values()):
            raise InputError(
                "One frame cannot be its own reference. Give --reference, or frames at more angles."
                if sequence.times == 1
                else sequence.too_still()
            )
        return frozenset(self._named_kinds() or (kind for kind in DIVERSITIES if not lacking[kind]))

    def _protections(self, sequence: AdiSequence, *defaults_fwhm: float) -> list[Protection]:
        """Return the protection that was fixed, or those to try. With other stars alone, one serves for all."""
        kinds = self._kinds(sequence)
        tried = defaults_fwhm[:1] if kinds == {"rdi"} else defaults_fwhm
        return [Protection(fwhm, kinds) for fwhm in (tried if self.protection_fwhm is None else [self.protection_fwhm])]

    def _in_annuli(self, kind: Callable[..., Any], sequence: AdiSequence, *defaults_fwhm: float) -> list[Variant]:
        """Return a variant of this kind of subtraction for each protection, by default in annuli one FWHM wide."""
        make = functools.partial(kind, width_fwhm=self.annulus_fwhm or 1.0)
        return [functools.partial(make, protection=own) for own in self._protections(sequence, *defaults_fwhm)]
