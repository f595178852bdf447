"""The table of methods. Each entry turns the inputs of ``reduce`` into what detection needs."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np

from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.detection.method import Method
from diffhci.detection.spikes import find_spikes
from diffhci.flip import paper
from diffhci.flip.recipe import PAPER_RECIPE, Recipe
from diffhci.io.folder import PathLike
from diffhci.pipeline.result import Record
from diffhci.scene.nominal import optics_for
from diffhci.scene.psf_model import OPD_UNIT_M, PSFModel, render
from diffhci.speckles.klip import AngularKlip, ReferenceKlip, aligned_library
from diffhci.speckles.none import AlreadySubtracted

_POOR_FIT = 0.25
_STAR_MISPLACED_PX = 0.25


@dataclasses.dataclass(frozen=True)
class MethodInputs:
    science: Frames
    reference: Frames | None
    fwhm_mas: float
    calibration: PSFModel | None
    rank: int | None
    recipe: PathLike | None
    record: Record


def _flip_paper(inputs: MethodInputs) -> tuple[Method, Frames]:
    science, record, calibration = inputs.science, inputs.record, inputs.calibration
    recipe = Recipe.load(Path(inputs.recipe or PAPER_RECIPE))
    optics = optics_for(science)
    if calibration is None:
        if inputs.reference is None:
            raise InputError("flip-paper calibrates on a reference star. Give --reference.")
        chosen = paper.closest_reference(science, inputs.reference)
        frame = inputs.reference[chosen]
        calibration = paper.calibrate(frame, recipe)
        misfit = np.abs(frame.data - render(calibration))[frame.good].sum() / np.abs(frame.data).sum()
        record.diagnostics |= {"reference_frame_used": chosen, "reference_misfit": float(misfit)}
        if not misfit < _POOR_FIT:
            record.warn(f"The model misses {misfit:.0%} of the reference's light. Is that star very faint, or double?")
    elif (
        calibration.pixel_response.shape != science.shape
        or not np.array_equal(calibration.optics.wavelengths_m, optics.wavelengths_m)
        or calibration.optics.mask != optics.mask
    ):
        raise InputError("The calibration was made for another mask, filter or frame size than the science frames'.")
    method = paper.PaperFlip(science, calibration, recipe)
    changes = {"before": calibration.opd_before, "after": calibration.opd_after}
    lit = {"before": optics.pupil > 0, "after": optics.lyot_stop > 0}
    record.diagnostics["opd_change_rms_nm"] = {
        plane: 1e9 * OPD_UNIT_M * np.std(np.asarray(opd)[lit[plane]]) for plane, opd in changes.items()
    }
    record.diagnostics["fitted_star_offset_px"] = method.star_offsets_px
    if np.abs(method.star_offsets_px).max() > _STAR_MISPLACED_PX:
        x, y = method.star_offsets_px[np.abs(method.star_offsets_px).max(axis=1).argmax()]
        record.warn(
            f"The star fits ({x:+.2f}, {y:+.2f}) pixels from its stated place, from which positions are measured."
        )
    return method, science


def _klip(inputs: MethodInputs) -> tuple[Method, Frames]:
    if inputs.reference is None:
        # A cosmic ray would take a mode for itself, and so hide from the check on the residuals.
        change = inputs.science.data - np.median(inputs.science.data, axis=0)
        science = inputs.science.masked(find_spikes(inputs.science, change, inputs.fwhm_mas))
        return AngularKlip(science, inputs.fwhm_mas, inputs.rank), science
    science, library = aligned_library(inputs.science, inputs.reference)
    return ReferenceKlip(science, library, inputs.fwhm_mas, inputs.rank), science


def _residual(inputs: MethodInputs) -> tuple[Method, Frames]:
    if len(inputs.science) > 1 or inputs.reference is not None:
        raise InputError(
            f"The residual method takes one finished image and no reference, but got {len(inputs.science)} frames"
            f"{' and a reference' if inputs.reference is not None else ''}."
        )
    return AlreadySubtracted(), inputs.science


@dataclasses.dataclass(frozen=True)
class MethodEntry:
    """``build`` also returns the science frames, less any pixels that the method cannot use."""

    build: Callable[[MethodInputs], tuple[Method, Frames]]
    options: tuple[str, ...] = ()


METHODS = {
    "flip-paper": MethodEntry(_flip_paper, ("calibration", "recipe")),
    "klip": MethodEntry(_klip, ("rank",)),
    "residual": MethodEntry(_residual),
}


def default_method(science: Frames, *, has_reference: bool) -> str:
    return "flip-paper" if science.instrument and has_reference else "klip"
