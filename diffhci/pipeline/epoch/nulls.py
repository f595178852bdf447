"""Reductions with no planet: of a sequence with its angles changed, or of each reference in the target's place."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from diffhci.core.errors import InputError
from diffhci.core.frames import Frames
from diffhci.core.progress import track
from diffhci.core.sky import SkyGrid
from diffhci.core.spline import resample
from diffhci.core.tails import significance
from diffhci.detection.detect import Detection
from diffhci.pipeline.epoch.job import Job
from diffhci.pipeline.epoch.nulls_result import Nulls
from diffhci.pipeline.result import QuietRecord, Record
from diffhci.stats.nulls import null_angles
from diffhci.stats.rescale import null_deviates

_REAL_SNR = 8.0  # a reference's source as bright as this is a star or a galaxy, and no false alarm
_MOVED_FWHM, _MOVED_SHARE = 1.0, 0.3  # reversed angles hide a planet only where the field's rotation moves it


class _Plane(NamedTuple):
    """One null map, in Gaussian sigmas, on its own grid."""

    deviates: np.ndarray
    grid: SkyGrid


def check_nulls(job: Job, science: Frames, library: Frames | None) -> None:
    """Refuse, before any reduction, frames that can give no null map."""
    if _references(job, library) is None and not np.ptp(np.unwrap(science.angle_deg, period=360)):
        raise InputError("Nulls need frames at several angles, or reference frames. Leave out --nulls.")


def run_nulls(
    job: Job, detection: Detection, library: Frames | None, count: int | None, record: Record
) -> Nulls | None:
    """Make up to ``count`` null maps, from the frames less the fitted sources.

    By default a sequence with field rotation gets some, since they need only be derotated. Others each need a whole
    reduction.
    """
    rng, model, own = np.random.default_rng([record.seed, 1]), detection.model, detection.map
    moved = own.seen & (own.grid.separations_mas() * np.radians(model.field.turn_deg) > _MOVED_FWHM * own.fwhm_mas)
    turns = moved.sum() > _MOVED_SHARE * own.seen.sum()  # elsewhere a null would be the real map, planets and all
    found = []
    if turns and (derotated := job.derotated(model, count, rng)):
        (changes, snrs), dof = derotated, detection.rescaling.ring_dof
        for kind in track(changes, "Nulls"):
            deviates = null_deviates(np.where(own.seen, next(snrs), np.nan), own.grid, own.fwhm_mas, dof)
            found.append((kind, np.where(moved, deviates, np.nan)))
    elif count and (_references(job, library) is not None or turns):
        region = moved if _references(job, library) is None else own.seen
        for kind, null in _whole_reductions(job, detection, library, count, rng, record):
            on_grid = resample(null.deviates, null.grid.pixel(own.grid.offsets_mas()), outside=np.nan, order=0)
            found.append((kind, np.where(region, on_grid, np.nan)))
    if not found:
        if count:
            record.warn("These frames give no null: they turn too little, or every reference has extended light.")
        return None
    if len(found) < (count or 0):
        record.warn(f"These frames give only {len(found)} different null{'s' * (len(found) > 1)}, not {count}.")
    kinds, planes = zip(*found, strict=True)
    nulls = Nulls(kinds, planes, detection.empty)
    record.settings["nulls"], record.diagnostics["null_tails"] = len(kinds), nulls.tails._asdict()
    return nulls


def _whole_reductions(
    job: Job, detection: Detection, library: Frames | None, count: int, rng: np.random.Generator, record: Record
) -> list[tuple[str, _Plane]]:
    """Reduce references in the target's place, or else the frames at other angles, and return each kind and map."""
    empty, references = detection.without_fitted(), _references(job, library)
    cases: list[tuple[str, Frames, Frames | None]]
    if references is None:
        cases = [(kind, empty.replace(angle_deg=own), None) for kind, own in null_angles(empty.angle_deg, count, rng)]
    else:
        cases = list(_left_out(empty, references, len(job.channels), count, rng))
        method, changes = job.algorithm, dict[str, Any]()
        if library is None:  # a calibration that was fitted to the left-out frame would know its speckles
            changes["calibration"] = None
        if rank := method.given.get("rank"):
            changes["rank"] = min(rank, max(len(cases[0][2] or ()) - 1, 1))
        job = dataclasses.replace(job, algorithm=dataclasses.replace(method, **changes))
        job = job.for_references(detection.model.field)
    planes = ((kind, _reduced(job, science, others, record)) for kind, science, others in track(cases, "Nulls"))
    return [(kind, plane) for kind, plane in planes if plane is not None]


def _references(job: Job, library: Frames | None) -> Frames | None:
    """Return the reference frames that were given, or else those of the method's calibration."""
    calibration = job.algorithm.given.get("calibration")
    return calibration.reference if library is None and calibration is not None else library


def _left_out(
    science: Frames, references: Frames, channels: int, count: int, rng: np.random.Generator
) -> Iterator[tuple[str, Frames, Frames | None]]:
    """Leave out each reference in turn, or for a sequence each run of them. A lone one swaps with the target."""
    times = np.arange(len(references)).reshape(-1, channels)
    if len(times) == 1:
        if channels > 1:
            raise InputError("Nulls of a spectral cube need frames at several angles, or two reference exposures.")
        yield "swapped", references.replace(angle_deg=science.angle_deg[:1]), science
        return
    size = 1 if science.instrument else min(len(science) // channels, len(times) // 2)
    for first in np.sort(rng.permutation(len(times) // size)[:count]) * size:
        rows = times[first : first + size].ravel()
        left_out = references[rows].replace(angle_deg=np.full(len(rows), science.angle_deg[0]))
        yield "left-out", left_out, references[np.delete(times, rows)]


def _reduced(job: Job, science: Frames, references: Frames | None, record: Record) -> _Plane | None:
    """Return the null map of these frames without its real sources, or None if it shows extended light."""
    null = job.run([science, references], QuietRecord(record.job, record.seed))[0]
    if null.extended is not None:
        record.warn("A null was left out, as it shows extended light: a reference may have a disc.")
        return None
    noise = null.map
    for flux, offset_mas in zip(null.sources[:, 0], null.sources[:, 1:], strict=True):
        if flux > _REAL_SNR * noise.sigma_at(offset_mas):
            noise = noise.without(offset_mas, flux)
    return _Plane(significance(noise.snr, null.rescaling.ring_dof), noise.grid)
