"""What a reduction records of its frames and its noise, and what it warns of."""

import collections
from typing import Any

import numpy as np

from diffhci.core.frames import Frames
from diffhci.core.sky import polar_from_offset
from diffhci.detection.candidates import with_kinds
from diffhci.detection.detect import Detection
from diffhci.detection.fitted_model import MAX_BRIGHT
from diffhci.io.frames.visit import LEFT_OUT, Visit
from diffhci.pipeline.result import Record

_CLOSE_CHI2 = 16.0  # it decides only whether the user is told that two models fit alike


def warn_of_odd_frames(frames: Frames, record: Record) -> None:
    if len(frames) > 2 and np.ptp(frames.angle_deg) > 0 and np.abs(frames.angle_deg).max() <= 2 * np.pi:
        record.warn("Every angle is within 6.3 of zero. They are read as degrees: convert them if they are radians.")
    if np.ptp(frames.epoch_mjd) > 30:
        record.warn(
            f"The frames span {np.ptp(frames.epoch_mjd):.0f} days, in which a planet may move. Reduce epochs apart."
        )


def warn_of_moved_star(shifts_px: Any, record: Record) -> None:
    """Warn of the largest of any corrections, along x and y, that were made to the star's stated position."""
    if np.any(shifts_px):
        each_px = np.reshape(shifts_px, (-1, 2))
        x, y = each_px[np.linalg.norm(each_px, axis=1).argmax()]
        record.warn(
            f"The star lies ({x:+.2f}, {y:+.2f}) pixels from its stated position, so positions are measured from where "
            "it was found. To keep the stated one, give its error as --star-error-mas."
        )


def reading_notes(visit: Visit) -> list[str]:
    """Return notes on what the reader assumed, which the user did not say and might not expect."""
    roles = collections.Counter(visit.files.values())
    notes = [f"{count} file{'s' * (count > 1)} {role}." for role, count in roles.items() if role.startswith(LEFT_OUT)]
    for name, fact in visit.facts.items():
        if fact.status == "assumed" and name not in ("mjd", "alignment"):
            notes.append(f"Taken for {name}: {fact.source}.")
    return notes


def geometry(frames: Frames, library: Frames | None) -> dict[str, Any]:
    return {
        "instrument": frames.instrument or None,
        "band": frames.band,
        "science_frames": len(frames),
        "reference_frames": 0 if library is None else len(library),
        "frame_shape": frames.shape,
        "star_xy": frames.star_xy.mean(axis=0),
        "pixel_scale_mas": frames.pixel_scale_mas,
        "first_and_last_angle_deg": frames.angle_deg[[0, -1]],
    }


def diagnose(detection: Detection, record: Record) -> None:
    noise, field = detection.rescaling, detection.model.field
    record.diagnostics |= {
        "bad_pixels": sum(int(np.sum(sigma == np.inf)) for sigma in field.frames.sigma),
        "snr_scatter_before_rescaling": noise.scatter_before,
        "snr_scatter_held_out": noise.scatter_held_out,
        "independent_samples": round(noise.samples),
        "tail_degrees_of_freedom": noise.tail_dof,
        "sources_fitted": len(detection.sources),
    }
    if not 0.85 <= noise.scatter_held_out <= 1.15:
        record.warn(f"S/N scatters by {noise.scatter_held_out:.2f}, not 1, in held-out sectors: the noise is lopsided.")
    lost = field.seen & ~detection.map.seen
    if lost.sum() > 2 * (field.response.fwhm_mas / field.grid.pixel_scale_mas) ** 2 and not field.frames.instrument:
        low, high = np.quantile(field.grid.separations_mas()[lost], [0, 1])
        record.warn(
            f"From {low:.0f} to {high:.0f} mas, positions are marked unseen: under 2% of a planet survives there. "
            f"The frames turn by {field.turn_deg:.2g} degrees, and nothing moves it far enough from its speckles."
        )
    if (extended := detection.extended) is not None:
        clearest = with_kinds([], detection.empty, extended, detection.confused)[0]
        record.diagnostics |= {"extended_shapes": len(extended.shapes), "extended_gain_over_points": extended.margin}
        record.warn(
            f"There is extended light, such as a disc or a galaxy, clearest near {clearest.sep_mas:.0f} mas, PA "
            f"{clearest.pa_deg:.0f}. It was fitted, and extended.fits shows it. A planet on it must stand out from any "
            "clumps that it has." + " Point sources alone fit nearly as well." * bool(extended.margin < _CLOSE_CHI2)
        )
    for flux, *offset_mas in detection.unseen_sources:
        sep_mas, pa_deg = polar_from_offset(np.array(offset_mas))
        record.warn(
            f"A source of about {flux:.2g} {detection.map.unit} lies near {sep_mas:.0f} mas, PA {pa_deg:.0f}, on bad "
            "or saturated pixels or outside the searched field. It was subtracted, but is not among the candidates."
        )
    if (detection.map.star_flux or np.inf) < 5 * np.nanmin(detection.map.sigma):
        record.warn(
            f"Every limit is brighter than the star. Is the star's flux in the map's unit, {detection.map.unit}?"
        )
    detection.model.report(record.diagnostics, record.warn)
    if not detection.converged:
        record.warn("The fit of the bright sources did not settle, so their fluxes and positions may be biased.")
    if len(detection.sources) == MAX_BRIGHT:
        record.warn(
            f"{MAX_BRIGHT} bright sources were fitted, which is the limit. Is there a disc, or a crowded field?"
        )
