"""The table of methods. Each entry turns the inputs of ``reduce`` into what detection needs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.detection.spikes import find_spikes
from diffhci.flip.marginal import MAX_SCIENCE_FRAMES
from diffhci.flip.pointings import pointings
from diffhci.pipeline.flip_methods import flip, flip_paper
from diffhci.pipeline.prepared import MethodInputs, Prepared, subtraction
from diffhci.pipeline.result import Record
from diffhci.speckles.klip import AngularKlip, ReferenceKlip, aligned_library
from diffhci.speckles.none import AlreadySubtracted


def _klip(inputs: MethodInputs) -> Prepared:
    fwhm_mas = inputs.response.fwhm_mas
    if inputs.reference is None:
        # A cosmic ray would take a mode for itself, and so hide from the check on the residuals.
        change = inputs.science.data - np.median(inputs.science.data, axis=0)
        science = inputs.science.masked(find_spikes(inputs.science, change, fwhm_mas))
        return subtraction(AngularKlip(science, fwhm_mas, inputs.rank), science, inputs)
    science, library = aligned_library(inputs.science, inputs.reference)
    return subtraction(ReferenceKlip(science, library, fwhm_mas, inputs.rank), science, inputs)


def _residual(inputs: MethodInputs) -> Prepared:
    if len(inputs.science) > 1 or inputs.reference is not None:
        raise InputError(
            f"The residual method takes one finished image and no reference, but got {len(inputs.science)} frames"
            f"{' and a reference' if inputs.reference is not None else ''}."
        )
    return subtraction(AlreadySubtracted(), inputs.science, inputs)


class MethodEntry(NamedTuple):
    prepare: Callable[[MethodInputs], Prepared]
    options: tuple[str, ...] = ()


METHODS = {
    "flip": MethodEntry(flip, ("calibration",)),
    "flip-paper": MethodEntry(flip_paper, ("calibration", "recipe")),
    "klip": MethodEntry(_klip, ("rank",)),
    "residual": MethodEntry(_residual),
}


def default_method(science: Frames, record: Record, *, has_reference: bool, has_recipe: bool) -> str:
    if not (science.instrument and has_reference):
        return "klip"
    if not has_recipe and len(pointings(science)) > MAX_SCIENCE_FRAMES:
        record.warn(f"flip takes up to {MAX_SCIENCE_FRAMES} rolls or pointings, so the shallower flip-paper is used.")
        return "flip-paper"
    return "flip-paper" if has_recipe else "flip"
