"""Marginalise FLIP's wavefront, in one Gaussian model of every science and reference frame.

    frame = optical model + static image + modes @ amounts + noise

The static image is free in each pixel, and the amounts have Gaussian priors. Both are integrated out
together with the planet, so nothing is fitted to the science frames and then stopped early.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.detection.field import Field
from diffhci.detection.marginalised import Marginalised
from diffhci.detection.sources import KnownSources, without_sources
from diffhci.flip.calibration import CalibratedModel
from diffhci.flip.companions import CompanionModel, disturbing, in_references, in_science, is_among, without_companions
from diffhci.flip.joint import JointFit
from diffhci.flip.stack import ResidualStack
from diffhci.optics.response import AbstractResponse
from diffhci.scene.psf_model import POINTING_UNIT_MAS, PSFModel
from diffhci.scene.template_errors import POINTING_ERROR_MAS

MAX_SCIENCE_FRAMES = 8  # the factorisation's cost grows with the cube of the number of frames
_REFIT_SHARE = 0.05  # of the starlight: sources with more than this disturb the fit of the star
_SEARCHES = 3  # for the references' companions: each finds those that brighter ones hid, and costs a fit


class MarginalSubtraction:
    """This prepares the references for the science frames. Calling it fits the noise model, given the known sources.

    ``recalibrate`` fits the model to other reference frames: those that are left when the poor ones have been set
    aside, or the same ones without their companions.

    Attributes:
        field: The science frames, less their spikes.
        kept: The indices of the references that are used.
        joint: The last call's fit.
        star_only: The science frames less that call's sources.
        companions: The sources that it found in the references.
        star_only_reference: The references less the bright ones among those, if there are any.
    """

    joint: JointFit

    def __init__(
        self,
        science: Frames,
        calibration: CalibratedModel,
        response: AbstractResponse,
        spectrum: Any,
        recalibrate: Callable[[Frames], PSFModel],
    ) -> None:
        if len(science) > MAX_SCIENCE_FRAMES:
            raise InputError(
                f"flip takes up to {MAX_SCIENCE_FRAMES} rolls or pointings of the target, but there are "
                f"{len(science)}. Reduce them in parts, or use --method flip-paper or klip."
            )
        self.calibration, self._recalibrate, self._star = calibration, recalibrate, (response.fwhm_mas, spectrum)
        self.stack = ResidualStack.of(science, calibration, *self._star)
        self.kept = self.stack.used
        if (reference := calibration.reference) is not None and len(self.kept) < len(reference):
            self.calibration = CalibratedModel(recalibrate(reference[self.kept]), reference[self.kept])
            self.stack = ResidualStack.of(science, self.calibration, *self._star)
            self.kept = self.kept[self.stack.used]
        self.field = Field(science.masked(~self.stack.frames.good[: len(science)]), response, high_pass=False)
        self.star_only = self.field.frames
        self.star_only_reference: Frames | None = None
        self.companions: list[CompanionModel] = []
        self._calibrated_without: list[CompanionModel] = []

    def __call__(self, known: KnownSources) -> Marginalised:
        field, sources, previous, self.companions = (
            self.field.less_image(known.extended),
            known.rows,
            self.star_only.data,
            [],
        )
        data = without_sources(field, sources)
        self.star_only = field.frames.replace(data=field.frames.good * data)
        if np.abs(self.star_only.data - previous).mean(axis=0).sum() > _REFIT_SHARE * self.stack.light.sum():
            self._restack()
        planets = in_science(field, self.stack, sources)
        self.joint = JointFit.of(self.stack, data, field.fwhm_px, planets)
        for _ in range(_SEARCHES):
            found = in_references(field, self.stack, self.joint.noise, self.joint.residuals, self.companions)
            if not found:
                break
            self.companions += found
            self._calibrate_without(disturbing(self.companions, self.stack))
            self.joint = JointFit.of(self.stack, data, field.fwhm_px, planets + self.companions)
        self.field.pointing_mas = field.pointing_mas = _pointing_mas(self.stack, self.calibration)
        return Marginalised.of(field, self.joint.noise_for_sources(), self.joint.expected(), known)

    def _calibrate_without(self, companions: list[CompanionModel]) -> None:
        """Calibrate again without these companions, which as speckles would wrongly answer to drift and pointing."""
        reference, field = self.calibration.reference, self.field
        if reference is None or not companions:
            return
        self.star_only_reference = star_only = without_companions(reference, companions, field, self.stack)
        if not all(is_among(c.offset_px, self._calibrated_without, field) for c in companions):
            self.calibration = CalibratedModel(self._recalibrate(star_only), reference)
            self._calibrated_without = companions
        self._restack()

    def _restack(self) -> None:
        self.stack = ResidualStack.of(
            self.star_only, self.calibration, *self._star, self.stack.members, self.star_only_reference
        )


def _pointing_mas(stack: ResidualStack, calibration: CalibratedModel) -> float:
    """Return the error of taking the star to be on the mask's centre, per axis.

    A fit trades the pointing against aberrations, so only the differences between stars show a poor acquisition.
    """
    apart = np.asarray(stack.model.pointing) - np.mean(np.reshape(calibration.model.pointing, (-1, 2)), axis=0)
    return max(POINTING_ERROR_MAS, POINTING_UNIT_MAS * float(np.sqrt(np.mean(apart**2) / 2)))
