"""Offer both forms of FLIP as methods of ``reduce``, and check how well they fit."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np

from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.flip import paper
from diffhci.flip.calibration import CalibratedModel, calibrate_model, fit_stars, misfits
from diffhci.flip.drift import Drift
from diffhci.flip.marginal import MarginalSubtraction
from diffhci.flip.pointings import by_pointing
from diffhci.flip.recipe import PAPER_RECIPE, Recipe
from diffhci.optics.coronagraph import Coronagraph
from diffhci.scene.nominal import optics_for
from diffhci.scene.psf_model import OPD_UNIT_M, PARAMETERS, PSFModel
from diffhci.speckles.keywords import CalibrationKeywords, RecipeKeywords
from diffhci.speckles.method import AbstractMethod, FrameInputs, Prepared, Recorder, frame_subtraction

# These decide only whether the user is warned.
_POOR_FIT = 0.25
_STAR_MISPLACED_PX = 0.25
_PATTERN_CHANGED = 0.02


@dataclasses.dataclass(frozen=True, kw_only=True)
class FLIP(CalibrationKeywords, AbstractMethod[FrameInputs]):
    """Model the starlight through the optics, and marginalise the wavefront's drift (``flip``).

    The optical model is calibrated on reference stars. All by which a science frame can differ from them is then one
    Gaussian nuisance, so there is no stopping step and no throughput to measure. It needs an instrument model, and
    takes up to eight rolls or pointings.

    Attributes:
        calibration: The result of :func:`calibrate`, its folder, or a fitted :class:`PSFModel`. By default the model is
            calibrated on ``reference``. References given with a calibration take the place of its own.

    Examples:
        >>> result = dh.reduce(science, method=dh.FLIP(calibration=calibration))
    """

    def prepare(self, inputs: FrameInputs, record: Recorder, /) -> Prepared:
        """Calibrate the optics if need be, and set aside the references that would spoil the match."""
        calibration, reference = _checked_calibration(self, inputs), inputs.reference
        calibrate: Callable[[Frames], PSFModel] = calibrate_model
        if reference is None:
            calibration = _without_science(calibration, inputs.science, record)
        else:
            if calibration is not None:  # the instrument is then the user's, and only the stars are fitted
                calibrate = functools.partial(fit_stars, calibration.model)
            calibration = CalibratedModel(calibrate(reference), reference)
        assert calibration is not None
        spectrum = inputs.star_spectrum(calibration.model.optics.wavelengths_m)
        method = MarginalSubtraction(by_pointing(inputs.science), calibration, inputs.response, spectrum, calibrate)
        if calibration.reference is not None:
            aside = np.delete(np.arange(len(calibration.reference)), method.kept).tolist()
            record.diagnostics["references_set_aside"] = aside
            if aside:
                record.warn(
                    f"Reference frames {aside} (from 0) were set aside: they match the science frames far worse than "
                    "the others. They may show a disc or a companion, or date from another state of the instrument."
                )
        return Prepared(method.field, method, lambda _: _report(method, record))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PaperFLIP(RecipeKeywords, CalibrationKeywords, AbstractMethod[FrameInputs]):
    """Fit the optics to a reference star, then to each science frame, and stop early (``flip-paper``).

    This is FLIP as published. Injected planets choose the stopping step. It is shallower than :class:`FLIP`, and can
    leave a speckle that passes for a planet.

    Attributes:
        calibration: The result of :func:`calibrate`, its folder, or a fitted :class:`PSFModel`, in place of the first
            stage. By default the model is fitted to the reference frame that is most like the science frames.
        recipe: A TOML file with the schedule of the fit. The default is ``models/recipes/flip-paper.toml``.

    Examples:
        >>> result = dh.reduce(science, method=dh.PaperFLIP(calibration=calibration))
    """

    name = "flip-paper"

    def prepare(self, inputs: FrameInputs, record: Recorder, /) -> Prepared:
        """Calibrate the optics if need be, and fit the star in each science frame."""
        science, reference, recipe = inputs.science, inputs.reference, Recipe.load(Path(self.recipe or PAPER_RECIPE))
        calibration = _without_science(_checked_calibration(self, inputs), science, record)
        if calibration is None:
            assert reference is not None
            record.diagnostics["reference_frame_used"] = chosen = paper.closest_reference(science, reference)
            calibration = CalibratedModel(paper.calibrate(reference[chosen], recipe), reference[chosen])
        check_calibration(calibration, record)
        method = paper.EarlyStoppedSubtraction(science, calibration.model, recipe)
        _check_star(method.star_offsets_px, record)
        return frame_subtraction(method, science, inputs.response, record)


def _report(method: MarginalSubtraction, record: Recorder) -> Drift:
    """Record what the last fit found, and warn of what it could not explain."""
    joint, stack, drift = method.joint, method.stack, method.joint.drift()
    missed, change = misfits(stack.model, method.star_only), joint.pixel_noise.pattern_change
    positions_px = np.array([companion.offset_px for companion in method.companions])
    reference = method.star_only_reference or method.calibration.reference
    check_calibration(CalibratedModel(method.calibration.model, reference), record)
    _check_star(np.asarray(stack.model.position), record)
    record.diagnostics |= {
        "reference_shifts_px": stack.shifts_px,
        "science_misfit": missed,
        "pointing_error_mas": method.field.pointing_mas,
        "drift_rms_nm": drift.rms_nm,
        "pixel_pattern_change": change,
        "linearisations": joint.linearisations,
        "reference_sources_px": positions_px,
        "nuisance_scales": {name: scales.round(2) for name, scales in joint.scales.items()},
    }
    if not missed.max() < _POOR_FIT:
        record.warn(
            f"The calibrated optics miss {missed.max():.0%} of the light in science frame {missed.argmax()} (from 0). "
            "Is that star faint, saturated, double or far off the mask, or is there a bright disc or background?"
        )
    if not joint.settled:
        record.warn(
            "The fit of the drift did not settle: the wavefront or the pointing is far from the references'. The "
            "errors allow for that, but a reference closer in time would go deeper."
        )
    if change > _PATTERN_CHANGED:
        record.warn(
            f"Single pixels differ by {change:.0%} of the starlight between science and reference frames, "
            "which limits the depth. The stars may lie on other pixels, or have been resampled differently."
        )
    if len(positions_px):
        record.warn(
            f"The references have light of their own at {len(positions_px)} place{'s' * (len(positions_px) > 1)}, the "
            f"brightest {positions_px[0].round(1).tolist()} pixels from the star. It was fitted, but can hide a planet "
            "on the same pixels."
        )
    return drift


def check_calibration(calibration: CalibratedModel, record: Recorder) -> None:
    """Record how far the wavefronts moved and how well the references are matched."""
    model = calibration.model.shared("opd_before", "opd_after")
    planes = {"before": (model.opd_before, model.optics.pupil), "after": (model.opd_after, model.optics.lyot_stop)}
    record.diagnostics["opd_change_rms_nm"] = {
        plane: 1e9 * OPD_UNIT_M * np.std(np.asarray(opd)[np.asarray(stop) > 0]) for plane, (opd, stop) in planes.items()
    }
    if calibration.reference is not None:
        missed = misfits(calibration.model, calibration.reference)
        record.diagnostics["reference_misfit"] = missed.max()
        if not missed.max() < _POOR_FIT:
            record.warn(
                f"The model misses {missed.max():.0%} of the light in reference frame {missed.argmax()} (from 0). "
                "Is that star very faint, or double? Are the mask and the filter right?"
            )


def _checked_calibration(method: FLIP | PaperFLIP, inputs: FrameInputs) -> CalibratedModel | None:
    """Return the method's calibration in single precision, if it has one, and refuse one that cannot serve."""
    calibration, optics = method.calibration, optics_for(inputs.science)
    if calibration is None:
        if inputs.reference is None:
            raise InputError(f"{method.name} calibrates on a reference star. Give --reference or --calibration.")
        return None
    calibration = dataclasses.replace(calibration, model=jax.tree.map(_single_precision, calibration.model))
    if not _same_optics(calibration.model.optics, optics):
        raise InputError("The calibration was made for another mask, filter or frame size than the science frames'.")
    if not all(np.isfinite(getattr(calibration.model, name)).all() for name in PARAMETERS):
        raise InputError("The calibration holds NaNs or infinities: its fit diverged. Lower its learning rate.")
    return calibration


def _without_science(calibration: CalibratedModel | None, science: Frames, record: Recorder) -> CalibratedModel | None:
    """Redo a calibration without any science frames that are among its own, since it would subtract their planets."""
    if calibration is None or calibration.reference is None:
        return calibration
    copies = list(science.copies_in(calibration.reference))
    if not copies:
        return calibration
    if len(copies) == len(calibration.reference):
        raise InputError("The calibration was made from the science frames themselves. Calibrate on other stars.")
    record.warn(f"The calibration's frames {copies} (from 0) are science frames. It was redone without them.")
    others = calibration.reference[np.delete(np.arange(len(calibration.reference)), copies)]
    return CalibratedModel(calibrate_model(others), others)


def _single_precision(leaf: Any) -> Any:
    return jax.device_put(np.asarray(leaf)) if eqx.is_array(leaf) else leaf


def _same_optics(theirs: Coronagraph, ours: Coronagraph) -> bool:
    return (
        (theirs.detector.shape, theirs.pupil.shape, theirs.lyot_box)
        == (ours.detector.shape, ours.pupil.shape, ours.lyot_box)
        and theirs.wavelengths_m.shape == ours.wavelengths_m.shape
        and np.allclose(theirs.wavelengths_m, ours.wavelengths_m, atol=0)
        and theirs.mask == ours.mask
    )


def _check_star(offsets_px: np.ndarray, record: Recorder) -> None:
    """Record how far the fitted star is from its stated place, and warn if that is over a quarter of a pixel."""
    record.diagnostics["fitted_star_offset_px"] = offsets_px
    if np.abs(offsets_px).max() > _STAR_MISPLACED_PX:
        x, y = offsets_px[np.abs(offsets_px).max(axis=1).argmax()]
        record.warn(
            f"The star fits ({x:+.2f}, {y:+.2f}) pixels from its stated place, from which positions are measured."
        )
